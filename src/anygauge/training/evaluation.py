"""Loss on held-out data. Only a running sum is kept, so memory does not grow with the data."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from anygauge.data.dataset import Dataset
from anygauge.data.order import Indices
from anygauge.data.packing import micro_batches
from anygauge.job.schema import TrainSection
from anygauge.models.decoder import Decoder


@dataclass(frozen=True)
class Score:
    """The mean loss per trained token of one data set."""

    loss: float
    rows: int
    tokens: int

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 700 else math.exp(self.loss)


def evaluated_rows(dataset: Dataset, train: TrainSection) -> Indices:
    limit = train.eval_batches * train.batch_size if train.eval_batches else len(dataset)
    return np.arange(min(len(dataset), limit))


@torch.no_grad()
def score(
    model: Decoder, dataset: Dataset, rows: Indices, budget: int, stop: Callable[[], bool] = lambda: False
) -> Score:
    """When `stop` turns true, the score covers only the rows so far."""
    was_training = model.training
    model.eval()
    total, examples, tokens = torch.zeros((), dtype=torch.float64, device=model.device), 0, 0
    for pack in micro_batches(dataset, rows, budget):
        total += model(pack.to(model.device))
        examples, tokens = examples + len(pack.lengths), tokens + len(pack.targets)
        if stop():
            break
    model.train(was_training)
    return Score(total.item() / tokens, examples, tokens)


def combined_loss(scores: list[Score]) -> float:
    return sum(each.loss * each.tokens for each in scores) / sum(each.tokens for each in scores)
