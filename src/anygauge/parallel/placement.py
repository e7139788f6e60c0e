"""The placement descriptor: which parts of which logical tensors a stored parameter holds.

A logical tensor has its Hugging Face name and whole shape, whatever the layout. A parameter stacks pieces of such
tensors along its first dimension. Initialisation, loading, LoRA, checkpoints and export go through pieces only, so none
of them knows what is fused or which process holds what. In one process each piece is its whole tensor.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor, nn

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
    pieces: tuple[Piece, ...]
    init: Init

    @property
    def shape(self) -> Shape:
        return (sum(piece.shape[0] for piece in self.pieces), *self.pieces[0].shape[1:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def split(self, stored: Tensor) -> Iterator[tuple[Piece, Tensor]]:
        """Views of each piece in the parameter, or in anything of its shape: its gradient, an Adam moment."""
        return zip(self.pieces, stored.detach().split([piece.shape[0] for piece in self.pieces]), strict=True)


class PlacedModule(nn.Module):
    """A module whose parameters each have a placement. They start on the meta device."""

    def __init__(self) -> None:
        super().__init__()
        # Kept beside the parameters and not on them, because giving a parameter storage replaces the object.
        self.placements: dict[str, Placement] = {}

    def declare(self, name: str, pieces: list[Piece], init: Init) -> None:
        self.placements[name] = Placement(tuple(pieces), init)
        setattr(self, name, nn.Parameter(torch.empty(self.placements[name].shape, device="meta")))


def placed_parameters(model: nn.Module) -> Iterator[tuple[nn.Parameter, Placement]]:
    for module in model.modules():
        if isinstance(module, PlacedModule):
            for name, placement in module.placements.items():
                yield getattr(module, name), placement


def trained_parameters(model: nn.Module) -> list[tuple[nn.Parameter, Placement]]:
    return [(parameter, placement) for parameter, placement in placed_parameters(model) if parameter.requires_grad]


def trained_shapes(model: nn.Module) -> dict[str, Shape]:
    return {piece.name: piece.full_shape for _, placement in trained_parameters(model) for piece in placement.pieces}


def allocate(model: nn.Module, device: torch.device, frozen_dtype: torch.dtype) -> None:
    """Give every parameter unfilled storage. Trained ones are fp32, or small updates would be rounded away."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            dtype = torch.float32 if parameter.requires_grad else frozen_dtype
            storage = torch.empty(parameter.shape, dtype=dtype, device=device)
            setattr(module, name, nn.Parameter(storage, parameter.requires_grad))
