"""How large a step is, and how large the micro-batches are that it is dealt into."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from anygauge.data.datasets.dataset import Datasets
from anygauge.data.datasets.rows import Rows
from anygauge.data.examples import Examples
from anygauge.data.packing import PIPELINE_MULTIPLE
from anygauge.models.loss import AnswerPlan
from anygauge.parallel.layout import Layout

_EXAMPLES_SAMPLED = 64


class MicroBatchSize(NamedTuple):
    tokens: int  # of a micro-batch, on one rank
    rounds: int  # micro-batches on each rank


@dataclass(frozen=True)
class StepSize:
    examples: int
    longest: int
    tokens: int
    varies: bool = False  # it stands for steps of any smaller size too
    stretch: float = 1.0  # see `row_stretch`

    @classmethod
    def largest(cls, datasets: Datasets, batch_size: int, pads_rows: bool) -> Self:
        train, longest = datasets.train, max(dataset.longest for dataset in datasets.all)
        tokens = batch_size * train.longest
        if isinstance(train, Rows) and batch_size <= len(train):
            tokens = int(np.sort(train.all_lengths)[-batch_size:].sum())
        varies = train.tokens < len(train) * train.longest
        return cls(batch_size, longest, tokens, varies, row_stretch(train) if pads_rows else 1.0)

    def with_answers(self, answers: AnswerPlan | None) -> Self:
        """If its examples are prompts. At worst every answer is as long as it may be, and none shares its prompt."""
        if answers is None:
            return self
        count, most = answers.samples, answers.max_tokens
        tokens = count * (self.tokens + self.examples * most)
        return type(self)(self.examples * count, self.longest + most, tokens, varies=True)

    def in_groups(self, size: int | None) -> Self:
        """If so many examples must stay in one micro-batch."""
        size = min(size or 1, self.examples)
        return replace(self, examples=math.ceil(self.examples / size), longest=self.longest * size)

    @property
    def is_even(self) -> bool:
        return self.tokens == self.examples * self.longest and not self.varies

    def cut(self, budget: int, layout: Layout) -> MicroBatchSize:
        """As `packing.deal` would: exactly for examples of one length, and otherwise on the safe side."""
        multiple = layout.data_ranks * layout.pipeline
        groups = math.ceil(min(self.tokens / budget, self.examples) / multiple) * multiple
        if self.is_even:
            while math.ceil(self.examples / groups) > max(1, budget // self.longest):
                groups = math.ceil((groups + 1 + groups // 20) / multiple) * multiple
            tokens = math.ceil(self.examples / groups) * self.longest
        elif self.varies and groups > multiple:  # a smaller step goes into fewer micro-batches, and can fill them
            tokens = max(self.longest, budget)
        else:
            tokens = max(self.longest, min(budget, self.tokens // groups + self.longest * (groups > 1)))
        if layout.pipeline > 1:
            tokens = math.ceil(tokens / PIPELINE_MULTIPLE) * PIPELINE_MULTIPLE
        return MicroBatchSize(math.ceil(tokens / layout.context_ranks), groups // layout.data_ranks)

    def cut_into_rows(self, budget: int, layout: Layout) -> MicroBatchSize:
        """As `packing.deal_rows` would, with the padding. Short rows can fill a budget more fully than the longest."""
        most = math.ceil(self.examples / layout.data_ranks)
        rows = min(most, max(1, budget // self.longest))
        if self.is_even or rows == most:
            return MicroBatchSize(rows * self.longest, math.ceil(math.ceil(self.examples / rows) / layout.data_ranks))
        rounds = math.ceil(min(self.tokens / budget, self.examples) / layout.data_ranks)
        return MicroBatchSize(max(self.longest, budget), max(2, rounds))


def row_stretch(dataset: Examples) -> float:
    """By how much a micro-batch outgrows its budget where an example is several rows, all padded to the longest.

    Such are a pair, a pack, and a window whose documents are kept apart. It is judged from a sample.
    """
    indices = np.unique(np.linspace(0, len(dataset) - 1, _EXAMPLES_SAMPLED, dtype=np.int64))
    sample = [[len(segment.inputs) for segment in dataset.segments(index)] for index in indices]
    alone = max(len(rows) * max(rows) / sum(rows) for rows in sample)
    together = sum(map(len, sample)) / len(sample) * max(map(max, sample)) / max(map(sum, sample))
    return max(alone, together)
