"""A reward model learns to score the chosen answer above the rejected one (Ouyang et al., 2022, arXiv:2203.02155).

loss = -log sigmoid(chosen - rejected) + center_weight * (chosen + rejected)^2

The second term is from Eisenstein et al. (2023, arXiv:2312.09244).
"""

from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn.functional import logsigmoid

from anygauge.job.schema import Job
from anygauge.losses.pairwise import PairwiseLoss, sides
from anygauge.losses.settings import refuse_other_objectives
from anygauge.models.loss import ExampleKind, Head
from anygauge.models.spec import ModelSpec


@dataclass
class RewardLoss(PairwiseLoss):
    center_weight: float = 0.0
    examples: ExampleKind = "ranked"

    @classmethod
    def of(cls, job: Job, spec: ModelSpec) -> Self:
        refuse_other_objectives(job.train, "the reward loss")
        return cls(job.train.reward_center_weight)

    def summary(self) -> list[tuple[str, str]]:
        return [("Preferences", "a reward model, which gives a conversation one score")]

    def losses_and_margins(self, head: Head) -> tuple[Tensor, Tensor]:
        chosen, rejected = sides(head.rewards())
        return -logsigmoid(chosen - rejected) + self.center_weight * (chosen + rejected) ** 2, chosen - rejected
