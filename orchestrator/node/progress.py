"""For how long one node's ranks have made no progress."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from orchestrator import processes
from orchestrator.record.beat import Beat
from orchestrator.record.folder import Attempt

_SETUP_SECONDS = 600.0
_BUSY_SHARE_OF_A_CORE = 0.05
_BYTES_OF_A_SAVE = 256 * 2**10  # between two looks; a log grows more slowly


class Progress:
    def __init__(self, attempt: Attempt, ranks: int) -> None:
        self._attempt, self._ranks = attempt, ranks
        self._marks: object = None
        self._cpu_seconds, self._moved = 0.0, dict[int, int]()
        self._looked = self._progressed = 0.0

    def idle_seconds(self, beats: Mapping[int, Beat], now: float) -> float | None:
        """`now` counts from the agent's start. None once all ranks have left."""
        if len(beats) == self._ranks and not any(beat.is_live for beat in beats.values()):
            return None
        tree = processes.Tree()
        below = {rank: tree.below(beat.pid) for rank, beat in beats.items() if beat.is_live}
        # A script that has taken no step, and has children, may be training in them.
        parents = [
            r
            for r in below
            if self._attempt.spec.job.is_main_program and not beats[r].steps_done and below[r]
        ]
        marks = [(beat.marks, beat.state) for beat in beats.values()], [*map(self._log_size, parents)]
        # Starting and compiling pass no boundary, so there the use of the CPU counts.
        busy = tree.below() if len(beats) < self._ranks else [pid for rank in parents for pid in below[rank]]
        # A rank that waits in NCCL spins too, so set-up gets that credit only for a while.
        early = now < max(_SETUP_SECONDS, 3 * self._attempt.spec.hang_timeout)
        for rank, pids in below.items():
            if beats[rank].compiler_busy or (early and beats[rank].phase == "setup"):
                busy += [beats[rank].pid, *pids]
        cpu_seconds = processes.cpu_seconds(set(busy))
        moved = {pid: processes.bytes_moved(pid) for r in below for pid in (beats[r].pid, *below[r])}
        if (
            marks != self._marks
            or abs(cpu_seconds - self._cpu_seconds) > _BUSY_SHARE_OF_A_CORE * (now - self._looked)
            or sum(size - self._moved.get(pid, 0) for pid, size in moved.items()) > _BYTES_OF_A_SAVE
        ):
            self._progressed = now
        self._marks, self._cpu_seconds, self._moved, self._looked = marks, cpu_seconds, moved, now
        return now - self._progressed

    def _log_size(self, rank: int) -> int:
        with contextlib.suppress(OSError):
            return self._attempt.rank_file(rank, "log").stat().st_size
        return 0
