"""Gated DeltaNet with LayerNorm on each head's result, as Megatron-LM builds it in a model that has such norms."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from anygauge.kernels.cases.case import Case
from anygauge.kernels.cases.recurrent import GatedNormCase
from anygauge.models.config import ModelConfig
from anygauge.models.layers.costs import Footprint, Setting
from anygauge.models.layers.gated_delta_net import GatedDeltaNet, GatedDeltaNetConfig
from anygauge.models.layers.pieces import ZEROS, copied
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Piece


@dataclass(frozen=True)
class LayerNormDeltaNetConfig(GatedDeltaNetConfig):
    def build(self, layer: str, config: ModelConfig, mesh: Mesh) -> nn.Module:
        return LayerNormDeltaNet(f"{layer}.{self.name}", self, config, mesh)

    def footprint(self, setting: Setting) -> Footprint:
        """Autograd keeps both factors of the gate's product."""
        kept, passing = super().footprint(setting)
        return Footprint(kept + 2 * setting.size * self.width / setting.layout.tensor, passing)


class LayerNormDeltaNet(GatedDeltaNet):
    norm_bias: nn.Parameter

    def __init__(self, name: str, sizes: GatedDeltaNetConfig, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__(name, sizes, config, mesh)
        self.declare("norm_bias", copied([Piece.whole(f"{name}.norm.bias", sizes.value_size)], ZEROS, True))

    def gated(self, y: Tensor, gate: Tensor) -> Tensor:
        gain, bias = self.norm.to(y.dtype), self.norm_bias.to(y.dtype)
        return layer_norm(y.unflatten(1, (-1, len(gain))), gain.shape, gain, bias, self.eps).flatten(1) * silu(gate)

    def cases(self) -> list[Case]:
        return [case for case in super().cases() if not isinstance(case, GatedNormCase)]
