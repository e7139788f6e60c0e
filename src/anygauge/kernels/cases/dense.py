"""The small operations of every layer, and the loss."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from anygauge.kernels import dispatch
from anygauge.kernels.activations import SWIGLU, Activation
from anygauge.kernels.cases.case import Case, CaseRun, Draw, Results
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.head_loss import cross_entropy
from anygauge.kernels.heads import Qkv, normed_rotated_heads, rotated_heads
from anygauge.kernels.maxima import left_with
from anygauge.kernels.operands import Heads
from anygauge.kernels.rms_norm import rms_norm, stream_norm, with_offset
from anygauge.kernels.rope import rotate

_MOST_VALUES = 2**25  # in a wide operation's input, so that the trial fits a small card
_FEWEST_ROWS = 300


def _rows(draw: Draw, width: int) -> int:
    return min(draw.tokens, max(_FEWEST_ROWS, _MOST_VALUES // width))


def _cos_and_sin(draw: Draw, tokens: int, pairs: int) -> tuple[Tensor, Tensor]:
    angles = 3 * draw.normal(tokens, pairs)
    return angles.cos(), angles.sin()


@dataclass(frozen=True)
class RmsNormCase(Case):
    width: int
    eps: float
    trains: bool
    offset: float = field(default=0.0, kw_only=True)

    def prepare(self, draw: Draw) -> CaseRun:
        x, weight = (
            draw.activations(draw.tokens, self.width),
            draw.weight(self.width, trains=self.trains, mean=1 - self.offset),
        )
        return draw.both_passes(lambda x, weight: rms_norm(x, with_offset(weight, self.offset), self.eps), x, weight)


@dataclass(frozen=True)
class StreamNormCase(RmsNormCase):
    """A norm of the residual stream: after an addition, with none, and as recomputation calls it."""

    fp32_stream: bool
    outgrows_fp16: bool = False  # then a norm after the sublayer widens what is added

    def prepare(self, draw: Draw) -> CaseRun:
        def forward(x: Tensor, added: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
            x = x.float() if self.fp32_stream else x
            weights = tuple(with_offset(each, self.offset) for each in weights)
            if self.outgrows_fp16 and draw.dtype == torch.float16:
                x, added = x.float(), rms_norm(added, weights[2], self.eps, torch.float32)
            return (
                *stream_norm(x, added, weights[0], self.eps, draw.dtype),
                *stream_norm(x, None, weights[1], self.eps, draw.dtype),
                rms_norm(x, weights[2], self.eps, draw.dtype),
            )

        x, added = (draw.activations(_rows(draw, 2 * self.width), self.width) for _ in range(2))
        weights = [draw.weight(self.width, trains=self.trains, mean=1 - self.offset) for _ in range(3)]
        return draw.both_passes(forward, x, added, *weights)


@dataclass(frozen=True)
class RopeCase(Case):
    heads: int
    head_size: int
    pairs: int
    start: int = 0
    interleaved: bool = False
    projected: int = 0  # if the heads are some of this many columns

    def prepare(self, draw: Draw) -> CaseRun:
        width = self.heads * self.head_size
        x = draw.activations(_rows(draw, self.projected or width), self.projected or width)
        cos, sin = _cos_and_sin(draw, len(x), self.pairs)

        def forward(x: Tensor) -> Tensor:
            return rotate(x[:, :width].unflatten(1, (self.heads, -1)), cos, sin, self.start, self.interleaved)

        return draw.both_passes(forward, x)


@dataclass(frozen=True)
class QkvRopeCase(Case):
    heads: Heads
    head_size: int
    normed: bool = False
    trains: bool = False
    offset: float = 0.0
    pairs: int | None = None  # if RoPE turns only the first part of a head

    def prepare(self, draw: Draw) -> CaseRun:
        heads, counts = self.heads, [self.heads.queries, self.heads.keys, self.heads.keys]
        qkv = draw.activations(_rows(draw, sum(counts) * self.head_size), sum(counts), self.head_size)
        cos, sin = _cos_and_sin(draw, len(qkv), self.pairs or self.head_size // 2)

        def forward(qkv: Tensor, *scales: Tensor) -> Qkv:
            if not scales:
                return rotated_heads(qkv.clone(), cos, sin, heads)
            scales = tuple(with_offset(each, self.offset) for each in scales)
            if dispatch.allows(Fast.QKV_ROPE, qkv.device):
                return normed_rotated_heads(qkv, cos, sin, heads, *scales)
            q, k, v = qkv.split(counts, 1)
            q, k = rms_norm(q, scales[0], heads.eps), rms_norm(k, scales[1], heads.eps)
            return rotated_heads(torch.cat((q, k, v), 1), cos, sin, heads)

        scales = [draw.weight(self.head_size, trains=self.trains, mean=1 - self.offset) for _ in range(2 * self.normed)]
        return draw.both_passes(forward, qkv, *scales)


@dataclass(frozen=True)
class ActivationCase(Case):
    width: int
    activation: Activation = SWIGLU
    weighted: bool = False  # by a router

    def prepare(self, draw: Draw) -> CaseRun:
        inputs = self.activation.kept() * self.width
        x = draw.activations(_rows(draw, inputs), inputs, scale=self.activation.limit or 1.0)  # some must be clamped
        factors = [draw.normal(len(x)).requires_grad_()] if self.weighted else []
        return draw.both_passes(self.activation, x, *factors)


@dataclass(frozen=True)
class MaximaCase(Case):
    """A norm or an activation in an FP8 job, where its kernels also leave their results' maxima."""

    maker: RmsNormCase | ActivationCase

    def prepare(self, draw: Draw) -> CaseRun:
        run = self.maker.prepare(draw)

        def with_ratios(results: Sequence[Tensor]) -> list[Tensor]:
            """Of the largest that was left to the true one."""
            found = (each if (maxima := left_with(each)) is None else maxima for each in results)
            return [*results, *(own.abs().max() / each.abs().max() for own, each in zip(found, results, strict=True))]

        return lambda: Results(*map(with_ratios, run()))


@dataclass(frozen=True)
class CrossEntropyCase(Case):
    vocabulary: int
    softcap: float | None = None
    z_weight: float = 0.0

    def prepare(self, draw: Draw) -> CaseRun:
        # With flat logits, an error in the probabilities would vanish beside the target's term.
        logits = draw.activations(_rows(draw, self.vocabulary), self.vocabulary, scale=5).detach()
        targets, factors = draw.integers(0, self.vocabulary, len(logits)), draw.normal(len(logits))
        targets[:3] = torch.tensor([-1, 0, self.vocabulary - 1])  # the first is another rank's

        def run() -> Results:
            losses, gradient, _ = cross_entropy(logits.clone(), targets, factors, None, self.softcap, self.z_weight)
            return Results([losses], [gradient])

        return run
