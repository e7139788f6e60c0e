"""Predicts a step's peak memory, and from it chooses the micro-batch size and the recomputation."""

import functools
from dataclasses import dataclass
from typing import get_args

from anygauge.devices.device import Compute
from anygauge.job.errors import InputError
from anygauge.job.schema import ParallelSection, Recompute
from anygauge.kernels import dispatch
from anygauge.kernels.attention import has_flash
from anygauge.kernels.head_loss import chunk_tokens
from anygauge.models.decoder import Decoder
from anygauge.models.layers import Projection

_USABLE_SHARE = 0.9  # the rest covers fragmentation and the libraries' workspaces
# Tokens per micro-batch: the fastest, and the fewest before recomputing is the better way to save memory.
# A GPU needs large products to be busy. On a CPU, larger ones cost memory and gain next to nothing.
_TOKENS = {"cpu": (768, 128), "cuda": (16384, 2048)}


@dataclass(frozen=True)
class MicroBatching:
    tokens: int
    recompute: Recompute


def fastest_tokens(compute: Compute) -> int:
    return _TOKENS[compute.device.type][0]


def choose_micro_batching(
    model: Decoder, compute: Compute, asked: ParallelSection, longest: int, step_tokens: int, free: int
) -> MicroBatching:
    """The least recomputation at which a micro-batch of useful size fits, and then the largest that does."""
    if asked.micro_batch_tokens != "auto" and asked.recompute != "auto":
        return MicroBatching(asked.micro_batch_tokens, asked.recompute)
    fastest, useful = _TOKENS[compute.device.type]
    levels = get_args(Recompute) if asked.recompute == "auto" else (asked.recompute,)
    sizes = [fastest * share // 64 for share in range(64, 0, -1)]
    if asked.micro_batch_tokens != "auto":
        sizes, useful = [asked.micro_batch_tokens], 0
    peak = functools.cache(functools.partial(peak_bytes, model, compute))
    for fewest in (useful, 0):
        for level in levels:
            for size in sizes:
                needed = peak(level, max(longest, min(size, step_tokens)))
                if size >= fewest and needed <= _USABLE_SHARE * free:
                    return MicroBatching(size, level)
    weights = resident_bytes(model, compute)
    if weights > _USABLE_SHARE * free:
        remedy = "Use a smaller model" if _adapters(model) else "Train an adapter (lora.rank=16) or a smaller model"
    else:
        remedy = "Lower data.seq_len, and leave parallel.recompute and parallel.micro_batch_tokens on auto"
    raise InputError(
        f"This job needs about {gibibytes(needed / _USABLE_SHARE)} ({gibibytes(weights)} for weights and optimizer), "
        f"but {gibibytes(free)} is free on the {compute.device.type} device.\n{remedy}. "
        "To try regardless, set both parallel.recompute and parallel.micro_batch_tokens."
    )


def resident_bytes(model: Decoder, compute: Compute) -> int:
    """A trained weight has itself, its gradient and two moments, in fp32."""
    return sum(each.numel() * (16 if each.requires_grad else compute.dtype.itemsize) for each in model.parameters())


def peak_bytes(model: Decoder, compute: Compute, recompute: Recompute, tokens: int) -> int:
    """Of tensors, during a micro-batch of `tokens` that all train."""
    shape, size = model.shape, compute.dtype.itemsize
    trained = [each.numel() for each in model.blocks.parameters() if each.requires_grad]
    # The backward pass keeps the compute-type copy of each trained weight.
    copies = sum(trained) * size // (shape.layers if recompute == "full" else 1) if size < 4 else 0
    per_layer = _kept_per_token(model, compute, "selective" if recompute == "selective" else "none")
    kept = per_layer + shape.layers * shape.hidden * size if recompute == "full" else shape.layers * per_layer
    backward = tokens * (3 * shape.intermediate + 3 * shape.hidden) * size + 4 * max(trained, default=0)
    logit_size = size if size == 4 or dispatch.use_triton(compute.device) else 2 * size + 4
    loss = min(tokens, chunk_tokens(shape.vocabulary, compute.device)) * shape.vocabulary * logit_size
    if model.head_weight.requires_grad or model.embedding.weight.requires_grad:
        loss += model.head_weight.numel() * 8  # a micro-batch's gradient, and the product or look-up that adds to it
    head = tokens * 4 * shape.hidden * size
    return resident_bytes(model, compute) + copies + tokens * kept + max(backward, loss + head)


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def _kept_per_token(model: Decoder, compute: Compute, recompute: Recompute) -> int:
    """Bytes that one layer keeps for its backward pass."""
    shape = model.shape
    q, k, v = shape.qkv_widths
    values = 2 * shape.hidden + (q + k + v) + q + 2 * shape.intermediate
    if recompute == "none":
        values += 2 * shape.hidden + shape.intermediate
    if shape.qk_norm:
        values += q + k
    if not has_flash(compute.device, compute.dtype, shape.head_size):
        values += q  # the examples' outputs, before they are joined
        values += 2 * q - k - v if compute.device.type == "cuda" else 0
    adapters = _adapters(model)
    values += sum(each.lora_a.shape[0] for each in adapters) // shape.layers
    dropout_masks = sum(each.inputs for each in adapters if each.dropout) // shape.layers
    return values * compute.dtype.itemsize + dropout_masks + 4 * (shape.heads + 2)


def _adapters(model: Decoder) -> list[Projection]:
    return [module for module in model.modules() if isinstance(module, Projection) and module.lora]
