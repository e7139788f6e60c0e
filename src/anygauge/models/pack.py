"""The one batch format: examples laid end to end, padded only as far as a layout needs to cut them evenly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anygauge.devices.device import kind_of
from anygauge.parallel.mesh import Mesh

UNTRAINED = -1
WEIGHT = "weight"  # among a pack's extras: what each target's loss is multiplied by
POSITION = "position"  # among a segment's extras: each token's position, where that is not its place in the segment


@dataclass(frozen=True)
class WholePack:
    """A pack before the context ranks cut it. It stays on the host."""

    tokens: NDArray[np.int64]
    targets: NDArray[np.int64]  # each place's next token, if that is in the loss
    real: NDArray[np.bool_]  # false for padding
    positions: NDArray[np.int64]
    lengths: tuple[int, ...]
    places: NDArray[np.int64]  # [context ranks, the tokens of one]
    examples: tuple[int, ...] = ()  # the one that each segment belongs to, without any of padding
    # A loss's own inputs, by name.
    by_segment: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    by_token: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    # If any segment goes on from a shared prompt: that prompt's length for each segment, or 0. The prompt is the
    # nearest segment before it that has none.
    prefixes: tuple[int, ...] = ()

    @cached_property
    def segments(self) -> NDArray[np.int64]:
        """The number of each place's segment."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def share(self, mesh: Mesh) -> "Pack":
        mine, ring = self.places[mesh.context.rank], mesh.ring.size
        trained = np.flatnonzero(self.targets[mine] != UNTRAINED)
        by_token = {name: values[mine] for name, values in self.by_token.items()}
        given = by_token.pop(POSITION, None)
        extras = self.by_segment | {name: values[trained] for name, values in by_token.items()}
        return Pack(
            tokens=torch.from_numpy(self.tokens[mine]),
            positions=torch.from_numpy(self.positions[mine]),
            offsets=torch.from_numpy((np.cumsum([0, *self.lengths]) // ring).astype(np.int32)),
            lengths=tuple(length // ring for length in self.lengths),
            trained=torch.from_numpy(trained),
            targets=torch.from_numpy(self.targets[mine][trained]),
            real_tokens=int(self.real[mine].sum()),
            whole=self,
            extras={name: torch.from_numpy(values) for name, values in extras.items()},
            has_prefixes=bool(self.prefixes),
            given_positions=None if given is None else torch.from_numpy(given).long(),
        )

    def ahead(self) -> Self:
        """Each place takes the token and the target of the next one in its example."""
        real = np.append(self.real[1:] & (self.positions[1:] > 0), False)
        targets = np.where(real, np.roll(self.targets, -1), UNTRAINED)
        return replace(self, tokens=np.roll(self.tokens, -1) * real, targets=targets, real=real)


@dataclass(frozen=True)
class Pack:
    """Under context parallelism the tokens are this rank's, and the boundaries those of its position in the ring."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each example
    offsets: Tensor  # [examples + 1], int32: where each example starts
    lengths: tuple[int, ...]  # the same boundaries, on the host
    trained: Tensor  # [trained tokens]: the places whose next token is in the loss
    targets: Tensor  # [trained tokens]: those next tokens
    real_tokens: int
    whole: WholePack
    extras: dict[str, Any] = field(default_factory=dict)  # a loss's inputs: values for the segments, or the targets
    has_prefixes: bool = False  # whether a segment goes on from another
    given_positions: Tensor | None = None  # [tokens], if they restart elsewhere than attention does

    @property
    def position_ids(self) -> Tensor:
        """For RoPE, or a table of positions."""
        return self.positions if self.given_positions is None else self.given_positions

    def to(self, device: torch.device) -> Self:
        tensors: dict[str, Any] = {
            name: upload(value, device) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        extras = {name: upload(each, device) for name, each in self.extras.items() if isinstance(each, Tensor)}
        return replace(self, **tensors, extras=self.extras | extras)


@dataclass(frozen=True)
class Batch:
    """One step. The packs are this rank's micro-batches, and the counts are over all ranks."""

    packs: list[Pack]
    trained_tokens: int
    tokens: int
    lengths: Sequence[int] | NDArray[np.int64] = ()  # of its examples
    figures: Mapping[str, float] = field(default_factory=dict)  # that its source measured, such as the rewards


def upload(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the device."""
    tensor = torch.as_tensor(values)
    pins = tensor.is_cpu and kind_of(device).streams
    return tensor.pin_memory().to(device, non_blocking=True) if pins else tensor.to(device)
