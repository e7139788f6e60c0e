"""Direct preference optimisation (Rafailov et al., 2023, arXiv:2305.18290).

reward = beta * (log p(answer) - log p_reference(answer))
loss = -log sigmoid(reward of the chosen answer - reward of the rejected one)
"""

from dataclasses import dataclass
from typing import Literal, Self

from torch import Tensor
from torch.nn.functional import logsigmoid

from anygauge.job.errors import InputError
from anygauge.job.train_keys import TrainSection
from anygauge.losses.pairwise import PairwiseLoss
from anygauge.models.pack import Pack
from anygauge.models.spec import ModelSpec


@dataclass(frozen=True)
class DPO(PairwiseLoss):
    beta: float
    reference: Literal["base", "start"]

    @classmethod
    def of(cls, train: TrainSection, spec: ModelSpec) -> Self:
        """A new adapter starts as no change, so there the base model is the starting one, and needs no storing."""
        cls.refuse_other_objectives(train)
        whole_modules = spec.lora is not None and bool(spec.lora.extra_modules)
        if train.dpo_reference == "base" and spec.adapter and whole_modules:
            raise InputError("train.dpo_reference=base can't apply: the adapter replaces whole modules. Leave it out.")
        is_base = spec.lora is not None and not whole_modules and (train.dpo_reference == "base" or not spec.adapter)
        return cls(train.dpo_beta, "base" if is_base else "start")

    def summary(self) -> list[tuple[str, str]]:
        reference = "the base model" if self.reference == "base" else "the model as the run starts"
        return [("Preferences", f"DPO with beta {self.beta:g}, against {reference}")]

    def losses_and_margins(self, log_probabilities: Tensor, pack: Pack) -> tuple[Tensor, Tensor]:
        reference = pack.extras["reference"].view(-1, 2) if len(log_probabilities) else 0  # a rank may get no pair
        rewards = self.beta * (log_probabilities - reference)
        margins = rewards[:, 0] - rewards[:, 1]
        return -logsigmoid(margins), margins
