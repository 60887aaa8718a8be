"""Hollow tensors: ordinary CPU tensors whose storage has a size and no memory.

Autograd, autocast, DDP and Dynamo treat them as they do real ones, which is not so of meta and fake tensors.
They all point into one mapping that is never touched, because the tracer lets no kernel run on them.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import mmap
import sys
from collections.abc import Iterator, Sequence
from enum import IntEnum

import torch

from orchestrator.tracing.hollow import internals

_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_ALIGNMENT = 64
_DISTINCT_ADDRESSES = 2**20


class Contents(IntEnum):
    """How much is known of a tensor's values. An operation's result is as unknown as its inputs."""

    KNOWN = 0
    SAMPLED = 1
    """Real values, which another batch or another random draw would change."""
    UNKNOWN = 2


def contents(tensor: torch.Tensor) -> Contents:
    return getattr(tensor.untyped_storage(), "contents", Contents.KNOWN)


def mark(tensor: torch.Tensor, value: Contents) -> torch.Tensor:
    tensor.untyped_storage().contents = value  # type: ignore[attr-defined]
    return tensor


def storage(size: int) -> torch.UntypedStorage:
    # Distinct addresses, since libraries find tied weights by comparing them.
    hollow = internals.storage_at(next(_void()[1]), size)
    hollow.contents = Contents.UNKNOWN  # type: ignore[attr-defined]
    return hollow


def tensor(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Call this only where the tracer is off, as it is within its own handler."""
    elements = 1 + sum((n - 1) * step for n, step in zip(shape, stride, strict=True)) if all(shape) else 0
    return torch.empty(0, dtype=dtype, device="cpu").set_(
        storage(elements * dtype.itemsize), 0, shape, stride
    )


def address_range() -> tuple[int, int]:
    """The start and the length of the mapping that all hollow tensors point into."""
    mapping = _void()[0]
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping)), len(mapping)


@functools.cache
def _void() -> tuple[mmap.mmap, Iterator[int]]:
    """A mapping so large that even printing a hollow tensor stays inside it, or half of what `ulimit -v` leaves."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    for bits in range(41, 27, -1):
        with contextlib.suppress(OSError):
            mmap.mmap(-1, 2**bits, flags).close()
            mapping = mmap.mmap(-1, 2**bits // 2, flags)
            start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
            return mapping, (start + n % _DISTINCT_ADDRESSES * _ALIGNMENT for n in itertools.count())
    raise MemoryError("no address space is left for tracing")
