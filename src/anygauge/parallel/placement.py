"""The placement descriptor: which parts of which logical tensors a stored parameter holds.

A logical tensor has its Hugging Face name and whole shape, whatever the layout. A parameter stacks pieces of such
tensors along its first dimension. Initialisation, loading, LoRA, checkpoints and export go through pieces only, so none
of them knows what is fused or which process holds what.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from anygauge.parallel.mesh import Mesh

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Piece:
    """A box within a logical tensor.

    `copied_over` names the mesh's groups whose ranks hold this same box. `summed_over` names those of them in which
    each rank computes only a part of its gradient. The groups that FSDP2 reduces over are in neither.
    """

    name: str
    full_shape: Shape
    start: Shape
    shape: Shape
    copied_over: tuple[str, ...] = ()
    summed_over: tuple[str, ...] = ()

    @classmethod
    def whole(cls, name: str, *shape: int) -> Self:
        return cls(name, shape, (0,) * len(shape), shape)

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.start, self.shape, strict=True))

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def is_vector(self) -> bool:
        """Or a stack of vectors, as the experts' biases are."""
        return len(self.full_shape) == 1 or self.name.endswith("_proj_bias")

    def copied(self, group: str, partial_gradient: bool) -> Self:
        summed_over = (*self.summed_over, group) if partial_gradient else self.summed_over
        return replace(self, copied_over=(*self.copied_over, group), summed_over=summed_over)

    def is_first_copy(self, mesh: Mesh) -> bool:
        """Of the ranks that hold this box, one counts it in the gradient norm and saves it."""
        return all(getattr(mesh, group).rank == 0 for group in ("replicate", *self.copied_over))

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
    """The distribution of a new tensor. `scale` is its deviation, its upper bound or its value.

    `log_of_uniform` is the logarithm of a number between `low` and `scale`. `softplus_is_log_uniform` is a number whose
    softplus lies between them, evenly on a logarithmic scale. `given` takes the whole tensor from `values(seed)`.
    """

    kind: Literal["normal", "uniform", "constant", "log_of_uniform", "softplus_is_log_uniform", "given"]
    scale: float
    low: float = 0.0
    values: Callable[[int], Tensor] | None = field(default=None, kw_only=True)


class Sections(NamedTuple):
    """How the rows of a logical tensor divide into matrices."""

    rows: tuple[int, ...]
    strands: int = 1  # within each section, the matrices whose rows alternate


@dataclass(frozen=True)
class Placement:
    pieces: tuple[Piece, ...]
    init: Init
    keeps_fp32: bool = False  # even frozen or in a 16-bit export: it is small, and its rounding adds up over a sequence
    frozen: frozenset[str] = frozenset()  # the tensors in it that get no update, although the parameter has a gradient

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

    def views(self, stored: Tensor, wanted: Callable[[Piece], bool]) -> list[Tensor]:
        """Those of the wanted pieces; in the usual case, all of them as one."""
        if self.pieces and all(map(wanted, self.pieces)):
            return [stored]
        return [view for piece, view in self.split(stored) if wanted(piece)]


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

    def sections(self) -> dict[str, Sections]:
        """Of its logical tensors that may be more than one matrix."""
        return {}

    def declare_state(self, name: str, placement: Placement) -> None:
        """Values that training changes by a rule of their own. They are fp32, and whole on every rank."""
        self.placements[name] = placement
        self.register_buffer(name, torch.empty(placement.shape, dtype=torch.float32, device="meta"))


class ExpertModule(nn.Module):
    """Marks the parameters that expert parallelism divides. FSDP2 shards them over other ranks than the rest."""


Placed = list[tuple[Tensor, Placement]]


def placements_of(module: nn.Module) -> dict[str, Placement]:
    """A module of another library has them too, if it has been given the attribute."""
    return vars(module).get("placements", {})


def placed_parameters(model: nn.Module) -> Placed:
    """With any state."""
    return [(getattr(each, name), placed) for each in model.modules() for name, placed in placements_of(each).items()]


def trained_parameters(model: nn.Module) -> Placed:
    return [(parameter, placement) for parameter, placement in placed_parameters(model) if parameter.requires_grad]


def trained_state(model: nn.Module) -> Placed:
    """The state of the modules whose parameters train."""
    return [
        (state, placements_of(module)[name])
        for module in model.modules()
        for name, state in module.named_buffers(recurse=False)
        if name in placements_of(module) and any(each.requires_grad for each in module.parameters(recurse=False))
    ]


def trained_shapes(model: nn.Module) -> dict[str, Shape]:
    """What a checkpoint holds."""
    placed = trained_parameters(model) + trained_state(model)
    return {piece.name: piece.full_shape for _, placement in placed for piece in placement.pieces}
