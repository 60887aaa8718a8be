"""The largest batch, from a few traces: between two of them, each allocation is linear in the batch."""

from __future__ import annotations

from collections.abc import Callable

from orchestrator.tracing.trace import Trace

LARGEST = 2**24
"""A search stops here: memory then hardly depends on the batch."""


def largest_size(
    first: int,
    trace: Trace,
    trace_at: Callable[[int], Trace],
    runs: Callable[[Trace], bool],
    most_traces: int,
) -> tuple[int, Callable[[int], Trace]]:
    """A size that `runs` while the next does not, or 0, and the traces near it. `trace` is that of `first`."""
    traces = {first: trace}
    low, high = (first, LARGEST + 1) if runs(trace) else (0, first)
    while True:
        model = _model(traces)
        guess = _boundary(lambda size: runs(model(size)), low, high)  # noqa: B023
        size = guess if guess > low else low + 1
        if size == high or len(traces) == most_traces or (len(traces) > 1 and guess == LARGEST):
            return guess, model
        expected, traces[size] = model(size), trace_at(size)
        if traces[size].sizes == expected.sizes and len(traces) > 2:
            return guess, model
        low, high = (size, high) if runs(traces[size]) else (low, size)


def _model(traces: dict[int, Trace]) -> Callable[[int], Trace]:
    """Traces at any size, from the latest and the one before it that has the same events."""
    *earlier, (size, latest) = traces.items()
    for other_size, other in reversed(earlier):
        if other.events == latest.events:
            return lambda wanted: latest.towards(other, (wanted - size) / (other_size - size))
    return lambda wanted: latest.stretched(wanted / size)


def _boundary(runs: Callable[[int], bool], low: int, high: int) -> int:
    """Bisect between `low`, which runs, and `high`, which does not, without trying sizes far too large."""
    while high - low > 1:
        middle = min((low + high) // 2, 4 * low or high // 2)
        low, high = (middle, high) if runs(middle) else (low, middle)
    return low
