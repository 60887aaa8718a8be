"""Who holds the memory: what a rank records with `memory.detail`."""

from __future__ import annotations

from dataclasses import dataclass, field

ROOT, LOSS, COMPILED = "(model)", "(loss)", "(compiled graph)"
SMALL, NO_MODULE = "(smaller modules)", "(no module)"


@dataclass(frozen=True)
class Moment:
    """What was alive at one instant. Kinds and modules each sum to `bytes`, the meter's figure."""

    step: int = 0
    phase: str = ""
    bytes: int = 0
    kinds: dict[str, int] = field(default_factory=dict)
    modules: dict[str, int] = field(default_factory=dict)
    during: str | None = None
    """For a peak, the module that was running."""

    def largest_modules(self) -> list[tuple[str, int]]:
        named = ((name, size) for name, size in self.modules.items() if name not in (SMALL, NO_MODULE))
        return sorted(named, key=lambda item: -abs(item[1]))


@dataclass(frozen=True)
class Attribution:
    rank: int = 0
    peak: Moment | None = None
    phases: dict[str, Moment] = field(default_factory=dict)
    """At each phase's end."""
    failure: Moment | None = None
    """As the rank died."""
    compiled: bool = False
    """A compiled graph is one holder: the modules inside it cannot be told apart."""
    grows_in: str | None = None
    """The module that gained most between steps."""
    vs_baseline: Attribution | None = None
    """The same moments, less the baseline's."""

    def moments(self) -> dict[str, Moment]:
        """All of them, by a name for people."""
        ends = {f"after {name}": moment for name, moment in self.phases.items()}
        named = {"at the peak": self.peak, **ends, "at the failure": self.failure}
        return {name: moment for name, moment in named.items() if moment}
