"""Direct preference optimisation (Rafailov et al., 2023, arXiv:2305.18290).

reward = beta * (log p(answer) - log p_reference(answer))
loss = -log sigmoid(reward of the chosen answer - reward of the rejected one)
"""

from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn.functional import logsigmoid

from anygauge.job.schema import Job
from anygauge.losses.pairwise import PairwiseLoss, sides
from anygauge.losses.settings import REFERENCE_WORDS, choose_reference, refuse_other_objectives
from anygauge.models.loss import Head, ReferenceKind
from anygauge.models.spec import ModelSpec


@dataclass
class DPO(PairwiseLoss):
    beta: float
    reference: ReferenceKind

    @classmethod
    def of(cls, job: Job, spec: ModelSpec) -> Self:
        refuse_other_objectives(job.train, "DPO")
        return cls(job.train.dpo_beta, choose_reference(job.train, spec))

    def summary(self) -> list[tuple[str, str]]:
        return [("Preferences", f"DPO with beta {self.beta:g}, against {REFERENCE_WORDS[self.reference]}")]

    def losses_and_margins(self, head: Head) -> tuple[Tensor, Tensor]:
        reference = head.pack.extras.get("reference", 0)  # a rank may get no pair
        chosen, rejected = sides(self.beta * (head.sequence_log_probabilities() - reference))
        return -logsigmoid(margins := chosen - rejected), margins
