"""Chooses each token's experts, and keeps their load even."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from anygauge.kernels.linear.projection import Rebuild, linear
from anygauge.kernels.sinkhorn import balanced_scores
from anygauge.models.config import ModelConfig
from anygauge.models.layers.context import Context
from anygauge.models.layers.pieces import ZEROS, copied
from anygauge.models.objective import LossContext, with_loss
from anygauge.models.pack import upload
from anygauge.parallel.collectives import all_gather, all_reduce
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Piece, PlacedModule


@dataclass(frozen=True)
class Routing:
    experts: int
    per_token: int
    scoring: Literal["softmax", "sigmoid"]
    normalised: bool  # the chosen experts' weights add up to `scale`
    scale: float = 1.0
    groups: int = 1
    groups_per_token: int = 1
    has_bias: bool = False  # it sways the choice, and not the weights
    has_logit_bias: bool = False  # an ordinary one, which the gradient trains

    def __post_init__(self) -> None:
        if self.experts % self.groups or self.groups_per_token > self.groups:
            raise ValueError(f"n_group ({self.groups}) must divide n_routed_experts, and be at least topk_group")
        if self.per_token > self.experts:
            raise ValueError("num_experts_per_tok is above num_experts")
        if self.per_token > (reachable := self.experts // self.groups * self.groups_per_token):
            raise ValueError(
                f"num_experts_per_tok is above the {reachable} experts in topk_group of the n_group groups"
            )

    def build(self, layer: str, name: str, config: ModelConfig, mesh: Mesh) -> "Router":
        return Router(layer, name, self, config, mesh)


class Router(PlacedModule):
    """A variant overrides `logits`, `choose` or `forward`, and has a `Routing` that builds it."""

    weight: nn.Parameter
    bias: Tensor
    logit_bias: nn.Parameter | None

    def __init__(self, layer: str, name: str, routing: Routing, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.layer, self.routing, self.mesh = layer, routing, mesh
        weight = Piece.whole(f"{name}.weight", routing.experts, config.hidden)
        self.declare("weight", copied([weight], config.init, partial_gradient=True))
        self.logit_bias = None
        if routing.has_logit_bias:
            bias = Piece.whole(f"{name}.bias", routing.experts)
            self.declare("logit_bias", copied([bias], config.init, partial_gradient=True))
        if routing.has_bias:
            bias = Piece.whole(f"{name}.e_score_correction_bias", routing.experts)
            self.declare_state("bias", copied([bias.copied("weight_shards", False)], ZEROS, partial_gradient=False))

    def forward(self, x: Tensor, own: slice, context: Context) -> tuple[Tensor, Tensor]:
        """The experts and their fp32 weights, [tokens, experts per token]. x is the `own` stretch of the tokens."""
        routing, logits = self.routing, self.logits(x, own, context)
        scores = logits.sigmoid() if routing.scoring == "sigmoid" else logits.softmax(1)
        chosen = self.choose(logits.detach(), scores.detach(), own, context)
        weights = scores.gather(1, chosen)
        if routing.normalised:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if context.loss_context is not None:
            load = count_keys(chosen, context.real[own, None].expand_as(chosen), routing.experts)
            context.loss_context.record("load", self.layer, load)
            weights = self._with_balance_loss(weights, scores, own, context, context.loss_context)
            weights = self._with_z_loss(weights, logits, context.real[own], context.loss_context)
            weights = self._with_seq_aux_loss(weights, scores, context.real[own], context.loss_context)
        return chosen, weights * routing.scale

    def logits(self, x: Tensor, own: slice, context: Context) -> Tensor:
        # Rounded first, as FSDP2 would have, so that every layout makes the same choices.
        bias = None if self.logit_bias is None else self.logit_bias.to(x.dtype).float()
        return linear(x.float(), self.weight.to(x.dtype), bias, Rebuild(Tensor.float, x))

    def choose(self, logits: Tensor, scores: Tensor, own: slice, context: Context) -> Tensor:
        if context.loss_context is not None and context.loss_context.objective.sinkhorn:
            return self._balanced(logits, own, context).topk(self.routing.per_token).indices
        return self._best(scores)

    def move_bias(self, load: Tensor, rate: Tensor) -> None:
        """By the whole step's load. The biases keep their mean. A frozen router's are in no checkpoint, and stay."""
        if self.weight.requires_grad:
            moves = (load.mean() - load).sign().float()
            self.bias += rate * (moves - moves.mean())

    def gathered(self, rows: Tensor, own: slice, context: Context) -> Tensor:
        """From the rows of the `own` stretch to those of the whole pack, with the context ranks' end to end."""
        rows = all_reduce(pad(rows, (0, 0, own.start, len(context.real) - own.stop)), self.mesh.tensor)
        return rows if self.mesh.context.size == 1 else all_gather(rows, self.mesh.context)

    def _balanced(self, logits: Tensor, own: slice, context: Context) -> Tensor:
        """Every rank that has a part of the pack balances all of it."""
        mesh, whole, tokens = self.mesh, context.whole, len(context.real)
        logits = self.gathered(logits, own, context)
        places, pools = whole.places.flatten(), context.routing_groups.pools
        owners, real = (upload(each[places], logits.device) for each in (pools, whole.real.astype(np.float32)))
        everyones = balanced_scores(logits, owners, real, int(pools.max()) + 1)
        return everyones[mesh.context.rank * tokens :][own]

    def _with_z_loss(self, weights: Tensor, logits: Tensor, real: Tensor, loss_context: LossContext) -> Tensor:
        """As in ST-MoE (arXiv:2202.08906): the mean over the tokens of logsumexp(logits) ** 2."""
        if not loss_context.objective.router_z_weight:
            return weights
        loss = (logits.logsumexp(1).square() * real).sum()
        loss_context.record("router_z_loss", self.layer, loss)
        return with_loss(weights, loss, loss_context.objective.router_z_weight * loss_context.per_token)

    def _with_seq_aux_loss(self, weights: Tensor, scores: Tensor, real: Tensor, loss_context: LossContext) -> Tensor:
        """MindSpeed-LLM counts the zeros and ones of its mask of choices, as if they named experts 0 and 1."""
        if not loss_context.objective.seq_aux_weight:
            return weights
        routing = self.routing
        scores = scores + self.bias if routing.has_bias and routing.scoring == "sigmoid" else scores
        counted = scores[:, 0] * (routing.experts / routing.per_token - 1) + scores[:, 1:2].sum(1)
        loss = (routing.experts * counted / (scores.sum(1) + 1e-20) * real).sum()
        loss_context.record("seq_aux_loss", self.layer, loss)
        return with_loss(weights, loss, loss_context.objective.seq_aux_weight * loss_context.per_token)

    def _best(self, scores: Tensor) -> Tensor:
        routing = self.routing
        if routing.has_bias:
            scores = scores + self.bias
        if routing.groups_per_token < routing.groups:
            grouped = scores.unflatten(1, (routing.groups, -1))
            merits = grouped.topk(min(2, grouped.shape[2])).values.sum(2)
            best = merits.topk(routing.groups_per_token).indices
            barred = torch.ones_like(merits, dtype=torch.bool).scatter_(1, best, False)
            scores = grouped.masked_fill(barred[..., None], -torch.inf).flatten(1)
        return scores.topk(routing.per_token).indices

    def _with_balance_loss(
        self, weights: Tensor, scores: Tensor, own: slice, context: Context, loss_context: LossContext
    ) -> Tensor:
        """DeepSeek-V3's sequence-wise loss. It is 1 per token at an even load, however the step is cut."""
        if not loss_context.objective.balance_weight:
            return weights
        experts, examples, real = self.routing.experts, context.own_groups[own], context.real[own, None]
        best = scores.detach().topk(self.routing.per_token).indices
        counts = count_keys(
            examples[:, None] * experts + best, real.expand_as(best), len(context.whole.lengths) * experts
        )
        counts = all_reduce(all_reduce(counts, self.mesh.tensor), self.mesh.context).view(-1, experts)
        relative_load = counts * experts / counts.sum(1, keepdim=True).clamp(min=1)
        loss = (scores / (scores.sum(1, keepdim=True) + 1e-20) * (relative_load[examples] * real)).sum()
        loss_context.record("balance_loss", self.layer, loss)
        return with_loss(weights, loss, loss_context.objective.balance_weight * loss_context.per_token)


def count_keys(keys: Tensor, amounts: Tensor, size: int) -> Tensor:
    """bincount would make the host wait."""
    return amounts.new_zeros(size).scatter_add_(0, keys.flatten(), amounts.flatten())
