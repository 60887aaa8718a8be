"""The search for overrides that make a run fit. Each is verified by a prediction of its own."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Iterable, Iterator

from orchestrator.errors import InputError
from orchestrator.kinds import Kind
from orchestrator.predict import remedies
from orchestrator.predict.candidates import Candidate, Candidates
from orchestrator.predict.plan import Fix
from orchestrator.predict.remedies import Remedy
from orchestrator.spec import Spec
from orchestrator.units import MIB

_MOST_SLICINGS_TRIED = 4
_MOST_PRECISION_GAIN = 3
_COARSE_BUDGETS = 256 * MIB


def find_fixes(candidates: Candidates, original: Candidate) -> list[Fix]:
    """Fastest first. Among equals, those that keep the numbers, and then those that disturb least."""
    spec, search = original.spec, _Search(candidates, original)
    chunked = [remedy for remedy in remedies.chunked_loss(spec) if search.helps(remedy)]
    combinations = [sum(chunked, remedy) for remedy in remedies.combinations(spec)]
    search.first_that_fits(chunked)
    if search.state_matters:
        for remedy in (*remedies.settings(spec), *remedies.sharding(spec)):
            search.attempt(remedy)
    search.first_that_fits(search.smaller_batches(exact=True))
    if search.state_matters and not search.has_exact_fix:
        search.first_that_fits(combinations)
    for remedy in remedies.recomputation(spec):
        search.attempt(remedy)
    for pile in combinations:
        for more in (search.smaller_batches(exact=True), remedies.recomputation(spec)):
            if search.state_matters and not search.has_exact_fix:
                search.first_that_fits(pile + remedy for remedy in more)
    for remedy in remedies.offloads(spec):
        if search.may_offload(remedy):
            search.attempt(remedy)
    if not search.has_exact_fix:
        search.first_that_fits(_last_resorts(spec, combinations[-1], search.smaller_batches(exact=True)[-1:]))
    search.first_that_fits(search.smaller_batches(exact=False))
    search.first_that_fits(remedies.precisions(spec))
    if not spec.compile.is_eager:
        search.attempt(remedies.EAGER)
    if not search.fixes:
        search.first_that_fits(combinations[-1] + remedy for remedy in search.smaller_batches(exact=False))
    # A tight fit is worth listing only where nothing of its sort has room to spare.
    roomy = {fix.changes_numbers for fix in search.fixes if fix.verdict == "fits"}
    fixes = [fix for fix in search.fixes if fix.verdict == "fits" or fix.changes_numbers not in roomy]
    return sorted(
        fixes, key=lambda fix: (fix.extra_time_ratio, fix.changes_numbers, "parallel=fsdp" in fix.overrides)
    )


def _last_resorts(spec: Spec, base: Remedy, slicing: list[Remedy]) -> Iterator[Remedy]:
    """All else that keeps the numbers, and with it another layout or an offload."""
    base = sum(slicing, base)
    sliced = spec.changed(base.changes)
    others = [base + remedy for remedy in (*remedies.layouts(sliced), *remedies.offloads(sliced))]
    yield from others
    if spec.mode == "train":
        yield from (remedy + remedies.within("auto") for remedy in others)


def script_fixes(candidates: Candidates, original: Candidate, largest_batch: int | None) -> list[Fix]:
    """Of a script, we can change only the allocator, and the batch if it takes that as an argument."""
    search = _Search(candidates, original)
    search.first_that_fits(remedies.allocator(original.spec))
    if largest_batch and largest_batch < original.spec.batch_size:
        search.attempt(remedies.smaller_batch(largest_batch))
    return search.fixes


class _Search:
    def __init__(self, candidates: Candidates, original: Candidate) -> None:
        self.fixes: list[Fix] = []
        self._candidates, self._original = candidates, original
        self.state_matters = _state_matters(original)
        """Whether some candidate so far would fit without its weights, their state and its fragments."""
        self._tried = [Remedy().settings]
        self._eager = candidates.run(original.spec.changed(remedies.EAGER.changes))

    @property
    def has_exact_fix(self) -> bool:
        return any(fix.verdict == "fits" and not fix.changes_numbers for fix in self.fixes)

    def first_that_fits(self, ordered: Iterable[Remedy]) -> None:
        any(map(self.attempt, ordered))

    def helps(self, remedy: Remedy) -> bool:
        """Whether it applies to this model, and raises no peak."""
        try:
            candidate = self._candidates.run(self._eager.spec.changed(remedy.changes))
        except InputError:
            return False
        return candidate.peak <= self._eager.peak

    def may_offload(self, remedy: Remedy) -> bool:
        """Whether there is enough of what it moves."""
        original = self._original
        kinds = (
            (Kind.ACTIVATIONS,)
            if remedy.settings["offload"] == "activations"
            else (Kind.OPTIMIZER, Kind.UPDATE)
        )
        at_peak = original.replay.kinds_at_peak()
        return original.peak - sum(at_peak[kind] for kind in kinds) < (original.memory.comfortable or 0)

    def attempt(self, remedy: Remedy) -> bool:
        """Whether it fits with room to spare."""
        if remedy.settings in self._tried:
            return False
        self._tried.append(remedy.settings)
        original, spec = self._original, self._original.spec.changed(remedy.changes)
        try:
            if self._is_hopeless(spec):
                return False
            if not spec.compile.is_eager and not self._is_worth_compiling(spec):
                return False
            candidate = self._candidates.run(spec)
            if spec.recompute.budget == "auto" and self._candidates.capacity and candidate.verdict != "oom":
                # `auto` would later mean the card or the limit, which is not the capacity at hand.
                size = (
                    f"{-(-candidate.peak // MIB)}MiB"
                    if candidate.peak > _COARSE_BUDGETS
                    else str(candidate.peak)
                )
                return self.attempt(dataclasses.replace(remedy + remedies.within(size), why=remedy.why))
        except InputError:
            return False
        self.state_matters |= not remedy.changes_numbers and _state_matters(candidate)
        is_better = (
            candidate.verdict != original.verdict or candidate.replay.reserved < original.replay.reserved
        )
        if is_better and (
            candidate.verdict == "fits" or (candidate.verdict, original.verdict) == ("tight", "oom")
        ):
            device_bytes, flops = (
                candidate.memory.device_bytes(candidate.replay),
                self._candidates.extra_flops_ratio(candidate),
            )
            needed = candidate.memory.needed_bytes(candidate.replay)
            time = candidate.seconds / original.seconds - 1 if original.seconds else 0.0
            assert candidate.verdict
            marks = remedy.changes_numbers, remedy.why, candidate.verdict
            self.fixes.append(
                Fix(remedy.overrides, remedy.changes, device_bytes, flops, *marks, needed, time)
            )
        return candidate.verdict == "fits"

    def smaller_batches(self, exact: bool) -> list[Remedy]:
        """Smaller evaluation batches where those are the trouble, else more and more slices of the batch."""
        spec, replay = self._original.spec, self._original.replay
        if replay.peak.span.phase == "eval" and spec.eval.batch_size:
            size = spec.eval.batch_size // spec.data_ranks
            return [
                remedies.evaluation((size >> halvings) * spec.data_ranks)
                for halvings in range(1, size.bit_length())
            ]
        effects = self._eager.replay.trace.batch_effects
        if spec.optimizer.name == "algoperf" or exact == bool(effects):
            return []
        counts = [count for count in remedies.divisors(spec.batch_per_rank) if count > spec.accumulate]
        judge = self._original.memory.judge

        def is_likely(count: int) -> bool:
            return judge(replay.trace.stretched(spec.accumulate / count))[0] != "oom"

        first = min(bisect.bisect_left(counts, True, key=is_likely), len(counts) - 1)
        return [remedies.accumulation(count, effects) for count in counts[first:][:_MOST_SLICINGS_TRIED]]

    def _is_hopeless(self, spec: Spec) -> bool:
        """Bounds that spare a trace, where a remedy is far from enough."""
        original, capacity = self._original, self._original.memory.capacity or 0
        trace = original.replay.trace
        if spec.precision != original.spec.precision:
            return original.replay.kinds_at_peak()[Kind.ACTIVATIONS] > _MOST_PRECISION_GAIN * capacity
        if spec.recompute == original.spec.recompute:
            return False
        # However much is recomputed, an activation has to exist beside its gradient.
        sizes = (
            size for size, kind in zip(trace.sizes, trace.kinds, strict=True) if kind is Kind.ACTIVATIONS
        )
        if not spec.eval.every and spec.compile.is_eager and 2 * max(sizes, default=0) > capacity:
            return True
        return (
            spec.recompute.name == "cheap"
            and (self._candidates.recomputation(spec).peak_bytes or 0) > capacity
        )

    def _is_worth_compiling(self, spec: Spec) -> bool:
        """Compiling is slow. One exact fix is enough, and a remedy must first save half the lack in eager mode."""
        if self.has_exact_fix:
            return False
        if spec.recompute.budget or spec.memory != self._original.spec.memory:
            return True
        lack = self._original.replay.reserved - (self._original.memory.comfortable or 0)
        return self._eager.peak - self._candidates.run(spec.changed(remedies.EAGER.changes)).peak > lack / 2


def _state_matters(candidate: Candidate) -> bool:
    at_peak = candidate.replay.kinds_at_peak()
    return at_peak[Kind.BATCH] + at_peak[Kind.ACTIVATIONS] < (candidate.memory.comfortable or 0)
