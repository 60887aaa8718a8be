"""Collectives that autograd can pass through.

Each one's backward is its exact adjoint. So every rank of a tensor group takes its share of the loss, and a
weight that all of them hold has the sum of their gradients, wherever in the model it is used.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.parallel.mesh import Group

# torch 2.14 renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def stack(part: Tensor, group: Group) -> Tensor:
    """All ranks' parts, along a new first dimension."""
    return _Stack.apply(part, group)


def gather(part: Tensor, dim: int, group: Group) -> Tensor:
    dim %= part.dim()
    return stack(part, group).movedim(0, dim).flatten(dim, dim + 1)


def reduce_scatter(term: Tensor, dim: int, group: Group) -> Tensor:
    """This rank's part of the sum."""
    return _SumOwn.apply(term.unflatten(dim, (group.size, -1)).movedim(dim, 0), group)


def all_reduce(term: Tensor, group: Group) -> Tensor:
    return _Sum.apply(term, group)


def reduce(values: Tensor, operation: dist.ReduceOp.RedOpType, group: Any = None) -> Tensor:
    """In place and outside autograd, over all ranks."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.all_reduce(values, operation, group)
    return values


def _stacked(part: Tensor, group: Group) -> Tensor:
    parts = part.new_empty((group.size, *part.shape))
    if group.handle is not None:
        _all_gather(parts.view(group.size, -1), part.contiguous().view(1, -1), group=group.handle)
    return parts


def _own_sum(terms: Tensor, group: Group) -> Tensor:
    own = terms.new_empty(terms.shape[1:])
    if group.handle is not None:
        _reduce_scatter(own.view(1, -1), terms.contiguous().view(group.size, -1), group=group.handle)
    return own


def _sum(term: Tensor, group: Group) -> Tensor:
    total = term.clone(memory_format=torch.contiguous_format)
    if group.handle is not None:
        dist.all_reduce(total, group=group.handle)
    return total


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return _stacked(part, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _own_sum(gradient, ctx.group), None


class _SumOwn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return _own_sum(terms, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _stacked(gradient, ctx.group), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return _sum(term, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _sum(gradient, ctx.group), None
