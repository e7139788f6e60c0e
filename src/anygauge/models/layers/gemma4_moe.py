"""Gemma 4's mixture of experts. The router, the experts and the dense MLP each normalise the stream for themselves."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from anygauge.kernels.cases.case import Case
from anygauge.kernels.cases.dense import RmsNormCase
from anygauge.kernels.linear.projection import Rebuild
from anygauge.kernels.rms_norm import rms_norm
from anygauge.models.config import ModelConfig, NormConfig
from anygauge.models.layers.context import Context
from anygauge.models.layers.costs import Footprint, Setting
from anygauge.models.layers.mlp import MLP, MLPConfig
from anygauge.models.layers.moe import MoE, MoEConfig
from anygauge.models.layers.norms import build_norm
from anygauge.models.layers.pieces import ONES, copied
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Piece


@dataclass(frozen=True, kw_only=True)
class NormedMLPConfig(MLPConfig):
    norms: tuple[NormConfig, NormConfig]  # before and after

    def build(self, layer: str, config: ModelConfig, mesh: Mesh) -> MLP:
        return NormedMLP(layer, self, config, mesh)


class NormedMLP(MLP):
    def __init__(self, layer: str, sizes: NormedMLPConfig, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__(f"{layer}.{sizes.name}", sizes, config, mesh)
        self.pre_norm = build_norm(layer, sizes.norms[0], config.hidden, partial_gradient=True)
        self.post_norm = build_norm(layer, sizes.norms[1], config.hidden, partial_gradient=mesh.layout.sequence)

    def start(self, x: Tensor, rebuild: Rebuild | None) -> Callable[[], Tensor]:
        finish = super().start(self.pre_norm(x), rebuild and Rebuild(self.pre_norm, x))
        return lambda: self.post_norm(finish())


@dataclass(frozen=True, kw_only=True)
class Gemma4MoEConfig(MoEConfig):
    norms: tuple[NormConfig, NormConfig]  # before and after the routed experts

    def build(self, layer: str, config: ModelConfig, mesh: Mesh) -> nn.Module:
        return Gemma4MoE(layer, self, config, mesh)

    def footprint(self, setting: Setting) -> Footprint:
        """The norms keep the input, and the results of both kinds of expert. The router has an input of its own."""
        (kept, passing), own = super().footprint(setting), 1 / setting.layout.tensor
        rows = 2 + own * (2 + ("router" in setting.learning))
        return Footprint(kept + setting.size * setting.hidden * rows, passing)


class Gemma4MoE(MoE):
    router_gain: nn.Parameter
    expert_scales: nn.Parameter

    def __init__(self, layer: str, sizes: Gemma4MoEConfig, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__(layer, sizes, config, mesh)
        self.pre_norm, self.post_norm = (build_norm(layer, each, config.hidden, True) for each in sizes.norms)
        router = f"{layer}.{sizes.router_name}".rpartition(".")[0]
        self.declare("router_gain", copied([Piece.whole(f"{router}.scale", config.hidden)], ONES, True))
        self.declare("expert_scales", copied([Piece.whole(f"{router}.per_expert_scale", sizes.experts)], ONES, True))

    def route(self, x: Tensor, own: slice, context: Context) -> tuple[Tensor, Tensor]:
        # Both are rounded first, as FSDP2 would have, so that every layout makes the same choices.
        gain, scales = (each.to(x.dtype).float() for each in (self.router_gain, self.expert_scales))
        chosen, weights = super().route(rms_norm(x, gain * len(gain) ** -0.5, self.pre_norm.eps), own, context)
        return chosen, weights * embedding(chosen, pad(scales, (0, 1))[:, None])[..., 0]  # a dropped row has none

    def to_experts(self, x: Tensor) -> Tensor:
        return self.pre_norm(x)

    def from_experts(self, y: Tensor) -> Tensor:
        return self.post_norm(y)

    def cases(self) -> list[Case]:
        gain = self.router_gain  # an offset makes the case's weight fp32, as this one is
        return [*super().cases(), RmsNormCase(len(gain), self.pre_norm.eps, gain.requires_grad, offset=1.0)]
