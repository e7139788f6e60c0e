"""What every layer is told of the tokens that it gets. Most of it is worked out only if a layer asks."""

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from anygauge.kernels.attention.key_blocks import Reach
from anygauge.kernels.attention.shared_prefix import SharedPrefixes
from anygauge.kernels.keyed_noise import scrambled
from anygauge.kernels.permutation import Permutation
from anygauge.models.kv_cache import KVCache
from anygauge.models.layers.rotary import Rotary
from anygauge.models.objective import LossContext
from anygauge.models.pack import Pack, WholePack, upload
from anygauge.models.routing_groups import RoutingGroups
from anygauge.parallel.experts import Dispatch
from anygauge.parallel.mesh import Mesh


class Context:
    """It has a `cache` while the model generates, and otherwise a `pack`. Only a training step has a `loss_context`."""

    def __init__(
        self,
        sequence: Pack | KVCache,
        positions: Tensor,
        frequencies: Mapping[Rotary, Tensor],
        mesh: Mesh,
        loss_context: LossContext | None,
    ) -> None:
        self._sequence, self.loss_context, self._mesh, self._device = sequence, loss_context, mesh, positions.device
        self.positions, self.cache = positions, sequence if isinstance(sequence, KVCache) else None
        # The cosines and sines of each distinct RoPE, which the layers that use it share.
        self.rope = {rotary: self._table(rotary, each) for rotary, each in frequencies.items()}
        self.passed: dict[str, tuple[Tensor, ...]] = {}  # what one module leaves for later layers, such as shared keys
        self.dispatches: dict[str, Dispatch] = {}  # by layer, so that recomputing one does not wait for its sizes again

    @property
    def pack(self) -> Pack:
        assert isinstance(self._sequence, Pack)
        return self._sequence

    @property
    def whole(self) -> WholePack:
        return self.pack.whole

    @cached_property
    def host_tokens(self) -> Tensor:
        """This rank's. A pack has them on the host already, so training does not wait for the device."""
        return self.cache.tokens.cpu() if self.cache else torch.from_numpy(self.whole.tokens[self._places])

    @cached_property
    def real(self) -> Tensor:
        """1 for each of this rank's tokens, and 0 for padding."""
        return upload(self.whole.real[self._places].astype(np.float32), self._device)

    @cached_property
    def routing_groups(self) -> RoutingGroups:
        return RoutingGroups.of(self.whole)

    @cached_property
    def own_groups(self) -> Tensor:
        return upload(self.routing_groups.groups[self._places], self._device)

    @cached_property
    def own_turns(self) -> Tensor:
        return self.positions if self.cache else upload(self.routing_groups.turns[self._places], self._device)

    @cached_property
    def token_keys(self) -> Tensor:
        """A number for each token that follows from its segment's tokens and its position, on any layout."""
        whole = self.whole
        terms = scrambled(torch.from_numpy((whole.tokens << 32) + whole.positions + 1)).numpy() * whole.real
        sums = np.zeros(len(whole.lengths), np.int64)
        np.add.at(sums, whole.segments, terms)
        return scrambled(upload((sums[whole.segments] + whole.positions)[self._places], self._device))

    @cached_property
    def whole_positions(self) -> Tensor:
        return upload(self.whole.positions, self._device)

    @cached_property
    def shared_prefixes(self) -> SharedPrefixes:
        return SharedPrefixes(self.whole.lengths, self.whole.prefixes, partial(upload, device=self._device))

    @cached_property
    def order(self) -> Permutation | None:
        """From the context ranks' tokens end to end, to the pack's own order. Only a ring mixes them."""
        if self._mesh.ring.size == 1:
            return None
        return Permutation.sorting(upload(self.whole.places.flatten(), self._device))

    @cached_property
    def reach(self) -> Reach:
        if cache := self.cache:  # each token's keys are those of its own sequence
            ends = zip(cache.rows, cache.lengths, strict=True)
            last = np.concatenate([np.arange(rows.start - rows.stop, 0) + length for rows, length in ends])
            bounds = np.stack((np.zeros_like(last), last))
        else:
            bounds = np.stack((self._places - self.whole.positions[self._places], self._places))
        return Reach(bounds, upload(bounds, self._device))

    def _table(self, rotary: Rotary, frequencies: Tensor) -> tuple[Tensor, Tensor]:
        if rotary.switches_at:
            is_long = self._sequence_lengths() > rotary.switches_at
            frequencies = frequencies[upload(is_long.astype(np.int64), self._device) if is_long.any() else 0]
        angles = self.positions[:, None] * frequencies
        return angles.cos() * rotary.amplitude, angles.sin() * rotary.amplitude

    def _sequence_lengths(self) -> np.ndarray:
        """For each token, that of its own example, without padding."""
        if cache := self.cache:
            return np.repeat(cache.lengths, [rows.stop - rows.start for rows in cache.rows])
        return np.bincount(self.whole.segments, self.whole.real)[self.whole.segments[self._places]]

    @property
    def _places(self) -> np.ndarray:
        return self.whole.places[self._mesh.context.rank]
