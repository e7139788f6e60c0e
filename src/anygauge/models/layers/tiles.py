"""Runs a sublayer that treats each token alone on a few tokens at a time, as TiledMLP does (Bekman et al., 2025)."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from anygauge.models.layers.costs import Footprint
from anygauge.parallel.layout import Layout

TILE_TOKENS = 8192  # enough to keep a GPU busy


def is_tiled(tokens: int, layout: Layout) -> bool:
    """Tensor-parallel ranks divide the width already, and their sums take all the tokens in order."""
    return tokens > TILE_TOKENS and layout.tensor == 1


def in_tiles(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Only `x` is kept. Each tile's backward pass computes its activations again, and frees them before the next."""
    return torch.cat([checkpoint(function, tile, use_reentrant=False) for tile in x.split(TILE_TOKENS)])


def tiled_footprint(whole: Footprint, input_bytes: int, tokens: int) -> Footprint:
    """The tiles' results and their gradients are each joined into one more tensor."""
    return Footprint(input_bytes, input_bytes + max(input_bytes, sum(whole) * TILE_TOKENS / tokens))
