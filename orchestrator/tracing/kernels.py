"""From an operator's arguments, with an `Operand` for each tensor, to its `Kernel`."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import flop_counter

from orchestrator.tracing.operators import Kernel, Operand

_RANDOM = re.compile(r"dropout(?!_backward)|bernoulli|^rand|^normal|^uniform|^exponential")
_ATTENTION = re.compile(r"_scaled_dot_product_\w*attention(_for_cpu)?(_backward)?")


def describe(name: str, arguments: Sequence[Any], results: Sequence[Any]) -> Kernel:
    """`arguments` are all that the operator's schema lists, in order."""
    inputs, outputs = tuple(leaves(arguments, Operand, [])), tuple(leaves(results, Operand, []))
    return Kernel(
        name, inputs, outputs, _flops(name, arguments, inputs, outputs), _batch_effect(name, arguments)
    )


def leaves(value: Any, cls: type[Any], found: list[Any]) -> list[Any]:
    """Add every `cls` in nested lists and tuples to `found`. Several times faster than a pytree."""
    if isinstance(value, cls):
        found.append(value)
    elif isinstance(value, list | tuple):
        for item in value:
            leaves(item, cls, found)
    return found


def _flops(name: str, arguments: Sequence[Any], inputs: Sequence[Operand], outputs: Sequence[Operand]) -> int:
    # Our own formula: torch's refuses grouped-query attention before 2.12, and lacks the CPU's kernel.
    if match := _ATTENTION.fullmatch(name):
        query, key, value = (operand.shape for operand in inputs[bool(match[2]) :][:3])
        widths = 3 * query[-1] + 2 * value[-1] if match[2] else query[-1] + value[-1]
        return 2 * math.prod(query[:-1]) * key[-2] * widths
    if name == "_grouped_mm":
        return 2 * math.prod(inputs[0].shape) * inputs[1].shape[-1]
    if formula := flop_counter.flop_registry.get(getattr(torch.ops.aten, name, None)):
        shapes = [torch.Size(each.shape) if isinstance(each, Operand) else each for each in arguments]
        made = [torch.Size(each.shape) for each in outputs]
        if name == "convolution_backward":  # it has the shapes of the first two inputs, where it makes them
            made = shapes[1:3]
        with contextlib.suppress(
            TypeError, AttributeError
        ):  # a formula that needs values, for ragged batches
            return int(formula(*shapes, out_val=made[0] if len(made) == 1 else made))
    return 0


def _batch_effect(name: str, arguments: Sequence[Any]) -> str | None:
    if name in ("native_batch_norm", "cudnn_batch_norm"):
        return "BatchNorm" if arguments[5] else None
    if _ATTENTION.fullmatch(name):  # its first number is the rate of dropout
        return "dropout" if next((each for each in arguments if isinstance(each, float)), 0) else None
    return "dropout" if _RANDOM.search(name) else None
