"""What the losses on a chosen and a rejected answer share. Every pair weighs the same."""

from abc import ABC, abstractmethod

from torch import Tensor

from anygauge.job.errors import InputError
from anygauge.job.train_keys import TrainSection
from anygauge.models.loss import Head
from anygauge.models.objective import LossContext
from anygauge.models.pack import Batch, Pack


class PairwiseLoss(ABC):
    metrics = ("reward_margin", "reward_accuracy")
    capturable = False

    @abstractmethod
    def losses_and_margins(self, log_probabilities: Tensor, pack: Pack) -> tuple[Tensor, Tensor]:
        """Of each pair, from its answers' log-probabilities: [pairs, chosen | rejected]."""

    def denominator(self, batch: Batch) -> int:
        return len(batch.lengths)

    def __call__(self, head: Head, pack: Pack, context: LossContext | None) -> Tensor:
        losses, margins = self.losses_and_margins(head.sequence_log_probabilities().view(-1, 2), pack)
        # Every context rank has computed all pairs, and so has every tensor-parallel rank.
        mesh = head.mesh
        if context is not None:
            for name, values in zip(self.metrics, (margins, margins > 0), strict=True):
                context.record(name, "", values.sum() / (mesh.context.size * mesh.tensor.size))
        return losses.sum() / mesh.context.size

    @classmethod
    def refuse_other_objectives(cls, train: TrainSection) -> None:
        if train.mtp_weight or train.indexer == "warmup":
            raise InputError(
                f"Pairs of answers train by {cls.__name__} alone. Leave out train.mtp_weight and train.indexer=warmup."
            )
