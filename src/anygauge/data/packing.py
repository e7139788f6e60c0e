"""Cuts a step's examples into micro-batches and lays each out as a Pack."""

import heapq
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from anygauge.data.dataset import Dataset, Tokens
from anygauge.data.order import Indices
from anygauge.models.pack import Pack


def deal(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Groups of examples, each within `budget` tokens and about as full as the others. A longer example goes alone."""
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    groups = [[index] for index in longest_first if lengths[index] > budget]
    rest = longest_first[len(groups) :]
    count = math.ceil(sum(lengths[index] for index in rest) / budget)
    emptiest = [(0, len(groups) + group) for group in range(count)]
    groups += [[] for _ in range(count)]
    for index in rest:
        if emptiest[0][0] + lengths[index] > budget:
            heapq.heappush(emptiest, (0, len(groups)))
            groups.append([])
        load, group = emptiest[0]
        groups[group].append(index)
        heapq.heapreplace(emptiest, (load + lengths[index], group))
    return groups


def pack(examples: Sequence[Tokens]) -> Pack:
    lengths = [len(ids) for ids, _ in examples]
    offsets = np.cumsum([0, *lengths])
    tokens = np.concatenate([ids for ids, _ in examples], dtype=np.int64)
    is_target = np.concatenate([trained for _, trained in examples])
    is_target[offsets[:-1]] = False  # an example is never predicted from the one before it
    targets = np.flatnonzero(is_target)
    return Pack(
        tokens=torch.from_numpy(tokens),
        positions=torch.from_numpy(np.arange(len(tokens)) - np.repeat(offsets[:-1], lengths)),
        offsets=torch.from_numpy(offsets.astype(np.int32)),
        lengths=tuple(lengths),
        trained=torch.from_numpy(targets - 1),
        targets=torch.from_numpy(tokens[targets]),
    )


def micro_batches(dataset: Dataset, indices: Indices, budget: int) -> Iterator[Pack]:
    for group in deal(dataset.lengths[indices].tolist(), budget):
        yield pack([dataset[indices[place]] for place in group])
