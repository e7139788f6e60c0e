"""Predicts a rank's peak memory, and from it chooses the micro-batch size, the sharding and the recomputation."""

import itertools
import math
from dataclasses import dataclass
from typing import get_args

from torch import nn

from anygauge.devices.device import Compute
from anygauge.job.errors import InputError
from anygauge.job.schema import ParallelSection, Recompute
from anygauge.kernels import dispatch
from anygauge.kernels.attention import has_flash
from anygauge.kernels.head_loss import chunk_tokens
from anygauge.models.decoder import Decoder
from anygauge.models.layers import TokenTable, projections_of

_USABLE_SHARE = 0.9  # the rest covers fragmentation and the libraries' workspaces
# Tokens per rank and micro-batch: the fastest, and the fewest before recomputing is the better way to save memory.
# A GPU needs large products to be busy. On a CPU, larger ones cost memory and gain next to nothing.
_TOKENS = {"cpu": (768, 128), "cuda": (16384, 2048)}
_MICRO_BATCHES_PER_PIPELINE_RANK = 4  # a 1F1B pipeline then idles for under a fifth of the step


@dataclass(frozen=True)
class MicroBatching:
    tokens: int
    recompute: Recompute
    full_sharding: bool = False


def fastest_tokens(compute: Compute) -> int:
    return _TOKENS[compute.device.type][0]


def choose_micro_batching(
    ranks: list["RankMemory"], asked: ParallelSection, longest: int, step_tokens: int, free: int
) -> MicroBatching:
    """The least recomputation, then sharding, at which a useful micro-batch fits; and the largest that does."""
    layout, compute = ranks[0].layout, ranks[0].compute
    fastest, useful = (tokens * layout.context_ranks for tokens in _TOKENS[compute.device.type])
    per_rank = math.ceil(step_tokens / layout.data_ranks)
    if layout.pipeline > 1:
        fastest = min(fastest, math.ceil(per_rank / (_MICRO_BATCHES_PER_PIPELINE_RANK * layout.pipeline)))
    sizes, useful = [math.ceil(fastest * share / 64) for share in range(64, 0, -1)], min(useful, fastest)
    if asked.micro_batch_tokens != "auto":
        sizes, useful = [asked.micro_batch_tokens], 0
    levels = get_args(Recompute) if asked.recompute == "auto" else (asked.recompute,)
    can_shard = layout.weight_shards > 1 or asked.offload_optimizer
    shardings = (False, True) if asked.sharding == "auto" and can_shard else (asked.sharding == "full",)
    for fewest, level, full, size in itertools.product((useful, 0), levels, shardings, sizes):
        choice, tokens = MicroBatching(size, level, full), max(longest, min(size, per_rank))
        needed = max(rank.peak(level, full, tokens, per_rank) for rank in ranks)
        if size >= fewest and needed <= _USABLE_SHARE * free:
            return choice
    if asked.micro_batch_tokens != "auto" and asked.recompute != "auto":
        return choice
    weights = max(rank.resident(full) for rank in ranks)
    if weights > _USABLE_SHARE * free:
        remedy = "Use more ranks or a smaller model" + ("" if ranks[0].has_adapters else ", or LoRA (lora.rank=16)")
    else:
        remedy = "Lower data.seq_len, or cut the sequence with parallel.ulysses or parallel.ring"
    raise InputError(
        f"A rank needs about {gibibytes(needed / _USABLE_SHARE)} ({gibibytes(weights)} for weights and optimizer), "
        f"but has {gibibytes(free)} free on its {compute.device.type} device.\n{remedy}. "
        "To try regardless, set both parallel.recompute and parallel.micro_batch_tokens."
    )


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


class RankMemory:
    """The bytes of tensors on one rank's device, from its stages on the meta device."""

    def __init__(self, stages: list[Decoder], compute: Compute, asked: ParallelSection) -> None:
        self.compute, self._size, self._asked = compute, compute.dtype.itemsize, asked
        self._shape, self.layout, self._pipeline_rank = (
            stages[0].shape,
            stages[0].mesh.layout,
            stages[0].mesh.pipeline.rank,
        )
        everything, blocks = nn.ModuleList(stages), [block for stage in stages for block in stage.blocks]
        self._layers, self._stages = len(blocks), len(stages)
        self._trained, self._frozen = _counts(everything)
        self._layer_trained, self._layer_frozen = _counts(blocks[0])
        self._largest_trained = max((each.numel() for each in blocks[0].parameters() if each.requires_grad), default=0)
        self._head = stages[-1].head.weight if stages[-1].is_last else None
        tables = [each for stage in stages for each in stage.children() if isinstance(each, TokenTable)]
        self._trained_table = max((each.weight.numel() for each in tables if each.weight.requires_grad), default=0)
        adapters = [each for each in projections_of(blocks[0]) if each.lora]
        self.has_adapters = bool(adapters)
        self._adapter_values = sum(each.lora_a.shape[0] for each in adapters)
        self._dropout_masks = sum(each.lora_a.shape[1] for each in adapters if each.dropout)
        self._uses_fsdp = self.layout.replicate * self.layout.weight_shards > 1 or asked.offload_optimizer

    def resident(self, full_sharding: bool) -> int:
        """A trained weight has itself, its gradient and two moments, in fp32."""
        size, trained, frozen = self._size, self._trained, self._frozen
        if not self._uses_fsdp:
            return 16 * trained + size * frozen
        on_host = self._asked.offload_optimizer and self.compute.device.type != "cpu"
        shards = 0 if on_host else (16 * trained + full_sharding * size * frozen) // self.layout.weight_shards
        if full_sharding and self.layout.pipeline == 1:  # all but two layers are let go
            trained -= max(0, self._layers - 2) * self._layer_trained
            frozen -= max(0, self._layers - 2) * self._layer_frozen
        gathered = 4 if self.layout.postpones_gradients else size
        in_transit = 2 * (gathered + 4) * self._layer_trained
        return shards + (gathered + 4) * trained + size * frozen + in_transit

    def peak(self, recompute: Recompute, full_sharding: bool, tokens: int, step_tokens: int = 0) -> int:
        """During a micro-batch of `tokens` that all train, in a step that gives this rank `step_tokens`."""
        shape, layout, size = self._shape, self.layout, self._size
        tokens = math.ceil(tokens / layout.context_ranks)
        per_layer = self._kept_per_token("selective" if recompute == "selective" else "none")
        stream = shape.hidden * size // (layout.tensor if layout.sequence else 1)
        in_flight = layout.pipeline - self._pipeline_rank if layout.schedule == "1f1b" else 2 * layout.pipeline - 1
        layers = self._layers * in_flight
        if self._asked.offload_activations and self.compute.device.type != "cpu":
            layers = min(layers, 3)
        kept = per_layer + layers * stream if recompute == "full" else layers * per_layer
        backward = tokens * 3 * (shape.intermediate // layout.tensor + shape.hidden) * size + 4 * self._largest_trained
        if layout.ring > 1:  # fp32 sums, and keys with their gradients in transit
            backward += tokens * (12 * shape.qkv_widths[0] + 40 * shape.qkv_widths[1]) // layout.tensor
        loss = 8 * self._trained_table  # a micro-batch's gradient, and the product or look-up that adds to it
        if self._head is not None:
            rows = self._head.shape[0]
            logit_size = size if size == 4 or dispatch.use_triton(self.compute.device) else 2 * size + 4
            loss += min(tokens, chunk_tokens(rows, self.compute.device)) * rows * logit_size
            loss += tokens * 5 * shape.hidden * size
        cast = size * self._largest_trained if size < 4 else 0
        # A pipeline stage has a buffer for what it receives of every micro-batch, in each direction.
        buffers = 2 * self._stages * step_tokens // layout.context_ranks * stream if layout.pipeline > 1 else 0
        return self.resident(full_sharding) + cast + buffers + tokens * kept + max(backward, loss)

    def _kept_per_token(self, recompute: Recompute) -> int:
        """Bytes that one layer keeps for its backward pass."""
        shape, tensor, device = self._shape, self.layout.tensor, self.compute.device
        q, k, v, width = (size // tensor for size in (*shape.qkv_widths, shape.intermediate))
        values = 2 * shape.hidden // (tensor if self.layout.sequence else 1) + (q + k + v) + q + 2 * width
        if recompute == "none":
            values += 2 * shape.hidden + width
        if shape.qk_norm:
            values += q + k
        if not has_flash(device, self.compute.dtype, shape.head_size):
            values += q  # the examples' outputs, before they are joined
            values += 2 * q - k - v if device.type == "cuda" else 0
        if self.layout.ulysses > 1:
            values += q  # the output on both sides of the exchange
        return (values + self._adapter_values) * self._size + self._dropout_masks + 4 * (shape.heads + 2)


def _counts(module: nn.Module) -> tuple[int, int]:
    trained = sum(each.numel() for each in module.parameters() if each.requires_grad)
    return trained, sum(each.numel() for each in module.parameters()) - trained
