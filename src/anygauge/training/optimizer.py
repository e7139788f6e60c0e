"""AdamW. Unscaling, clipping and skipping happen inside the fused kernel, so the host never waits for the norm."""

import torch
from torch import Tensor, nn

from anygauge.checkpoint.store import WEIGHTS, Tensors
from anygauge.job.schema import OptimizerSection
from anygauge.parallel.placement import trained_parameters


class AdamW:
    """Calls PyTorch's kernel directly: the state is then plain tensors that the placements describe."""

    def __init__(self, model: nn.Module, settings: OptimizerSection) -> None:
        self._settings = settings
        trained = trained_parameters(model)
        self._placements = [placement for _, placement in trained]
        self._parameters: list[Tensor] = [parameter for parameter, _ in trained]
        self._means = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._by_decay: dict[float, list[int]] = {}
        for index, parameter in enumerate(self._parameters):
            self._by_decay.setdefault(settings.weight_decay if parameter.ndim > 1 else 0.0, []).append(index)

    def tensors(self) -> Tensors:
        """Views of everything that a checkpoint holds."""
        roles = {WEIGHTS: self._parameters, "exp_avg": self._means, "exp_avg_sq": self._squares}
        return {
            role: [
                part for placed, tensor in zip(self._placements, stored, strict=True) for part in placed.split(tensor)
            ]
            for role, stored in roles.items()
        }

    @torch.no_grad()
    def step(self, loss: Tensor, lr: float, update: int, loss_scale: float) -> Tensor:
        """Applies update number `update` unless the loss or the norm is not finite. Returns the unclipped norm."""
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in self._parameters]
        norm = _norm(gradients) / loss_scale
        settings = self._settings
        excess = ((norm + 1e-6) / settings.clip_norm).clamp(min=1) if settings.clip_norm else torch.ones_like(norm)
        skip = (~(norm.isfinite() & loss.isfinite())).float()
        count = torch.full_like(norm, update)
        for decay, members in self._by_decay.items():
            parameters, grads, means, squares = (
                [tensors[index] for index in members]
                for tensors in (self._parameters, gradients, self._means, self._squares)
            )
            torch._fused_adamw_(
                parameters,
                grads,
                means,
                squares,
                [],
                [count] * len(members),
                lr=lr,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                weight_decay=decay,
                eps=settings.eps,
                amsgrad=False,
                maximize=False,
                grad_scale=excess * loss_scale,
                found_inf=skip,
            )
        for parameter in self._parameters:
            parameter.grad = None
        return norm


def _norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cpu:  # row by row: one running fp32 sum over millions of elements loses digits
        rows = torch.cat([torch.linalg.vector_norm(each, dim=-1).flatten() for each in gradients])
        return torch.linalg.vector_norm(rows.double()).float()
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
