"""A mixture of experts: every token goes to a few feed-forward networks of many.

The experts' matrices are never cut by tensor parallelism. Each of those ranks routes its own stretch of the tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from anygauge.kernels.cases.case import Case
from anygauge.kernels.cases.experts import PermutationCase
from anygauge.kernels.linear.projection import Rebuild
from anygauge.kernels.permutation import Permutation
from anygauge.models.config import InitStyle, Layer, ModelConfig, SublayerConfig
from anygauge.models.layers.context import Context
from anygauge.models.layers.costs import Exchange, Footprint, Setting, others, tensor_exit
from anygauge.models.layers.experts import Experts, stacks_of
from anygauge.models.layers.mlp import MLPConfig
from anygauge.models.layers.router import Routing, count_keys
from anygauge.parallel import tensor
from anygauge.parallel.experts import Dispatch
from anygauge.parallel.layout import Layout
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import PlacedModule

_INDEX_BYTES = 40  # for each row: its expert, its two places and its weights
# A second leg reads a rank's experts, and writes their gradient, once more. Up to this summed width for each expert
# that a token chooses, that takes about half as long as 4,096 tokens need on a link a tenth as fast as the memory.
_WIDEST_IN_TWO_LEGS = 4096


@dataclass(frozen=True)
class MoEConfig(SublayerConfig):
    routing: Routing
    expert: MLPConfig  # each of the routed ones. Its name is that of them all
    shared: MLPConfig | None = None  # what every token goes through as well
    router_name: str = "mlp.gate"

    rebuilt_for = "shared.gate_up"

    @property
    def experts(self) -> int:
        return self.routing.experts

    @property
    def width(self) -> int:
        return self.expert.width

    @property
    def shares_prefixes(self) -> bool:
        return True

    def routed_width(self, hidden: int) -> int:
        """Of the rows that go to the experts and come back."""
        return hidden

    def build(self, layer: str, config: ModelConfig, mesh: Mesh) -> nn.Module:
        return MoE(layer, self, config, mesh)

    def active_weights(self, hidden: int) -> int:
        shared = self.shared.active_weights(hidden) if self.shared else 0
        routed = self.routing.per_token * self.expert.active_weights(self.routed_width(hidden))
        return hidden * self.routing.experts + routed + shared

    def depth_scaled(self, style: InitStyle) -> tuple[str, ...]:
        router = (self.router_name.rpartition(".")[2],) if style == "torchtitan" else ()
        return router + self.expert.depth_scaled(style) + (self.shared.depth_scaled(style) if self.shared else ())

    def stacked_names(self, name: str) -> list[str]:
        parent, experts, rest = name.partition(f".{self.expert.name}.")
        stacks = stacks_of(self.expert)
        if not experts or (rest not in stacks and ".lora_" not in rest):
            return []
        ends = [f"{each}.weight" for each in stacks[rest]] if rest in stacks else [rest]
        return [f"{parent}{experts}{expert}.{end}" for expert in range(self.experts) for end in ends]

    def legs(self, layout: Layout) -> int:
        """It can't depend on the tokens, whose number differs between the ranks."""
        own_width = self.width * self.experts // layout.expert
        return 2 if layout.expert > 1 and own_width <= _WIDEST_IN_TWO_LEGS * self.routing.per_token else 1

    def footprint(self, setting: Setting) -> Footprint:
        """At an even load."""
        layout, size, hidden, width = setting.layout, setting.size, self.routed_width(setting.hidden), self.width
        shared = self.shared.footprint(_of_shared(setting)) if self.shared else Footprint(0, 0)
        rows, apart = self.routing.per_token / layout.tensor, layout.expert > 1
        scores = 8 * self.routing.experts / layout.tensor
        activating = size * width * self.expert.activation.kept()
        kept = rows * (activating + _INDEX_BYTES + apart * setting.input_of("experts.gate_up", hidden)) + scores
        # The shared expert's backward pass comes first. It leaves its input's gradient, and perhaps the input.
        freed = shared.kept - size * setting.hidden * (self.shared is not None)
        if "router" in setting.learning or (not apart and "experts.gate_up" in setting.learning):
            counted = _of_shared(setting).rebuilt_input_of("gate_up", setting.hidden)
            kept, freed = kept + size * setting.hidden - counted, freed - counted
        adapting = 2 * max(hidden, width) if setting.adapted and "experts.down" in setting.learning else 0
        legs, down, gate_up = self.legs(layout), *map(setting.gradient_of, ("experts.down", "experts.gate_up"))
        leg = rows * size / legs
        # While one leg is at the experts the other travels, and the later one finds the gradients of the earlier.
        travelling = (legs - 1) * 2 * leg * hidden
        other = travelling + (legs - 1) * max(0, down + gate_up - kept / legs)
        passing = max(
            leg * max(2 * hidden + width + max(adapting, 2 * hidden * self.expert.bias), 3 * hidden * apart)
            + travelling,  # forward
            leg * (hidden + 2 * width) + down + other,
            leg * width * self.expert.activation.passing(setting.kernels.triton, weighted=True) + other,
            leg * hidden * (2 - apart) + gate_up + self._piled(setting) + other,
        )
        return Footprint(shared.kept + kept, size * setting.hidden + max(shared.passing, passing - freed))

    def exchanges(self, setting: Setting) -> list[Exchange]:
        layout = setting.layout
        away = self.routing.per_token / layout.tensor * others(layout.expert)
        row = self.routed_width(setting.hidden) * setting.size
        there, back = away * (row + 4), away * row
        exchanges = [Exchange("expert", there, there), Exchange("expert", back, back, closes=True)]
        sums = (layout.tensor > 1 and not layout.sequence) + (self.shared is not None)
        return exchanges + [tensor_exit(setting)] * sums

    @staticmethod
    def _piled(setting: Setting) -> float:
        return setting.gradient_of("experts.down") * setting.layout.uses_fsdp


def with_routing(config: ModelConfig, kind: Callable[..., Routing]) -> ModelConfig:
    """With another kind of router in every mixture. `kind` takes the fields of the family's own `Routing`."""

    def rerouted(layer: Layer) -> Layer:
        return tuple(
            replace(each, config=replace(each.config, routing=kind(**vars(each.config.routing))))
            if isinstance(each.config, MoEConfig)
            else each
            for each in layer
        )

    return replace(
        config, layers=tuple(map(rerouted, config.layers)), predictors=tuple(map(rerouted, config.predictors))
    )


def _of_shared(setting: Setting) -> Setting:
    learning = {name.removeprefix("shared."): size for name, size in setting.learning.items()}
    return replace(setting, learning=learning)


class MoE(PlacedModule):
    """A variant overrides the steps of `forward`. They route only this rank's stretch of the tokens."""

    dispatch = Dispatch

    def __init__(self, layer: str, sizes: MoEConfig, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh, self.legs, self.expert_count = mesh, sizes.legs(mesh.layout), sizes.experts
        self.router = sizes.routing.build(layer, f"{layer}.{sizes.router_name}", config, mesh)
        self.experts = Experts(layer, sizes.expert, sizes.routed_width(config.hidden), config, mesh)
        self.shared = sizes.shared.build(layer, config, mesh) if sizes.shared else None

    @property
    def idle_weights(self) -> int:
        """In the experts that a token does not go to."""
        routing, stored = self.router.routing, self.experts.gate_up.weight.numel() + self.experts.down.weight.numel()
        return stored // routing.experts * (routing.experts - routing.per_token)

    def forward(self, x: Tensor, rebuild: Rebuild | None, context: Context) -> Tensor:
        mesh = self.mesh
        start, size = mesh.tensor.part(len(x))
        own = slice(start, start + size)
        chosen, weights = self.route(x[own], own, context)
        y, shared = self.through_experts(x, own, chosen, weights, rebuild, context)
        y = self.from_experts(y)
        if mesh.tensor.size > 1 and not mesh.layout.sequence:
            y = tensor.leave(pad(y, (0, 0, start, len(x) - own.stop)), mesh)
        return self.joined(y, shared, context)

    def route(self, x: Tensor, own: slice, context: Context) -> tuple[Tensor, Tensor]:
        chosen, weights = self.router(x, own, context)
        return chosen, weights

    def through_experts(
        self, x: Tensor, own: slice, chosen: Tensor, weights: Tensor, rebuild: Rebuild | None, context: Context
    ) -> tuple[Tensor, Tensor | None]:
        """The results of the routed experts, and of the shared one."""
        if self.mesh.expert.size > 1:
            return self.experts(self._exchange(chosen, x, rebuild, context), self.to_experts(x[own]), weights)
        y = self._routed_here(self.to_experts(x[own]), chosen, weights)
        return y, None if self.shared is None else self.shared(x, rebuild, context)

    def joined(self, routed: Tensor, shared: Tensor | None, context: Context) -> Tensor:
        return routed if shared is None else routed + shared

    def to_experts(self, x: Tensor) -> Tensor:
        return x

    def from_experts(self, y: Tensor) -> Tensor:
        return y

    def cases(self) -> list[Case]:
        return [PermutationCase(self.experts.down.outputs, self.router.routing.per_token)]

    def _counts(self, chosen: Tensor) -> Tensor:
        """A number past the last expert's stands for a row that goes to none."""
        return count_keys(chosen, torch.ones_like(chosen), self.router.routing.experts + 1)[: self.expert_count]

    def _routed_here(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        by_expert = Permutation.sorting(chosen)
        work = partial(self.experts.multiply, counts=self._counts(chosen), rebuild=Rebuild(by_expert.spread, x))
        return by_expert.collect(self.experts(work, by_expert.spread(x), by_expert.spread_each(weights)))

    def _exchange(self, chosen: Tensor, x: Tensor, rebuild: Rebuild | None, context: Context) -> Callable[..., Any]:
        """One of the shared expert's products runs while the first rows leave, and one while the last come back."""
        dispatch = context.dispatches.pop(self.router.layer, None)
        recomputing = dispatch is not None  # it stops at the last product, and results would come back in vain
        if dispatch is None:
            legs = chosen.tensor_split(self.legs)
            dispatch = self.dispatch(legs, torch.stack([self._counts(leg) for leg in legs]), self.mesh.expert)
            if torch.is_grad_enabled():
                context.dispatches[self.router.layer] = dispatch

        def work(own: Tensor, weights: Tensor) -> tuple[Tensor, Tensor | None]:
            sent = dispatch.send(own, weights)
            finish_shared = None if self.shared is None else self.shared.start(x, rebuild)
            returning = [
                leg.bring_back(self.experts.multiply(rows(), row_weights(), leg.counts), at_once=not recomputing)
                for leg, rows, row_weights in sent
            ]
            shared = None if finish_shared is None else finish_shared()
            return torch.cat([arrived() for arrived in returning]), shared

        return work
