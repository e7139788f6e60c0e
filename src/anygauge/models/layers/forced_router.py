"""Forced routing, for measuring speed: the tokens take the experts in turn, so the load is even from the first step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from anygauge.models.config import ModelConfig
from anygauge.models.layers.context import Context
from anygauge.models.layers.router import Router, Routing
from anygauge.parallel.mesh import Mesh

FORCED_NOTE = (
    "Routing is forced: tokens take the experts in turn, so the model learns no routing. Use it only for speed."
)


@dataclass(frozen=True)
class ForcedRouting(Routing):
    def build(self, layer: str, name: str, config: ModelConfig, mesh: Mesh) -> Router:
        return ForcedRouter(layer, name, self, config, mesh)


class ForcedRouter(Router):
    """The chosen experts' weights are still the router's, so a step has the products of an ordinary one."""

    def choose(self, logits: Tensor, scores: Tensor, own: slice, context: Context) -> Tensor:
        """The turn follows from a token's place in its example, which no layout changes."""
        per_token = self.routing.per_token
        turns = context.positions[own, None] * per_token + torch.arange(per_token, device=logits.device)
        return turns % self.routing.experts
