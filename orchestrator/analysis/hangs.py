"""Which rank a job was waiting for: one that hung, or one that left early."""

from __future__ import annotations

import collections
import itertools
import math
import signal

from orchestrator import peers
from orchestrator.record.digest import AttemptRecords, RankRecords
from orchestrator.record.event_types import Error, Unfinished
from orchestrator.record.result import Failure


def judge_hang(records: AttemptRecords, message: str) -> Failure:
    """Name the rank that is furthest behind: the others are waiting for it."""
    attempt = records.attempt
    missing = sorted(set(range(attempt.spec.world_size)) - records.ranks.keys())
    waiting = [rank for rank in records.ranks.values() if rank.is_exiting or not _left_unasked(records, rank)]
    if missing or not waiting:
        return Failure(
            "hang",
            message + (f"; rank {missing[0]} never started" if missing else ""),
            next(iter(missing), None),
        )
    words = {rank.rank: error_text(records, rank) for rank in records.ranks.values()}
    gave_up = [rank for rank in records.ranks.values() if peers.timed_out(words[rank.rank])]
    for rank in gave_up or waiting:
        if leaver := early_leaver(records, rank, is_certain=bool(gave_up)):
            return leaver
    stacks = {rank.rank: _innermost_frames(records, rank.rank) for rank in waiting}
    alike = collections.Counter(map(tuple, stacks.values()))

    def lead(rank: RankRecords) -> tuple[object, ...]:
        # At the same boundary: one that could not answer, then one outside torch, then the odd one out.
        frames = stacks[rank.rank]
        inside_torch = all("/torch/" in frame or "/threading.py" in frame for frame in frames)
        return (
            # A rank that died in a collective had come to it, however far another's host had run ahead.
            rank in gave_up or peers.lost_peer_in_a_collective(words[rank.rank]),
            rank.steps_done,
            rank.beat.marks if rank.beat else 0,
            bool(frames),
            inside_torch,
            alike[tuple(frames)],
        )

    files = tuple(f"{attempt.dir.name}/rank{rank}.stack" for rank, frames in stacks.items() if frames)
    last = min(waiting, key=lead)
    if last in gave_up:
        why = "as did the others, so they called different collectives or cannot reach each other"
    elif gave_up:
        why = "waiting for this one"
    else:
        why = (
            "and this one's threads or exit handlers never ended"
            if last.is_exiting
            else "and this one is furthest behind"
        )
    return Failure("hang", f"{message}, {why}", last.rank, stacks=files)


def early_leaver(records: AttemptRecords, waiting: RankRecords, is_certain: bool) -> Failure | None:
    """A rank that ended its script while this one needed it. `is_certain` says that it was in a collective."""
    left = [rank for rank in records.ranks.values() if _left_unasked(records, rank)]
    if not left or waiting in left or not records.attempt.spec.job.is_main_program:
        return None
    first = min(left, key=lambda rank: (rank.steps_done, rank.exit.time or math.inf))
    in_a_step = bool(waiting.beat and waiting.beat.phase in ("forward", "loss", "backward", "optimizer"))
    if not (is_certain or first.steps_done < waiting.steps_done + in_a_step):
        return None
    return Failure(
        "early_exit",
        f"it ended its script after {first.steps_done} step(s), while rank {waiting.rank} still waited for it",
        first.rank,
        advice="Have all ranks take the same steps and leave together; look for data that runs out on one.",
    )


def _left_unasked(records: AttemptRecords, rank: RankRecords) -> bool:
    """A script may also return because we sent it SIGTERM. Its last record is written as it returns."""
    stopped_at = (records.attempt.read("stop") or {}).get("time") or math.inf
    is_early = rank.events.latest(Unfinished).time < stopped_at
    return (rank.state == "done" or rank.is_exiting) and (is_early or not rank.exit.was_asked)


def error_text(records: AttemptRecords, rank: RankRecords) -> str:
    """Its error's message. NCCL's watchdog aborts a rank from another thread, and only the log says why."""
    if rank.events.has(Error):
        return rank.events.latest(Error).message
    aborted = rank.exit.code == -signal.SIGABRT
    return records.tail(f"rank{rank.rank}.log", 2**16) if aborted else ""


def _innermost_frames(records: AttemptRecords, rank: int) -> list[str]:
    """The innermost frame of each of a rank's threads."""
    lines = records.tail(f"rank{rank}.stack", 2**20).splitlines()
    return [line.strip() for header, line in itertools.pairwise(lines) if "hread 0x" in header]
