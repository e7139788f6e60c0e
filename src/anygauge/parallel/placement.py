"""The placement descriptor: which parts of which logical tensors a stored parameter holds.

A logical tensor has its Hugging Face name and whole shape, whatever the layout. A parameter stacks pieces of such
tensors along its first dimension. Initialisation, loading, LoRA, checkpoints and export go through pieces only, so none
of them knows what is fused or which process holds what.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor, nn

from anygauge.parallel.mesh import Mesh

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Piece:
    """A box within a logical tensor."""

    name: str
    full_shape: Shape
    start: Shape
    shape: Shape

    @classmethod
    def whole(cls, name: str, *shape: int) -> Self:
        return cls(name, shape, (0,) * len(shape), shape)

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.start, self.shape, strict=True))

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    def narrow(self, dimension: int, start: int, size: int) -> Self:
        """A part of this box, with `start` counted from the box's own."""
        starts, sizes = list(self.start), list(self.shape)
        starts[dimension], sizes[dimension] = starts[dimension] + start, size
        return replace(self, start=tuple(starts), shape=tuple(sizes))

    def overlap(self, other: "Piece") -> "Piece | None":
        start = tuple(map(max, self.start, other.start))
        shape = tuple(min(a.stop, b.stop) - low for a, b, low in zip(self.box, other.box, start, strict=True))
        return Piece(self.name, self.full_shape, start, shape) if min(shape) > 0 else None

    def within(self, outer: "Piece") -> tuple[slice, ...]:
        """This box as an index into the tensor that holds `outer`."""
        return tuple(slice(a.start - low, a.stop - low) for a, low in zip(self.box, outer.start, strict=True))


@dataclass(frozen=True)
class Init:
    """The distribution of a new tensor. `scale` is its deviation, its bound or its value."""

    kind: Literal["normal", "uniform", "constant"]
    scale: float


@dataclass(frozen=True)
class Placement:
    """`copied_over` names the mesh's groups whose ranks hold these same pieces. `summed_over` names those of them in
    which each rank computes only a part of the gradient. The data-parallel groups are FSDP2's, and are in neither.
    """

    pieces: tuple[Piece, ...]
    init: Init
    copied_over: tuple[str, ...] = ()
    summed_over: tuple[str, ...] = ()

    @property
    def shape(self) -> Shape:
        return (sum(piece.shape[0] for piece in self.pieces), *self.pieces[0].shape[1:])

    def split(self, stored: Tensor) -> Iterator[tuple[Piece, Tensor]]:
        """Views of each piece in the parameter, or in anything of its shape: its gradient, an Adam moment."""
        views = local(stored).split([piece.shape[0] for piece in self.pieces]) if self.pieces else ()
        return zip(self.pieces, views, strict=True)

    def rows(self, start: int, stop: int) -> Self:
        """The placement of these rows of the parameter."""
        kept, first = [], 0
        for piece in self.pieces:
            low, high = max(start - first, 0), min(stop - first, piece.shape[0])
            if low < high:
                kept.append(piece.narrow(0, low, high - low))
            first += piece.shape[0]
        return replace(self, pieces=tuple(kept))

    def is_first_copy(self, mesh: Mesh) -> bool:
        """Of the ranks that hold these pieces, one counts them in the gradient norm and saves them."""
        return all(getattr(mesh, group).rank == 0 for group in ("replicate", *self.copied_over))


def local(stored: Tensor) -> Tensor:
    """This rank's values. FSDP2 wraps them in a DTensor, and may move them, so the result is not to be kept."""
    values: Tensor = getattr(stored, "_local_tensor", stored)
    return values.detach()


class PlacedModule(nn.Module):
    """A module whose parameters each have a placement. They start on the meta device."""

    def __init__(self) -> None:
        super().__init__()
        # Kept beside the parameters and not on them, because giving a parameter storage replaces the object.
        self.placements: dict[str, Placement] = {}

    def declare(self, name: str, placement: Placement) -> None:
        self.placements[name] = placement
        setattr(self, name, nn.Parameter(torch.empty(placement.shape, device="meta")))


Placed = list[tuple[nn.Parameter, Placement]]


def placed_parameters(model: nn.Module) -> Placed:
    modules = (module for module in model.modules() if isinstance(module, PlacedModule))
    return [(getattr(module, name), placement) for module in modules for name, placement in module.placements.items()]


def trained_parameters(model: nn.Module) -> Placed:
    return [(parameter, placement) for parameter, placement in placed_parameters(model) if parameter.requires_grad]


def trained_shapes(model: nn.Module) -> dict[str, Shape]:
    return {piece.name: piece.full_shape for _, placement in trained_parameters(model) for piece in placement.pieces}
