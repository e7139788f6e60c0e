"""Group relative policy optimisation (Shao et al., 2024, arXiv:2402.03300). For each token of a sampled answer:

    ratio = p / p_old
    loss = -min(ratio * advantage, clip(ratio) * advantage) + kl_weight * ratio * (p_ref / p - log(p_ref / p) - 1)

The ratio on the KL term makes its gradient unbiased, as in DeepSeek-V3.2 (arXiv:2512.02556) and in TRL. DAPO
(arXiv:2503.14476), Dr. GRPO (arXiv:2503.20783) and GSPO (arXiv:2507.18071) are settings. The batch source gives each
token its advantage and its weight in the mean; see `training/batches/grpo.py`.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from anygauge.job.method_keys import GrpoSection
from anygauge.job.schema import Job
from anygauge.losses.settings import REFERENCE_WORDS, choose_reference, refuse_other_objectives
from anygauge.models.loss import AnswerPlan, ExampleKind, Head, Loss, ReferenceKind
from anygauge.models.objective import LossContext
from anygauge.models.pack import Batch, Pack
from anygauge.models.spec import ModelSpec

_MOST_CORRECTION = 3.0  # truncated importance sampling, for answers that a server's slightly other model wrote


@dataclass
class GRPO(Loss):
    settings: GrpoSection
    reference: ReferenceKind
    metrics: tuple[str, ...]
    examples: ExampleKind = "prompts"

    @classmethod
    def of(cls, job: Job, spec: ModelSpec) -> Self:
        refuse_other_objectives(job.train, "GRPO")
        own = job.grpo
        metrics = {"kl": own.kl_weight, "clipped_share": own.round_steps > 1, "server_gap": own.server}
        reference = choose_reference(job.train, spec) if own.kl_weight else "none"
        return cls(own, reference, tuple(name for name, applies in metrics.items() if applies))

    @property
    def answers(self) -> AnswerPlan:
        own = self.settings
        return AnswerPlan(own.samples, own.max_tokens, own.temperature, own.top_p)

    def summary(self) -> list[tuple[str, str]]:
        own = self.settings
        kl = f"; KL weight {own.kl_weight:g}, against {REFERENCE_WORDS[self.reference]}" if own.kl_weight else ""
        answers = f"{own.samples} answers to each prompt, of up to {own.max_tokens:,} tokens"
        return [("GRPO", answers + kl), ("Rewards", ", ".join(own.rewards))]

    def denominator(self, batch: Batch) -> int:
        return max(1, batch.trained_tokens)  # every answer may be masked

    def of_reference(self, head: Head, pack: Pack, context: LossContext | None) -> Tensor:
        return head.log_probabilities(self.settings.temperature)

    def __call__(self, head: Head, pack: Pack, context: LossContext | None) -> Tensor:
        own, extras, log_p = self.settings, pack.extras, head.log_probabilities(self.settings.temperature)
        if not pack.whole.examples:  # this rank got no answer
            return log_p.sum()
        old = extras.get("old", log_p.detach())  # in a round of one step, they are the same
        log_ratio = by_token = log_p - old
        if own.ratio == "sequence":
            log_ratio = head.by_target(head.by_segment(by_token) / head.target_counts.clamp(min=1))
        ratio, advantage = log_ratio.exp(), extras["advantage"]
        gain, clipped = (
            ratio * advantage,
            ratio.clamp(1 - own.clip_low, 1 + (own.clip_high or own.clip_low)) * advantage,
        )
        losses, measured = -torch.minimum(gain, clipped), {"clipped_share": (clipped < gain).float()}
        if "server" in extras:
            losses = losses * (old - extras["server"]).exp().clamp(max=_MOST_CORRECTION)
            measured["server_gap"] = (old - extras["server"]).abs() * extras["stands_for"]
        if own.kl_weight:
            difference = extras["reference"] - log_p
            measured["kl"] = (difference.expm1() - difference) * by_token.exp()
            losses = losses + own.kl_weight * measured["kl"]
        if context is not None:
            for name in self.metrics:
                context.record(name, "", measured[name].sum() / head.mesh.tensor.size)
        return (losses * extras["weight"]).sum()
