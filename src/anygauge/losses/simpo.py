"""Simple preference optimisation (Meng et al., 2024, arXiv:2405.14734). It needs no reference model.

reward = beta * log p(answer) / the answer's tokens
loss = -log sigmoid(reward of the chosen answer - reward of the rejected one - gamma)
"""

from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn.functional import logsigmoid

from anygauge.job.schema import Job
from anygauge.losses.pairwise import PairwiseLoss, sides
from anygauge.losses.settings import refuse_other_objectives
from anygauge.models.loss import Head
from anygauge.models.spec import ModelSpec


@dataclass
class SimPO(PairwiseLoss):
    beta: float
    gamma: float

    @classmethod
    def of(cls, job: Job, spec: ModelSpec) -> Self:
        refuse_other_objectives(job.train, "SimPO")
        return cls(job.train.simpo_beta, job.train.simpo_gamma)

    def summary(self) -> list[tuple[str, str]]:
        return [("Preferences", f"SimPO with beta {self.beta:g} and gamma {self.gamma:g}")]

    def losses_and_margins(self, head: Head) -> tuple[Tensor, Tensor]:
        chosen, rejected = sides(self.beta * head.sequence_log_probabilities() / head.target_counts)
        return -logsigmoid(chosen - rejected - self.gamma), chosen - rejected
