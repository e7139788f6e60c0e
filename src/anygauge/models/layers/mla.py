"""DeepSeek's multi-head latent attention, dense or sparse.

A token's keys and values come from one short latent vector. Dense attention expands it and takes the usual kernels.
Sparse attention and generation fold the expansion into the queries and the output, and read the latents as they are.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap, zip_longest

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from anygauge.kernels.attention import key_blocks
from anygauge.kernels.attention.dense import dropout_bytes
from anygauge.kernels.attention.indexer import Teacher, indexer_loss, select_keys
from anygauge.kernels.attention.key_blocks import Reach
from anygauge.kernels.attention.options import AttentionOptions
from anygauge.kernels.attention.sparse import sparse_attention
from anygauge.kernels.cases.attention import IndexerCase, IndexerLossCase, SparseAttentionCase
from anygauge.kernels.cases.case import Case
from anygauge.kernels.cases.dense import RopeCase
from anygauge.kernels.linear.projection import Rebuild
from anygauge.kernels.operands import Index
from anygauge.kernels.rope import rotate
from anygauge.models.config import InitStyle, ModelConfig, NormConfig, NormType, SublayerConfig, pairs_seen
from anygauge.models.kv_cache import GrowingCache, KVCache
from anygauge.models.layers.context import Context
from anygauge.models.layers.costs import Exchange, Footprint, Setting
from anygauge.models.layers.indexer import Indexer, IndexerConfig
from anygauge.models.layers.mla_costs import MLACosts, MLASizes
from anygauge.models.layers.norms import NoNorm, build_norm
from anygauge.models.layers.pieces import Uncut
from anygauge.models.layers.projection import Projection
from anygauge.models.layers.rotary import Rotary
from anygauge.models.objective import with_loss
from anygauge.parallel.collectives import all_reduce
from anygauge.parallel.context import all_tokens, attention_cases, context_attention
from anygauge.parallel.layout import Layout
from anygauge.parallel.mesh import Mesh


@dataclass(frozen=True)
class MLAConfig(SublayerConfig):
    heads: int
    query_rank: int | None  # None projects the queries directly
    rank: int
    plain_size: int  # of a query or key head, before its rotary part
    value_size: int
    rotary: Rotary = field(kw_only=True)
    interleaved: bool = True
    indexer: IndexerConfig | None = None
    name: str = "self_attn"
    norm_eps: float = 1e-6
    norm_type: NormType | None = "rms_norm"  # of the two latents
    output_bias: bool = False
    dropout: float = 0.0  # of dense attention

    rebuilt_for = "down"
    owns_indexer = True  # if it is sparse. Else it takes the keys that another layer selected

    @property
    def rotary_size(self) -> int:
        return self.rotary.head_size

    @property
    def head_size(self) -> int:
        return self.plain_size + self.rotary_size

    @property
    def drops_out(self) -> bool:
        return self.dropout > 0

    def latent_norm(self, parent: str, name: str, width: int) -> nn.Module:
        if self.norm_type is None:
            return NoNorm()
        return build_norm(parent, NormConfig(name, self.norm_eps, self.norm_type), width, partial_gradient=True)

    def build(self, layer: str, config: ModelConfig, mesh: Mesh) -> nn.Module:
        return MLA(layer, self, config, mesh)

    def cache_values(self) -> int:
        return self.rank + self.rotary_size + (self.indexer.head_size if self.indexer and self.owns_indexer else 0)

    def active_weights(self, hidden: int) -> int:
        queries = self.heads * self.head_size
        queries = self.query_rank * (hidden + queries) if self.query_rank else hidden * queries
        keys = hidden * (self.rank + self.rotary_size) + self.rank * self.heads * (self.plain_size + self.value_size)
        return queries + keys + self.heads * self.value_size * hidden

    def mixing_flops(self, lengths: NDArray[np.float64]) -> float:
        index = self.indexer
        scoring = 2 * index.heads * index.head_size * pairs_seen(lengths, None) if index and self.owns_indexer else 0
        return (
            6 * self.heads * (self.head_size + self.value_size) * pairs_seen(lengths, index.keys if index else None)
            + scoring
        )

    def broken_rule(self, layout: Layout) -> str | None:
        if self.heads % (layout.tensor * layout.ulysses):
            return f"tensor x ulysses ({layout.tensor * layout.ulysses}) must divide the model's {self.heads} heads"
        if self.dropout and layout.ring > 1:
            return f"ring ({layout.ring}) has no attention dropout, and needs model.overrides.attention_dropout=0"
        return None

    def depth_scaled(self, style: InitStyle) -> tuple[str, ...]:
        return ("o_proj",)

    def footprint(self, setting: Setting) -> Footprint:
        (kept, passing), heads = self._costs(setting).footprint(), self.heads // setting.layout.tensor
        return Footprint(
            kept, passing + self.drops_out * dropout_bytes(setting.kernels.stand_in, heads, setting.tokens)
        )

    def exchanges(self, setting: Setting) -> list[Exchange]:
        return self._costs(setting).exchanges()

    def _costs(self, setting: Setting) -> MLACosts:
        head = self.plain_size, self.rotary_size, self.value_size
        return MLACosts(
            MLASizes(self.heads, self.query_rank, self.rank, *head, self.indexer, self.owns_indexer), setting
        )


class MLA(nn.Module):
    def __init__(self, layer: str, sizes: MLAConfig, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.layer, self.sizes, self.mesh, name = layer, sizes, mesh, f"{layer}.{sizes.name}"
        self.heads, queries = sizes.heads // mesh.tensor.size, sizes.heads * sizes.head_size
        self.options = AttentionOptions(scale=sizes.rotary.sharpness * sizes.head_size**-0.5)
        self.stays_dense = False  # while the indexer warms up
        projection = partial(Projection, name, bias=False, init=config.init, mesh=mesh)
        first: dict[str, tuple[int, ...]] = {"q_proj": (queries,)}
        if sizes.query_rank:
            first = {"q_a_proj": (Uncut(sizes.query_rank),)}
            self.q_norm = sizes.latent_norm(name, "q_a_layernorm", sizes.query_rank)
            self.q_up = projection(sizes.query_rank, {"q_b_proj": (queries,)})
        self.down = projection(config.hidden, first | {"kv_a_proj_with_mqa": (Uncut(sizes.rank + sizes.rotary_size),)})
        self.kv_norm = sizes.latent_norm(name, "kv_a_layernorm", sizes.rank)
        self.kv_up = projection(sizes.rank, {"kv_b_proj": (sizes.heads * (sizes.plain_size + sizes.value_size),)})
        mixed = sizes.heads * sizes.value_size
        self.output = projection(mixed, {"o_proj": (config.hidden,)}, bias=sizes.output_bias, splits_input=True)
        self.indexer = None
        if sizes.indexer and sizes.query_rank and sizes.owns_indexer:
            self.indexer = Indexer(f"{name}.indexer", sizes.indexer, sizes.query_rank, config)

    def forward(self, x: Tensor, rebuild: Rebuild | None, context: Context) -> Tensor:
        sizes, loss_context = self.sizes, context.loss_context
        rope = context.rope[sizes.rotary]
        widths = [sizes.query_rank or self.heads * sizes.head_size, sizes.rank, sizes.rotary_size]
        q, latent, rotary_key = self.down(x, rebuild).split(widths, 1)
        if sizes.query_rank:
            q = self.q_up(latent_query := self.q_norm(q))
        q = rotate(q.unflatten(1, (self.heads, -1)), *rope, sizes.plain_size, sizes.interleaved)
        latent = self.normed_latent(latent)
        rotary_key = rotate(rotary_key[:, None], *rope, 0, sizes.interleaved)

        if cache := context.cache:
            own = self.indexer(x, latent_query, *rope) if self.indexer and not self.stays_dense else None
            return self.output(self._attend_to_cache(q, torch.cat((latent, rotary_key[:, 0]), 1), own, cache, context))

        # Where no example has more tokens than a query keeps, sparse attention is dense attention.
        selects = 0 < self._keys_kept < max(context.whole.lengths)
        teaches = self.indexer is not None and loss_context is not None and loss_context.objective.indexer != "frozen"
        if not (selects or teaches):
            return self.output(self._dense(q, latent, rotary_key, context))

        selected = None
        if self.indexer is not None:
            with torch.set_grad_enabled(teaches):
                index = self.indexer(x, latent_query, *rope)
                index = index._replace(keys=all_tokens(index.keys, context.order, self.mesh))
        if selects:
            (selected,) = self.selection(lambda: (select_keys(index, context.reach, self._keys_kept),), context)
        with torch.set_grad_enabled(torch.is_grad_enabled() and selects):
            keys = all_tokens(torch.cat((latent, rotary_key[:, 0]), 1), context.order, self.mesh)
            mixed, teachers = self._folded(q, keys, selected, selects, context.reach)
        y = self.output(self._dense(q, latent, rotary_key, context) if mixed is None else mixed)
        if loss_context is None or not teaches:
            return y
        losses = []
        for (rows, index_q), teacher in zip(_stretches(index.q), teachers, strict=True):
            own, chosen = Index(index_q, index.keys, index.weights[rows]), None if selected is None else selected[rows]
            losses.append(indexer_loss(own, teacher, context.reach.cut(rows), chosen, context.real[rows]))
        loss = torch.stack(losses).sum() / self.mesh.tensor.size
        loss_context.record("indexer_loss", self.layer, loss)
        return with_loss(y, loss, loss_context.objective.indexer_weight * loss_context.per_token)

    def normed_latent(self, latent: Tensor) -> Tensor:
        return self.kv_norm(latent)

    def selection(self, select: Callable[[], tuple[Tensor, ...]], context: Context) -> tuple[Tensor, ...]:
        """The keys of each query: for a pack, or for each sequence of a cache. `select` asks its own indexer."""
        return select()

    @property
    def _keys_kept(self) -> int:
        """By each query, or 0 if attention is dense."""
        sizes = self.sizes
        return sizes.indexer.keys if sizes.indexer and sizes.query_rank and not self.stays_dense else 0

    def cases(self) -> list[Case]:
        sizes, pairs = self.sizes, self.sizes.rotary_size // 2
        cases = attention_cases(self.heads, self.heads, (sizes.head_size, sizes.value_size), self.options, self.mesh)
        down = len(self.down.weight)
        beside_queries = 0 if sizes.query_rank else down
        cases.append(RopeCase(self.heads, sizes.head_size, pairs, sizes.plain_size, sizes.interleaved, beside_queries))
        cases.append(RopeCase(1, sizes.rotary_size, pairs, 0, sizes.interleaved, down))
        if self.indexer is not None:  # a layer that borrows its keys has the same cases as the lender
            index = self.indexer.sizes
            cases += [RopeCase(heads, index.head_size, pairs, 0, index.interleaved) for heads in (index.heads, 1)]
            sparse = SparseAttentionCase(self.heads, sizes.rank + sizes.rotary_size, sizes.rank, index.keys)
            cases += sparse, IndexerCase(index.heads, index.head_size, index.keys)
            if self.indexer.q_weight.requires_grad:
                cases.append(IndexerLossCase(index.heads, index.head_size, sparse))
        return cases

    def _attend_to_cache(
        self, q: Tensor, keys: Tensor, index: Index | None, cache: KVCache, context: Context
    ) -> Tensor:
        """One sequence at a time, since the sparse kernels read one run of keys."""
        keys, outputs = cache.of(f"{self.layer} latent", GrowingCache).extend(keys, cache), []
        if index:
            index = index._replace(keys=cache.of(f"{self.layer} index", GrowingCache).extend(index.keys, cache))
        sequences = [(rows, (number, slice(cache.lengths[number]))) for number, rows in enumerate(cache.rows)]

        def select(rows: slice, held: tuple[int, slice]) -> Tensor:
            assert index is not None
            own = Index(index.q[rows], index.keys[held], index.weights[rows])
            return select_keys(own, context.reach.cut(rows), self._keys_kept)

        selected = self.selection(lambda: tuple(starmap(select, sequences)), context) if self._keys_kept else ()
        for (rows, held), chosen in zip_longest(sequences, selected):
            mixed, _ = self._folded(q[rows], keys[held], chosen, True, context.reach.cut(rows))
            assert mixed is not None
            outputs.append(mixed)
        return torch.cat(outputs)

    def _folded(
        self, q: Tensor, keys: Tensor, selected: Tensor | None, attends: bool, reach: Reach
    ) -> tuple[Tensor | None, list[Teacher]]:
        """Attention on the latents as they are, if it `attends`, and what the indexer learns from in each stretch."""
        sizes, expansion = self.sizes, self.kv_up.matrix(q.dtype).unflatten(0, (self.heads, -1))
        to_keys, to_values = expansion.split([sizes.plain_size, sizes.value_size], 1)
        scale, over_ranks = self.options.scale_for(sizes.head_size), partial(all_reduce, group=self.mesh.tensor)
        parts, teachers = [], []
        for rows, own in _stretches(q):
            plain, rotary = own.split([sizes.plain_size, sizes.rotary_size], 2)
            folded, log_sums = torch.cat((torch.einsum("thd,hdr->thr", plain, to_keys), rotary), 2), None
            if attends:
                chosen = None if selected is None else selected[rows]
                mixed, log_sums = sparse_attention(folded, keys, sizes.rank, scale, reach.cut(rows), chosen)
                parts.append(torch.einsum("thr,hdr->thd", mixed, to_values).flatten(1))
            teachers.append(Teacher(folded.detach(), keys.detach(), scale, over_ranks, log_sums))
        return torch.cat(parts) if len(parts) > 1 else next(iter(parts), None), teachers

    def _dense(self, q: Tensor, latent: Tensor, rotary_key: Tensor, context: Context) -> Tensor:
        sizes, pack = self.sizes, context.pack
        k, v = self.kv_up(latent).unflatten(1, (self.heads, -1)).split([sizes.plain_size, sizes.value_size], 2)
        k = torch.cat((k, rotary_key.expand(-1, self.heads, -1)), 2)
        dropout = sizes.dropout if self.training else 0.0
        return context_attention(q, k, v, pack.offsets, pack.lengths, self.options, self.mesh, dropout).flatten(1)


def _stretches(x: Tensor) -> list[tuple[slice, Tensor]]:
    """Folded queries are three times as wide, so the backward pass holds the gradients of only one stretch of them."""
    size = key_blocks.STRETCH
    return [(slice(i * size, (i + 1) * size), part) for i, part in enumerate(x.split(size) if len(x) > size else [x])]


def train_indexers(model: nn.Module, stage: str) -> None:
    """Freezes what `train.indexer` says does not learn."""
    if stage == "warmup":
        model.requires_grad_(False)
    for module in model.modules():
        if isinstance(module, Indexer):
            module.requires_grad_(stage != "frozen")
        if isinstance(module, MLA):
            module.stays_dense = stage == "warmup"
