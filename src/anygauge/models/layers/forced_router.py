"""Forced routing, for measuring speed: the experts' load is even from the first step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from anygauge.kernels.dropout import seed_of
from anygauge.kernels.keyed_noise import keyed_normal
from anygauge.models.config import ModelConfig
from anygauge.models.layers.context import Context
from anygauge.models.layers.router import Router, Routing
from anygauge.parallel.mesh import Mesh

FORCED_NOTE = "Routing is forced, so the model learns no routing. Use it only for speed."


@dataclass(frozen=True, kw_only=True)
class ForcedRouting(Routing):
    kind: bool | str  # a value of train.forced_routing

    def build(self, layer: str, name: str, config: ModelConfig, mesh: Mesh) -> Router:
        return _ROUTERS[self.kind](layer, name, self, config, mesh)


class TurnRouter(Router):
    """The chosen experts' weights are still the router's, so a step has the products of an ordinary one."""

    def choose(self, logits: Tensor, scores: Tensor, own: slice, context: Context) -> Tensor:
        return _turns(self.routing, own, context)


class MaskedTurnRouter(Router):
    """MindSpeed-LLM's: the router chooses as usual, and an expert that it did not choose has a weight of 0."""

    def forward(self, x: Tensor, own: slice, context: Context) -> tuple[Tensor, Tensor]:
        (chosen, weights), turns = super().forward(x, own, context), _turns(self.routing, own, context)
        return turns, (weights[:, None] * (turns[:, :, None] == chosen[:, None])).sum(2)


class RandomRouter(Router):
    """Megatron-LM's: standard normal numbers stand in for the logits, which get their gradient."""

    def logits(self, x: Tensor, own: slice, context: Context) -> Tensor:
        logits = super().logits(x, own, context)
        if context.cache:  # the example's later tokens are not known
            return logits
        return keyed_normal(context.token_keys[own] + seed_of(self.layer), logits.shape[1]) + (logits - logits.detach())


def _turns(routing: Routing, own: slice, context: Context) -> Tensor:
    """They follow from a token's place in its example, which no layout changes."""
    turns = context.own_turns[own, None]
    return (turns * routing.per_token + torch.arange(routing.per_token, device=turns.device)) % routing.experts


_ROUTERS: dict[bool | str, type[Router]] = {True: TurnRouter, "masked": MaskedTurnRouter, "random": RandomRouter}
