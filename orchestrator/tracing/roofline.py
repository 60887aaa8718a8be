"""The seconds that one kernel takes on a card, and that its launch takes on the host.

A kernel is bound by its arithmetic or by its memory traffic, each at a share of the card's peak. The shares are
for kinds of kernel, and were set against step times on an H100.
"""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass

from orchestrator.spec import Spec
from orchestrator.tracing.card.properties import Card
from orchestrator.tracing.operators import Kernel, Operand

SEGMENT_SECONDS = 250e-6
"""What a recomputed segment costs the host, besides its launches."""
_LAUNCH_SECONDS, _VIEW_SECONDS, _LIBRARY_SECONDS, _SECONDS_PER_TENSOR = 14e-6, 3e-6, 50e-6, 0.4e-6
_SHORTEST_KERNEL = 2.5e-6

# The shares of peak arithmetic, on tensor cores and without them.
_ARITHMETIC = {
    "product": (0.70, 0.80),
    "unaligned product": (0.16, 0.75),
    "convolution": (0.48, 0.78),
    "depthwise convolution": (0.026, 0.026),
    "depthwise convolution, channels last": (0.075, 0.075),
    "attention": (0.55, 0.53),
}
# The shares of peak bandwidth.
_TRAFFIC = {
    "dense": 0.88,
    "strided": 0.28,
    "reduction": 0.88,
    "batch norm": 0.32,
    "batch norm, backward": 0.15,
    "batch norm, channels last": 0.33,
    "pooling": 0.25,
    "convolution": 0.58,
    "depthwise convolution": 0.24,
}
_CHANNELS_PER_MULTIPROCESSOR, _IDLE_WAVES = 1.8, 0.7
_TILE = 128 * 128
_TRANSPOSING_PASSES = 2
_CAUSAL_SHARE = 0.6
_REDUCES = re.compile(r"norm|softmax|^(sum|mean|var|amax|max|min|argm|cumsum|sort|topk)")
_GATHERS = re.compile(r"^(embedding|index|index_select|gather|nll_loss_forward)$")
_OVERWRITES = re.compile(r"^(copy_|fill_|zero_)$|^new_|_like$|^empty|^resize")
_ALLOCATES = re.compile(r"^(new_)?empty|^resize")


@dataclass(frozen=True)
class Roofline:
    card: Card
    tf32_products: bool = False
    tf32_convolutions: bool = False

    @classmethod
    def of(cls, spec: Spec) -> Roofline:
        return cls(Card.of(spec.gpu), spec.precision.tf32, spec.precision.tf32)

    @functools.lru_cache(maxsize=2**16)  # noqa: B019  # there are few rooflines, and they are small
    def seconds(self, kernel: Kernel) -> float:
        if not is_launched(kernel):
            return 0.0
        if any(each.on_host and each.shape for each in (*kernel.inputs, *kernel.outputs)):
            return max(each.bytes for each in (*kernel.inputs, *kernel.outputs)) / self.card.host_bandwidth
        kind, moved = traffic(kernel)
        by_traffic = moved / (self.card.memory_bandwidth * _TRAFFIC[kind])
        if kind in (
            "batch norm",
            "batch norm, backward",
        ):  # one block of threads works on each channel, which leaves a wide card idle
            by_traffic *= max(
                1.0, _CHANNELS_PER_MULTIPROCESSOR * self.card.multiprocessors / kernel.inputs[0].shape[1]
            )
        if not kernel.flops:
            return _SHORTEST_KERNEL + by_traffic
        kind, has_tensor_cores, peak = self.arithmetic(kernel)
        by_arithmetic = (
            kernel.flops
            * (_CAUSAL_SHARE if kernel.is_causal else 1)
            / (peak * _ARITHMETIC[kind][not has_tensor_cores])
        )
        # The last wave of tiles leaves some multiprocessors idle, which counts for more in a small kernel.
        tiles = 1 + max(math.prod(each.shape) for each in (kernel.inputs[0], *kernel.outputs)) / _TILE
        by_arithmetic *= 1 + _IDLE_WAVES * self.card.multiprocessors / tiles
        transposing = 0.0
        if kind == "convolution" and has_tensor_cores and _needs_transposing(kernel):
            transposing = _TRANSPOSING_PASSES * moved / (self.card.memory_bandwidth * _TRAFFIC["convolution"])
        return _SHORTEST_KERNEL + math.hypot(by_arithmetic, by_traffic) + transposing

    def arithmetic(self, kernel: Kernel) -> tuple[str, bool, float]:
        """The kind of its work, whether tensor cores do it, and the card's FLOPs a second for it."""
        itemsize = kernel.inputs[-1 if "mm" in kernel.name else 0].itemsize
        if "convolution" in kernel.name:
            layout = ", channels last" * any(map(_is_channels_last, kernel.inputs[:2]))
            kind = f"depthwise convolution{layout}" if _is_depthwise(kernel) else "convolution"
        elif "attention" in kernel.name:
            kind = "attention"
        else:
            is_aligned = all(max(each.stride[-2:]) * each.itemsize % 16 == 0 for each in _matrices(kernel))
            kind = "product" if is_aligned else "unaligned product"
        tf32 = {"convolution": self.tf32_convolutions, "attention": False}.get(kind, self.tf32_products)
        if kind.startswith("depthwise") or not self.card.has_tensor_cores(min(max(itemsize, 2), 8), tf32):
            return kind, False, self.card.fp32_tflops * 1e12
        return kind, True, self.card.fp16_tflops * 1e12 * 2 / itemsize


def launch_seconds(kernel: Kernel) -> float:
    """Python's and autograd's share is included."""
    if not is_launched(kernel):
        return _VIEW_SECONDS
    in_library = kernel.flops or "batch_norm" in kernel.name
    return (_LIBRARY_SECONDS if in_library else _LAUNCH_SECONDS) + _SECONDS_PER_TENSOR * len(kernel.inputs)


def is_launched(kernel: Kernel) -> bool:
    return bool(kernel.inputs or kernel.outputs) and not _ALLOCATES.match(kernel.name)


def traffic(kernel: Kernel) -> tuple[str, int]:
    """The kind of its reading and writing, and the bytes."""
    name, written = kernel.name, sum(each.bytes for each in kernel.outputs)
    if _GATHERS.match(name):
        return "strided", 2 * written
    moved = kernel.bytes - (kernel.inputs[0].bytes if _OVERWRITES.search(name) and kernel.inputs else 0)
    if "convolution" in name:
        return "depthwise convolution" if _is_depthwise(kernel) else "convolution", moved
    if "batch_norm" in name:
        variant = (
            ", channels last" if _is_channels_last(kernel.inputs[0]) else ", backward" * ("backward" in name)
        )
        return f"batch norm{variant}", moved
    if "pool" in name or "upsample" in name:
        return "pooling", moved
    if name.startswith(("_foreach", "_fused")) and not written:  # it writes about one of its lists
        return "dense", moved * 3 // 2
    if _REDUCES.search(name):
        return "reduction", moved
    large = [each for each in (*kernel.inputs, *kernel.outputs) if math.prod(each.shape) > 1]
    is_dense = kernel.flops or name == "triton" or len({(each.shape, each.stride) for each in large}) <= 1
    return "dense" if is_dense or name.startswith("_foreach") else "strided", moved


def _matrices(kernel: Kernel) -> list[Operand]:
    return [each for each in (*kernel.inputs, *kernel.outputs) if len(each.shape) > 1]


def _weight(kernel: Kernel) -> Operand:
    return kernel.inputs[2 if kernel.name.endswith("backward") else 1]


def _is_depthwise(kernel: Kernel) -> bool:
    return _weight(kernel).shape[1] == 1 < kernel.inputs[0].shape[1]


def _is_channels_last(operand: Operand) -> bool:
    return len(operand.shape) == 2 or (len(operand.shape) > 2 and operand.stride[1] == 1 < operand.shape[1])


def _needs_transposing(kernel: Kernel) -> bool:
    """Tensor cores read channels last. A 1x1 convolution is a matrix product as it lies."""
    return not any(map(_is_channels_last, kernel.inputs[:2])) and math.prod(_weight(kernel).shape[2:]) > 1
