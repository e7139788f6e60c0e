"""Attention in a pack where several answers go on from one prompt, which is there only once.

The prompt attends to itself. Each answer attends to the prompt's keys and to its own, as in Prefix Grouper (Liu et al.,
2025, arXiv:2506.05433). So only the prompt's keys and values are repeated, and none of its work.
"""

import itertools
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from anygauge.kernels import dispatch
from anygauge.kernels.attention import flash
from anygauge.kernels.attention.dense import causal_attention
from anygauge.kernels.attention.options import AttentionOptions
from anygauge.kernels.dispatch import Fast


class SharedPrefixes:
    """`prefixes` has, for each segment, the length of the prompt that it goes on from, or 0."""

    def __init__(
        self, lengths: tuple[int, ...], prefixes: tuple[int, ...], upload: Callable[[np.ndarray], Tensor]
    ) -> None:
        self.lengths, self._prefixes, self._upload = lengths, prefixes, upload
        self.key_lengths = tuple(map(sum, zip(lengths, prefixes, strict=True)))

    @cached_property
    def offsets(self) -> Tensor:
        """[2, segments + 1]: those of the queries, and those of the keys with their prompts."""
        return self._upload(np.cumsum([(0, *self.lengths), (0, *self.key_lengths)], 1).astype(np.int32))

    def with_prompts(self, keys: Tensor) -> list[list[Tensor]]:
        """Each segment's keys, in one or two parts."""
        parts: list[list[Tensor]] = []
        for own, prefix in zip(keys.split(list(self.lengths)), self._prefixes, strict=True):
            parts.append([parts[-1][0], own] if prefix else [own])
        return parts


def shared_prefix_attention(
    q: Tensor, k: Tensor, v: Tensor, shared: SharedPrefixes, options: AttentionOptions, dropout: float = 0.0
) -> Tensor:
    options = options.for_length(max(shared.key_lengths))
    keys, values = shared.with_prompts(k), shared.with_prompts(v)
    if not (dropout or options.softcap) and flash.takes(q.shape[-1]) and dispatch.takes(Fast.FLASH, q.device):
        k, v = (torch.cat(list(itertools.chain(*each))) for each in (keys, values))
        own, of_keys = shared.offsets
        return flash.FlashAttention(own, shared.lengths, options, (of_keys, max(shared.key_lengths)))(q, k, v)
    segments = zip(q.split(list(shared.lengths)), map(torch.cat, keys), map(torch.cat, values), strict=True)
    return torch.cat([causal_attention(*each, options, dropout) for each in segments])
