"""The batch source of a method that trains on the model's own answers. As it is, it serves on-policy distillation."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from anygauge.checkpoint.store import Tensors
from anygauge.data.datasets.segment_list import SegmentList
from anygauge.data.examples import Examples
from anygauge.data.order import Indices, Order
from anygauge.generation.sampler import Completion, Sampling
from anygauge.kernels.dropout import seed_of
from anygauge.models.pack import Batch, Pack
from anygauge.parallel.mesh import Group
from anygauge.training.batches.rollouts import Extras, Rollouts
from anygauge.training.batches.samplers import Sampler
from anygauge.training.engine import Engine
from anygauge.training.evaluation import Score, summed_loss


@dataclass
class SampledSource:
    """Nothing is prepared ahead, since the samples must come from the weights as they are."""

    prompts: Examples
    order: Order
    engine: Engine
    sampler: Sampler
    sampling: Sampling
    count: int  # of answers to each prompt
    seed: int

    def __post_init__(self) -> None:
        self._budget = 0
        self.rollouts: Rollouts | None = None  # the latest. A step that ran out of memory is tried again on them

    def batch(self, step: int, replicas: Group) -> Batch:
        if self.rollouts is None or self.rollouts.step[0] != step:
            self.rollouts = self._sample(self.prompts, self.order.at(step), step)
        answers = np.arange(len(self.rollouts.lengths))
        packs = self._packs(self.prompts, self.rollouts, answers, self._budget, trains=True)
        return self._batch(self.rollouts, answers, packs, int(self.rollouts.lengths.sum()))

    def score(self, dataset: Examples, rows: Indices, budget: int, stop: Callable[[], bool]) -> Score:
        """On new samples, with the same seeds each time."""
        if len(written := self._write(dataset, rows, 0, stop)) < len(rows):
            return Score(math.nan, 0, 1)
        rollouts = Rollouts.of(0, rows, written)
        packs, tokens = self._packs(dataset, rollouts, np.arange(len(rows)), budget), len(rollouts.ids)
        return Score(summed_loss(self.engine, packs) / tokens, len(rows), tokens)

    def probes(self, step: int) -> Iterator[list[Pack]]:
        """The first prompt, with an answer of one token."""
        rollouts = Rollouts.of(step, np.arange(1), [Completion([0], [0.0])])
        yield self._packs(self.prompts, rollouts, np.arange(1), self._budget, lambda _: {"advantage": 1, "weight": 1})

    def set_budget(self, tokens: int) -> None:
        self._budget = tokens

    def problem_ahead(self) -> str | None:
        return None

    def tensors(self, step: int) -> Tensors:
        return {}

    def epochs_after(self, step: int) -> Fraction:
        return self.order.epochs_after(step)

    def examples_after(self, step: int) -> int:
        return self.order.examples_after(step)

    def close(self) -> None:
        self.sampler.close()

    def _sample(self, dataset: Examples, rows: Indices, step: int) -> Rollouts:
        return Rollouts.of(step, rows, self._write(dataset, rows, step, lambda: False))

    def _write(self, dataset: Examples, rows: Indices, step: int, stop: Callable[[], bool]) -> list[Completion]:
        seeds = [[seed_of(f"{self.seed}/sample {step} {row} {number}") for number in range(self.count)] for row in rows]
        return self.sampler.sample([dataset[row][0].tolist() for row in rows], seeds, self.sampling, stop)

    def _packs(
        self,
        dataset: Examples,
        rollouts: Rollouts,
        answers: Indices,
        budget: int,
        extras: Callable[[int], Extras] = lambda _: {},
        trains: bool = False,
    ) -> list[Pack]:
        """This rank's. A group is cut only to fit a micro-batch, or to give every rank some work."""
        layout, groups = self.engine.mesh.layout, answers // rollouts.count
        prompts = {group: dataset[rollouts.rows[group]][0].astype(np.int64) for group in np.unique(groups)}
        shares = next(iter(self.engine.stages.values())).config.shares_prompts and layout.context_ranks == 1
        per_rank = math.ceil(rollouts.lengths[answers].sum() / layout.data_ranks)
        examples = SegmentList(
            [
                example
                for group, prompt in prompts.items()
                for own, room in [(answers[groups == group].tolist(), min(budget, len(prompt) + per_rank) * shares)]
                for example in rollouts.examples(prompt, own, extras, room)
            ]
        )
        return list(self.engine.micro_batches(examples, examples.indices, budget, trains))

    def _batch(self, rollouts: Rollouts, answers: Indices, packs: list[Pack], trained_tokens: int) -> Batch:
        """Its tokens count each prompt once, on any layout."""
        lengths, groups = rollouts.lengths[answers], answers // rollouts.count
        prompts = self.prompts.lengths(rollouts.rows[groups])
        tokens = int(lengths.sum() + prompts[:: rollouts.count].sum())
        figures = {
            "answer_tokens": float(lengths.mean()),
            "cut_share": float(self._are_cut(rollouts)[answers].mean()),
            "entropy": float(rollouts.entropies[answers].sum() / lengths.sum()),
        }
        return Batch(packs, trained_tokens, tokens, np.append(prompts[:: rollouts.count], lengths), figures)

    def _are_cut(self, rollouts: Rollouts) -> np.ndarray:
        return ~np.isin(rollouts.ids[rollouts.ends - 1], list(self.sampling.stop_ids))
