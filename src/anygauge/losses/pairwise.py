"""What the losses on whole answers share. Every example weighs the same."""

from abc import abstractmethod

from torch import Tensor

from anygauge.models.loss import ExampleKind, Head, Loss
from anygauge.models.objective import LossContext
from anygauge.models.pack import Batch, Pack


class AnswerLoss(Loss):
    @abstractmethod
    def losses_and_metrics(self, head: Head) -> tuple[Tensor, ...]:
        """For each example its loss, and then its value of each of `metrics`."""

    def denominator(self, batch: Batch) -> int:
        return len(batch.lengths)

    def __call__(self, head: Head, pack: Pack, context: LossContext | None) -> Tensor:
        # Every context rank has computed all examples, and so has every tensor-parallel rank.
        (losses, *measured), mesh = self.losses_and_metrics(head), head.mesh
        if context is not None:
            for name, values in zip(self.metrics, measured, strict=True):
                context.record(name, "", values.sum() / (mesh.context.size * mesh.tensor.size))
        return losses.sum() / mesh.context.size


class PairwiseLoss(AnswerLoss):
    """On a chosen and a rejected answer, which are neighbouring segments."""

    examples: ExampleKind = "pairs"
    metrics = ("reward_margin", "reward_accuracy")

    @abstractmethod
    def losses_and_margins(self, head: Head) -> tuple[Tensor, Tensor]:
        """Of each pair. The margin is the chosen answer's reward, less the rejected one's."""

    def losses_and_metrics(self, head: Head) -> tuple[Tensor, ...]:
        losses, margins = self.losses_and_margins(head)
        return losses, margins, margins > 0


def sides(by_segment: Tensor) -> tuple[Tensor, Tensor]:
    """The chosen answers' values, and the rejected ones'."""
    return by_segment[::2], by_segment[1::2]
