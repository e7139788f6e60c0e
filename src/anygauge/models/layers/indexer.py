"""The small attention that picks the keys for DeepSeek-V3.2's sparse one."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from anygauge.kernels.linear.projection import linear
from anygauge.kernels.operands import Index
from anygauge.kernels.rope import rotate
from anygauge.models.config import ModelConfig
from anygauge.models.layers.pieces import ONES, ZEROS, copied
from anygauge.parallel.placement import Piece, PlacedModule


@dataclass(frozen=True)
class IndexerConfig:
    heads: int
    head_size: int
    keys: int  # that each query keeps
    norm_eps: float = 1e-6
    interleaved: bool = False  # the pairs that its RoPE rotates


class Indexer(PlacedModule):
    """Every tensor-parallel rank computes all of it, and takes its share of the loss."""

    q_weight: nn.Parameter
    key_weight: nn.Parameter
    norm_weight: nn.Parameter
    norm_bias: nn.Parameter

    def __init__(self, name: str, sizes: IndexerConfig, query_rank: int, config: ModelConfig) -> None:
        super().__init__()
        self.sizes, size = sizes, sizes.head_size
        for parameter, init, tensors in (
            ("q_weight", config.init, {"wq_b.weight": (sizes.heads * size, query_rank)}),
            (
                "key_weight",
                config.init,
                {"wk.weight": (size, config.hidden), "weights_proj.weight": (sizes.heads, config.hidden)},
            ),
            ("norm_weight", ONES, {"k_norm.weight": (size,)}),
            ("norm_bias", ZEROS, {"k_norm.bias": (size,)}),
        ):
            pieces = [Piece.whole(f"{name}.{end}", *dimensions) for end, dimensions in tensors.items()]
            self.declare(parameter, copied(pieces, init, partial_gradient=True))

    def forward(self, x: Tensor, latent_query: Tensor, cos: Tensor, sin: Tensor) -> Index:
        """Its loss must not reach the rest of the model, so its inputs are detached."""
        heads, size = self.sizes.heads, self.sizes.head_size
        q = linear(latent_query.detach(), self.q_weight, None).unflatten(1, (heads, size))
        keys, weights = linear(x.detach(), self.key_weight, None).to(torch.float32).split([size, heads], 1)
        gain, bias = self.norm_weight.float(), self.norm_bias.float()
        keys = layer_norm(keys, (size,), gain, bias, self.sizes.norm_eps).to(x.dtype)
        q, keys = (rotate(each, cos, sin, 0, self.sizes.interleaved) for each in (q, keys[:, None]))
        return Index(q, keys[:, 0], weights * (heads * size) ** -0.5)
