"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024, arXiv:2402.01306), on single answers that are good or bad.

gain = log p(answer) - log p_reference(answer) - baseline
loss = weight * (1 - sigmoid(beta * gain)) for a good answer, and the same of -gain for a bad one

The baseline estimates the KL divergence from the reference, over the whole step. See `training/batches/labelled.py`.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from anygauge.job.schema import Job
from anygauge.losses.pairwise import AnswerLoss
from anygauge.losses.settings import REFERENCE_WORDS, choose_reference, refuse_other_objectives
from anygauge.models.loss import ExampleKind, Head, ReferenceKind
from anygauge.models.spec import ModelSpec


@dataclass
class KTO(AnswerLoss):
    beta: float
    weights: tuple[float, float]  # of good answers, and of bad ones
    reference: ReferenceKind
    examples: ExampleKind = "labelled"

    metrics = ("reward_margin", "reward_accuracy")

    @classmethod
    def of(cls, job: Job, spec: ModelSpec) -> Self:
        refuse_other_objectives(job.train, "KTO")
        return cls(job.train.kto_beta, job.train.kto_weights, choose_reference(job.train, spec))

    def summary(self) -> list[tuple[str, str]]:
        return [("Preferences", f"KTO with beta {self.beta:g}, against {REFERENCE_WORDS[self.reference]}")]

    def losses_and_metrics(self, head: Head) -> tuple[Tensor, ...]:
        scores, extras = head.sequence_log_probabilities(), head.pack.extras
        is_good = extras.get("is_good", scores) > 0  # a rank may get no answer
        gains = self.beta * (scores - extras["reference"] - extras.get("baseline", 0.0))
        margins = gains.where(is_good, -gains)
        return torch.where(is_good, *self.weights) * (-margins).sigmoid(), margins, margins > 0
