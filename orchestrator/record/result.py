"""What `result.json` holds. Sizes are measured bytes unless named otherwise; None means not measured."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypedDict

from orchestrator.record.files import FORMAT

UNFINISHED = ("queued", "running")
STEP_PHASES = ("data", "forward", "loss", "backward", "optimizer")


@dataclass(frozen=True)
class Phase:
    peak_bytes: int = 0
    end_bytes: int = 0

    def raised_to(self, other: Phase) -> Phase:
        return Phase(max(self.peak_bytes, other.peak_bytes), max(self.end_bytes, other.end_bytes))


@dataclass(frozen=True)
class RankResult:
    rank: int = 0
    host: str | None = None
    peak_bytes: int | None = None
    peak_phase: str | None = None
    cold_peak_bytes: int | None = None
    steady_peak_bytes: int | None = None
    resident_bytes: int | None = None
    reserved_peak_bytes: int | None = None
    host_peak_bytes: int | None = None
    in_use_at_start_bytes: int | None = None
    step_seconds: float | None = None
    last_step: int | None = None
    last_phase: str | None = None
    last_bytes: int | None = None
    phases: dict[str, Phase] = field(default_factory=dict)
    early_end_bytes: dict[str, int] = field(default_factory=dict)
    """Held at each phase's end: the median over the first steps, which a twin runs too."""


@dataclass(frozen=True)
class Failure:
    kind: str = ""
    """One of OOM_KINDS, or exception, input, killed, hang, timeout, preempted, cancelled, early_exit, lost."""
    message: str = ""
    rank: int | None = None
    host: str | None = None
    device_index: int | None = None
    step: int | None = None
    phase: str | None = None
    compiling: bool = False
    autotuning: bool = False
    requested_bytes: int | None = None
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    free_bytes: int | None = None
    capacity_bytes: int | None = None
    limit_bytes: int | None = None
    cause: str | None = None
    advice: str | None = None
    casualties: tuple[int, ...] = ()
    log: str | None = None
    """Relative to the run folder, as are `stacks` and `snapshot`."""
    stacks: tuple[str, ...] = ()
    snapshot: str | None = None
    batch_shapes: list[list[int]] = field(default_factory=list)
    """Of the tensors in the batch that ran out."""
    usual_shapes: list[list[int]] = field(default_factory=list)
    """Of the median batch before it."""


@dataclass(frozen=True)
class Finding:
    kind: str = ""
    text: str = ""
    rank: int | None = None
    phase: str | None = None
    bytes: int | None = None
    where: str | None = None
    share: float | None = None
    """Of a step's time."""


@dataclass(frozen=True)
class Ratios:
    """This run over its baseline."""

    peak_ratio: float | None = None
    steady_peak_ratio: float | None = None
    step_time_ratio: float | None = None


@dataclass(frozen=True)
class AttemptResult:
    status: str = "queued"
    overrides: tuple[str, ...] = ()
    """What recovery and `resume` had changed by this attempt."""
    why: str = "first"
    from_step: int | None = None
    steps_done: int = 0
    peak_bytes: int | None = None
    failure: Failure | None = None


@dataclass(frozen=True)
class Prediction:
    """Predicted, not measured. `error` is predicted over measured allocated bytes, less 1."""

    allocated_bytes: int | None = None
    device_bytes: int | None = None
    verdict: str | None = None
    error: float | None = None
    step_seconds: float | None = None
    step_error: float | None = None
    """Predicted over measured step time, less 1."""


class FixDict(TypedDict, total=False):
    """A plan's `Fix`, as plain data."""

    overrides: list[str]
    changes: dict[str, Any]
    device_bytes: int
    extra_flops_ratio: float
    changes_numbers: bool
    why: str
    verdict: str
    needed_bytes: int | None
    extra_time_ratio: float


class MomentDict(TypedDict):
    step: int
    phase: str
    bytes: int
    kinds: dict[str, int]
    modules: dict[str, int]
    during: str | None


class AttributionDict(TypedDict):
    """An `Attribution`, as plain data."""

    rank: int
    peak: MomentDict | None
    phases: dict[str, MomentDict]
    failure: MomentDict | None
    compiled: bool
    grows_in: str | None
    vs_baseline: AttributionDict | None


class ConfigDict(TypedDict, total=False):
    """A `Spec`, as plain data with its secrets masked. A section also has its plug-in's own keys."""

    workload: dict[str, Any]
    data: dict[str, Any]
    optimizer: dict[str, Any]
    compile: dict[str, Any]
    precision: dict[str, Any]
    parallel: dict[str, Any]
    recompute: dict[str, Any]
    launcher: dict[str, Any]
    gpu: dict[str, Any]
    memory: dict[str, Any]
    eval: dict[str, Any]
    checkpoint: dict[str, Any]
    wandb: dict[str, Any]
    batch_size: int
    accumulate: int
    steps: int
    mode: str
    seed: int
    device: str
    baseline: bool | str
    baseline_steps: int
    check_plan: str | bool
    plan_timeout: float
    read_ahead: int
    read_ahead_seconds: float
    on_oom: str
    max_recoveries: int
    hang_timeout: float
    out: str
    script: list[str]
    name: str | None
    script_config: dict[str, Any]
    """A Hydra app's own, resolved."""
    offload: str
    init_from: str | None


@dataclass(frozen=True)
class Result:
    format: int = FORMAT
    id: str = ""
    dir: str = ""
    status: str = "queued"
    reason: str | None = None
    """Why it waits, or what it is busy with."""
    group: str = ""
    created: float = 0.0
    overrides: tuple[str, ...] = ()
    is_baseline: bool = False
    baseline_id: str | None = None
    steps: int | None = None
    steps_done: int = 0
    step_seconds: float | None = None
    examples_per_second: float | None = None
    """A steady step's, over all ranks, divided by `step_seconds`."""
    tokens_per_second: float | None = None
    compile_seconds: float | None = None
    graphs: int | None = None
    graph_breaks: int | None = None
    recompiles: int | None = None
    first_loss: float | None = None
    final_loss: float | None = None
    eval_loss: float | None = None
    peak_bytes: int | None = None
    cold_peak_bytes: int | None = None
    steady_peak_bytes: int | None = None
    resident_bytes: int | None = None
    reserved_peak_bytes: int | None = None
    capacity_bytes: int | None = None
    """What one rank may allocate: `memory.limit`, or else its card."""
    worst_rank: int | None = None
    worst_phase: str | None = None
    world_size: int = 1
    device_name: str | None = None
    torch_version: str | None = None
    meter: str | None = None
    output_dir: str | None = None
    """A Hydra app's."""
    git_commit: str | None = None
    git_dirty: bool | None = None
    vs_baseline: Ratios | None = None
    failure: Failure | None = None
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    baseline_notes: tuple[str, ...] = ()
    """What to know when reading this run against its baseline."""
    prediction: Prediction | None = None
    fixes: tuple[FixDict, ...] = ()
    """Predicted ways out of an OOM, as in `plan`."""
    attribution: AttributionDict | None = None
    attempts: tuple[AttemptResult, ...] = ()
    ranks: tuple[RankResult, ...] = ()
    config: ConfigDict = field(default_factory=ConfigDict)

    @property
    def is_final(self) -> bool:
        return self.status not in UNFINISHED

    @property
    def recovered_with(self) -> tuple[str, ...]:
        """What was changed to get past a device's OOM."""
        ran_out = any(each.failure and each.failure.kind == "device" for each in self.attempts[:-1])
        recovered = any(each.why == "recover" for each in self.attempts)
        return self.attempts[-1].overrides if ran_out or recovered else ()
