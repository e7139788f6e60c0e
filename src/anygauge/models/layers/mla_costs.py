"""What latent attention allocates and sends: dense or sparse, with an indexer that learns or not."""

from typing import NamedTuple

from anygauge.kernels.attention.indexer import ranking_values
from anygauge.kernels.attention.key_blocks import MOST_QUERIES, STRETCH, block_values, gradient_queries, kernel_queries
from anygauge.models.layers.attention_costs import DenseAttention
from anygauge.models.layers.costs import Exchange, Footprint, Setting, others, tensor_exit
from anygauge.models.layers.indexer import IndexerConfig

_SORTING = 32  # bytes for each selected key: its number and its place, and the sort's own copies


class MLASizes(NamedTuple):
    heads: int
    query_rank: int | None
    rank: int
    plain_size: int
    rotary_size: int
    value_size: int
    indexer: IndexerConfig | None
    owns_indexer: bool

    @property
    def head_size(self) -> int:
        return self.plain_size + self.rotary_size


class MLACosts:
    def __init__(self, sizes: MLASizes, setting: Setting) -> None:
        self._sizes, self._setting, self._heads = sizes, setting, sizes.heads // setting.layout.tensor
        self._latent, index = sizes.rank + sizes.rotary_size, sizes.indexer
        self._teaches = index is not None and sizes.owns_indexer and setting.indexer != "frozen"
        self._selects = index is not None and setting.indexer != "warmup" and setting.longest > index.keys
        self._dense = DenseAttention(setting, self._heads, self._heads, sizes.head_size, sizes.value_size)

    def footprint(self) -> Footprint:
        sizes, setting, size = self._sizes, self._setting, self._setting.size
        query_rank, queries = sizes.query_rank or 0, self._heads * sizes.head_size
        kept = setting.rebuilt_input_of("down", setting.hidden) + size * (query_rank + sizes.rank)
        kept += setting.input_of("q_up", query_rank)
        if self._selects:
            core = self._sparse()
        else:
            core = self._dense.footprint()
            kept += setting.input_of("kv_up", sizes.rank)
        first = (query_rank or queries) + self._latent
        early = max(setting.entering("down", first), size * queries + setting.gradient_of("q_up"))
        kept, passing = kept + core.kept, max(core.passing, early - core.kept)
        if sizes.indexer is None or not (sizes.owns_indexer and (self._selects or self._teaches)):
            return Footprint(kept, passing)
        own = self._indexer(sizes.indexer)
        if setting.indexer == "warmup":
            return Footprint(own.kept + size * (setting.hidden + query_rank), own.passing + core.kept)
        lent = size * setting.hidden * (self._teaches and setting.selective)  # it does not rebuild its input
        return Footprint(kept + own.kept + lent, max(passing - own.kept, own.passing))

    def exchanges(self) -> list[Exchange]:
        setting, layout, index = self._setting, self._setting.layout, self._sizes.indexer
        exchanges = [] if self._selects else self._dense.exchanges()
        if index is not None and (self._selects or self._teaches):
            latents, keys = ((layout.context_ranks - 1) * setting.size * x for x in (self._latent, index.head_size))
            keys *= self._sizes.owns_indexer
            exchanges.append(Exchange("context", latents + keys, latents * self._selects + keys * self._teaches))
        if index is not None and self._teaches:
            seen = index.keys if self._selects else min(setting.longest, (setting.longest + MOST_QUERIES) / 2)
            exchanges.append(Exchange("tensor", 2 * others(layout.tensor) * 4 * seen, 0))
        return [*exchanges, tensor_exit(setting, closes=not self._teaches)]

    def _sparse(self) -> Footprint:
        sizes, setting, heads, latent = self._sizes, self._setting, self._heads, self._latent
        size, ranks = setting.size, setting.layout.context_ranks
        assert sizes.indexer is not None
        kept: float = size * (heads * latent + latent * ranks) + 4 * sizes.indexer.keys * sizes.owns_indexer
        triton = setting.kernels.triton  # whose backward pass needs the result and each head's log-sum
        folding = size * heads * sizes.rank + 4 * heads if triton else setting.input_of("kv_up", heads * sizes.rank)
        leaving = setting.input_of("output", heads * sizes.value_size)
        kept += folding + leaving + setting.input_of("kv_up", heads * sizes.head_size)
        if setting.adapted or (size < 4 and not setting.layout.uses_fsdp and "kv_up" in setting.learning):
            kept += size * sizes.rank * heads * (sizes.plain_size + sizes.value_size) / setting.tokens
        keys, stretch = sizes.indexer.keys, min(1, STRETCH / setting.tokens)
        if triton:
            block = self._gradient_block(heads + latent, keys, size * heads * sizes.rank / keys)
        else:
            block = self._pairs(heads + latent, keys) * (latent * (2 * size + 4 * (size < 4)) + 8 * heads)
        gradients = stretch * (size * heads * (latent + sizes.rank) - folding * (not triton))
        waiting = size * heads * sizes.value_size * (stretch < 1)  # for the other stretches
        backward = gradients + waiting + 4 * latent * ranks + block - leaving
        return Footprint(kept, max(backward, size * heads * sizes.value_size + setting.gradient_of("output")))

    def _indexer(self, index: IndexerConfig) -> Footprint:
        setting, size, ranks = self._setting, self._setting.size, self._setting.layout.context_ranks
        queries, heads = size * index.heads * index.head_size, max(self._heads, index.heads)
        choosing = learning = 0.0
        triton = self._selects and setting.kernels.triton
        if triton:
            values = ranking_values(setting.longest, index.keys)
            choosing = 4 * values * min(1, kernel_queries(values, setting.kernels.stand_in) / setting.tokens)
        elif self._selects:  # each head's matches, and then the ranks
            choosing = self._pairs(index.heads, setting.longest) * (index.heads * (4 + size * (size < 4)) + 13)
        if not self._teaches:
            return Footprint(0, queries + choosing)
        # On the plain path, a block's matches live on while the next block's are made.
        if triton:
            learning = self._gradient_block(index.heads + index.head_size, index.keys, 16)
        elif self._selects:
            per_pair = size * (self._latent + index.head_size) + 4 * (index.heads + 2 * self._heads)
            per_pair = max(per_pair, size * index.head_size + 8 * index.heads) + 20
            learning = self._pairs(heads + max(self._latent, index.head_size), index.keys) * per_pair
        else:
            before = 4 * index.heads * (setting.tokens > MOST_QUERIES)
            learning = self._pairs(heads, setting.longest) * (before + max(8 * self._heads, 4 * index.heads + 16))
            learning += size * self._heads * self._latent
        kept = queries + 4 * (index.head_size * (1 + ranks) + 2 * index.heads)
        return Footprint(kept, queries + size * setting.hidden + max(choosing - kept, learning))

    def _gradient_block(self, values: int, keys: int, more: float) -> float:
        """For each token. A pair of a query and a key has these values in its factors and share, and `more` bytes."""
        setting = self._setting
        queries = min(gradient_queries(values * keys, setting.kernels.stand_in), setting.tokens)
        return queries * keys * (setting.size * values + _SORTING + more) / setting.tokens

    def _pairs(self, values: int, keys: int) -> float:
        """Of a query and a key in one block, for each token."""
        setting = self._setting
        queries = min(max(1, block_values(setting.kernels.stand_in) // (values * keys)), MOST_QUERIES, setting.tokens)
        return queries * keys / setting.tokens
