"""Work that needs a whole block of a tensor, such as one matrix, of which the ranks hold only parts.

One of the ranks that hold a part of a block owns it. It gets the other parts, works, and sends the result to every
holder. That goes in rounds of two all-to-alls, so that no rank holds many whole blocks at once.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from anygauge.kernels.spans import ONLY_THE_ENDS
from anygauge.parallel.mesh import Group
from anygauge.parallel.placement import Piece, Shape

ROUND_VALUES = 2**26  # that an owner takes on at once, unless one block is larger


class Block(NamedTuple):
    name: str  # of its logical tensor
    start: Shape
    shape: Shape
    strands: int = 1  # the matrices whose rows alternate in it


class Part(NamedTuple):
    block: Block
    start: Shape  # within the block
    shape: Shape

    @classmethod
    def of(cls, block: Block, piece: Piece) -> "Part":
        return cls(block, tuple(own - low for own, low in zip(piece.start, block.start, strict=True)), piece.shape)

    def view_of(self, whole: Tensor) -> Tensor:
        return whole[tuple(slice(start, start + size) for start, size in zip(self.start, self.shape, strict=True))]


class _Round:
    """This rank's transfers, each with the other rank. Both sides list them in the same order."""

    def __init__(self) -> None:
        self.owned: dict[tuple[Shape, int], list[Block]] = defaultdict(list)  # alike ones are worked on together
        self.sent: list[tuple[int, Part]] = []
        self.received: list[tuple[int, Part]] = []
        self.returned: list[tuple[int, Part]] = []
        self.regained: list[tuple[int, Part]] = []


class WholeBlocks:
    def __init__(self, parts: Sequence[Part], world: Group) -> None:
        self._parts, self._world = parts, world

    @cached_property
    def _rounds(self) -> list[_Round]:
        """At the first use. Earlier, other ranks may still be loading, which can outlast a collective's time limit."""
        parts, world = self._parts, self._world
        # A dry run has no other ranks to ask, and so can't agree with them on several rounds.
        is_dry, everyones = ONLY_THE_ENDS.get(), [parts if rank == world.rank else [] for rank in range(world.size)]
        if world.size > 1 and not is_dry:
            dist.all_gather_object(everyones, parts, group=world.handle)
        return _plan(everyones, world.rank, math.inf if is_dry else ROUND_VALUES)

    def apply(self, values: Sequence[Tensor], work: Callable[[Tensor, int], Tensor], like: Tensor) -> None:
        """Replaces each part's values by the result. `work` takes [blocks, *shape] and their strands.

        The blocks travel, and are worked on, in the type and on the device of `like`. Every rank must call it together.
        """
        own = dict(zip(self._parts, values, strict=True))
        for turn in self._rounds:
            stacks = {kind: like.new_empty((len(blocks), *kind[0])) for kind, blocks in turn.owned.items()}
            wholes = {
                block: whole for kind in stacks for block, whole in zip(turn.owned[kind], stacks[kind], strict=True)
            }
            self._trade(
                [(rank, own[part]) for rank, part in turn.sent],
                [(rank, part.view_of(wholes[part.block])) for rank, part in turn.received],
                like,
            )
            for (_, strands), stack in stacks.items():
                stack.copy_(work(stack, strands))
            self._trade(
                [(rank, part.view_of(wholes[part.block])) for rank, part in turn.returned],
                [(rank, own[part]) for rank, part in turn.regained],
                like,
            )

    def _trade(self, sources: list[tuple[int, Tensor]], targets: list[tuple[int, Tensor]], like: Tensor) -> None:
        me = self._world.rank
        _copy(*([view for rank, view in side if rank == me] for side in (targets, sources)))
        if self._world.size == 1:
            return
        (leaving, sent, sizes_sent, slots_sent), (arriving, received, sizes_received, slots_received) = (
            self._buffer(side, like) for side in (sources, targets)
        )
        _copy(slots_sent, leaving)
        dist.all_to_all_single(received, sent, sizes_received, sizes_sent, group=self._world.handle)
        _copy(arriving, slots_received)

    def _buffer(
        self, views: list[tuple[int, Tensor]], like: Tensor
    ) -> tuple[list[Tensor], Tensor, list[int], list[Tensor]]:
        """The views that travel, in the order of their ranks; a buffer; its size for each rank; each view's slot."""
        views = sorted((each for each in views if each[0] != self._world.rank), key=lambda each: each[0])
        sizes = [0] * self._world.size
        for rank, view in views:
            sizes[rank] += view.numel()
        ordered, buffer = [view for _, view in views], like.new_empty(sum(sizes))
        slots = buffer.split([view.numel() for view in ordered]) if ordered else ()
        return ordered, buffer, sizes, [slot.view(view.shape) for slot, view in zip(slots, ordered, strict=True)]


def _plan(everyones: Sequence[Sequence[Part]], me: int, most: float) -> list[_Round]:
    """The largest blocks first, each to the holder that has the least to do. Every rank comes to the same plan."""
    holders: dict[Block, list[tuple[int, Part]]] = defaultdict(list)
    for rank, parts in enumerate(everyones):
        for part in parts:
            holders[part.block].append((rank, part))
    rounds = [_Round()]
    load, turns, filled = ([0] * len(everyones) for _ in range(3))
    for block in sorted(holders, key=lambda block: (-math.prod(block.shape), block.shape, block)):
        held, size = holders[block], math.prod(block.shape)
        owner = min((rank for rank, _ in held), key=load.__getitem__)
        if filled[owner] and filled[owner] + size > most:
            turns[owner], filled[owner] = turns[owner] + 1, 0
        load[owner], filled[owner] = load[owner] + size, filled[owner] + size
        if turns[owner] == len(rounds):
            rounds.append(_Round())
        if any(rank == me for rank, _ in held):
            _add_transfers(rounds[turns[owner]], block, held, owner, me)
    return rounds


def _add_transfers(turn: _Round, block: Block, held: list[tuple[int, Part]], owner: int, me: int) -> None:
    """Of the copies of a part, the nearest is sent: the owner's own, if it has one."""
    senders = {part: rank for rank, part in sorted(held, key=lambda each: -abs(each[0] - owner))}
    turn.sent += [(owner, part) for part, rank in senders.items() if rank == me]
    turn.regained += [(owner, part) for rank, part in held if rank == me]
    if owner == me:
        turn.owned[block.shape, block.strands].append(block)
        turn.received += [(rank, part) for part, rank in senders.items()]
        turn.returned += held


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
