"""Where a rank's steady steps spend their time, and how much they take in, in constant space."""

from __future__ import annotations

from orchestrator.record.events import Event

WAITING = "all_reduce"
"""In `phase_seconds`, the end of a backward pass, in which DDP waits for the other ranks."""

_MOST_NAMES = 160


class Pace:
    def __init__(self) -> None:
        self.steps = 0
        self.phases: set[str] = set()
        self.loader_workers: int | None = None
        self._totals: dict[str, float] = {}
        self._highest: dict[str, tuple[float, int]] = {}

    def add(self, event: Event) -> None:
        steps, phases = int(event["steps"]), event.get("phase_seconds") or {}
        values = {name: float(value) for name, value in ((event.get("means") or {}) | phases).items()}
        lost = event.get("descheduled_seconds") or {}
        values |= {f"own {name}": max(0.0, values[name] - float(lost.get(name, 0))) for name in phases}
        if not (steps and phases):
            return
        for name, value in values.items():
            if name in self._totals or len(self._totals) < _MOST_NAMES:
                self._totals[name] = self._totals.get(name, 0.0) + value * steps
                self._highest[name] = max(self._highest.get(name, (0.0, 0)), (value, steps))
        self.steps += steps
        self.phases |= phases.keys() & self._totals.keys()
        if isinstance(workers := event.get("loader_workers"), int):
            self.loader_workers = workers

    def mean(self, name: str) -> float:
        """For each step, of a phase's seconds or one of a record's `means`."""
        return self._totals.get(name, 0.0) / max(self.steps, 1)

    def usual(self, name: str) -> float:
        """The mean without the highest record, so that one stall says nothing. A median would miss bursts."""
        value, steps = self._highest.get(name, (0.0, 0))
        return max(0.0, self._totals.get(name, 0.0) - value * steps) / max(self.steps - steps, 1)

    def own(self, phase: str) -> float:
        """A phase's usual seconds, less those without a core. On a crowded host, those would make any phase slow."""
        return self.usual(f"own {phase}")

    @property
    def step_seconds(self) -> float:
        return sum(map(self.usual, self.phases))
