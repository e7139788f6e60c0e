"""Cross-entropy of one row of logits per program: one pass for the loss, one to write the gradient in their place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 8192


@triton.jit
def cross_entropy_kernel(
    logits_at: tl.tensor,
    targets_at: tl.tensor,
    losses_at: tl.tensor,
    factor: tl.tensor,
    GRADIENT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row_at = logits_at + token * VOCABULARY
    target = tl.load(targets_at + token)
    chosen = tl.load(row_at + target).to(tl.float32)
    highest = chosen
    total = tl.zeros_like(chosen)
    for start in range(0, VOCABULARY, BLOCK):
        column = start + tl.arange(0, BLOCK)
        scores = tl.load(row_at + column, mask=column < VOCABULARY, other=float("-inf")).to(tl.float32)
        higher = tl.maximum(highest, tl.max(scores, axis=0))
        total = total * tl.exp(highest - higher) + tl.sum(tl.exp(scores - higher), axis=0)
        highest = higher
    tl.store(losses_at + token, tl.log(total) + (highest - chosen))
    if GRADIENT:
        tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
        for start in range(0, VOCABULARY, BLOCK):
            column = start + tl.arange(0, BLOCK)
            scores = tl.load(row_at + column, mask=column < VOCABULARY, other=0.0).to(tl.float32)
            gradient = tl.exp(scores - highest) / total - tl.where(column == target, 1.0, 0.0)
            tl.store(row_at + column, gradient * factor, mask=column < VOCABULARY)


def cross_entropy(logits: Tensor, targets: Tensor, factor: float | None) -> Tensor:
    tokens, vocabulary = logits.shape
    losses = logits.new_empty(tokens, dtype=torch.float32)
    cross_entropy_kernel[(tokens,)](
        logits,
        targets,
        losses,
        float(factor or 0),
        GRADIENT=factor is not None,
        VOCABULARY=vocabulary,
        BLOCK=_BLOCK,
        num_warps=16,
    )
    return losses
