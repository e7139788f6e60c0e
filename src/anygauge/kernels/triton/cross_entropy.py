"""Cross-entropy in two passes over each row of logits: its statistics, and then its gradient in their place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anygauge.kernels.triton.functions import tanh

_BLOCK = 8192


@triton.jit
def capped(logits: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """In fp32."""
    return logits.to(tl.float32) if SOFTCAP is None else SOFTCAP * tanh(logits.to(tl.float32) * (1 / SOFTCAP))


@triton.jit(do_not_specialize_on_alignment=["targets_at", "chosen_at"])
def statistics_kernel(
    logits_at: tl.tensor,
    targets_at: tl.tensor,
    lse_at: tl.tensor,
    chosen_at: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row_at = logits_at + token * VOCABULARY
    target = tl.load(targets_at + token)
    is_here = (target >= 0) & (target < VOCABULARY)
    chosen = tl.load(row_at + target, mask=is_here, other=0.0)
    highest = capped(tl.load(row_at), SOFTCAP)
    total = tl.zeros_like(highest)
    for start in range(0, VOCABULARY, BLOCK):
        column = start + tl.arange(0, BLOCK)
        scores = capped(tl.load(row_at + column, mask=column < VOCABULARY, other=0.0), SOFTCAP)
        scores = tl.where(column < VOCABULARY, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, axis=0))
        total = total * tl.exp(highest - higher) + tl.sum(tl.exp(scores - higher), axis=0)
        highest = higher
    tl.store(lse_at + token, tl.log(total) + highest)
    tl.store(chosen_at + token, tl.where(is_here, capped(chosen, SOFTCAP), 0.0))


@triton.jit(do_not_specialize_on_alignment=["targets_at"])
def gradient_kernel(
    logits_at: tl.tensor,
    targets_at: tl.tensor,
    lse_at: tl.tensor,
    factors_at: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    SOFTCAP: tl.constexpr,
    Z_WEIGHT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = logits_at + token * VOCABULARY + column
    scores = capped(tl.load(place, mask=column < VOCABULARY, other=0.0), SOFTCAP)
    is_target = tl.where(column == tl.load(targets_at + token), 1.0, 0.0)
    factor = tl.load(factors_at + token)
    if SOFTCAP is not None:
        factor *= 1 - scores * scores * (1 / (SOFTCAP * SOFTCAP))
    lse = tl.load(lse_at + token)
    probabilities = tl.exp(scores - lse)
    if Z_WEIGHT != 0:
        probabilities *= 1 + (2 * Z_WEIGHT) * lse
    tl.store(place, (probabilities - is_target) * factor, mask=column < VOCABULARY)


def statistics(logits: Tensor, targets: Tensor, softcap: float | None) -> Tensor:
    """[2, tokens]: each row's log-sum-exp, and its target's logit or 0 for a target outside the row."""
    tokens, vocabulary = logits.shape
    both = logits.new_empty((2, tokens), dtype=torch.float32)
    statistics_kernel[(tokens,)](logits, targets, both[0], both[1], vocabulary, _BLOCK, softcap, num_warps=16)
    return both


def write_gradient(
    logits: Tensor, targets: Tensor, lse: Tensor, factors: Tensor, softcap: float | None, z_weight: float = 0.0
) -> None:
    tokens, vocabulary = logits.shape
    grid = (tokens, triton.cdiv(vocabulary, _BLOCK))
    gradient_kernel[grid](logits, targets, lse, factors, vocabulary, _BLOCK, softcap, z_weight, num_warps=16)
