"""One rank of an unchanged script."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist

from orchestrator import devices
from orchestrator.errors import InputError
from orchestrator.memory.monitor import Monitor
from orchestrator.memory.observing import after_own_backward
from orchestrator.patches import Patches
from orchestrator.record.event_types import CalledCompile
from orchestrator.record.folder import Attempt
from orchestrator.script import arguments, hydra_app, own_wandb, running
from orchestrator.script.reading_ahead import LargestBatch
from orchestrator.script.sandbox import isolation
from orchestrator.script.watch import internals
from orchestrator.script.watch.hooks import Hooks
from orchestrator.script.watch.steps import StepFinder
from orchestrator.train.compiling import CompileWatch
from orchestrator.withheld import reveal

_NO_STEPS = (
    "No step was found: the script stepped no torch optimizer, and processes that it starts are not "
    "followed. Set mode=inference to count each call of a model as a step, or mark steps with "
    "orchestrator.monitor()."
)


class Stop(BaseException):
    """Unwinds a script, past its `except Exception`."""


def run_script(attempt: Attempt, rank: int, device: torch.device, monitor: Monitor) -> str:
    """Run it, and say how it ended: `done`, or `stopped` at a twin's or trial's last step."""
    spec, manifest = attempt.spec, attempt.run.manifest
    _host_the_store(attempt)
    # Over torchrun's too: some scripts take any RANK to mean CUDA.
    os.environ.update(reveal(spec.launcher.env))
    environment = dict(os.environ)
    sources = attempt.run.code_dir.rglob("*.py")
    finder = StepFinder(monitor, inference=spec.mode == "inference" or not running.may_train(sources))
    refusal: InputError | None = None
    largest = LargestBatch(spec, Patches(), monitor.note) if manifest.tries_largest_batch else None

    def after_step(step: int) -> None:
        nonlocal refusal
        # Rank 0 may well work alone. Any other rank that does is a second copy of the same training.
        if refusal or (step == 1 and rank and not _has_group()):
            refusal = InputError(
                f"{spec.world_size} ranks are each training alone, since the script makes no process group; "
                "set launcher.ranks_per_node=1" + (" launcher.nodes=1" if spec.launcher.nodes > 1 else "")
            )
            raise Stop
        if manifest.stop_after and step >= manifest.stop_after:
            raise Stop
        if largest:
            largest.after_step(step)

    @functools.cache
    def on_compile() -> None:
        if manifest.is_baseline:
            # The script still gets its wrappers, with `_orig_mod` and their names in a state dict.
            torch.compiler.set_stance("force_eager")
        else:
            monitor.log.write(CalledCompile())
            monitor.compilation = CompileWatch(monitor.beat.set_compiler_busy, monitor.note)

    def on_first_forward(runner: torch.nn.Module) -> None:
        for text in set_too_late(environment, os.environ, device):
            monitor.note(text)
        attach_to_model(finder, device, spec.memory.detail, runner)
        after_own_backward(runner, monitor.began_waiting)

    finder.on_step, finder.on_first_forward = after_step, on_first_forward
    if manifest.stop_after:
        isolation.isolate(attempt, monitor.note)
    elif spec.baseline is True:
        isolation.list_outputs(attempt, rank, lambda: finder.steps_done > 0)
    if not manifest.stop_after:
        own_wandb.follow(attempt, monitor)
    hydra_app.follow(attempt, rank, monitor)
    state = "done"
    with Hooks(finder, on_compile):
        try:
            _run(reveal(arguments.command_line(spec)))
        except Stop:
            state = "stopped"
            if not refusal and _has_group():
                with contextlib.suppress(RuntimeError):
                    dist.destroy_process_group()
    if refusal:
        raise refusal
    finder.finish()
    if largest:
        largest.finish()
    if not finder.steps_done:
        monitor.note(_NO_STEPS)
    return state


def attach_to_model(finder: StepFinder, device: torch.device, detail: bool, runner: torch.nn.Module) -> None:
    places = {str(parameter.device) for parameter in runner.parameters()}
    if str(device) not in places:
        finder.monitor.note(
            f"The model is on {', '.join(sorted(places))}, but memory was measured on {device}."
        )
    if detail:
        from orchestrator.memory.attribution import attach

        attach(finder.monitor, internals.unwrapped(runner), finder.optimizers, runner)


def set_too_late(before: Mapping[str, str], now: Mapping[str, str], device: torch.device) -> Iterator[str]:
    """A note for each variable that the script changed after torch had read it."""
    for name in devices.named(device.type).read_at_start:
        if name in now and now[name] != before.get(name):
            yield (
                f"The script set {name} after torch had started, to no effect on this rank. "
                f"Give it as +launcher.env.{name}=VALUE."
            )


def _host_the_store(attempt: Attempt) -> None:
    """Have rank 0 serve the process group's store, as it does under `python`.

    torchrun promises to serve it. A script that picks its own port, or starts its own ranks, would wait for
    ever at an address where nobody does.
    """
    if port := (attempt.read("rendezvous") or {}).get("script_port"):
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="False", MASTER_PORT=str(port))


def _run(command: list[str]) -> None:
    try:
        running.run_as_main(command)
    except SystemExit as exit_request:
        if exit_request.code in (0, None):
            return
        # Hydra, and many a script, turn an error into an exit code. The error says more.
        cause = exit_request.__context__
        if not (isinstance(exit_request.code, int) and isinstance(cause, Exception | Stop)):
            raise
    else:
        return
    raise cause


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()
