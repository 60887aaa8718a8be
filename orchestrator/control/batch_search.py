"""Which batch to try next. Memory is taken as linear in the batch until trials say otherwise."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

_BLIND_GROWTH = 4
_NEAR, _MOST_FRAGMENTS = 0.03, 1.5
_SCALAR_BYTES = 64


@dataclass
class BatchSearch:
    """Sizes are examples in one rank's micro-batch. The answer is `low`, once `next_size` is None."""

    first: int
    most: int
    predicted: int | None = None
    predicted_slope: int | None = None
    capacity: int | None = None
    predicted_peak: int | None = None
    """At the size `first`."""
    has_fragments: bool = False
    """Then a run dies before its peak reaches the capacity. Only the prediction knows by how much."""
    _peaks: dict[int, Mapping[str, int]] = field(default_factory=dict)
    _failed: list[int] = field(default_factory=list)
    _surprises: int = 0
    _whole: int | None = None

    @property
    def low(self) -> int:
        """The largest size that ran."""
        return max(self._peaks, default=0)

    @property
    def high(self) -> int:
        """The smallest size that ran out, or that may not be tried."""
        return min(self._failed, default=self.most + 1)

    def ran(self, size: int, peaks: Mapping[str, int], capacity: int | None) -> None:
        """`peaks` are by phase: each is linear over a wider range than their maximum is."""
        expected = self._estimate() if len(self._peaks) > 1 else None
        self._surprises += expected is not None and size > expected
        self._peaks[size], self._whole = peaks, capacity
        self.capacity = min(filter(None, (self.capacity, capacity)), default=None)

    def ran_out(self, size: int, wanted: int | None) -> None:
        """`wanted` is what it would have held. Fragments can put that below the capacity."""
        self._failed.append(size)
        if wanted and wanted > max(
            (peak for peaks in self._peaks.values() for peak in peaks.values()), default=0
        ):
            self.capacity = min(self.capacity or wanted, wanted - 1)

    def next_size(self) -> int | None:
        low, high = self.low, self.high
        if high - low == 1:
            return None
        if not low:
            return max(1, high // _BLIND_GROWTH) if self._failed else min(self.first, self.most)
        if near := self._near_prediction():
            return near
        estimate = self._estimate()
        # Each size that runs against the estimate doubles the next stride.
        size = low * _BLIND_GROWTH if estimate is None else max(estimate, low + 2**self._surprises)
        if size < high:
            return size
        return (low + high) // 2 if self._failed else self.most

    def _near_prediction(self) -> int | None:
        """Unless the first peak belies the prediction: that size, then ever longer strides from it."""
        predicted, low, high = self.predicted, self.low, self.high
        if not (self.has_fragments and predicted and self.predicted_slope and self._whole):
            return None
        first = min(self._peaks)
        reach = first + (self._whole - max(self._peaks[first].values())) / self.predicted_slope
        if not predicted * (1 - _NEAR) <= reach <= predicted * _MOST_FRAGMENTS or predicted > self.most:
            return None
        stride = max(1, round(predicted * _NEAR))
        if low < predicted < high:
            return predicted
        if not self._failed:
            return min(self.most, low + (1 if low == predicted else max(stride - 1, 2 * (low - predicted))))
        if high <= predicted and (size := high - max(stride, predicted - high)) > low:
            return size
        return (low + high) // 2

    def _estimate(self) -> int | None:
        """The largest size that the peaks so far put within the capacity."""
        size, peaks = self.low, self._peaks[self.low]
        if not self.capacity or not any(peaks.values()):
            return None
        if len(self._peaks) > 1:
            before = sorted(self._peaks)[-2]
            rises = {name: peak - self._peaks[before].get(name, peak) for name, peak in peaks.items()}
            reach = [
                (self.capacity - peaks[name]) * (size - before) // rise
                for name, rise in rises.items()
                if rise > 0
            ]
            return size + min(reach) if reach else None
        peak = max(peaks.values())
        # A wrong line often passes near one point, and a predicted size that then dies is a trial lost.
        is_exact = self.predicted_peak is not None and abs(peak - self.predicted_peak) <= _SCALAR_BYTES
        if is_exact and self.predicted and self.predicted_slope and self.predicted < self.high:
            by_prediction = size + (self.capacity - peak) // self.predicted_slope
            if abs(by_prediction - self.predicted) <= 1:
                return self.predicted
        # As if nothing were constant: that errs low, so it gives a second peak to draw a line through.
        return size * self.capacity // peak
