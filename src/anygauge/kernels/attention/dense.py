"""Causal attention within each example of a pack. Queries are [tokens, heads, size]; keys may have fewer heads."""

import functools
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from anygauge.kernels import dispatch
from anygauge.kernels.attention import flash, softcap
from anygauge.kernels.attention.cpu import CpuAttention
from anygauge.kernels.attention.efficient import EfficientAttention, per_query_head
from anygauge.kernels.attention.options import AttentionOptions
from anygauge.kernels.attention.partial_attention import BlockwiseAttention
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.spans import spans

_QUERY_BLOCK = 512
# cuDNN plans each new shape, which pays only for the long, round and repeating lengths of pre-training windows.
_BATCHED_MULTIPLE = 1024
WIDEST_FUSED_HEAD = 256  # past it, SDPA has a fused kernel only on CPUs, NVIDIA's cards and some of AMD's


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    lengths: tuple[int, ...],
    options: AttentionOptions,
    dropout: float = 0.0,
) -> Tensor:
    """`offsets` (int32, on the device) and `lengths` (on the host) both mark the examples, so neither side waits.

    Of the kernels that are switched on, the first that takes these shapes serves: cuDNN, flash, memory-efficient, or
    Triton's for a soft cap. Else each example has calls of its own.
    """
    longest, device = max(lengths), q.device
    options = options.for_length(longest)
    if options.changes_scores and dropout:
        return _each_example(q, k, v, lengths, options, dropout)
    is_plain, capped = options.window is None and not options.changes_scores, options.softcap is not None
    batched = is_plain and min(lengths) == longest > 0 and longest % _BATCHED_MULTIPLE == 0
    has_flash = not capped and flash.serves(device, max(q.shape[-1], v.shape[-1]))
    tries_cudnn = batched and not dropout and dispatch.allows(Fast.CUDNN, device)
    if tries_cudnn and _cudnn_takes(q, k, v, len(lengths)) and dispatch.takes(Fast.CUDNN, device):
        return _batched(q, k, v, len(lengths), options, 0.0, SDPBackend.CUDNN_ATTENTION)
    if not (has_flash or dropout or capped) and dispatch.takes(Fast.EFFICIENT, device):
        return EfficientAttention(offsets, lengths, options)(q, k, v)
    if q.shape[-1] != v.shape[-1]:
        padded, options = with_one_head_size(q, k, v, options)
        return packed_attention(*padded, offsets, lengths, options, dropout)[..., : v.shape[-1]]
    if has_flash and not dropout and dispatch.takes(Fast.FLASH, device):
        return flash.FlashAttention(offsets, lengths, options)(q, k, v)
    if has_flash and batched and not flash.is_replaced() and dispatch.takes(Fast.FLASH, device):
        return _batched(q, k, v, len(lengths), options, dropout, SDPBackend.FLASH_ATTENTION)
    if capped and softcap.takes(q.shape[-1]) and dispatch.takes(Fast.SOFTCAP_ATTENTION, device):
        return softcap.SoftcapAttention(offsets, lengths, options)(q, k, v)
    if q.is_cpu and not (is_plain or capped or dropout):
        return CpuAttention(offsets, lengths, options)(q, k, v)
    if options.changes_scores or not (dropout or _sdpa_fuses(q)):
        return BlockwiseAttention(offsets, lengths, options)(q, k, v)
    return _each_example(q, k, v, lengths, options, dropout)


def _sdpa_fuses(q: Tensor) -> bool:
    """Where it does not, it holds every score without a word."""
    if q.is_cpu or q.shape[-1] <= WIDEST_FUSED_HEAD:
        return True
    x = _as_batch(q, 1)
    call = torch.backends.cuda.SDPAParams(x, x, x, None, 0.0, True, False)
    return q.is_cuda and torch.backends.cuda.can_use_efficient_attention(call)


def _each_example(
    q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...], options: AttentionOptions, dropout: float
) -> Tensor:
    filled = [length for length in lengths if length] or [0]
    examples = zip(q.split(filled), k.split(filled), v.split(filled), strict=True)
    outputs = [causal_attention(*example, options, dropout) for example in examples]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def in_one_call(device: torch.device, head_size: int, capped: bool = False) -> bool:
    """Without dropout, one kernel finds the examples in `offsets` alone, and keeps q, k and v where they lie."""
    if capped:
        return softcap.serves(device, head_size)
    return flash.serves(device, head_size) or dispatch.allows(Fast.EFFICIENT, device)


def with_one_head_size(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
) -> tuple[tuple[Tensor, Tensor, Tensor], AttentionOptions]:
    """Adds zeros, and keeps the scale. With values of another size, as MLA has, SDPA would hold every score."""
    if (extra := q.shape[-1] - v.shape[-1]) >= 0:
        return (q, k, pad(v, (0, extra)) if extra else v), options
    return (pad(q, (0, -extra)), pad(k, (0, -extra)), v), replace(options, scale=options.scale_for(q.shape[-1]))


def causal_attention(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, dropout: float = 0.0) -> Tensor:
    """One sequence, whose last tokens are the queries."""
    past = k.shape[0] - q.shape[0]
    window = options.window or k.shape[0]
    holds_scores = options.changes_scores or (dropout > 0 and q.is_cpu)  # the CPU's fused kernel has no dropout
    if past == 0 and window >= k.shape[0] and not holds_scores:
        return _attend(q, k, v, None, options, dropout)
    attend = functools.partial(checkpoint, _attend, use_reentrant=False) if holds_scores else _attend
    outputs = []
    for rows in spans(q.shape[0], _QUERY_BLOCK, gapless=True):  # so that no mask is length x length
        first, stop = past + rows.start, past + rows.stop
        oldest = max(0, first - window + 1)
        age = torch.arange(first, stop, device=q.device)[:, None] - torch.arange(oldest, stop, device=q.device)
        visible = (age >= 0) & (age < window)
        outputs.append(attend(q[rows], k[oldest:stop], v[oldest:stop], visible, options, dropout))
    return torch.cat(outputs)


def decoding_attention(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, options: AttentionOptions) -> Tensor:
    """One query for each sequence, at these positions. k and v are [sequences, tokens, heads, size]."""
    age = (positions[:, None] - torch.arange(k.shape[1], device=q.device))[:, None, None]
    visible = (age >= 0) & (age < (options.window or k.shape[1]))
    grouped = q.unflatten(1, (k.shape[2], -1))  # the heads that share a key pose as its queries, so no key is copied
    if options.changes_scores:
        return _by_formula(grouped[:, :, :, None], k, v, visible[:, :, None], options, 0.0).squeeze(2)
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]) if q.is_cuda else nullcontext():
        mixed = scaled_dot_product_attention(
            grouped, k.transpose(1, 2), v.transpose(1, 2), visible, scale=options.scale
        )
    return mixed.flatten(1, 2)


def dropout_bytes(device: torch.device, heads: int, tokens: int) -> int:
    """For each token, at most: a CPU holds the scores of one block of queries, five times over in fp32."""
    return 20 * heads * min(tokens, _QUERY_BLOCK) if device.type == "cpu" else 0


def _by_formula(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, options: AttentionOptions, dropout: float) -> Tensor:
    """q is [sequences, key heads, group, queries, size], and the result [sequences, heads, queries, size]."""
    scores = torch.einsum("shgqd,skhd->shgqk", q.float() * options.scale_for(q.shape[-1]), k.float())
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if options.sinks is not None:
        scores = torch.cat((scores, options.sinks.float().view(*q.shape[1:3], 1, 1).expand(*q.shape[:4], 1)), -1)
    weights = torch.dropout(scores.softmax(-1)[..., : k.shape[1]], dropout, train=True)
    return torch.einsum("shgqk,skhd->shgqd", weights.to(v.dtype), v).flatten(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions, dropout: float) -> Tensor:
    if mask is not None and options.changes_scores:
        grouped = q.unflatten(1, (k.shape[1], -1)).permute(1, 2, 0, 3)
        return _by_formula(grouped[None], k[None], v[None], mask, options, dropout)[0].transpose(0, 1)
    if not q.is_cpu and q.shape[1] != k.shape[1]:
        # Without flash, grouped heads would send an accelerator to the kernel that holds every score.
        k, v = (per_query_head(x, q.shape[1]) for x in (k, v))
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    backends = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # not cuDNN, which PyTorch may prefer on Hopper
    if dispatch.allows(Fast.FLASH, q.device) and not (dropout and flash.is_replaced()):  # later ones have no dropout
        backends.append(SDPBackend.FLASH_ATTENTION)
    with sdpa_kernel(backends) if q.is_cuda else nullcontext():
        output = scaled_dot_product_attention(
            q, k, v, mask, dropout, mask is None, scale=options.scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    return output.transpose(1, 2).squeeze(0)


def _as_batch(x: Tensor, examples: int) -> Tensor:
    return x.unflatten(0, (examples, -1)).transpose(1, 2)


def _cudnn_takes(q: Tensor, k: Tensor, v: Tensor, examples: int) -> bool:
    q, k, v = (_as_batch(x, examples) for x in (q, k, v))
    call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, True, q.shape[1] != k.shape[1])
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):  # the answer is no wherever the process has disabled it
        return torch.backends.cuda.can_use_cudnn_attention(call)


def _batched(
    q: Tensor, k: Tensor, v: Tensor, examples: int, options: AttentionOptions, dropout: float, backend: SDPBackend
) -> Tensor:
    """For examples of one length. cuDNN uses Hopper's own instructions, which FlashAttention 2 does not."""
    q, k, v = (_as_batch(x, examples) for x in (q, k, v))
    with sdpa_kernel(backend):
        output = scaled_dot_product_attention(
            q, k, v, None, dropout, is_causal=True, scale=options.scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    return output.transpose(1, 2).flatten(0, 1)
