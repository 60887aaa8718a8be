"""Checkpoints through torch.distributed.checkpoint, keyed by the model's own parameter names.

Those names are the same under every wrapper, so a run may resume with another `parallel`, `compile` or
`recompute`.
"""

from __future__ import annotations

import contextlib
import datetime
import errno
import io
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist

from orchestrator.errors import InputError
from orchestrator.record import checkpoints
from orchestrator.train import parallel, randomness
from orchestrator.train.build import Training

FORMAT = 1
_SECONDS_TO_CONNECT = 60
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def open_host_group(device: torch.device, timeout: datetime.timedelta, note: Callable[[str], None]) -> Any:
    """A gloo group beside NCCL, over which the plans that ranks exchange take nothing from a full card.

    It is made at the start, so that a network on which gloo cannot connect shows then, and ends nothing.
    """
    problem = "another rank could not connect"
    trial: Any
    try:
        trial = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=_SECONDS_TO_CONNECT))
        dist.barrier(trial)
    except RuntimeError as error:
        trial, problem = None, str(error).splitlines()[0]
    if parallel.reduce(torch.tensor(int(trial is not None), device=device), dist.ReduceOp.MIN):
        dist.destroy_process_group(trial)
        return dist.new_group(backend="gloo", timeout=timeout)
    note(
        f"The ranks could not connect over gloo ({problem}), so checkpoints take a little of the cards' memory. "
        "Set launcher.network_interface."
    )
    return None


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


class CheckpointFolder:
    """A run's checkpoints. One appears under its final name only when every rank's part is written."""

    def __init__(
        self, folders: Sequence[Path], training: Training, extra: Stateful | None = None, group: Any = None
    ) -> None:
        """The first of `folders` is written. The others are only read, while it has no checkpoint."""
        self._folder, self._folders, self._training, self._group = folders[0], folders, training, group
        self._rank = dist.get_rank()
        self._own: dict[str, Stateful] = {"data": training.batches, "scaler": training.scaler}
        if extra:
            self._own["extra"] = extra
        self._pending_load: Callable[[], None] | None = None

    def save(self, step: int) -> bool:
        """False means that the ranks do not share the folder, so nothing usable was written."""
        from orchestrator.train import checkpoint_files

        partial = self._folder / f"step-{step}.partial"
        self._finish_loading()
        self._write(step, partial)
        whole = self._rank != 0 or len(list(partial.glob("*.distcp"))) == dist.get_world_size()
        if self._rank == 0 and whole:
            with _naming_a_full_disk(step, partial):
                checkpoint_files.seal(partial)
            final = partial.with_suffix("")
            shutil.rmtree(final, ignore_errors=True)
            partial.rename(final)
            old = list(checkpoints.by_step([self._folder]).values())[: -self._training.spec.checkpoint.keep]
            for stale in [*self._folder.glob("step-*.partial"), *old]:
                # Renamed first, so that a kill halfway leaves no half of one under a good name.
                shutil.rmtree(stale.rename(stale.with_suffix(".partial")), ignore_errors=True)
        kept = self._lowest(whole) == 1
        if not kept:
            shutil.rmtree(partial, ignore_errors=True)
        return kept

    def load_latest(self, last_step: int, note: Callable[[str], None]) -> int:
        """Restore the newest checkpoint that is whole for every rank, and give its step; 0 if there is none."""
        for folder in self._folders:
            saved, bound = checkpoints.by_step([folder]), last_step
            while step := self._lowest(max((step for step in saved if step <= bound), default=0)):
                if self._is_whole(path := folder / f"step-{step}", note):
                    self._load(path)
                    return step
                bound = step - 1
        return 0

    def _write(self, step: int, partial: Path) -> None:
        import torch.distributed.checkpoint as dcp

        own = {name: part.state_dict() for name, part in self._own.items()}
        blob = io.BytesIO()
        torch.save({"format": FORMAT, "step": step, "random": randomness.capture(), **own}, blob)
        state = {f"rank{self._rank}": torch.frombuffer(blob.getbuffer(), dtype=torch.uint8)}
        state |= self._model_state(saving=True) | self._optimizer_state()
        with _naming_a_full_disk(step, partial):
            try:
                dcp.save(state, checkpoint_id=partial, process_group=self._group)
            except dcp.CheckpointException as error:  # on every rank, whichever failed
                # torch's writer hides the cause behind an error of its own, so the disk is asked again.
                if code := -self._lowest(-_lack_of_room(partial, str(error))):
                    raise OSError(code, os.strerror(code)) from None
                raise

    def _is_whole(self, path: Path, note: Callable[[str], None]) -> bool:
        from orchestrator.train import checkpoint_files

        damage = checkpoint_files.find_damage(path, self._rank)
        if self._lowest(damage is None):
            return True
        if damage:
            note(f"The checkpoint {path.name} is damaged ({damage}), and was passed over.")
        if self._rank == 0 and path.parent == self._folder:
            # Out of the way, or it would count among those that are kept.
            shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
            with contextlib.suppress(OSError):
                path.rename(path.with_suffix(".damaged"))
        return False

    def _load(self, path: Path) -> None:
        from orchestrator.train import checkpoint_files

        saved = checkpoint_files.MappingReader(path).read_metadata().state_dict_metadata
        key, model = f"rank{self._rank}", self._model_state(saving=False)
        if key not in saved or f"rank{dist.get_world_size()}" in saved:
            raise InputError(f"{path} was written by another number of ranks; resume with the same number")
        if misfit := checkpoint_files.find_misfit(path, self._training.model.state_dict()):
            raise InputError(
                f"{path} is of another model: {misfit}; resume with the workload's earlier settings"
            )
        blob = bytearray(saved[key].size[0])  # type: ignore[union-attr]
        model = self._read(path, model | {key: torch.frombuffer(blob, dtype=torch.uint8)})
        del model[key]
        own = torch.load(io.BytesIO(blob), weights_only=True)
        if own["format"] > FORMAT:
            raise InputError(f"{path} was written by a newer orchestrator; upgrade to resume from it")
        self._training.model.load_state_dict({name.removeprefix("model."): v for name, v in model.items()})
        self._pending_load = lambda: self._load_optimizer(self._read(path, self._templates(saved)))
        if self._training.optimizer and not self._training.spec.compile.is_eager:
            # Compiling and autotuning peak before the first update, which a new run reaches without this state.
            self._training.optimizer.register_step_pre_hook(lambda *_: self._finish_loading())
        else:
            self._finish_loading()
        for name, part in self._own.items():
            if own[name]:  # a run that goes on in fp16 has no scale to take over
                part.load_state_dict(own[name])
        randomness.restore(own["random"])

    def _finish_loading(self) -> None:
        load, self._pending_load = self._pending_load, None
        if load:
            load()

    def _read(self, path: Path, state: dict[str, Any]) -> dict[str, Any]:
        """Tensors are filled in place. What is not one, such as a step count, is put in `state`."""
        import torch.distributed.checkpoint as dcp

        from orchestrator.train.checkpoint_files import MappingReader

        dcp.load(state, storage_reader=MappingReader(path), process_group=self._group)
        return state

    def _model_state(self, saving: bool) -> dict[str, Any]:
        model = self._training.model
        # Ranks' buffers differ between steps, and DDP goes on from rank 0's.
        skipped = dict(model.named_buffers(remove_duplicate=False)) if saving and self._rank else {}
        return {f"model.{name}": value for name, value in model.state_dict().items() if name not in skipped}

    def _optimized(self) -> list[tuple[str, torch.Tensor]]:
        """The parameters whose optimizer state this rank holds, in the optimizer's order."""
        if not self._training.optimizer:
            return []
        names = {id(parameter): name for name, parameter in self._training.model.named_parameters()}
        groups = parallel.local_optimizer(self._training.optimizer).param_groups
        return [(f"optimizer.{names[id(each)]}", each) for group in groups for each in group["params"]]

    def _optimizer_state(self) -> dict[str, Any]:
        optimizer = self._training.optimizer
        state = parallel.local_optimizer(optimizer).state if optimizer else {}
        return {
            f"{name}.{slot}": value
            for name, parameter in self._optimized()
            for slot, value in state.get(parameter, {}).items()
            if value is not None
        }

    def _templates(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Empty optimizer state for loading into. A fresh optimizer has none until its first step."""
        parameters, templates = dict(self._optimized()), dict[str, Any]()
        for key, entry in saved.items():
            name, _, slot = key.rpartition(".")
            if name not in parameters:
                continue
            if not hasattr(entry, "size"):
                templates[key] = None
            elif slot != "step" and entry.size == parameters[name].shape:
                templates[key] = torch.empty_like(parameters[name])
            else:
                templates[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
        return templates

    def _load_optimizer(self, loaded: dict[str, Any]) -> None:
        if not self._training.optimizer:
            return
        optimizer = parallel.local_optimizer(self._training.optimizer)
        indices = {name: index for index, (name, _) in enumerate(self._optimized())}
        state: dict[int, dict[str, Any]] = {}
        for key, value in loaded.items():
            name, _, slot = key.rpartition(".")
            state.setdefault(indices[name], {})[slot] = value
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})

    def _lowest(self, value: int) -> int:
        return int(parallel.reduce(torch.tensor(int(value), device=self._training.device), dist.ReduceOp.MIN))


@contextlib.contextmanager
def _naming_a_full_disk(step: int, partial: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        shutil.rmtree(partial, ignore_errors=True)
        kept = max(checkpoints.by_step([partial.parent]), default=None)
        raise OSError(
            f"the disk is full ({error.strerror}), so the checkpoint of step {step} could not be written to "
            f"{partial.parent}{f'; that of step {kept} is kept' if kept else ''}. Free some space, and resume"
        ) from None


def _lack_of_room(folder: Path, failure: str) -> int:
    """The error code that says so, or 0."""
    try:
        with (folder / f"probe-{dist.get_rank()}").open("wb") as file:
            file.write(os.urandom(2**20))
            os.fsync(file.fileno())
    except OSError as error:
        failure += str(error)
    return next((code for code in _NO_ROOM if os.strerror(code) in failure), 0)
