"""What a recorder prepares around an attempt: a recomputation plan, a recovery, a script's twin."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import time
from pathlib import Path

from orchestrator import schema
from orchestrator.analysis.summary import RunRecords
from orchestrator.errors import InputError, UntraceableError
from orchestrator.record.folder import Attempt, Ending, Run
from orchestrator.record.result import Result


def plan_recomputation(attempt: Attempt) -> None:
    """Plan once, in a process of its own, so that tracing leaves nothing in the measured ones."""
    plan_file = attempt.dir / "recompute.json"
    if attempt.spec.recompute.name == "none" or plan_file.exists():
        return
    previous = Attempt(attempt.run, attempt.number - 1)
    if previous.spec.work == attempt.spec.work and (previous.dir / plan_file.name).exists():
        shutil.copyfile(previous.dir / plan_file.name, plan_file)
        return
    from orchestrator.predict.client import plan_recompute

    with _in_run_folder(attempt.run):
        plan_file.write_text(plan_recompute(attempt.spec, code=attempt.run.code_dir).to_json())


def open_recovery(attempt: Attempt, records: RunRecords) -> bool:
    """Open an attempt with the cheapest fix that keeps the batch and the numbers, if there is one."""
    from orchestrator.predict.after_oom import fixes_after_oom

    run = attempt.run
    if run.count_attempts("recover") >= attempt.spec.max_recoveries:
        attempt.mark("note", text=f"Recovery stopped at max_recoveries={attempt.spec.max_recoveries}.")
        return False
    result = records.result(Ending())
    try:
        with _in_run_folder(run):
            fixes = fixes_after_oom(attempt, result)
    except InputError as error:
        spec = attempt.spec
        if attempt.is_interrupted:
            return False
        if isinstance(error, UntraceableError) and (spec.recompute.name, spec.mode) == ("none", "train"):
            attempt.mark("note", text=f"Recovery tried the most recomputation, unverified: {error}")
            run.add_attempt("recover", {"recompute": "optimal"}, ["recompute=optimal"])
            return True
        attempt.mark("note", text=f"No recovery was tried: {error}")
        return False
    attempt.mark("fixes", fixes=schema.dump(fixes))
    tried = [earlier.spec for earlier in run.attempts()]
    for fix in fixes:
        if not fix.changes_numbers and attempt.spec.changed(fix.changes) not in tried:
            run.add_attempt("recover", fix.changes, fix.overrides)
            return True
    attempt.mark("note", text=f"No recovery was tried: {_why_no_fix(attempt, result)}.")
    return False


def _why_no_fix(attempt: Attempt, result: Result) -> str:
    if not attempt.spec.job.uses_our_loop:
        return "a script has its own loop, which cannot be changed from outside"
    if result.failure and result.failure.kind != "device":
        return "it was not the device's memory that ran out"
    return "no fix that keeps the batch and the numbers is predicted to fit"


def create_script_twin(run: Run, records: RunRecords, status: str) -> None:
    """Whether a script compiles is known only once it has run. Its twin then follows in the same job."""
    manifest = run.manifest
    if not (run.spec.job.has_late_twin and run.spec.baseline is True and manifest.baseline_id):
        return
    folder = run.dir.with_name(manifest.baseline_id)
    if status not in ("ok", "oom") or folder.exists() or not records.refresh().called_compile:
        return
    twin = dataclasses.replace(
        manifest,
        id=folder.name,
        dir=str(Path(manifest.dir).with_name(folder.name)),
        created=time.time(),
        is_baseline=True,
        baseline_id=None,
        baseline_dir=None,
        arm_ids=(run.id,),
        stop_after=run.spec.baseline_steps,
    )
    with contextlib.suppress(OSError):
        for name in (run.code_dir.name, run.runtime_dir.name):
            if (run.dir / name).exists():
                shutil.copytree(run.dir / name, folder / name)
        Run(folder, twin).create(run.read_job() or {})


def _in_run_folder(run: Run) -> contextlib.AbstractContextManager[object]:
    """The folder that the run's relative paths start from, if this machine has it."""
    is_here = run.is_ours and Path(run.manifest.cwd).is_dir()
    return contextlib.chdir(run.manifest.cwd) if is_here else contextlib.nullcontext()
