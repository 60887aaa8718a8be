"""Time as a job lives it. A scheduler may suspend the job for hours, and that must use up no deadline."""

from __future__ import annotations

import time

_LONGEST_GAP = 1.5


class RunningClock:
    """Seconds since it was made. Read it at least once a second: of a longer gap, little counts."""

    def __init__(self) -> None:
        self._seconds, self._read = 0.0, time.monotonic()

    def __call__(self) -> float:
        now = time.monotonic()
        self._seconds, self._read = self._seconds + min(now - self._read, _LONGEST_GAP), now
        return self._seconds
