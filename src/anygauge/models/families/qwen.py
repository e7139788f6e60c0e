"""Qwen2 and 2.5, with biases on q, k and v; Qwen3, with a norm on each query and key head."""

from dataclasses import replace
from typing import Literal

from pydantic import PositiveInt

from anygauge.models.architecture import Architecture
from anygauge.models.families.llama import Family


class Qwen2(Family):
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def architecture(self) -> Architecture:
        windows = tuple(self._window(layer) for layer in range(self.num_hidden_layers))
        return replace(super().architecture(), windows=windows, qkv_bias=True)

    def _window(self, layer: int) -> int | None:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if slides and self.use_sliding_window else None


class Qwen3(Qwen2):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def architecture(self) -> Architecture:
        bias = self.attention_bias
        return replace(super().architecture(), qk_norm=True, qkv_bias=bias, output_bias=bias)
