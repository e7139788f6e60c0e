"""Cross-entropy with PaLM's z-loss (Chowdhery et al., 2022, arXiv:2204.02311): weight * logsumexp(logits) ** 2.

The logged loss stays the cross-entropy.
"""

from torch import Tensor

from anygauge.kernels.head_loss import ZLoss
from anygauge.losses.supervised import Supervised
from anygauge.models.loss import Head
from anygauge.models.objective import LossContext
from anygauge.models.pack import Pack


class WithZLoss(Supervised):
    metrics = ("z_loss",)

    def __init__(self, weight: float) -> None:
        self._weight, self.capturable = weight, False  # a graph's trial has the plain cross-entropy

    def __call__(self, head: Head, pack: Pack, context: LossContext | None) -> Tensor:
        if context is None:
            return super().__call__(head, pack, context)
        head.z_loss = ZLoss(self._weight, pack.targets.new_zeros(()).float())
        loss = super().__call__(head, pack, context)
        context.record("z_loss", "", head.z_loss.squares / head.mesh.tensor.size)
        return loss
