"""Next-token cross-entropy, for pre-training and supervised fine-tuning (SFT). Every trained token weighs the same."""

from dataclasses import dataclass
from typing import Literal, Self

from torch import Tensor

from anygauge.job.train_keys import TrainSection
from anygauge.models.loss import Head
from anygauge.models.objective import LossContext
from anygauge.models.pack import Batch, Pack
from anygauge.models.spec import ModelSpec


@dataclass(frozen=True)
class Supervised:
    metrics: tuple[str, ...] = ()
    reference: Literal["none"] = "none"
    capturable: bool = True

    @classmethod
    def of(cls, train: TrainSection, spec: ModelSpec) -> Self:
        return cls()

    def summary(self) -> list[tuple[str, str]]:
        return []

    def denominator(self, batch: Batch) -> int:
        return batch.trained_tokens

    def __call__(self, head: Head, pack: Pack, context: LossContext | None) -> Tensor:
        return head.cross_entropy(context.factor if context else 1.0)
