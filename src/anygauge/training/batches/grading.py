"""Has the rewards score sampled answers. The ranks each take some whole groups."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from anygauge.data.datasets.prompts import Prompts
from anygauge.data.examples import Examples
from anygauge.data.order import Indices
from anygauge.data.templates.template import Template
from anygauge.generation.sampler import Sampling
from anygauge.job.errors import RunError
from anygauge.parallel.mesh import Group
from anygauge.parallel.world import World
from anygauge.rewards.answers import Reward, SampledAnswer, Scoring
from anygauge.rewards.scoring import score_answers, weighted_sums
from anygauge.training.batches.rollouts import Floats, Rollouts
from anygauge.training.batches.samplers import Sampler
from anygauge.training.batches.source import NoBatch


@dataclass(frozen=True)
class Grader:
    rewards: dict[str, Reward]
    weights: list[float]
    template: Template
    stops: list[int]
    world: World

    def grade(self, dataset: Examples, rollouts: Rollouts, scoring: Scoring) -> dict[str, float]:
        """Fills in their `rewards`, and returns what users' functions have logged. Every rank calls it together."""
        first, count = Group(self.world.size, self.world.rank).part(len(rollouts.rows))
        answers = [each for group in range(first, first + count) for each in self.answers(dataset, rollouts, group)]
        try:
            own: Any = score_answers(self.rewards, answers, scoring), scoring.metrics
        except RunError as error:  # raised here, it would leave the other ranks waiting
            own = error
        parts = self.world.gather(own)
        if failure := next((each for each in parts if isinstance(each, RunError)), None):
            raise NoBatch(str(failure))
        rollouts.rewards = np.concatenate([scores for scores, _ in parts])
        names = dict.fromkeys(name for _, logged in parts for name in logged)
        return {f"logged/{name}": fmean(x for _, logged in parts for x in logged.get(name, ())) for name in names}

    def of_greedy_answers(
        self, dataset: Examples, rows: Indices, sampler: Sampler, sampling: Sampling, stop: Callable[[], bool]
    ) -> dict[str, float] | None:
        """Each reward's mean, or None after a stop."""
        prompts, greedy = [dataset[row][0].tolist() for row in rows], replace(sampling, temperature=0.0, top_p=1.0)
        if len(written := sampler.sample(prompts, [[0]] * len(rows), greedy, stop)) < len(rows):
            return None
        # Always as at a run's end, or a reward that follows a schedule would make the scores incomparable.
        self.grade(dataset, rollouts := Rollouts.of(0, rows, written), Scoring(1, 1, 1.0))
        return self.figures(rollouts.rewards, spreads=False)

    def answers(self, dataset: Examples, rollouts: Rollouts, group: int) -> list[SampledAnswer]:
        assert isinstance(dataset, Prompts)
        row, tokenizer, answers = dataset.row(rollouts.rows[group]), self.template.tokenizer, []
        hidden = {tokenizer.markers[each] for each in tokenizer.special} | ({*self.stops} & {*tokenizer.added.values()})
        prompt = dataset[rollouts.rows[group]][0].tolist()
        hidden -= {tokenizer.markers.get(each) for each in self.template.reasoning_markers}
        for answer in range(group * rollouts.count, (group + 1) * rollouts.count):
            ids = rollouts.ids[rollouts.span(answer)].tolist()
            text = tokenizer.decode([each for each in ids if each not in hidden and each < tokenizer.size])
            answers.append(SampledAnswer(row, ids, text, self.template.after_reasoning(prompt, text)))
        return answers

    def totals(self, rewards: Floats) -> Floats:
        return weighted_sums(rewards, self.weights)

    def figures(self, rewards: Floats, spreads: bool = True) -> dict[str, float]:
        """Of the answers that each reward applies to."""
        figures = {}
        for name, values in {"": self.totals(rewards), **dict(zip(self.rewards, rewards.T, strict=True))}.items():
            if len(known := values[~np.isnan(values)]):
                suffix = f"/{name}" if name else ""
                figures[f"reward{suffix}"] = float(known.mean())
                figures |= {f"reward_std{suffix}": float(known.std(ddof=len(known) > 1))} if spreads else {}
        return figures
