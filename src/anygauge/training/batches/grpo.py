"""GRPO's batch source. It samples for a round of steps, has the answers scored, and works out their advantages."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import torch

from anygauge.checkpoint.store import Tensors
from anygauge.data.examples import Examples
from anygauge.data.order import Indices
from anygauge.job.method_keys import GrpoSection
from anygauge.models.pack import UNTRAINED, Batch
from anygauge.parallel.collectives import all_reduce
from anygauge.parallel.mesh import Group
from anygauge.rewards.answers import Scoring
from anygauge.training.batches.grading import Grader
from anygauge.training.batches.rollouts import Extras, Floats, Rollouts
from anygauge.training.batches.sampled import SampledSource
from anygauge.training.evaluation import Score
from anygauge.training.reporting.samples import SampleLog

_ADDED_TO_THE_SPREAD = 1e-4  # as in TRL


def advantages_of(rewards: Floats, scale: str) -> Floats:
    """[groups, answers]: each reward less its group's mean. One that is NaN has none, and no say in the others'."""
    known = np.ma.masked_invalid(rewards)
    centred = (known - known.mean(1, keepdims=True)) * (known.max(1) > known.min(1))[:, None]  # exactly 0 if equal
    if scale != "none":
        centred /= known.std(1 if scale == "group" else None, ddof=1, keepdims=True) + _ADDED_TO_THE_SPREAD
    return np.ma.filled(centred, 0.0)


@dataclass
class GrpoSource(SampledSource):
    settings: GrpoSection
    steps: int
    grader: Grader
    log: SampleLog

    def batch(self, step: int, replicas: Group) -> Batch:
        own, taken = self.settings, (step - 1) % self.settings.round_steps
        parts = [self.order.at(own.data_step(step - taken + part)) for part in range(own.steps_per_round)]
        rollouts, logged = self._round(step - taken, np.concatenate(parts))
        bounds, part = self.count * np.cumsum([0, *map(len, parts)]), taken % own.steps_per_round
        answers = np.arange(bounds[part], bounds[part + 1])

        totals = self.grader.totals(rollouts.rewards).reshape(-1, self.count)
        advantages, lengths = advantages_of(totals, own.scale_advantages).flatten(), rollouts.lengths
        counted = answers[~self._are_cut(rollouts)[answers]] if own.mask_cut else answers
        tokens = int(lengths[counted].sum())
        learning = counted if own.kl_weight else counted[advantages[counted] != 0]  # the others have no gradient
        stands_for = tokens / max(1, lengths[learning].sum())

        def extras(answer: int) -> Extras:
            """The step divides the loss by its tokens, and the weight turns that into the mean that the job wants."""
            span, length = rollouts.span(answer), own.max_tokens if own.mean_over == "max_tokens" else lengths[answer]
            weight = 1 if own.mean_over == "tokens" else tokens / (len(answers) * length)
            values = {"advantage": advantages[answer], "weight": weight}
            values |= {"old": rollouts.old[span]} if rollouts.old.size else {}
            return values | ({"server": rollouts.sampled[span], "stands_for": stands_for} if own.server else {})

        packs = self._packs(self.prompts, rollouts, learning, self._budget, extras, trains=True)
        batch, equal = (
            self._batch(rollouts, answers, packs, tokens),
            ~advantages[answers].reshape(-1, self.count).any(1),
        )
        figures = self.grader.figures(rollouts.rewards[answers]) | {"equal_group_share": float(equal.mean())}
        return replace(batch, figures={"reward": math.nan, **figures, **batch.figures, **logged})

    def score(self, dataset: Examples, rows: Indices, budget: int, stop: Callable[[], bool]) -> Score:
        """The loss is minus the mean reward of greedy answers, so that lower is better."""
        figures = self.grader.of_greedy_answers(dataset, rows, self.sampler, self.sampling, stop) or {}
        return Score(0.0 - figures.get("reward", math.nan), len(rows), len(rows), figures)

    def tensors(self, step: int) -> Tensors:
        """Within a round, the weights that wrote its answers are gone."""
        rollouts, leads = self.rollouts, self.grader.world.leads
        return rollouts.tensors() if rollouts and leads and step % self.settings.round_steps else {}

    def epochs_after(self, step: int) -> Fraction:
        return self.order.epochs_after(step // self.settings.passes)

    def examples_after(self, step: int) -> int:
        return self.order.examples_after(step // self.settings.passes)

    def _round(self, step: int, rows: Indices) -> tuple[Rollouts, dict[str, float]]:
        """That which starts at this step, and what the rewards logged if it is new."""
        known, shape = self.rollouts, (len(rows) * self.count, len(self.grader.rewards))
        if known and known.step[0] == step and np.array_equal(known.rows, rows) and known.rewards.shape == shape:
            return known, {}
        rollouts = self._sample(self.prompts, rows, step)
        scoring = Scoring(step - 1, self.steps, float(self.epochs_after(step - 1)))
        logged = self.grader.grade(self.prompts, rollouts, scoring)
        if self.settings.round_steps > 1:
            rollouts.old = self._log_probabilities(rollouts)
        if self.grader.world.leads:
            rewards = rollouts.rewards[: self.count]
            named = [dict(zip(self.grader.rewards, each, strict=True)) for each in rewards.tolist()]
            answers, totals = self.grader.answers(self.prompts, rollouts, 0), self.grader.totals(rewards).tolist()
            self.log.write(step, answers, totals, named, scoring.extras)
        self.rollouts = rollouts
        return rollouts, logged

    def _log_probabilities(self, rollouts: Rollouts) -> Floats:
        """By the code that trains, so that a ratio shows the updates and not another kernel's rounding."""
        engine, mesh = self.engine, self.engine.mesh
        found = torch.zeros(len(rollouts.ids), device=engine.device)
        with engine.in_evaluation():
            for pack in self._packs(self.prompts, rollouts, np.arange(len(rollouts.lengths)), self._budget):
                whole, values = pack.whole, engine.forward(pack.to(engine.device), engine.loss.of_reference)
                if values is not None and mesh.tensor.rank == 0 and whole.examples:
                    places, mine = np.full(len(whole.tokens), -1), whole.places[mesh.context.rank]
                    spans = (rollouts.span(answer) for answer in whole.examples if answer >= 0)
                    places[whole.targets != UNTRAINED] = np.r_[*spans]
                    found[places[mine][places[mine] >= 0]] = values
        return all_reduce(found, mesh.world).cpu().double().numpy()
