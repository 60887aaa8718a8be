"""One rank of a script under a tracer, from its first line to the start of the step after the last."""

from __future__ import annotations

import faulthandler
import importlib.util
import os
import re
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing

from orchestrator.errors import InputError, UntraceableError
from orchestrator.kinds import Kind
from orchestrator.memory.batch_log import BatchLog
from orchestrator.memory.monitor import COLD_STEPS
from orchestrator.patches import Function, Patches
from orchestrator.record.fits import STEPS_FOR_THE_LARGEST
from orchestrator.script import arguments, hydra_app, running
from orchestrator.script.reading_ahead import LargestBatch
from orchestrator.script.watch.hooks import Hooks
from orchestrator.script.watch.steps import StepFinder
from orchestrator.spec import Spec
from orchestrator.tracing import peers, sandbox
from orchestrator.tracing.card.tracer import tracing
from orchestrator.tracing.trace import Engine, Trace
from orchestrator.tracing.tracer import Tracer
from orchestrator.withheld import reveal

STACK_SIGNAL = signal.SIGRTMIN + 4
_SECONDS_AFTER_LAST_STEP = 5
_HUB_KERNELS = (
    "The kernels that transformers downloads were left out. "
    "If they are cached, add +launcher.env.USE_HUB_KERNELS=YES."
)
_NEEDS_NETWORK = re.compile(
    r"offline|connect|network|resol(ve|ution)|urlopen|local_files_only|disk cache", re.IGNORECASE
)


def trace(
    spec: Spec,
    rank: int,
    steps: int,
    engine: Engine,
    folder: Path,
    answer: Callable[[Trace | InputError], None],
) -> None:
    """Ends by calling `answer`, which does not return."""
    faulthandler.register(STACK_SIGNAL)
    os.environ.update(_torchrun_environment(spec, rank) | reveal(spec.launcher.env))
    if (
        engine == "emulated"
    ):  # `size` tries smaller nodes than the one that torch counted when it was imported
        Patches().replace(torch._C, "_cuda_getDeviceCount", lambda: spec.launcher.ranks_per_node or 1)
        Patches().replace(torch.cuda, "_device_count_nvml", lambda: -1)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.set_num_threads(1)  # remakes the pool that the fork lost, which autograd's threads would race to do
    lacks_hub_kernels = "USE_HUB_KERNELS" not in os.environ and importlib.util.find_spec("kernels")
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    torch.manual_seed(spec.seed)  # so that a plan is the same each time
    try:
        with tracing(engine, rank) as (tracer, patches):
            sandbox.confine_writes(folder, tracer.trace.note)
            peers.stand_in(patches, tracer, peers.Mailbox(folder))
            tracer.label_buckets(patches)
            hydra_app.offer_launchers(patches)
            if lacks_hub_kernels:
                patches.after_import("transformers.modeling_utils", lambda _: tracer.trace.note(_HUB_KERNELS))
            for name in ("spawn", "start_processes"):
                patches.wrap(torch.multiprocessing, name, _refused)
            largest = LargestBatch(spec, patches, tracer.trace.note, says_even=False)
            phases = _Phases(tracer, steps, largest, lambda: answer(_checked(tracer.finish(), spec)))
            phases.finder.inference = spec.mode == "inference"
            with Hooks(phases.finder):
                _run(reveal(arguments.command_line(spec)))
            phases.finder.finish()
            phases.end()
    except UntraceableError as error:
        hint = ". A plan has no network, so download what the script needs beforehand"
        answer(UntraceableError(error.reason + hint * bool(_NEEDS_NETWORK.search(error.reason))))
    except InputError as error:
        answer(error)


class _Phases:
    """Stands where a run has its monitor."""

    def __init__(self, tracer: Tracer, steps: int, largest: LargestBatch, on_end: Callable[[], None]) -> None:
        self.step, self.batches = 0, BatchLog()
        self.finder = StepFinder(self)  # type: ignore[arg-type]
        self.finder.on_first_forward, self._largest = self._label_model, largest
        if steps > COLD_STEPS:
            self.finder.on_step = self._look_ahead
        self.note = tracer.trace.note
        self._tracer, self._steps, self._on_end = tracer, steps, on_end
        tracer.setup_kind = Kind.OTHER

    @property
    def current_phase(self) -> str:
        return self._tracer.phase

    @current_phase.setter
    def current_phase(self, name: str) -> None:
        self._tracer.rename(name)

    def begin_step(self, step: int) -> None:
        self.step = step
        self._tracer.begin(min(step, self._steps), "data")
        if step > self._steps:
            signal.signal(signal.SIGALRM, lambda *_: self.end())
            signal.alarm(_SECONDS_AFTER_LAST_STEP)

    def phase(self, name: str) -> None:
        # The start of an evaluation or a checkpoint right after the last step still counts.
        if self.step > self._steps and name in ("forward", "backward", "optimizer"):
            self.end()
        if name != self.current_phase:
            if self.current_phase == "backward":
                self._tracer.label((each.grad for each in self._parameters()), Kind.GRADIENTS)
            self._tracer.begin(min(self.step, self._steps), name)

    def end_step(self, loss: object) -> None:
        self._tracer.label(self._parameters(), Kind.PARAMETERS)

    def end(self) -> None:
        signal.alarm(0)
        self._largest.finish()
        if not self.finder.steps_done:
            self.note("No step was found, so the plan covers the whole script.")
        self._on_end()

    def _look_ahead(self, step: int) -> None:
        self._largest.after_step(step)
        if (found := self._largest.found) and found.is_even:
            self._tracer.trace.even_batches = found.note
        elif found:
            self._steps = max(self._steps, STEPS_FOR_THE_LARGEST)

    def _parameters(self) -> list[torch.Tensor]:
        groups = (group for optimizer in self.finder.optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"]]

    def _label_model(self, model: torch.nn.Module) -> None:
        self._tracer.label((*model.parameters(), *model.buffers()), Kind.PARAMETERS)


def _run(command: list[str]) -> None:
    try:
        running.run_as_main(command)
    except SystemExit as request:
        if request.code in (0, None):
            return
        # Hydra, and many a script, turn an error into an exit code. The error says more.
        cause = request.__context__
        raise (
            cause
            if isinstance(cause, Exception)
            else RuntimeError(f"exit({request.code!r})").with_traceback(request.__traceback__)
        ) from None


def _checked(trace: Trace, spec: Spec) -> Trace | InputError:
    if not trace.sizes:
        return UntraceableError(f"{spec.script[0]} put nothing on the card, so there is nothing to predict")
    return trace


def _refused(_: Function) -> Function:
    def refuse(*_: Any, **__: Any) -> None:
        raise RuntimeError(
            "the script starts its own ranks, which a plan cannot follow; let torchrun start them"
        )

    return refuse


def _torchrun_environment(spec: Spec, rank: int) -> dict[str, str]:
    on_node = spec.launcher.ranks_per_node or 1
    numbers = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), spec.world_size),
        "LOCAL_RANK": rank % on_node,
        "LOCAL_WORLD_SIZE": on_node,
        "GROUP_RANK": rank // on_node,
        "GROUP_WORLD_SIZE": spec.launcher.nodes,
        "MASTER_PORT": 29500,
    }
    names = {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": "plan"}
    return names | {name: str(number) for name, number in numbers.items()}
