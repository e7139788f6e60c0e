"""Linear projections, with tensor parallelism, LoRA and low-precision weights."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from anygauge.kernels.cases.case import Case
from anygauge.kernels.cases.products import cases_of_adapters, cases_of_products
from anygauge.kernels.linear.fp8 import Fp8
from anygauge.kernels.linear.fp8_linear import fp8_linear
from anygauge.kernels.linear.lora_products import LoraLayout
from anygauge.kernels.linear.method import PLAIN, LinearMethod
from anygauge.kernels.linear.projection import Postponed, Rebuild, linear, lora_linear
from anygauge.models.layers.pieces import ZEROS, copied, own_rows
from anygauge.parallel import tensor
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Init, Piece, PlacedModule, Placement, Sections
from anygauge.parallel.summed_product import summed_product

# PEFT's names for A and B. An embedding's pair starts the other way round: A is zero, and B is drawn.
LINEAR_FACTORS, EMBEDDING_FACTORS = ("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")
EMBEDDING_B_INIT = Init("normal", 1.0)


class LoraPair(NamedTuple):
    """Its update is scale * B A."""

    rank: int
    scale: float


def lora_init(inputs: int) -> Init:
    """Of an A matrix, as in PEFT."""
    return Init("uniform", inputs**-0.5)


class Adaptable(PlacedModule):
    """Linear maps that can each take a LoRA pair."""

    maps: list[str]
    aliases: Mapping[str, tuple[str, ...]] = {}  # by map, other names that choose it in `lora.targets`
    in_all_targets = True
    transposed = False  # stored as [in, out]
    sharing_a: Sequence[str] = ()  # the adapted maps, if the first one's A serves them all

    def adapt(self, pairs: dict[str, LoraPair], dropout: float) -> None:
        """Of some of its maps, in their order."""
        raise NotImplementedError


class Matrix(Adaptable):
    """Linear maps whose weight may be held in fewer bits."""

    weight: nn.Parameter
    method: LinearMethod = PLAIN
    packed_from: Placement  # what the products pack, if they do
    lora_a: nn.Parameter
    lora_b: nn.Parameter

    def share_a(self, adapted: Sequence[str]) -> None:
        """After `adapt`. Only the first map keeps its A."""
        self.sharing_a, placement = adapted, self.placements["lora_a"]
        self.declare("lora_a", replace(placement, pieces=placement.pieces[:1]))

    @property
    def each_a(self) -> Tensor:
        """The A of each adapted map in turn."""
        return self.lora_a.repeat(len(self.sharing_a), 1) if self.sharing_a else self.lora_a


class Projection(Matrix):
    """Linear maps of one input, stored and multiplied as one matrix.

    `widths` names each map, and gives the size of each section of its output. Tensor parallelism cuts every section;
    with `splits_input` it cuts the input instead, and sums the ranks' results.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        parent: str,
        inputs: int,
        widths: dict[str, tuple[int, ...]],
        bias: bool,
        init: Init,
        mesh: Mesh,
        splits_input: bool = False,
    ) -> None:
        super().__init__()
        self.inputs, self.mesh, self.splits_input = inputs, mesh, splits_input
        self.widths = {f"{parent}.{name}": sections for name, sections in widths.items()}
        self.maps = list(self.widths)
        self.lora: LoraLayout | None = None
        self.dropout = 0.0
        self.postponed: Postponed | None = None
        self.declare(
            "weight", Placement(tuple(map(self._own_inputs, self._own_outputs(self.maps, "weight", inputs))), init)
        )
        self.bias = None
        if bias:
            pieces = self._own_outputs(self.maps, "bias")
            self.declare(
                "bias", copied(pieces, ZEROS, mesh.layout.sequence) if splits_input else Placement(pieces, ZEROS)
            )

    def adapt(self, pairs: dict[str, LoraPair], dropout: float) -> None:
        sizes = {name: sum(piece.shape[0] for piece in self._own_outputs([name], "weight")) for name in self.maps}
        stops = dict(zip(sizes, itertools.accumulate(sizes.values()), strict=True))
        columns = tuple((stops[name] - sizes[name], stops[name]) for name in pairs)
        widest, self.dropout = max(pairs.values()), dropout
        self._unequal = list(pairs.values()) if len(set(pairs.values())) > 1 else []
        self.lora = LoraLayout(columns, widest.rank, 1.0 if self._unequal else widest.scale, len(self.weight))
        whole_a = (Piece.whole(f"{name}.lora_A.weight", pair.rank, self.inputs) for name, pair in pairs.items())
        a, init = tuple(map(self._own_inputs, whole_a)), lora_init(self.inputs)
        # The matrix on the side that is cut is cut with it. The other sees only this rank's part of that side.
        self.declare("lora_a", Placement(a, init) if self.splits_input else copied(a, init, True))
        # The B matrices of unequal pairs can't be stacked.
        stacks = {f"lora_b{i}": [name] for i, name in enumerate(pairs)} if self._unequal else {"lora_b": list(pairs)}
        for parameter, names in stacks.items():
            b = self._own_outputs(names, "lora_B.weight", pairs[names[0]].rank)
            self.declare(parameter, copied(b, ZEROS, True) if self.splits_input else Placement(b, ZEROS))

    def forward(self, x: Tensor, rebuild: Rebuild | None = None) -> Tensor:
        if not self.splits_input or self.mesh.tensor.size == 1:
            return self._multiply(x, self.bias, rebuild, self.method)
        multiply = partial(self._multiply, x, None, rebuild)
        y = summed_product(multiply, self.method, len(x), len(self.weight), self.mesh)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def sections(self) -> dict[str, Sections]:
        ends = ("weight", "lora_B.weight")
        return {f"{name}.{end}": Sections(tuple(map(int, rows))) for name, rows in self.widths.items() for end in ends}

    def cases(self) -> list[Case]:
        (outputs, inputs), dropout = self.weight.shape, self.dropout if self.training else 0.0
        thin = cases_of_adapters(self.method, self.lora, inputs, dropout) if self.lora else []
        return [*cases_of_products(self.method, outputs, inputs, self.weight.requires_grad), *thin]

    def _multiply(self, x: Tensor, bias: Tensor | None, rebuild: Rebuild | None, method: LinearMethod) -> Tensor:
        postponed = tensor.while_summing(x) if self.postponed is None else self.postponed
        if isinstance(method, Fp8) and self.weight.requires_grad and torch.is_grad_enabled():
            return fp8_linear(x, self.weight, bias, rebuild, postponed, method)
        if self.lora is None:
            return linear(x, self.weight, bias, rebuild, postponed, method)
        dropout = self.dropout if self.training else 0.0
        a, b = self._padded_factors(self.lora.rank) if self._unequal else (self.each_a, self.lora_b)
        return lora_linear(x, self.weight, bias, a, b, self.lora, dropout, rebuild, method)

    def _padded_factors(self, rank: int) -> tuple[Tensor, Tensor]:
        """The kernel takes one rank and one scale. So zeros fill up each pair, and its scale goes into its B."""
        pairs = self._unequal
        a = [pad(each, (0, 0, 0, rank - len(each))) for each in self.lora_a.split([pair.rank for pair in pairs])]
        b = [pad(getattr(self, f"lora_b{i}") * pair.scale, (0, rank - pair.rank)) for i, pair in enumerate(pairs)]
        return torch.cat(a), torch.cat(b)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """Of a single map, with its LoRA update added."""
        weight = self.method.matrix(self.weight, dtype)
        if self.lora is None:
            return weight
        return torch.addmm(weight, self.lora_b.to(dtype), self.lora_a.to(dtype), alpha=self.lora.scale)

    def _own_outputs(self, names: list[str], suffix: str, *columns: int) -> tuple[Piece, ...]:
        if self.splits_input:
            return tuple(Piece.whole(f"{name}.{suffix}", sum(self.widths[name]), *columns) for name in names)
        return tuple(
            each for name in names for each in own_rows(f"{name}.{suffix}", self.widths[name], self.mesh, *columns)
        )

    def _own_inputs(self, piece: Piece) -> Piece:
        return piece.narrow(1, *self.mesh.tensor.part(self.inputs)) if self.splits_input else piece


def adaptable_of(model: nn.Module) -> list[Adaptable]:
    return [module for module in model.modules() if isinstance(module, Adaptable)]


def projections_of(model: nn.Module) -> list[Projection]:
    return [module for module in model.modules() if isinstance(module, Projection)]
