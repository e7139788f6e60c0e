"""What the layers remember of a batch of growing sequences. Each mixer makes the kind of cache that it needs."""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from anygauge.models.pack import upload


class LayerCache(Protocol):
    can_rewind: bool  # to an earlier token

    def select(self, sequences: list[int]) -> None:
        """Keeps only these sequences, in this order. One that is named twice is copied."""

    def join(self, other: Self, cache: "KVCache") -> None:
        """Puts the other's sequences after its own. `cache` has the lengths of both."""

    def bytes_for(self, tokens: int) -> int:
        """Of one sequence that long."""


C = TypeVar("C", bound=LayerCache)


class KVCache:
    """After `advance`, it also tells where each new token belongs. The new tokens lie end to end, as in a pack."""

    def __init__(self, sequences: int = 1, most_tokens: int = sys.maxsize) -> None:
        self.lengths = [0] * sequences  # with the new tokens
        self.most_tokens = most_tokens  # no room is set aside past this length
        self._layers: dict[str, Any] = {}

    def advance(self, new: Sequence[Sequence[int]], device: torch.device) -> None:
        """Each sequence must get at least one token."""
        counts, before = [len(tokens) for tokens in new], self.lengths
        self.lengths = [length + count for length, count in zip(before, counts, strict=True)]
        self.rows = [slice(stop - count, stop) for stop, count in zip(np.cumsum(counts).tolist(), counts, strict=True)]
        positions = np.concatenate([np.arange(*span) for span in zip(before, self.lengths, strict=True)])
        owners = np.repeat(np.arange(len(new)), counts)
        self.tokens, self.positions, self.owners = upload(np.stack((np.concatenate(new), positions, owners)), device)
        self.last_rows = upload(np.cumsum(counts) - 1, device)

    def of(self, name: str, kind: Callable[["KVCache"], C]) -> C:
        """A layer's own cache, which is made at its first use."""
        if name not in self._layers:
            self._layers[name] = kind(self)
        own: C = self._layers[name]
        return own

    def select(self, sequences: list[int]) -> None:
        self.lengths = [self.lengths[index] for index in sequences]
        for layer in self._layers.values():
            layer.select(sequences)

    def join(self, other: "KVCache") -> None:
        """Both must have been through the model."""
        self.lengths = self.lengths + other.lengths
        for name, layer in self._layers.items():
            layer.join(other._layers[name], self)

    def bytes_for(self, tokens: int) -> int:
        return sum(layer.bytes_for(tokens) for layer in self._layers.values())

    def restart(self, kept: str) -> None:
        """Forgets every token, and all caches but one."""
        self.lengths, self._layers = [0] * len(self.lengths), {kept: self._layers[kept]}

    def rewind(self, tokens: int) -> int:
        """Keeps the first tokens of its one sequence, or none if a layer can't go back. Returns how many are left."""
        if [tokens] != self.lengths and not all(layer.can_rewind for layer in self._layers.values()):
            self._layers, tokens = {}, 0
        self.lengths = [tokens]
        return tokens


class GrowingCache:
    """A row for each token, such as its keys and values. A sequence that ends leaves its room to the next."""

    can_rewind = True

    def __init__(self, cache: KVCache) -> None:
        self._held = torch.empty(0, 0)  # [sequences, tokens, ...], with room to spare in both
        self._sequences = 0

    def extend(self, rows: Tensor, cache: KVCache) -> Tensor:
        """Adds the new tokens' rows, and returns all of them: [sequences, the longest's tokens, ...]."""
        self._make_room(rows, cache)
        self._held[cache.owners, cache.positions] = rows
        return self._held[: self._sequences, : max(cache.lengths)]

    def select(self, sequences: list[int]) -> None:
        if len(sequences) > len(self._held):
            self._held = self._held[upload(np.array(sequences), self._held.device)]
        elif moved := [(place, index) for place, index in enumerate(sequences) if place != index]:
            places, indices = upload(np.array(moved).T.copy(), self._held.device)
            self._held[places] = self._held[indices]
        self._sequences = len(sequences)

    def join(self, other: Self, cache: KVCache) -> None:
        first = self._sequences
        self._make_room(self._held[0], cache)
        longest = max(cache.lengths[first:])
        self._held[first : self._sequences, :longest] = other._held[: other._sequences, :longest]

    def bytes_for(self, tokens: int) -> int:
        return tokens * self._held[0, 0].nbytes

    def _make_room(self, like: Tensor, cache: KVCache) -> None:
        (sequences, tokens), longest = self._held.shape[:2], max(cache.lengths)
        self._sequences = len(cache.lengths)
        if sequences < self._sequences or tokens < longest:
            room = tokens if tokens >= longest else max(longest, min(2 * longest, cache.most_tokens))
            # Attention multiplies the unused places by zero, so they must be finite.
            grown = like.new_zeros((max(sequences, self._sequences), room, *like.shape[1:]))
            if sequences:
                grown[:sequences, :tokens] = self._held
            self._held = grown


class RecurrentCache:
    """One state for each sequence, such as Mamba's. It is None at first."""

    can_rewind = False

    def __init__(self, cache: KVCache) -> None:
        self.states: list[Any] = [None] * len(cache.lengths)

    def select(self, sequences: list[int]) -> None:
        repeats = len(set(sequences)) < len(sequences)  # a state changes in place
        self.states = [copy.deepcopy(self.states[index]) if repeats else self.states[index] for index in sequences]

    def join(self, other: Self, cache: KVCache) -> None:
        self.states += other.states

    def bytes_for(self, tokens: int) -> int:
        return sum(each.nbytes for each in tree_leaves(self.states[0]) if isinstance(each, Tensor))


class TokenHistory:
    """The tokens themselves. LongRoPE turns all of a sequence's keys differently once it is longer than a limit."""

    can_rewind = True

    def __init__(self, cache: KVCache) -> None:
        self._tokens: list[list[int]] = [[] for _ in cache.lengths]

    def replayed_across(self, limit: int, new: Sequence[Sequence[int]], cache: KVCache) -> Sequence[Sequence[int]]:
        """What the model has to read: the new tokens or, if a sequence changes sides, all of them again."""
        before = self._tokens
        self._tokens = [[*old[:kept], *added] for old, kept, added in zip(before, cache.lengths, new, strict=True)]
        if all((len(old) > limit) == (len(now) > limit) for old, now in zip(before, self._tokens, strict=True)):
            return new
        cache.restart(kept="tokens")
        return self._tokens

    def select(self, sequences: list[int]) -> None:
        self._tokens = [self._tokens[index] for index in sequences]

    def join(self, other: Self, cache: KVCache) -> None:
        self._tokens += other._tokens

    def bytes_for(self, tokens: int) -> int:
        return 0
