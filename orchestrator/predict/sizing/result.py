"""What `size` answers. Every figure in it is predicted."""

from __future__ import annotations

from dataclasses import dataclass, field

from orchestrator.predict.plan import Verdict


@dataclass(frozen=True)
class SizedLayout:
    gpu: str
    gpus: int
    overrides: list[str]
    """To put after the ones that `size` was given."""
    device_bytes: int
    host_bytes: int | None
    """Of one rank."""
    verdict: Verdict
    step_seconds: float
    card_hours: float | None = None
    """For all `steps`. A script's length is not known."""


@dataclass(frozen=True)
class Sizing:
    layouts: list[SizedLayout] = field(default_factory=list)
    """For each card and each number of them that can work, the fastest layout."""
    notes: list[str] = field(default_factory=list)
    """Where nothing fits, one of them says what is too large."""
