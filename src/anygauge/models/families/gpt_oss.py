"""gpt-oss (OpenAI, 2025): attention with sinks and a short window in every other layer, and experts with biases."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import PositiveFloat, PositiveInt

from anygauge.kernels.activations import Activation
from anygauge.models.config import ModelConfig, SublayerConfig
from anygauge.models.families.llama import GroupedQuery, LayerTypes
from anygauge.models.families.rope_keys import with_default_rope
from anygauge.models.families.storage import Storage
from anygauge.models.layers.attention import AttentionConfig
from anygauge.models.layers.mlp import MLPConfig
from anygauge.models.layers.moe import MoEConfig
from anygauge.models.layers.router import Routing

_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(GroupedQuery):
    other_spellings: ClassVar[dict[str, str]] = {"num_experts": "num_local_experts"}
    repeats_layers: ClassVar[bool] = True

    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 150000.0
    hidden_act: Any = None  # the configs have it, and transformers does not read it
    attention_bias: bool = True
    sliding_window: PositiveInt | None = 128
    layer_types: LayerTypes | None = None
    num_local_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0
    expert_bias: bool = False  # our own key

    @classmethod
    def standard_config(cls, published: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        return super().standard_config(with_default_rope(published, _ROPE), overrides)

    @property
    def overflows_fp16(self) -> bool:
        return True

    def architecture(self) -> ModelConfig:
        return replace(super().architecture(), stacked_lora=True)

    def mixer(self, layer: int) -> AttentionConfig:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer % 2 == 0
        bias, window = self.attention_bias, self.sliding_window if slides else None
        return replace(super().mixer(layer), window=window, sinks_name="sinks", qkv_bias=bias, output_bias=bias)

    def feed_forward(self, layer: int) -> SublayerConfig:
        """A softmax over the chosen experts is the same as one over all of them, normalised again."""
        routing = Routing(
            self.num_local_experts,
            self.num_experts_per_tok,
            "softmax",
            True,
            has_bias=self.expert_bias,
            has_logit_bias=True,
        )
        activation = Activation(interleaved=True, alpha=self.swiglu_alpha, up_offset=1.0, limit=self.swiglu_limit)
        expert = MLPConfig(self.intermediate_size, True, activation, "mlp.experts", input_names=("gate_up_proj",))
        return MoEConfig(routing, expert, router_name="mlp.router")

    def storage(self) -> Storage:
        return Storage(experts="transposed")

    def exported_config(self, config_json: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
        """With a null, transformers would take its default, which is YaRN."""
        scaling = self.rotary().written_scaling() or {"rope_type": "default"}
        return super().exported_config(config_json, config) | {"rope_scaling": scaling}
