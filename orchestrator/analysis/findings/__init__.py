"""What is worth a user's attention in a run's memory, in plain words. A healthy run has nothing."""

from __future__ import annotations

import dataclasses
import statistics
from typing import NamedTuple

from orchestrator import schema
from orchestrator.analysis.attribution import against, attribution_of, recorded
from orchestrator.analysis.findings.growth import growth, host_growth
from orchestrator.analysis.findings.retained import retained
from orchestrator.record.digest import AttemptRecords, RankRecords
from orchestrator.record.result import STEP_PHASES, Finding, RankResult, Result
from orchestrator.units import MIB, format_bytes

_LEAST_SHARE = 0.10
_LEAST_BYTES = MIB
_SETTLED_POINTS = 3
_REASONS_QUOTED = 2


def examine(result: Result, records: AttemptRecords) -> Result:
    """The result with the findings and attribution that need no baseline."""
    leak = growth(result, records)
    imbalance = _imbalance(result, records)
    if leak and imbalance and leak.rank == imbalance.rank:
        imbalance = None
    found = (
        leak,
        host_growth(records, leak),
        _cold_peak(result, records),
        imbalance,
        _graph_breaks(records),
        _near_miss(result, records),
    )
    died = result.failure.rank if result.failure else None
    detail = recorded(records, died) or recorded(records, result.worst_rank)
    if detail and not result.failure:  # the rank caught that exception, or it was a script's clean exit
        detail = dataclasses.replace(detail, failure=None)
    return dataclasses.replace(result, findings=tuple(filter(None, found)), attribution=schema.dump(detail))


def examine_against(result: Result, baseline: Result | None) -> Result:
    """The result with what only a baseline shows, in place of what an earlier baseline showed."""
    findings = [each for each in result.findings if each.kind != "retained"]
    if detail := attribution_of(result):
        detail = against(detail, attribution_of(baseline) if baseline else None)
    if baseline:
        findings += retained(result, baseline, detail)
    return dataclasses.replace(result, findings=tuple(findings), attribution=schema.dump(detail))


class _SteadyPeaks(NamedTuple):
    median: float
    middle_spread: float
    whole_spread: int


def _steady_peaks(result: Result, rank: RankRecords | None) -> _SteadyPeaks | None:
    """None while it is too early to tell how much they vary."""
    peaks = sorted(p.peak_bytes for p in rank.series.points if p.steps and not p.cold) if rank else []
    if len(peaks) < (1 if result.is_final else _SETTLED_POINTS):
        return None
    quarter = len(peaks) // 4
    return _SteadyPeaks(statistics.median(peaks), peaks[-1 - quarter] - peaks[quarter], peaks[-1] - peaks[0])


def _is_notable(excess: float, usual: float) -> bool:
    return excess >= max(_LEAST_SHARE * usual, _LEAST_BYTES)


def _cold_peak(result: Result, records: AttemptRecords) -> Finding | None:
    cold, steady = result.cold_peak_bytes, result.steady_peak_bytes
    if not cold or not steady or not _is_notable(excess := cold - steady, steady):
        return None
    worst = max(result.ranks, key=lambda rank: rank.cold_peak_bytes or 0)
    peaks = _steady_peaks(result, records.ranks.get(worst.rank))
    # Batches that vary may be largest at the start, and an evaluation is cold only because it compiles.
    if not peaks or excess <= peaks.whole_spread or worst.peak_phase in ("eval", "checkpoint"):
        return None
    point = max(records.ranks[worst.rank].series.points, key=lambda point: (point.cold, point.peak_bytes))
    # Gradients move into their buckets only after the first step, and they are half of what set-up holds.
    moves = records.attempt.spec.parallel.gradient_as_bucket_view and "setup" in worst.phases
    if moves and not _is_notable(excess - worst.phases["setup"].end_bytes / 2, steady):
        return None
    when = f"{worst.peak_phase} of step {point.step}" if point.steps else "setup"
    text = (
        f"The start needs {format_bytes(excess)} more than a steady step: {format_bytes(cold)} in {when} on rank "
        f"{worst.rank}, against {format_bytes(steady)} later. The start decides whether the job fits."
    )
    if point.steps and records.called_compile:
        text += " Compiling and autotuning hold extra copies; a warm compile cache may avoid them."
    return Finding("cold_peak", text, worst.rank, worst.peak_phase, excess)


def _imbalance(result: Result, records: AttemptRecords) -> Finding | None:
    shards_state = records.attempt.spec.parallel.name == "zero"
    loads = [(*load, rank.rank) for rank in result.ranks if (load := _load(rank, shards_state))]
    if len(loads) < 2:
        return None
    usual, _, typical = sorted(loads)[(len(loads) - 1) // 2]
    most, phase, worst = max(loads, key=lambda load: load[0])
    if not _is_notable(most - usual, usual):
        return None
    # It has to be so step after step. One long batch, or one buffer freed late, is chance.
    heavy, light = (_steady_peaks(result, records.ranks.get(rank)) for rank in (worst, typical))
    if not heavy or not light:
        return None
    gap = heavy.median - light.median
    if not _is_notable(2 * gap, light.median) or gap <= heavy.middle_spread + light.middle_spread:
        return None
    count = sum(_is_notable(load - usual, usual) for load, _, _ in loads)
    others = f", and {count - 1} more stand out too" if count > 1 else ""
    text = (
        f"Rank {worst} peaks {format_bytes(most - usual)} ({most / usual - 1:.0%}) above a typical rank, in {phase}"
        f"{others}. The fullest rank limits the batch; look for work or tensors that only it has."
    )
    return Finding("imbalance", text, worst, phase, most - usual)


def _load(rank: RankResult, shards_state: bool) -> tuple[int, str] | None:
    """A rank's peak over steady steps, and its phase."""
    peaks = {name: phase.peak_bytes for name, phase in rank.phases.items() if name in STEP_PHASES}
    if shards_state and {"setup", "data"} <= rank.phases.keys():
        # ZeRO deals out whole tensors, so its state and its update are never even.
        state = max(rank.phases["data"].end_bytes - rank.phases["setup"].end_bytes, 0)
        peaks = {name: peak - state for name, peak in peaks.items() if name not in ("optimizer", "data")}
    phase = max(peaks, key=peaks.__getitem__, default=None)
    return (peaks[phase], phase) if phase and peaks[phase] > 0 else None


def _graph_breaks(records: AttemptRecords) -> Finding | None:
    counts = [(rank.field("compile", "graph_breaks", int) or 0, rank) for rank in records.ranks.values()]
    count, rank = max(counts, key=lambda pair: pair[0], default=(0, None))
    if not count or rank is None:
        return None
    reasons = [str(reason) for reason in rank.field("compile", "break_reasons", list) or []]
    why = f" ({'; '.join(reasons[:_REASONS_QUOTED])})" if reasons else ""
    text = (
        f"torch.compile met {count} graph break{'s' * (count != 1)}{why}. Tensors that cross a break cannot be "
        "fused away or recomputed; TORCH_LOGS=graph_breaks shows the lines."
    )
    return Finding("graph_breaks", text, rank.rank, where=reasons[0] if reasons else None)


def _near_miss(result: Result, records: AttemptRecords) -> Finding | None:
    retried = [rank for rank in records.ranks.values() if rank.retries]
    if not retried or result.status == "oom":  # every real OOM follows a retry
        return None
    worst = max(retried, key=lambda rank: rank.retries or 0)
    others = f" and {len(retried) - 1} more" if len(retried) > 1 else ""
    text = (
        f"On rank {worst.rank}{others} the allocator found no room {worst.retries} time{'s' * (worst.retries != 1)}, "
        f"and went on only by emptying its cache, with up to {format_bytes(worst.reserved_peak)} reserved. "
        "That stalls the device, and a little more would run out."
    )
    if not records.attempt.spec.memory.expandable_segments:
        text += " Try memory.expandable_segments=true."
    return Finding("near_miss", text, worst.rank, worst.peak_phase, worst.reserved_peak)
