"""A projection's products: in the job's type, in FP8, from a weight in 4 bits, and those of LoRA."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from anygauge.kernels.cases.case import Case, CaseRun, Draw, Results
from anygauge.kernels.linear import fp8, mxfp4, nf4
from anygauge.kernels.linear.cuts import MatrixCut
from anygauge.kernels.linear.lora_products import LoraLayout, Saved, thin_products
from anygauge.kernels.linear.matmul import MIN_ONEDNN_WORK, add_weight_gradient, weight_gradient
from anygauge.kernels.linear.method import PLAIN, LinearMethod
from anygauge.kernels.linear.projection import lora_linear

_MOST_4_BIT_WEIGHTS = 2**24  # their kernels see only a run of blocks, whatever the matrix's shape
_QUANTISED = (256, 256)
_MOST_CPU_TOKENS = 1024
_ONE_EXAMPLE = 181  # tokens, as in a usual row of instructions
_MOST_PLAIN_WEIGHTS = 2**24  # whole, a large head would take half a minute, and more memory than training does


def cases_of_products(method: LinearMethod, outputs: int, inputs: int, trains: bool) -> list[Case]:
    if isinstance(method, fp8.Fp8):
        return [Fp8CastCase(outputs), Fp8CastCase(inputs), Fp8ProductCase(outputs, inputs, trains)]
    return [ProductCase(outputs, inputs, trains), *cases_of_storage(method, inputs)]


def cases_of_adapters(method: LinearMethod, layout: LoraLayout, inputs: int, dropout: float) -> list[Case]:
    inside = (LongLoraProductCase, ShortLoraProductCase) if method.is_ordinary and not dropout else ()
    return [LoraCase(layout, inputs, dropout, not method.adds_inside), *(kind(layout, inputs) for kind in inside)]


def spread_of_b(layout: LoraLayout) -> float:
    """With it, the update is as large as the frozen product, so an error in either shows."""
    return layout.rank**-0.5 / (layout.scale or 1)


def cases_of_storage(method: LinearMethod, inputs: int) -> list[Case]:
    rows = min(method.packed_weights, _MOST_4_BIT_WEIGHTS) // inputs
    cases: list[Case] = []
    for packing in dict.fromkeys(method.packings):
        if isinstance(packing, nf4.Nf4Packing):
            cases.append(Nf4Case(rows + -rows % packing.block, inputs, packing.block, packing.kind, packing.nested))
        elif isinstance(packing, mxfp4.Mxfp4Packing):
            cases.append(Mxfp4Case(rows, inputs))
    return cases


@dataclass(frozen=True)
class ProductCase(Case):
    outputs: int
    inputs: int
    trains: bool = False

    def prepare(self, draw: Draw) -> CaseRun:
        # The rows that are left over after whole tiles stay the same.
        outputs = min(self.outputs, max(1, _MOST_PLAIN_WEIGHTS // self.inputs // 256) * 256 + self.outputs % 256)
        enough = min(_MOST_CPU_TOKENS, math.ceil(MIN_ONEDNN_WORK / outputs / self.inputs))
        x, y = (draw.activations(max(draw.tokens, enough), size).detach() for size in (self.inputs, outputs))
        weight = draw.weight(outputs, self.inputs, trains=False, scale=self.inputs**-0.5)

        def run() -> Results:
            gradients = [PLAIN.backward(y, weight), PLAIN.backward(y, weight, x.clone())]
            if self.trains:
                add_weight_gradient(total := torch.full(weight.shape, len(x) ** 0.5, device=x.device), y, x)
                gradients += total, weight_gradient(y, x, draw.bench.trained_dtype)
            return Results([PLAIN.forward(x, weight), PLAIN.forward(x, weight, y.clone())], gradients)

        return run


@dataclass(frozen=True)
class LoraCase(Case):
    layout: LoraLayout
    inputs: int
    dropout: float = 0.0
    adds: bool = False  # the thin products come after the large one

    epsilons = 1.5  # a gradient is rounded between two products

    def prepare(self, draw: Draw) -> CaseRun:
        layout, ranks = self.layout, self.layout.ranks
        sizes = self.inputs, layout.outputs, ranks
        x, dy, low = (draw.activations(draw.tokens, size).detach() for size in sizes)
        a = draw.weight(ranks, self.inputs, trains=False, scale=ranks**-0.5)
        b = draw.weight(layout.blocks[-1][2].stop, layout.rank, trains=False, scale=layout.outputs**-0.5)
        mask = draw.integers(0, 4, *x.shape).bool() if self.dropout else None

        def run() -> Results:
            thin = thin_products(layout, x.device)
            y, kept = thin.forward(low, b, dy / 64 if self.adds else None)
            saved = Saved(x, low, a, kept, mask, self.dropout)
            # A first layer's input needs no gradient.
            gradients = (
                *thin.backward(dy, saved, True, x.clone() if self.adds else None),
                *thin.backward(dy, saved, False),
            )
            return Results([y], [each for each in gradients if each is not None])

        return run


@dataclass(frozen=True)
class _LoraProductCase(Case):
    """A whole adapted projection."""

    layout: LoraLayout
    inputs: int

    most_tokens: ClassVar[int | None] = None
    epsilons = 1.5

    def prepare(self, draw: Draw) -> CaseRun:
        layout, spread = self.layout, self.inputs**-0.5
        x = draw.activations(min(draw.tokens, self.most_tokens or draw.tokens), self.inputs)
        weight = draw.weight(layout.outputs, self.inputs, trains=False, scale=spread)
        a = draw.activations(layout.ranks, self.inputs, scale=spread)
        b = draw.activations(layout.blocks[-1][2].stop, layout.rank, scale=spread_of_b(layout))
        return draw.both_passes(lambda x, a, b: lora_linear(x, weight, None, a, b, layout), x, a, b)


class LongLoraProductCase(_LoraProductCase):
    pass


class ShortLoraProductCase(_LoraProductCase):
    most_tokens = _ONE_EXAMPLE


@dataclass(frozen=True)
class Fp8CastCase(Case):
    width: int

    epsilons = 0.0

    def prepare(self, draw: Draw) -> CaseRun:
        values, gradients = (self._near_fp8_values(draw, kind) for kind in (fp8.VALUES, fp8.GRADIENTS))

        def forms(x: Tensor, kind: torch.dtype) -> list[Tensor]:
            casts = (*fp8.cast(x, kind), *fp8.cast(x, kind, True, True), *fp8.cast(x, kind, False, True))
            return [each.values.float() * each.scale for each in casts]

        weight = values.to(draw.bench.trained_dtype)
        return lambda: Results(forms(values, fp8.VALUES) + forms(weight, fp8.VALUES), forms(gradients, fp8.GRADIENTS))

    def _near_fp8_values(self, draw: Draw, kind: torch.dtype) -> Tensor:
        """Halfway between two of them, the last bit of the scale would decide, and correct paths would differ."""
        limit = torch.finfo(kind).max
        x = draw.normal(min(draw.tokens, 1031), self.width).mul_(limit / 8).clamp_(-limit, limit).to(kind).float()
        x[-1, -1] = -limit
        return (x * (4 / 2 ** math.ceil(math.log2(limit)))).to(draw.dtype)


@dataclass(frozen=True)
class Fp8ProductCase(Case):
    outputs: int
    inputs: int
    trains: bool

    epsilons = 3.0  # the forward pass's sums keep about 14 bits

    def prepare(self, draw: Draw) -> CaseRun:
        tokens, dtype = min(draw.tokens, 1031), draw.dtype
        x, x_transposed = fp8.cast(draw.normal(tokens, self.inputs), fp8.VALUES, transposed=True)
        dy, dy_transposed = fp8.cast(draw.normal(tokens, self.outputs), fp8.GRADIENTS, transposed=True)
        weight, transposed = fp8.cast(draw.normal(self.outputs, self.inputs), fp8.VALUES, transposed=True)
        backward = [(dy, transposed, dtype)]
        backward += [(dy_transposed, x_transposed, torch.promote_types(dtype, draw.bench.trained_dtype))] * self.trains
        return lambda: Results([fp8.multiply(x, weight, dtype)], [fp8.multiply(*each) for each in backward])


@dataclass(frozen=True)
class Nf4Case(Case):
    rows: int
    columns: int
    block: int = nf4.BLOCK
    kind: str = "nf4"
    nested: bool = True

    def prepare(self, draw: Draw) -> CaseRun:
        packing = nf4.Nf4Packing(block=self.block, kind=self.kind, nested=self.nested)
        method, small = packing.method([MatrixCut.whole(self.rows, self.columns)]), draw.normal(*_QUANTISED).mul_(0.02)
        stored = draw.normal(method.packed_bytes // 4).abs_().view(torch.uint8)  # any bytes do as codes

        @functools.cache
        def quantised() -> Tensor:
            """Two devices may break ties differently, so this is judged by how much it loses. A job does it once."""
            return 1 + (nf4.OUR_NF4.rounded(small) - small).square().mean() / small.square().mean()

        return lambda: Results([method.matrix(stored, draw.dtype), quantised()])


@dataclass(frozen=True)
class Mxfp4Case(Case):
    rows: int
    columns: int

    epsilons = 0.0  # with these scales, every type holds the values exactly

    def prepare(self, draw: Draw) -> CaseRun:
        weights = self.rows * self.columns
        codes, scales = (
            draw.integers(0, 256, weights // 2).byte(),
            draw.integers(122, 128, weights // mxfp4.BLOCK).byte(),
        )
        return lambda: Results([mxfp4.dequantise(codes, scales, draw.dtype)])
