"""AdamW (Loshchilov and Hutter, 2019, arXiv:1711.05101).

weight -= lr * (decay * weight + mean / (sqrt(square) + eps)), with both averages corrected for their start at zero
"""

import torch
from torch import Tensor

from anygauge.job.optimizer_keys import OptimizerSection
from anygauge.kernels import dispatch
from anygauge.kernels.dispatch import Fast
from anygauge.optim.optimizer import Cohort, Optimizer, Update


class AdamW(Optimizer):
    roles = ("exp_avg", "exp_avg_sq")
    capturable = True

    def apply(self, gradients: list[Tensor], update: Update) -> None:
        for cohort in self.cohorts(gradients, update.lr):
            adamw_step(cohort, update, self.settings)


def adamw_step(cohort: Cohort, update: Update, settings: OptimizerSection) -> None:
    step = _fused_step if dispatch.takes(Fast.FUSED_ADAMW, update.skip.device) else _plain_step
    home = cohort.weights[0].device  # the host, if the optimizer is offloaded
    step(cohort, update._replace(divisor=update.divisor.to(home), skip=update.skip.to(home)), settings)


def _fused_step(cohort: Cohort, update: Update, settings: OptimizerSection) -> None:
    """The kernel divides and skips by itself, so the host never waits for the norm."""
    count = torch.empty_like(update.skip).fill_(update.number)
    torch._fused_adamw_(
        cohort.weights,
        cohort.gradients,
        cohort.states["exp_avg"],
        cohort.states["exp_avg_sq"],
        [],
        [count] * len(cohort.weights),
        lr=cohort.lr,
        beta1=settings.betas[0],
        beta2=settings.betas[1],
        weight_decay=cohort.decay,
        eps=settings.eps,
        amsgrad=False,
        maximize=False,
        grad_scale=update.divisor,
        found_inf=update.skip,
    )


def _plain_step(cohort: Cohort, update: Update, settings: OptimizerSection) -> None:
    if update.skip:
        return
    (first, second), (lr, decay, weights, gradients, states) = settings.betas, cohort
    for weight, gradient, mean, square in zip(weights, gradients, *states.values(), strict=True):
        mean.lerp_(gradient.div_(update.divisor), 1 - first)
        square.lerp_(gradient.square_(), 1 - second)
        spread = (square / (1 - second**update.number)).sqrt_().add_(settings.eps)
        weight.mul_(1 - lr * decay).addcdiv_(mean, spread, value=-lr / (1 - first**update.number))
