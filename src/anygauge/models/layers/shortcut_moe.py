"""LongCat-Flash's layers (arXiv:2509.01322): a shortcut-connected mixture with zero-computation experts."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from anygauge.kernels.linear.projection import Rebuild
from anygauge.models.config import ModelConfig
from anygauge.models.layers.context import Context
from anygauge.models.layers.costs import Footprint, Setting
from anygauge.models.layers.mla import MLA, MLAConfig
from anygauge.models.layers.mlp import MLP, MLPConfig
from anygauge.models.layers.moe import MoE, MoEConfig
from anygauge.parallel.mesh import Mesh

_SHORTCUT = "shortcut"


@dataclass(frozen=True, kw_only=True)
class ShortcutMoEConfig(MoEConfig):
    """`shared` adds to the stream at once. The routed experts' result waits for the layer's `ShortcutMLP`."""

    zero_experts: int  # the router's last ones. Each gives back its input

    @property
    def experts(self) -> int:
        return self.routing.experts - self.zero_experts

    def build(self, layer: str, config: ModelConfig, mesh: Mesh) -> nn.Module:
        return ShortcutMoE(layer, self, config, mesh)

    def active_weights(self, hidden: int) -> int:
        """At an even load."""
        spared = self.routing.per_token * self.expert.active_weights(hidden) * self.zero_experts // self.routing.experts
        return super().active_weights(hidden) - spared


class ShortcutMoE(MoE):
    def through_experts(
        self, x: Tensor, own: slice, chosen: Tensor, weights: Tensor, rebuild: Rebuild | None, context: Context
    ) -> tuple[Tensor, Tensor | None]:
        is_zero = chosen >= self.expert_count
        given_back = x[own] * (weights * is_zero).sum(1, keepdim=True).to(x.dtype)
        if self.mesh.expert.size == 1:  # leaving rows out would make the host wait, so any expert takes them in vain
            chosen, weights = chosen % self.expert_count, weights * ~is_zero
        y, shared = super().through_experts(x, own, chosen, weights, rebuild, context)
        return y + given_back, shared

    def joined(self, routed: Tensor, shared: Tensor | None, context: Context) -> Tensor:
        assert shared is not None
        context.passed[_SHORTCUT] = (routed,)
        return shared


@dataclass(frozen=True)
class ShortcutMLPConfig(MLPConfig):
    tiles = False

    def build(self, layer: str, config: ModelConfig, mesh: Mesh) -> MLP:
        return ShortcutMLP(f"{layer}.{self.name}", self, config, mesh)

    def footprint(self, setting: Setting) -> Footprint:
        kept, passing = super().footprint(setting)
        return Footprint(kept, passing + setting.size * setting.hidden)


class ShortcutMLP(MLP):
    def forward(self, x: Tensor, rebuild: Rebuild | None, context: Context) -> Tensor:
        (routed,) = context.passed.pop(_SHORTCUT)
        return super().forward(x, rebuild, context) + routed


@dataclass(frozen=True)
class ScaledMLAConfig(MLAConfig):
    def build(self, layer: str, config: ModelConfig, mesh: Mesh) -> nn.Module:
        return ScaledMLA(layer, self, config, mesh)


class ScaledMLA(MLA):
    """Each normed latent is multiplied by sqrt(hidden / its rank). For the queries' that goes into the scores."""

    def __init__(self, layer: str, sizes: ScaledMLAConfig, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__(layer, sizes, config, mesh)
        self.layer = f"{layer}.{sizes.name}"  # a layer has two, each with its own cache
        of_queries = (config.hidden / (sizes.query_rank or config.hidden)) ** 0.5
        self.options = replace(self.options, scale=self.options.scale_for(sizes.head_size) * of_queries)
        self._latent_scale = (config.hidden / sizes.rank) ** 0.5

    def normed_latent(self, latent: Tensor) -> Tensor:
        return super().normed_latent(latent) * self._latent_scale
