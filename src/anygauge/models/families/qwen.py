"""Qwen2 and 2.5, with biases on q, k and v; Qwen3, with a norm on each query and key head; and its mixture."""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from anygauge.models.config import ModelConfig, SublayerConfig
from anygauge.models.families.llama import GroupedQuery, LayerTypes
from anygauge.models.families.storage import Storage
from anygauge.models.layers.attention import AttentionConfig
from anygauge.models.layers.mlp import MLPConfig
from anygauge.models.layers.moe import MoEConfig
from anygauge.models.layers.router import Routing


class Qwen2(GroupedQuery):
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28
    layer_types: LayerTypes | None = None

    def mixer(self, layer: int) -> AttentionConfig:
        window = self.sliding_window if self.use_sliding_window and self._slides(layer) else None
        return replace(super().mixer(layer), window=window, qkv_bias=True)

    def _slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers


class Qwen3(Qwen2):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def mixer(self, layer: int) -> AttentionConfig:
        bias = self.attention_bias
        norms = self.norm("q_norm"), self.norm("k_norm")
        return replace(super().mixer(layer), qk_norms=norms, qkv_bias=bias, output_bias=bias)


class Qwen3Moe(Qwen3):
    other_spellings: ClassVar[dict[str, str]] = {"num_local_experts": "num_experts"}

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = 4
    num_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    expert_bias: bool = False  # our own key

    def feed_forward(self, layer: int) -> SublayerConfig:
        if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return super().feed_forward(layer)
        routing = Routing(
            self.num_experts, self.num_experts_per_tok, "softmax", self.norm_topk_prob, has_bias=self.expert_bias
        )
        return MoEConfig(routing, MLPConfig(self.moe_intermediate_size, name="mlp.experts"))

    def _slides(self, layer: int) -> bool:
        return True


class Qwen3VLText(Qwen3):
    """The text model of Qwen3-VL. It exists only beside a vision tower."""

    max_position_embeddings: PositiveInt = 128000
    rope_theta: PositiveFloat = 500000.0
    use_sliding_window: Literal[False] = False


class Qwen3VLMoeText(Qwen3Moe):
    num_key_value_heads: PositiveInt | None = 16
    max_position_embeddings: PositiveInt = 128000
    rope_theta: PositiveFloat = 500000.0
    use_sliding_window: Literal[False] = False
    num_experts: PositiveInt = 60
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1408
    norm_topk_prob: Literal[True] = True

    def architecture(self) -> ModelConfig:
        return replace(super().architecture(), stacked_lora=True)

    def storage(self) -> Storage:
        return Storage(experts="transposed")
