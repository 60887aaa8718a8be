"""The copies that kernels on every device make: of operands with awkward strides, and of unreduced results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from orchestrator.tracing.hollow.internals import Op

aten = torch.ops.aten

# The positions of the operands that must be contiguous, and of those that must be matrices to BLAS.
_CONTIGUOUS = {
    aten.native_layer_norm: (0,),
    aten.native_layer_norm_backward: (0, 1),
    aten._softmax: (0,),
    aten._log_softmax: (0,),
    aten._softmax_backward_data: (0, 1),
    aten._log_softmax_backward_data: (0, 1),
    aten.embedding_dense_backward: (0,),
}
_MATRICES = {aten.mm: (0, 1), aten.addmm: (1, 2)}
# How many tensors of its input's size a loss makes before it reduces them.
_LOSSES = {
    aten.mse_loss: 2,
    aten.smooth_l1_loss: 2,
    aten.huber_loss: 1,
    aten.binary_cross_entropy: 1,
    aten.binary_cross_entropy_with_logits: 2,
}


def copies_of_operands(op: Op, args: tuple[Any, ...]) -> int | None:
    """Their bytes, or None for an operation that never copies."""
    if positions := _CONTIGUOUS.get(op.overloadpacket):
        return sum(args[index].nbytes for index in positions if not args[index].is_contiguous())
    if positions := _MATRICES.get(op.overloadpacket):
        return sum(args[index].nbytes for index in positions if not _suits_blas(args[index]))
    if count := _LOSSES.get(op.overloadpacket):
        return count * args[0].nbytes
    if op is aten._transformer_encoder_layer_fwd.default:
        hidden = args[0].nbytes // args[1] * args[14].shape[0]
        return max(_inference_attention(args[0], args[2], *args[18:19]), hidden + args[0].nbytes)
    if op is aten._native_multi_head_attention.default:
        return _inference_attention(args[0], args[4], *args[9:10])
    # It marks the masked scores, with a byte for each.
    return args[0].numel() if op is aten._safe_softmax.default else None


def _inference_attention(query: Tensor, heads: int, mask: Tensor | None = None) -> int:
    """The fast path of `nn.MultiheadAttention` makes every score. A mask is expanded, and costs a copy."""
    batch, length, _ = query.shape
    scores = batch * heads * length * length
    masking = 0 if mask is None else scores * (query.itemsize + 1)
    return max(5 * query.nbytes, 2 * query.nbytes + scores * query.itemsize + masking)


def _suits_blas(matrix: Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    return (across == 1 and down >= columns) or (down == 1 and across >= rows) or matrix.is_contiguous()
