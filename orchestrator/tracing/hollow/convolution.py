"""A convolution's operands, as the rules for both devices see them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from orchestrator.tracing.hollow.shapes import is_channels_last


@dataclass(frozen=True)
class Convolution:
    input: Tensor
    weight: Tensor
    output: Tensor
    """The result, or in backward its gradient."""
    settings: tuple[Any, ...]
    """Stride, padding, dilation, transposed, output padding and groups."""

    @classmethod
    def forward(
        cls, result: Tensor, source: Tensor, weight: Tensor, _bias: Any, *settings: Any
    ) -> Convolution:
        return cls(source, weight, result, settings)

    @classmethod
    def backward(
        cls, gradient: Tensor, source: Tensor, weight: Tensor, _bias: Any, *rest: Any
    ) -> Convolution:
        return cls(source, weight, gradient, rest[:-1])

    @property
    def transposed(self) -> bool:
        return self.settings[3]

    @property
    def groups(self) -> int:
        return self.settings[5]

    @property
    def is_strided(self) -> bool:
        return max(self.settings[0]) > 1 and not self.transposed

    @property
    def is_dilated(self) -> bool:
        return max(self.settings[2]) > 1 and self.window > 1

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.input.shape[1]

    @property
    def is_first_layer(self) -> bool:
        """Libraries have kernels of their own for the few channels of an image."""
        return self.input.shape[1] <= 3 and self.groups == 1

    @property
    def is_channels_last(self) -> bool:
        return is_channels_last(self.input) or is_channels_last(self.weight)

    @property
    def window(self) -> int:
        return math.prod(self.weight.shape[2:])

    @property
    def copies(self) -> int:
        """Bytes of the operands that must first be made dense in the layout that the kernel uses."""
        operands = [self.input, self.weight, self.output]
        if self.is_channels_last:
            operands = [tensor.movedim(1, -1) for tensor in operands]
        return sum(tensor.nbytes for tensor in operands if not tensor.is_contiguous())

    @property
    def unfolded(self) -> int:
        """Bytes of one group's input as a matrix with a row for each window."""
        if self.window == 1 and not self.is_strided:
            return 0
        windows = self.output.numel() // self.output.shape[1]
        return windows * self.weight.shape[1] * self.window * self.input.itemsize
