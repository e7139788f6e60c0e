"""Distillation: at each trained token, the student learns the teacher's whole prediction.

The forward KL on given answers is that of Hinton et al. (2015, arXiv:1503.02531). On the student's own samples it is
on-policy distillation (Agarwal et al., 2023, arXiv:2306.13649), where no gradient goes through the sampling.
"""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from anygauge.job.method_keys import DistillSection
from anygauge.job.schema import Job
from anygauge.kernels.head_divergence import Logits
from anygauge.losses.settings import refuse_other_objectives
from anygauge.models.loss import AnswerPlan, ExampleKind, Head, Loss, ReferenceKind
from anygauge.models.objective import LossContext
from anygauge.models.pack import Pack
from anygauge.models.spec import ModelSpec


@dataclass
class Distillation(Loss):
    settings: DistillSection
    examples: ExampleKind
    reference: ReferenceKind = "teacher"

    @classmethod
    def of(cls, job: Job, spec: ModelSpec) -> Self:
        refuse_other_objectives(job.train, "distillation")
        return cls(job.distill, "prompts" if job.distill.answers == "sampled" else "any")

    @property
    def answers(self) -> AnswerPlan | None:
        return (
            AnswerPlan(1, self.settings.max_tokens, self.settings.temperature) if self.examples == "prompts" else None
        )

    def summary(self) -> list[tuple[str, str]]:
        own = self.settings
        return [("Teacher", f"{own.teacher}: {own.kl} KL on {own.answers} answers, at temperature {own.temperature:g}")]

    def of_reference(self, head: Head, pack: Pack, context: LossContext | None) -> Logits:
        return head.logits(self.settings.temperature)

    def __call__(self, head: Head, pack: Pack, context: LossContext | None) -> Tensor:
        reverse, factor = self.settings.kl == "reverse", context.factor if context else 1.0
        return head.divergence(pack.extras["reference"], reverse, self.settings.temperature, factor)
