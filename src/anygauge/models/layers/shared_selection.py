"""Sparse attention in which later layers take the keys that an earlier one selected (arXiv:2603.12201)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from anygauge.models.config import ModelConfig
from anygauge.models.layers.context import Context
from anygauge.models.layers.costs import Setting
from anygauge.models.layers.mla import MLA, MLAConfig
from anygauge.parallel.mesh import Mesh

_LATEST = "the latest selection"


@dataclass(frozen=True)
class LendingMLAConfig(MLAConfig):
    def build(self, layer: str, config: ModelConfig, mesh: Mesh) -> nn.Module:
        return SharingMLA(layer, self, config, mesh)

    def lent_bytes(self, setting: Setting) -> float:
        assert self.indexer is not None
        return 4 * self.indexer.keys * (setting.longest > self.indexer.keys and setting.indexer != "warmup")


@dataclass(frozen=True)
class BorrowingMLAConfig(MLAConfig):
    """Its `indexer` has the sizes of the lender's."""

    owns_indexer = False
    needs_layer_before = True

    def build(self, layer: str, config: ModelConfig, mesh: Mesh) -> nn.Module:
        return SharingMLA(layer, self, config, mesh)


class SharingMLA(MLA):
    def selection(self, select: Callable[[], tuple[Tensor, ...]], context: Context) -> tuple[Tensor, ...]:
        passed = context.passed
        if self.layer in passed:  # it is being recomputed, and the latest is a later layer's by now
            return passed[self.layer]
        if self.sizes.owns_indexer:
            passed[_LATEST] = select()
        if torch.is_grad_enabled():
            passed[self.layer] = passed[_LATEST]
        return passed[_LATEST]
