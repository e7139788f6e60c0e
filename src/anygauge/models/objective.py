"""What a model learns beside its main loss (an even load, an indexer, tokens further ahead)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Objective:
    bias_rate: float = 0.0
    balance_weight: float = 0.0
    indexer: str = "frozen"
    mtp_weight: float = 0.0
    router_z_weight: float = 0.0
    sinkhorn: bool = False
    routing_group: int | None = None  # how many examples are routed together, if not each segment alone
    routing_parts: int = 1
    routing_zigzag: bool = False
    seq_aux_weight: float = 0.0
    indexer_weight: float = 1.0


class LossContext:
    """One micro-batch's part in a step: the factors on its summed losses, and what its layers measured.

    `factor` is that of the main loss, and `per_token` that of a loss over all real tokens.
    """

    def __init__(self, objective: Objective, factor: float, per_token: float) -> None:
        self.objective, self.factor, self.per_token = objective, factor, per_token
        # By quantity and layer, so that a layer which is computed again replaces its entry and counts once.
        self.measured: dict[tuple[str, str], Tensor] = {}

    def record(self, quantity: str, layer: str, value: Tensor) -> None:
        self.measured[quantity, layer] = value.detach()


def with_loss(x: Tensor, loss: Tensor, factor: float) -> Tensor:
    """x, whose backward pass also starts that of `factor * loss`. So a loss need not travel to the pipeline's end."""
    return _WithLoss.apply(x, loss, factor)


class _WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x) if x.ndim else x.clone()  # FSDP2 warns of a model whose result is a view

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor | None, ...]:
        return dx, dx.new_full((), ctx.factor, dtype=torch.float32), None
