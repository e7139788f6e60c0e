"""Takes a pack through a model of transformers: as one row or as padded ones, to its logits or to our fused head."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from anygauge.models.config import ModelConfig
from anygauge.models.head import ChunkedHead
from anygauge.models.hf import attention
from anygauge.models.hf.building import without_warnings
from anygauge.models.hf.head import LinearTable, LogitsHead
from anygauge.models.kv_cache import KVCache
from anygauge.models.language_model import Feature
from anygauge.models.loss import Head
from anygauge.models.pack import Pack, upload
from anygauge.parallel.mesh import Mesh

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass
class Runner:
    """Training and the comparison at start-up both go through it."""

    inner: Any
    config: ModelConfig
    mesh: Mesh
    head_pairs: tuple[nn.Module, ...] = ()
    calls: set[attention.AttentionCall] = field(default_factory=set)  # of the last packed pass

    def __post_init__(self) -> None:
        config = self.inner.config
        self._text = text = config.get_text_config()
        self._text_key = next((key for key in config.sub_configs if getattr(config, key) is text), "")
        self._own_attention = text._attn_implementation

    def head(self, pack: Pack, on: frozenset[Feature], dtype: torch.dtype) -> Head:
        if "fused_head" not in on:
            logits, places = self._output(pack, on, dtype).logits, _places(pack, on)
            return LogitsHead(logits[tuple(each[pack.trained] for each in places)], pack, self.mesh)
        module = self.inner.get_output_embeddings()
        with _input_taken_from(module) as taken:
            self._output(pack, on, dtype)
        (states,) = taken
        states = states[0] if "packing" in on else states[_places(pack, on)]
        table = LinearTable(module, self.head_pairs, self.config.logit_scale, self.mesh)
        return ChunkedHead(states.to(dtype), table, self.config, pack)

    def next_logits(self, tokens: Tensor, past: Any, dtype: torch.dtype) -> tuple[Tensor, Any]:
        """Of one sequence, with its new cache. Given the cache of all its other tokens, it reads only the last."""
        names = [name for name in _CACHE_NAMES if name in inspect.signature(self.inner.forward).parameters]
        given = {} if past is None else dict.fromkeys(names, past)
        output = self.run(tokens[None, -1 if given else 0 :], dtype, use_cache=True, **given)
        return output.logits[0, -1].float(), next((output[name] for name in _CACHE_NAMES if name in output), None)

    def batched_logits(self, cache: KVCache, dtype: torch.dtype) -> Tensor:
        """Of the token after each sequence. The cache's new tokens go through as one pack, over our keys and values."""
        head = self.inner.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, cache.last_rows], prepend=True):
            return self._packed(cache, dtype).logits[0].float()

    def run(self, input_ids: Tensor, dtype: torch.dtype, packed: bool = False, **arguments: Any) -> Any:
        self._choose_attention(attention.PACKED if packed else self._own_attention)
        # Autocast's cache would hold a 16-bit copy of every trained weight to the pass's end, even when recomputing.
        casting = torch.autocast(input_ids.device.type, dtype, dtype != torch.float32, cache_enabled=False)
        with casting, without_cudnn_attention():
            return self.inner(input_ids=input_ids, **arguments)

    def _output(self, pack: Pack, on: frozenset[Feature], dtype: torch.dtype) -> Any:
        if "packing" in on:
            return self._packed(pack, dtype)
        rows, given = _in_rows(pack.tokens, pack), {}  # padding on the right needs no mask
        if pack.given_positions is not None and "position_ids" in inspect.signature(self.inner.forward).parameters:
            # Without a mask, transformers would restart attention wherever they do.
            given = {"position_ids": _in_rows(pack.given_positions, pack), "attention_mask": torch.ones_like(rows)}
        return self.run(rows, dtype, False, use_cache=False, **given)

    def _packed(self, pack: Pack | KVCache, dtype: torch.dtype) -> Any:
        row, positions = pack.tokens[None], pack.position_ids if isinstance(pack, Pack) else pack.positions
        # Without a mask, transformers would wait for the device to find the boundaries, which we know.
        given = {"position_ids": positions[None], "attention_mask": torch.ones_like(row, dtype=torch.bool)}
        with attention.over(pack) as self.calls:
            return self.run(row, dtype, True, use_cache=False, **given)

    def _choose_attention(self, name: str) -> None:
        """It stays chosen after the pass, for the layers that are recomputed."""
        if self._text._attn_implementation != name:
            attention.register()
            with without_warnings():
                self.inner.set_attn_implementation({self._text_key: name})
            if self._text._attn_implementation != name:
                raise attention.Unpackable("its attention does not use transformers' attention interface")


def _in_rows(values: Tensor, pack: Pack) -> Tensor:
    return pad_sequence(list(values.split(list(pack.lengths))), True)


def _places(pack: Pack, on: frozenset[Feature]) -> tuple[Tensor, Tensor]:
    """Each token's row and column."""
    if "packing" in on:
        return torch.zeros_like(pack.tokens), torch.arange(len(pack.tokens), device=pack.tokens.device)
    return upload((pack.whole.positions == 0).cumsum() - 1, pack.tokens.device), pack.positions


@contextmanager
def _input_taken_from(head: nn.Module) -> Iterator[list[Tensor]]:
    """The head gets no tokens, and so makes no logits. Whatever the model does before its head still happens."""
    taken: list[Tensor] = []

    def take(module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        taken.append(inputs[0])
        return inputs[0][:, :0].detach()

    with head.register_forward_pre_hook(take):
        yield taken


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Hopper and Blackwell prefer it, but it plans each new shape, and nearly every batch of rows has one."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
