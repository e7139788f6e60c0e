"""Next-token cross-entropy, for pre-training and supervised fine-tuning (SFT)."""

from typing import Self

from torch import Tensor

from anygauge.job.schema import Job
from anygauge.models.loss import Head, Loss
from anygauge.models.objective import LossContext
from anygauge.models.pack import Pack
from anygauge.models.spec import ModelSpec


class Supervised(Loss):
    def __init__(self, group_size: int | None = None) -> None:
        self.group_size, self.capturable = group_size, group_size is None  # a graph's inputs have no weights

    @classmethod
    def of(cls, job: Job, spec: ModelSpec) -> Self:
        return cls(job.train.loss_group_size)

    def __call__(self, head: Head, pack: Pack, context: LossContext | None) -> Tensor:
        loss = head.cross_entropy(context.factor if context else 1.0)
        if context and head.token_losses is not None:
            context.record("token_losses", "", head.token_losses)  # for each source's loss
        return loss
