"""A run's trained weights: written out by `export`, or found for another run's `init_from`."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from orchestrator.control import probing
from orchestrator.errors import InputError
from orchestrator.record import checkpoints, lookup
from orchestrator.record.folder import Run
from orchestrator.spec import Spec


def export(run: Run, folder: Path) -> int:
    """Gives the step that the weights are from."""
    step, checkpoint = _latest(run)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder; remove it, or choose another with --to")
    was_there = folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {folder}: {error.strerror}; choose another folder with --to") from None
    try:
        with contextlib.chdir(run.manifest.cwd if os.path.isdir(run.manifest.cwd) else "."):
            if found := probing.ask("export", run.latest().spec, run.code_dir, checkpoint, folder):
                raise InputError(found)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # half a model would look like a whole one
        if was_there:
            folder.mkdir(exist_ok=True)
        raise
    return step


def with_weights_found(spec: Spec) -> Spec:
    """`init_from` as the folder that holds the weights, so that a run and its twin start from the same ones."""
    if not spec.init_from or not spec.job.uses_our_loop:
        return spec
    path = Path(os.path.expanduser(spec.init_from)).absolute()
    if not (any(path.glob("*.safetensors")) or (path / ".metadata").exists()):
        try:
            path = _latest(lookup.find_one(spec.init_from, Path(spec.out)))[1]
        except InputError as error:
            raise InputError(
                f"init_from={spec.init_from} takes a run or a folder of safetensors: {error}"
            ) from None
    return spec.changed({"init_from": str(path)})


def _latest(run: Run) -> tuple[int, Path]:
    if not run.spec.job.uses_our_loop:
        raise InputError(f"{run.id} ran a script, which saves its own weights")
    if not (saved := checkpoints.by_step(run.checkpoint_dirs)):
        raise InputError(
            f"{run.id} has no checkpoint in {run.checkpoint_dir}; "
            "run it with checkpoint.final=true or checkpoint.every=N"
        )
    return max(saved), saved[max(saved)].absolute()
