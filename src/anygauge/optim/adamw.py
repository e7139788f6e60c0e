"""AdamW (Loshchilov and Hutter, 2019, arXiv:1711.05101).

weight -= lr * (decay * weight + mean / (sqrt(square) + eps)), with both averages corrected for their start at zero
"""

import torch
from torch import Tensor, nn

from anygauge.job.optimizer_keys import OptimizerSection
from anygauge.kernels import dispatch
from anygauge.kernels.dispatch import Fast
from anygauge.optim.optimizer import Optimizer, Update


class AdamW(Optimizer):
    roles = ("exp_avg", "exp_avg_sq")

    def __init__(self, model: nn.Module, settings: OptimizerSection) -> None:
        super().__init__(model, settings)
        self._by_decay: dict[float, list[int]] = {}
        for index, weight in enumerate(self.weights()):
            if weight.numel():
                decays = weight.ndim > 1 or settings.decay_norms
                self._by_decay.setdefault(settings.weight_decay if decays else 0.0, []).append(index)

    def apply(self, gradients: list[Tensor], update: Update) -> None:
        step = self._fused_step if dispatch.takes(Fast.FUSED_ADAMW, update.skip.device) else self._plain_step
        weights = self.weights()
        if not weights:  # a pipeline stage that an adapter does not reach
            return
        home = weights[0].device  # the host, if the optimizer is offloaded
        update = update._replace(divisor=update.divisor.to(home), skip=update.skip.to(home))
        everything = weights, gradients, *([state[role] for state in self.states] for role in self.roles)
        for decay, members in self._by_decay.items():
            step([[tensors[index] for index in members] for tensors in everything], decay, update)

    def _fused_step(self, tensors: list[list[Tensor]], decay: float, update: Update) -> None:
        """The kernel divides and skips by itself, so the host never waits for the norm."""
        (weights, gradients, means, squares), count = tensors, torch.empty_like(update.skip).fill_(update.number)
        torch._fused_adamw_(
            weights,
            gradients,
            means,
            squares,
            [],
            [count] * len(weights),
            lr=update.lr,
            beta1=self.settings.betas[0],
            beta2=self.settings.betas[1],
            weight_decay=decay,
            eps=self.settings.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=update.divisor,
            found_inf=update.skip,
        )

    def _plain_step(self, tensors: list[list[Tensor]], decay: float, update: Update) -> None:
        if update.skip:
            return
        (first, second), (lr, number, divisor, _) = self.settings.betas, update
        for weight, gradient, mean, square in zip(*tensors, strict=True):
            mean.lerp_(gradient.div_(divisor), 1 - first)
            square.lerp_(gradient.square_(), 1 - second)
            spread = (square / (1 - second**number)).sqrt_().add_(self.settings.eps)
            weight.mul_(1 - lr * decay).addcdiv_(mean, spread, value=-lr / (1 - first**number))
