"""The CPU meter for machines without a C++ compiler: torch's profiler, restarted at every reading."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler

from orchestrator.memory.meters.meter import Reading


class ProfilerMeter:
    name = "profiler"

    def __init__(self, limit: int | None = None) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each restart prints a line
        self._limit = limit
        self._allocated = 0
        self._start()

    def read(self, compiling: bool = False) -> Reading:
        peak, refused = self._allocated, None
        for size in self.close():
            if self._limit and not refused and size > 0 and self._allocated + size > self._limit:
                refused = (size, self._allocated)
            self._allocated += size
            peak = max(peak, self._allocated)
        self._start()
        if refused:
            limit, self._limit = self._limit, None
            raise torch.OutOfMemoryError(
                f"CPU out of memory. Tried to allocate {refused[0]} bytes with {refused[1]} bytes "
                f"allocated, under memory.limit of {limit} bytes."
            )
        return Reading(self._allocated, peak)

    def close(self) -> list[int]:
        """Stop, and give the sizes allocated and freed (negative) since the last reading, in order."""
        self._profile.__exit__(None, None, None)
        results: Any = self._profile.kineto_results
        events = [event for event in results.events() if event.name() == "[memory]"]
        return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]

    def describe(self) -> dict[str, Any]:
        return {"device_name": "cpu"}

    def oom_evidence(self, snapshot: Path) -> dict[str, int | None]:
        self._limit = None
        return {}

    def _start(self) -> None:
        self._profile = profiler.profile(profile_memory=True, use_kineto=True)
        self._profile.__enter__()
