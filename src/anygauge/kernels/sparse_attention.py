"""Attention over compressed keys, all of those in reach or a selection. A value is the start of its key."""

from typing import Any

import torch
from torch import Tensor

from anygauge.kernels.key_blocks import Reach, blocks


def sparse_attention(
    q: Tensor, keys: Tensor, value_size: int, scale: float, reach: Reach, selected: Tensor | None
) -> Tensor:
    """q is [queries, heads, size] and keys are [keys, size]. The backward pass computes the scores again."""
    return _SparseAttention.apply(q.contiguous(), keys, value_size, scale, reach, selected)


class _SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, keys: Tensor, value_size: int, scale: float, reach: Reach, selected: Tensor | None
    ) -> Tensor:
        out = q.new_empty((*q.shape[:2], value_size))
        for block in blocks(reach, selected, *q.shape[1:]):
            own = keys[block.columns]
            out[block.rows] = block.softmax(q, own, scale).to(q.dtype) @ own[..., :value_size]
        ctx.scale, ctx.reach = scale, reach
        ctx.save_for_backward(q, keys, selected)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, keys, selected = ctx.saved_tensors
        dq, dkeys, value_size = torch.empty_like(q), torch.zeros_like(keys, dtype=torch.float32), dout.shape[-1]
        for block in blocks(ctx.reach, selected, *q.shape[1:]):
            own, dblock = keys[block.columns], dout[block.rows].contiguous()
            weights = block.softmax(q, own, ctx.scale)
            dscores = (dblock @ own[..., :value_size].mT).float().mul_(weights)
            dscores = dscores.addcmul_(weights, dscores.sum(-1, keepdim=True), value=-1).mul_(ctx.scale).to(q.dtype)
            dq[block.rows] = dscores @ own
            block.add_to_keys(dkeys, dscores, q[block.rows])
            block.add_to_keys(dkeys[:, :value_size], weights.to(q.dtype), dblock)
        return dq, dkeys.to(keys.dtype), None, None, None, None
