"""Dense attention over a pack or a part of a ring, and sparse attention with its indexer."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from anygauge.kernels.attention.dense import packed_attention
from anygauge.kernels.attention.indexer import Teacher, indexer_loss, select_keys
from anygauge.kernels.attention.key_blocks import Reach
from anygauge.kernels.attention.options import AttentionOptions
from anygauge.kernels.attention.partial_attention import Chunks, attend, attend_backward
from anygauge.kernels.attention.sparse import sparse_attention
from anygauge.kernels.cases.case import Case, CaseRun, Draw, Results
from anygauge.kernels.operands import Index

_MOST_SPARSE_QUERIES = 300  # each has programs of its own


@dataclass(frozen=True)
class _DenseCase(Case):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    options: AttentionOptions = field(default_factory=AttentionOptions)
    has_sinks: bool = False

    epsilons = 1.5  # the softmax and its gradient are rounded between the products

    def _qkv(self, draw: Draw, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor]:
        return (
            draw.activations(queries, self.heads, self.key_size),
            draw.activations(keys, self.kv_heads, self.key_size),
            draw.activations(keys, self.kv_heads, self.value_size),
        )

    def _over(self, draw: Draw, lengths: tuple[int, ...], options: AttentionOptions) -> CaseRun:
        offsets, qkv = draw.offsets(lengths), self._qkv(draw, sum(lengths), sum(lengths))

        def forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
            return packed_attention(q, k, v, offsets, lengths, replace(options, sinks=sinks))

        if not self.has_sinks:
            return draw.both_passes(forward, *qkv)
        # They are frozen: plain PyTorch makes their gradient from the log-sum-exp, which the result shows too.
        return draw.both_passes(forward, *qkv, draw.weight(self.heads, trains=False, mean=2.0))

    def _over_a_pack(self, draw: Draw, options: AttentionOptions) -> CaseRun:
        # The window has to cut something off. The last example is empty, as in a step that is padded for a graph.
        window = options.window and min(options.window, draw.tokens // 20 + 2)
        return self._over(draw, (*draw.lengths(), 0), replace(options, window=window))


@dataclass(frozen=True)
class PackedAttentionCase(_DenseCase):
    def prepare(self, draw: Draw) -> CaseRun:
        return self._over_a_pack(draw, self.options)


@dataclass(frozen=True)
class SoftcapAttentionCase(_DenseCase):
    def prepare(self, draw: Draw) -> CaseRun:
        """Random scores come nowhere near a model's own cap, which is no constant of the kernel."""
        return self._over_a_pack(draw, replace(self.options, softcap=2.0))


@dataclass(frozen=True)
class BatchedAttentionCase(_DenseCase):
    """Examples of one round length, as pre-training has them."""

    def prepare(self, draw: Draw) -> CaseRun:
        return self._over(draw, (2 ** (draw.tokens.bit_length() - 2),) * 2, self.options)


@dataclass(frozen=True)
class RingAttentionCase(_DenseCase):
    """The last rank of a ring of two, with its own keys and then with the other's early ones."""

    def prepare(self, draw: Draw) -> CaseRun:
        sizes = draw.lengths(draw.tokens // 2)
        own, early = Chunks((1, 2), sizes, 2 * draw.offsets(sizes)), Chunks((0,), sizes, draw.offsets(sizes))
        q, k, v = (each.detach() for each in self._qkv(draw, 2 * sum(sizes), 2 * sum(sizes)))
        dout = draw.activations(*q.shape).detach()

        def run() -> Results:
            values, gradients = list[Tensor](), list[Tensor]()
            for keys, rows in ((own, slice(None)), (early, slice(sum(sizes)))):
                out, lse = attend(q, k[rows], v[rows], own, keys, self.options)
                values += out, lse
                gradients += attend_backward(dout, q, k[rows], v[rows], out.to(q.dtype), lse, own, keys, self.options)
            return Results(values, gradients)

        return run


def _reach(draw: Draw, selected: int) -> tuple[Reach, int]:
    """Queries from all over one example, and its number of keys. The first few see fewer than they may select."""
    keys = min(2 * selected, 2 * draw.tokens) + 5
    last = np.linspace(0, keys - 1, min(draw.tokens, _MOST_SPARSE_QUERIES)).astype(np.int64)
    bounds = np.stack((np.zeros_like(last), last))
    return Reach(bounds, torch.from_numpy(bounds).to(draw.device)), keys


def _random_selection(draw: Draw, reach: Reach, keys: int, count: int) -> Tensor:
    unseen = torch.arange(keys, device=draw.device) > reach.on_device[1, :, None]
    best = draw.normal(*unseen.shape).masked_fill_(unseen, -torch.inf).topk(min(count, keys))
    return best.indices.masked_fill_(best.values.isinf(), -1).int()


@dataclass(frozen=True)
class SparseAttentionCase(Case):
    heads: int
    key_size: int
    value_size: int
    selected: int

    epsilons = 1.5

    def prepare(self, draw: Draw) -> CaseRun:
        reach, selected, q, keys = self.inputs(draw)

        def forward(q: Tensor, keys: Tensor) -> Tensor:
            return sparse_attention(q, keys, self.value_size, self.key_size**-0.5, reach, selected)[0]

        return draw.both_passes(forward, q, keys)

    def inputs(self, draw: Draw) -> tuple[Reach, Tensor, Tensor, Tensor]:
        reach, keys = _reach(draw, self.selected)
        selected = _random_selection(draw, reach, keys, self.selected)
        q = draw.activations(len(selected), self.heads, self.key_size)
        return reach, selected, q, draw.activations(keys, self.key_size)


@dataclass(frozen=True)
class IndexerCase(Case):
    heads: int
    head_size: int
    selected: int

    epsilons = 0.0

    def prepare(self, draw: Draw) -> CaseRun:
        """Small whole numbers add up exactly in any order, so every path must select the very same keys."""
        reach, keys = _reach(draw, self.selected)
        queries = reach.bounds.shape[1]
        index = Index(
            draw.integers(-2, 3, queries, self.heads, self.head_size).to(draw.dtype),
            draw.integers(-2, 3, keys, self.head_size).to(draw.dtype),
            draw.integers(-3, 4, queries, self.heads).float(),
        )
        return lambda: Results([select_keys(index, reach, self.selected).sort().values])


@dataclass(frozen=True)
class IndexerLossCase(Case):
    heads: int
    head_size: int
    teacher: SparseAttentionCase

    epsilons = 1.5

    def prepare(self, draw: Draw) -> CaseRun:
        reach, selected, q, keys = self.teacher.inputs(draw)
        q, keys, scale, counted = q.detach(), keys.detach(), q.shape[2] ** -0.5, draw.normal(len(q)).gt(-1).float()

        def forward(*index: Tensor) -> Tensor:
            _, log_sums = sparse_attention(q, keys, self.teacher.value_size, scale, reach, selected)
            teacher = Teacher(q, keys, scale, lambda sums: sums, log_sums)
            return indexer_loss(Index(*index), teacher, reach, selected, counted)

        return draw.both_passes(
            forward,
            draw.activations(len(q), self.heads, self.head_size),
            draw.activations(len(keys), self.head_size),
            (draw.normal(len(q), self.heads) * (self.heads * self.head_size) ** -0.5).requires_grad_(),
        )
