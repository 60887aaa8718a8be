"""A prediction of a job's memory, on its worst rank. Every figure in it is predicted, and in bytes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from orchestrator.tracing.trace import Engine

Verdict = Literal["fits", "tight", "oom"]


@dataclass(frozen=True)
class Fix:
    """Overrides with which the run is predicted to fit."""

    overrides: list[str]
    changes: dict[str, Any]
    """The same, for `Spec.changed`."""
    device_bytes: int
    extra_flops_ratio: float
    changes_numbers: bool
    """False only if the global batch and the arithmetic stay, up to the order of sums."""
    why: str
    verdict: Verdict = "fits"
    needed_bytes: int | None = None
    """What is set against the capacity, as in `Plan`."""
    extra_time_ratio: float = 0.0
    """What it adds to a step's time: 0.25 is 25% more."""


class RankBytes(TypedDict):
    rank: int
    allocated_bytes: int
    reserved_bytes: int
    device_bytes: int


@dataclass(frozen=True)
class Plan:
    config: dict[str, Any]
    allocated_bytes: int
    """The peak of the allocator's count, which a run measures as `peak_bytes`."""
    resident_bytes: int
    reserved_bytes: int
    device_bytes: int
    """All that the card must hold."""
    capacity_bytes: int | None = None
    needed_bytes: int | None = None
    """What is set against the capacity: `device_bytes`, or `reserved_bytes` where `memory.limit` binds."""
    verdict: Verdict | None = None
    max_batch_size: int | None = None
    """The largest global batch that is not `oom`: 0 if there is none, None if it was not sought."""
    example_bytes: int | None = None
    """What one more example in a rank's micro-batch allocates, near the largest batch."""
    extra_flops_ratio: float = 0.0
    fixes: list[Fix] = field(default_factory=list)
    cold_peak_bytes: int | None = None
    steady_peak_bytes: int | None = None
    peak_phase: str | None = None
    kinds: dict[str, int] = field(default_factory=dict)
    """What the tensors at the peak are for. With `allowances` they add up to `device_bytes`."""
    allowances: dict[str, int] = field(default_factory=dict)
    """What is not a tensor of the run's own: workspace, autotuning, the allocator's slack, the context, NCCL."""
    phases: dict[str, dict[str, int]] = field(default_factory=dict)
    """Each phase's `peak_bytes` and `end_bytes`, as in a run's result."""
    margin_ratio: float | None = None
    """The predictor's error: the share of the capacity that must stay free for the verdict `fits`."""
    notes: list[str] = field(default_factory=list)
    origin: str = "predicted"
    engine: Engine = "hollow"
    """What the job was traced on."""
    ranks: list[RankBytes] = field(default_factory=list)
    """Each rank that behaves unlike the others."""
    host_bytes: int | None = None
    """The host memory that a rank's process needs at its peak."""
    step_seconds: float | None = None
    """A steady step on a card, if the data keeps up."""
    broad_kinds: dict[str, int] = field(default_factory=dict)
    """`allocated_bytes` by the kinds of a run's `attribution`, so that the two can be set side by side."""

    read_ahead: str | None = None
    """How far it looked through the data for the largest batch."""

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Plan:
        known = {name: data[name] for name in cls.__dataclass_fields__ if name in data}
        known["fixes"] = [Fix(**fix) for fix in data.get("fixes", [])]
        return cls(**known)
