"""Predicts the bytes of tensors on one rank's device, from its stages on the meta device."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn

from anygauge.devices.device import Compute
from anygauge.job.schema import ParallelSection, Recompute
from anygauge.kernels import dispatch
from anygauge.kernels.head_loss import chunk_tokens
from anygauge.models.architecture import Footprint, Layer, Setting
from anygauge.models.language_model import LanguageModel
from anygauge.models.layers import projections_of
from anygauge.parallel.placement import ExpertModule, placed_parameters


class Counts(NamedTuple):
    trained: int
    frozen: int


class RankMemory:
    def __init__(self, stages: list[LanguageModel], compute: Compute, asked: ParallelSection) -> None:
        first, last, everything = stages[0], stages[-1], nn.ModuleList(stages)
        self.compute, self._size, self._asked = compute, compute.dtype.itemsize, asked
        self._shape, self.layout, self._pipeline_rank = first.shape, first.mesh.layout, first.mesh.pipeline.rank
        self._stages, self._whole_logits = len(stages), first.pads_rows
        self._layers = [first.shape.layers[index] for stage in stages for index in stage.layers]
        self._layers += first.shape.predictors * last.is_last

        units = [unit for stage in stages for unit in stage.units] or [everything]
        experts = (
            each for module in everything.modules() if isinstance(module, ExpertModule) for each in module.parameters()
        )
        self._all, self._experts = _counts(everything.parameters()), _counts(experts)
        self._in_layers = _counts(nn.ModuleList(units).parameters())
        self._largest_layer = max((_counts(unit.parameters()) for unit in units), key=sum)
        self._largest_trained = _largest_trained(nn.ModuleList(units).parameters())
        self._trained_table = _largest_trained(table for stage in stages for table, _ in stage.tables)
        self._head_rows = len(last.tables[-1][0]) if last.is_last else 0

        self.has_adapters = any(".lora_" in placement.pieces[0].name for _, placement in placed_parameters(everything))
        adapters = [each for each in projections_of(units[-1]) if each.lora]
        self._adapter_bytes = sum(
            self._size * len(each.lora_a) + bool(each.dropout) * each.lora_a.shape[1] for each in adapters
        )

    def resident(self, full_sharding: bool) -> int:
        """A trained weight has itself, its gradient and two moments, in fp32."""
        size, layout, (trained, frozen) = self._size, self.layout, self._all
        if not (layout.uses_fsdp or self._asked.offload_optimizer):
            return 16 * trained + size * frozen
        whole, experts = (16 * each.trained + full_sharding * size * each.frozen for each in (self._all, self._experts))
        shards = (whole - experts) // layout.weight_shards + experts // layout.expert_shards
        if self._asked.offload_optimizer and self.compute.device.type != "cpu":
            shards = 0
        if full_sharding and layout.pipeline == 1:  # all but two layers are let go
            trained -= max(0, self._in_layers.trained - 2 * self._largest_layer.trained)
            frozen -= max(0, self._in_layers.frozen - 2 * self._largest_layer.frozen)
        gathered = 4 if layout.postpones_gradients else size
        in_transit = 2 * (gathered + 4) * self._largest_layer.trained
        return shards + (gathered + 4) * trained + size * frozen + in_transit

    def peak(self, recompute: Recompute, full_sharding: bool, tokens: int, step_tokens: int = 0) -> int:
        """During a micro-batch of `tokens` that all train, in a step that gives this rank `step_tokens`."""
        shape, layout, size, device = self._shape, self.layout, self._size, self.compute.device
        tokens = math.ceil(tokens / layout.context_ranks)
        setting = Setting(shape.hidden, layout, device, self.compute.dtype, recompute == "selective", tokens)
        stream = shape.hidden * (4 if shape.fp32_stream else size) // (layout.tensor if layout.sequence else 1)
        kinds = {layer: self._footprint(layer, setting, stream) for layer in set(self._layers)}
        by_layer = [stream if recompute == "full" else kinds[layer].kept for layer in self._layers]
        in_flight = layout.pipeline - self._pipeline_rank if layout.schedule == "1f1b" else 2 * layout.pipeline - 1
        kept = sum(by_layer) * in_flight
        if self._asked.offload_activations and device.type != "cpu":
            kept = min(kept, 3 * max(by_layer))
        if recompute == "full":
            kept += max(each.kept for each in kinds.values())
        backward = tokens * max(each.passing for each in kinds.values()) + 4 * self._largest_trained
        cast = size * self._largest_trained if size < 4 else 0
        # A pipeline stage has a buffer for what it receives of every micro-batch, in each direction.
        buffers = 2 * self._stages * step_tokens // layout.context_ranks * stream if layout.pipeline > 1 else 0
        return int(self.resident(full_sharding) + cast + buffers + tokens * kept + max(backward, self._loss(tokens)))

    def _footprint(self, layer: Layer, setting: Setting, stream: int) -> Footprint:
        parts = [part.footprint(setting) for part in layer.parts]
        norm = stream + 4 + (0 if setting.selective else setting.hidden * self._size)  # its input, and its output
        kept = sum(norm + part.kept for part in parts) + self._adapter_bytes
        return Footprint(kept, max(part.passing for part in parts) + 3 * setting.hidden * self._size)

    def _loss(self, tokens: int) -> int:
        size, rows, device = self._size, self._head_rows, self.compute.device
        gradient = 8 * self._trained_table  # a micro-batch's, and the product or look-up that adds to it
        if not rows:
            return gradient
        if self._whole_logits:
            logits = tokens * rows * (2 * size + 8)
        else:
            logit_size = size if size == 4 or dispatch.use_triton(device) else 2 * size + 4
            logits = min(tokens, chunk_tokens(rows, device)) * rows * logit_size
        predictors = len(self._shape.predictors) * (gradient // 2 + tokens * 6 * self._shape.hidden * size)
        return gradient + logits + tokens * 5 * self._shape.hidden * size + predictors


def _counts(parameters: Iterable[nn.Parameter]) -> Counts:
    sizes = [(each.numel(), each.requires_grad) for each in parameters]
    return Counts(sum(size for size, trains in sizes if trains), sum(size for size, trains in sizes if not trains))


def _largest_trained(parameters: Iterable[Tensor]) -> int:
    return max((each.numel() for each in parameters if each.requires_grad), default=0)
