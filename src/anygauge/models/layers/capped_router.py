"""Token dropping, as in GShard (arXiv:2006.16668): an expert takes only so many of an example's tokens."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from anygauge.models.config import ModelConfig
from anygauge.models.layers.context import Context
from anygauge.models.layers.router import Router, Routing, count_keys
from anygauge.models.pack import upload
from anygauge.parallel.mesh import Mesh


@dataclass(frozen=True, kw_only=True)
class CappedRouting(Routing):
    capacity_factor: float  # over an even share

    def build(self, layer: str, name: str, config: ModelConfig, mesh: Mesh) -> Router:
        return CappedRouter(layer, name, self, config, mesh)


class CappedRouter(Router):
    routing: CappedRouting

    def forward(self, x: Tensor, own: slice, context: Context) -> tuple[Tensor, Tensor]:
        chosen, weights = super().forward(x, own, context)
        if context.cache:  # the example's later tokens are not known
            return chosen, weights
        everyones = self.gathered(torch.stack((chosen.float(), weights.detach()), 1).flatten(1), own, context)
        in_order = everyones[upload(context.whole.places.flatten().argsort(), x.device)]
        experts, merits = in_order.chunk(2, 1)
        places = upload(context.whole.places[self.mesh.context.rank][own], x.device)
        dropped = self._beyond_capacity(experts.long(), merits, context)[places]
        if context.loss_context is not None and context.loss_context.objective.bias_rate:  # as in Megatron
            kept = count_keys(chosen, context.real[own, None] * ~dropped, self.routing.experts)
            context.loss_context.record("load", self.layer, kept)
        if self.mesh.expert.size > 1:  # a row for no expert is not sent
            chosen = chosen.masked_fill(dropped, self.routing.experts)
        return chosen, weights.masked_fill(dropped, 0)

    def _beyond_capacity(self, chosen: Tensor, weights: Tensor, context: Context) -> Tensor:
        """Over the whole pack. Each expert keeps its highest weights, and of equal ones the earlier."""
        routing, whole, device = self.routing, context.whole, chosen.device
        pools = context.routing_groups.pools
        shares = np.bincount(pools, whole.real) * routing.per_token / routing.experts
        capacities = np.ceil(shares * routing.capacity_factor)[pools] * whole.real
        examples = np.where(whole.real, pools, -1)  # padding takes no one's place
        queues = (upload(examples, device)[:, None] * routing.experts + chosen).flatten()
        best_first = weights.flatten().argsort(descending=True, stable=True)
        queued, within = queues[best_first].sort(stable=True)
        ahead = torch.arange(len(queued), device=device) - torch.searchsorted(queued, queued)
        ahead = torch.empty_like(ahead).scatter_(0, best_first[within], ahead).view_as(chosen)
        return ahead >= upload(capacities.clip(max=len(queued)).astype(np.int64), device)[:, None]
