"""Odds ratio preference optimisation (Hong et al., 2024, arXiv:2403.07691). It needs no reference model.

With p an answer's geometric mean probability per token, and odds = p / (1 - p):

loss = -log p of the chosen answer - beta * log sigmoid(log odds of the chosen - log odds of the rejected)
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from anygauge.job.schema import Job
from anygauge.losses.pairwise import PairwiseLoss, sides
from anygauge.losses.settings import refuse_other_objectives
from anygauge.models.loss import Head
from anygauge.models.spec import ModelSpec

_NEARLY_CERTAIN = -1e-7  # at 0, the odds would be infinite


@dataclass
class ORPO(PairwiseLoss):
    beta: float

    @classmethod
    def of(cls, job: Job, spec: ModelSpec) -> Self:
        refuse_other_objectives(job.train, "ORPO")
        return cls(job.train.orpo_beta)

    def summary(self) -> list[tuple[str, str]]:
        return [("Preferences", f"ORPO with beta {self.beta:g}")]

    def losses_and_margins(self, head: Head) -> tuple[Tensor, Tensor]:
        log_p = head.sequence_log_probabilities() / head.target_counts
        log_odds = log_p - (-log_p.clamp(max=_NEARLY_CERTAIN).expm1()).log()
        (chosen, rejected), log_odds_ratio = sides(log_p), torch.sub(*sides(log_odds))
        return -chosen - self.beta * logsigmoid(log_odds_ratio), self.beta * (chosen - rejected)
