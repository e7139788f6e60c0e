"""The modules that hold weights. Each knows their Hugging Face names, and which parts are this rank's."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor, nn

from anygauge.kernels.linear import LoraLayout, Postponed, Rebuild, linear, lora_linear
from anygauge.kernels.rms_norm import rms_norm
from anygauge.parallel import tensor
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Init, Piece, PlacedModule, Placement

ZEROS = Init("constant", 0.0)


def _copied(pieces: list[Piece], init: Init, partial_gradient: bool) -> Placement:
    """Held whole by every tensor-parallel rank."""
    return Placement(tuple(pieces), init, ("tensor",), ("tensor",) if partial_gradient else ())


class Projection(PlacedModule):
    """Linear maps of one input, stored and multiplied as one matrix.

    `widths` names each map, and gives the size of each section of its output. Tensor parallelism cuts every section;
    with `splits_input` it cuts the input instead, and sums the ranks' results.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    lora_a: nn.Parameter
    lora_b: nn.Parameter

    def __init__(
        self,
        parent: str,
        inputs: int,
        widths: dict[str, tuple[int, ...]],
        bias: bool,
        init_std: float,
        mesh: Mesh,
        splits_input: bool = False,
    ) -> None:
        super().__init__()
        self.inputs, self.mesh, self.splits_input = inputs, mesh, splits_input
        self.widths = {f"{parent}.{name}": sections for name, sections in widths.items()}
        self.lora: LoraLayout | None = None
        self.dropout = 0.0
        self.postponed: Postponed | None = None
        weights = [self._own_inputs(piece) for piece in self._own_outputs(list(self.widths), "weight", inputs)]
        self.declare("weight", Placement(tuple(weights), Init("normal", init_std)))
        self.bias = None
        if bias:
            pieces = self._own_outputs(list(self.widths), "bias")
            whole = _copied(pieces, ZEROS, partial_gradient=mesh.layout.sequence)
            self.declare("bias", whole if splits_input else Placement(tuple(pieces), ZEROS))

    def adapt(self, names: list[str], rank: int, scale: float, dropout: float) -> None:
        """Give each named map its own LoRA pair, initialised as PEFT does."""
        sizes = {name: sum(piece.shape[0] for piece in self._own_outputs([name], "weight")) for name in self.widths}
        stops = dict(zip(sizes, itertools.accumulate(sizes.values()), strict=True))
        self.lora = LoraLayout(tuple((stops[name] - sizes[name], stops[name]) for name in names), rank, scale)
        self.dropout = dropout
        a = [self._own_inputs(Piece.whole(f"{name}.lora_A.weight", rank, self.inputs)) for name in names]
        b = self._own_outputs(names, "lora_B.weight", rank)
        # The matrix on the side that is cut is cut with it. The other sees only this rank's part of that side.
        uniform = Init("uniform", self.inputs**-0.5)
        self.declare("lora_a", Placement(tuple(a), uniform) if self.splits_input else _copied(a, uniform, True))
        self.declare("lora_b", _copied(b, ZEROS, True) if self.splits_input else Placement(tuple(b), ZEROS))

    def forward(self, x: Tensor, rebuild: Rebuild | None = None) -> Tensor:
        sums_ranks = self.splits_input and self.mesh.tensor.size > 1
        bias = None if sums_ranks else self.bias
        if self.lora is None:
            y = linear(x, self.weight, bias, rebuild, self.postponed)
        else:
            dropout = self.dropout if self.training else 0.0
            y = lora_linear(x, self.weight, bias, self.lora_a, self.lora_b, self.lora, dropout, rebuild)
        if not sums_ranks:
            return y
        y = tensor.leave(y, self.mesh)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def _own_outputs(self, names: list[str], suffix: str, *columns: int) -> list[Piece]:
        pieces = []
        for name in names:
            sections = self.widths[name]
            whole = Piece.whole(f"{name}.{suffix}", sum(sections), *columns)
            if self.splits_input or self.mesh.tensor.size == 1:
                pieces.append(whole)
                continue
            for stop, width in zip(itertools.accumulate(sections), sections, strict=True):
                start, size = self.mesh.tensor.part(width)
                pieces.append(whole.narrow(0, stop - width + start, size))
        return pieces

    def _own_inputs(self, piece: Piece) -> Piece:
        return piece.narrow(1, *self.mesh.tensor.part(self.inputs)) if self.splits_input else piece


def projections_of(model: nn.Module) -> list[Projection]:
    return [module for module in model.modules() if isinstance(module, Projection)]


class Norm(PlacedModule):
    """`sees_part` says that each tensor-parallel rank normalises other tokens or other heads."""

    weight: nn.Parameter

    def __init__(self, name: str, width: int, eps: float, sees_part: bool) -> None:
        super().__init__()
        self.eps = eps
        self.declare("weight", _copied([Piece.whole(f"{name}.weight", width)], Init("constant", 1.0), sees_part))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class TokenTable(PlacedModule):
    """One row per token: the embedding, or the output head. Tensor parallelism cuts the vocabulary.

    `tied` marks a table that the rank at the other end of the pipeline holds too.
    """

    weight: nn.Parameter

    def __init__(self, name: str, vocabulary: int, width: int, init_std: float, mesh: Mesh, tied: bool) -> None:
        super().__init__()
        self.mesh = mesh
        self.first, self.rows = mesh.tensor.part(vocabulary)
        piece = Piece.whole(f"{name}.weight", vocabulary, width).narrow(0, self.first, self.rows)
        placement = Placement((piece,), Init("normal", init_std))
        self.declare("weight", replace(placement, copied_over=("tied",), summed_over=("tied",)) if tied else placement)

    def forward(self, tokens: Tensor, pad_id: int | None, dtype: torch.dtype) -> Tensor:
        # As in transformers, looking up the config's pad token sends its row no gradient.
        pad_row = pad_id - self.first if pad_id is not None and 0 <= pad_id - self.first < self.rows else None
        if self.mesh.tensor.size == 1:
            return torch.nn.functional.embedding(tokens, self.weight, pad_row).to(dtype)
        rows = (tokens - self.first).clamp(0, self.rows - 1)
        found = torch.nn.functional.embedding(rows, self.weight, pad_row).to(dtype)
        return tensor.leave(found * (rows + self.first == tokens)[:, None], self.mesh)
