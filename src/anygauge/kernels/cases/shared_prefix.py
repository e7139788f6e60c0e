"""Attention from several answers to the prompt that they share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from anygauge.kernels.attention.options import AttentionOptions
from anygauge.kernels.attention.shared_prefix import SharedPrefixes, shared_prefix_attention
from anygauge.kernels.cases.attention import PackedAttentionCase
from anygauge.kernels.cases.case import CaseRun, Draw


@dataclass(frozen=True)
class SharedPrefixCase(PackedAttentionCase):
    def _over(self, draw: Draw, lengths: tuple[int, ...], options: AttentionOptions) -> CaseRun:
        """The longest example is the prompt of all the others."""
        prompt, *answers = sorted(filter(None, lengths), reverse=True)
        prefixes = (0, *[prompt] * len(answers))
        shared = SharedPrefixes((prompt, *answers), prefixes, lambda each: torch.from_numpy(each).to(draw.device))

        def forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return shared_prefix_attention(q, k, v, shared, options)

        return draw.both_passes(forward, *self._qkv(draw, sum(lengths), sum(lengths)))
