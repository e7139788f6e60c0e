"""Loss on held-out data. Only a running sum is kept, so memory does not grow with the data."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch

from anygauge.data.examples import Examples
from anygauge.data.order import Indices
from anygauge.data.readers.sources import short_names
from anygauge.devices.device import widest_float
from anygauge.models.objective import LossContext
from anygauge.models.pack import Pack
from anygauge.parallel.collectives import all_reduce
from anygauge.training.engine import Engine
from anygauge.training.reference import with_reference

_EXAMPLES_PER_RANK_BETWEEN_STOPS = 64


@dataclass(frozen=True)
class Score:
    """The mean loss per trained token of one data set, and any metrics of the loss or of the task."""

    loss: float
    rows: int
    tokens: int
    metrics: dict[str, float] = field(default_factory=dict, hash=False)
    sources: dict[str, "Score"] = field(default_factory=dict, hash=False)  # if it is a split of several

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 700 else math.exp(self.loss)

    def figures(self) -> dict[str, float | None]:
        """As JSON can hold them."""
        figures = {"loss": self.loss, "perplexity": self.perplexity, "rows": self.rows, "tokens": self.tokens}
        return {name: value if math.isfinite(value) else None for name, value in (figures | self.metrics).items()}


def with_each_source(scores: dict[str, Score]) -> dict[str, Score]:
    """Each set, and after it its sources as SET/SOURCE."""
    listed: dict[str, Score] = {}
    for name, whole in scores.items():
        listed |= {name: whole} | {f"{name}/{source}": own for source, own in whole.sources.items()}
    return listed


def some_batches(dataset: Examples, batches: int | None, batch_size: int) -> Sequence[int]:
    """Spread evenly, so that every source has its share."""
    if batches is None or batches * batch_size >= len(dataset):
        return range(len(dataset))
    return [index * len(dataset) // (batches * batch_size) for index in range(batches * batch_size)]


def score(
    engine: Engine,
    dataset: Examples,
    rows: Sequence[int] | Indices,
    budget: int,
    stop: Callable[[], bool] = lambda: False,
) -> Score:
    """Every rank calls it, and gets the same. When `stop` turns true, the score covers only the rows so far."""
    totals, examples, tokens = np.zeros(1 + len(engine.loss.metrics)), 0, 0
    while examples < len(rows):
        indices = np.array(rows[examples : examples + _EXAMPLES_PER_RANK_BETWEEN_STOPS * engine.mesh.data.size])
        totals += _sums(engine, engine.micro_batches(dataset, indices, budget), engine.loss.metrics)
        examples, tokens = examples + len(indices), tokens + engine.loss.denominator(dataset.batch(indices, []))
        if stop():
            break
    loss, *metrics = (totals / tokens).tolist()
    return Score(loss, examples, tokens, dict(zip(engine.loss.metrics, metrics, strict=True)))


def summed_loss(engine: Engine, packs: Iterable[Pack]) -> float:
    """Over the packs of all ranks."""
    return _sums(engine, packs, ())[0]


def _sums(engine: Engine, packs: Iterable[Pack], metrics: tuple[str, ...]) -> list[float]:
    """Of the loss, and then of these of its metrics."""
    totals = torch.zeros(1 + len(metrics), dtype=widest_float(engine.device), device=engine.device)
    with engine.in_evaluation():
        for pack in with_reference(engine, list(packs)):
            context = LossContext(engine.objective, 1.0, 1.0)
            totals[0] += engine.summed_loss(pack, context if metrics else None)
            for (name, _), value in context.measured.items():
                totals[1 + metrics.index(name)] += value
    return all_reduce(totals, engine.mesh.world).tolist()


def by_source(
    datasets: list[Examples], batches: int | None, batch_size: int
) -> Iterator[tuple[str, Examples, Indices]]:
    """Each named set, or each source of a split, with the examples of it to evaluate."""
    for dataset in datasets:
        rows = np.array(some_batches(dataset, batches, batch_size), np.int64)
        names = short_names(dataset.source_names) if len(dataset.source_names) > 1 else [dataset.name]
        sources = dataset.sources_of(rows)
        for source in np.unique(sources):
            yield names[source], dataset, rows[sources == source]


def combined_loss(scores: list[Score]) -> float:
    tokens = sum(each.tokens for each in scores)
    return sum(each.loss * each.tokens for each in scores) / tokens if tokens else math.nan


def combined_metrics(scores: list[Score]) -> dict[str, float]:
    """Those of the loss, which are means over the rows. One that does not apply to a source has no say there."""
    combined = {}
    for name in dict.fromkeys(name for each in scores for name in each.metrics):
        known = [each for each in scores if name in each.metrics]
        combined[name] = fmean([each.metrics[name] for each in known], [each.rows for each in known])
    return combined
