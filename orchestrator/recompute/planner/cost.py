"""What it costs to run an operator again. `recompute.cost` names a function to use in place of `default_cost`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from orchestrator.errors import InputError
from orchestrator.tracing.operators import Kernel
from orchestrator.tracing.roofline import SEGMENT_SECONDS, Roofline, launch_seconds

_MOST_EXTRA_TIME = 0.3


@dataclass(frozen=True)
class Operation:
    name: str
    """The ATen operator, such as `convolution`, `addmm` or `gelu`."""
    module: str
    """The innermost module that runs it, such as `layer1.0.conv1`."""
    flops: int
    """As torch counts them: 0 for all but convolutions, matrix products and attention."""
    bytes: int
    """The size of its inputs and outputs."""


CostFunction = Callable[[Operation], float]


def default_cost(operation: Operation) -> float:
    """FLOPs, with a small charge for memory traffic so that no operator is free."""
    return operation.flops + operation.bytes


class Costs:
    """Prices a replay by a cost function, which is for the user to choose."""

    segment = 0.0
    """The cost of a segment itself."""

    def __init__(self, function: CostFunction = default_cost) -> None:
        self._function = function

    def of(self, kernel: Kernel, module: str) -> float:
        return _checked(self._function, Operation(kernel.name, module, kernel.flops, kernel.bytes))

    def most_for(self, step: Sequence[Kernel]) -> float:
        """A bound on the cost of the lowest peak, besides that of one more forward pass."""
        return math.inf


class Seconds(Costs):
    """Prices it in seconds: the card's for each kernel, and the host's for each launch and each segment."""

    segment = SEGMENT_SECONDS

    def __init__(self, roofline: Roofline) -> None:
        self._roofline = roofline

    def of(self, kernel: Kernel, module: str) -> float:
        return self._roofline.seconds(kernel) + launch_seconds(kernel)

    def most_for(self, step: Sequence[Kernel]) -> float:
        return _MOST_EXTRA_TIME * sum(self.of(kernel, "") for kernel in step)


def _checked(cost: CostFunction, operation: Operation) -> float:
    name = f"the cost function {getattr(cost, '__name__', cost)}"
    try:
        value = cost(operation)
    except Exception as error:
        raise InputError(f"{name} failed on {operation}: {type(error).__name__}: {error}") from None
    if not hasattr(value, "__float__") or math.isnan(value) or value < 0:
        raise InputError(
            f"{name} returned {value!r} for {operation}; return a number from 0 up, or math.inf to forbid it"
        )
    return float(value)
