"""What training needs of a set of examples, whether they are rows or windows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from anygauge.data.order import Indices
from anygauge.models.pack import UNTRAINED, Batch, Pack

Tokens = tuple[NDArray[np.integer], NDArray[np.bool_]]  # ids, and whether predicting each is in the loss


class Segment(NamedTuple):
    """Tokens that attend to each other, with their targets already shifted, so that any cut of them is valid."""

    inputs: Indices
    targets: Indices
    example: int = 0  # its number in the data set, where a loss needs that
    extras: Mapping[str, float | NDArray[np.floating]] = {}  # a loss's own inputs: one value, or one for each token
    prefix: int = 0  # the length of the shared prompt that it goes on from; see `WholePack.prefixes`


def as_segment(tokens: Tokens) -> Segment:
    ids, trained = tokens[0].astype(np.int64), tokens[1]
    return Segment(ids, np.append(np.where(trained[1:], ids[1:], UNTRAINED), UNTRAINED))


class Packable(Protocol):
    def segments(self, index: int) -> list[Segment]: ...

    def lengths(self, indices: Indices) -> Indices: ...


class Examples(ABC):
    name: str
    source_names: list[str]
    sizes: list[int]  # the examples of each source; in training data, an index runs through the sources in turn
    longest: int
    tokens: int
    has_conversations = False
    whole_epochs = True  # an epoch ends with a short step, and does not run on into the next

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def longest_sequence(self) -> int:
        return self.longest

    def batch(self, indices: Indices, packs: list[Pack]) -> Batch:
        """Of these examples, of which `packs` are this rank's share."""
        lengths = self.lengths(indices)
        return Batch(packs, self.trained_tokens(indices), int(lengths.sum()), lengths)

    @abstractmethod
    def __getitem__(self, index: int) -> Tokens: ...

    @abstractmethod
    def segments(self, index: int) -> list[Segment]: ...

    @abstractmethod
    def lengths(self, indices: Indices) -> Indices: ...

    @abstractmethod
    def sources_of(self, indices: Indices) -> Indices: ...

    @abstractmethod
    def trained_tokens(self, indices: Indices) -> int: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """Of the tokens, so that moving or reformatting a file is no change."""
