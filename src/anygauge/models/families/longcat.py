"""LongCat-Flash (arXiv:2509.01322). A layer has two attentions and two MLPs, and one mixture that runs beside them."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from anygauge.models.config import Layer, ModelConfig, Sublayer
from anygauge.models.families.deepseek import LatentAttention
from anygauge.models.families.storage import Spelling, Storage
from anygauge.models.layers.mlp import MLPConfig
from anygauge.models.layers.router import Routing
from anygauge.models.layers.shortcut_moe import ScaledMLAConfig, ShortcutMLPConfig, ShortcutMoEConfig

_DERIVED_KEYS = ("head_dim", "qk_head_dim")


class LongcatFlash(LatentAttention):
    other_spellings: ClassVar[dict[str, str]] = {
        "num_local_experts": "n_routed_experts",
        "num_experts_per_tok": "moe_topk",
        "intermediate_size": "ffn_hidden_size",
        "moe_intermediate_size": "expert_ffn_hidden_size",
    }

    num_layers: PositiveInt
    ffn_hidden_size: PositiveInt
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e7
    q_lora_rank: PositiveInt = 1536
    n_routed_experts: PositiveInt = 512
    zero_expert_num: NonNegativeInt = 256
    moe_topk: PositiveInt = 12
    expert_ffn_hidden_size: PositiveInt = 2048
    routed_scaling_factor: PositiveFloat = 6.0
    attention_bias: Literal[False] = False
    router_bias: Literal[False] = False

    @classmethod
    def respelled(cls, config: dict[str, Any]) -> dict[str, Any]:
        """transformers' num_hidden_layers counts the attentions, and its two head sizes follow from other keys."""
        config = {key: value for key, value in super().respelled(config).items() if key not in _DERIVED_KEYS}
        if "num_hidden_layers" in config:
            config["num_layers"] = config.pop("num_hidden_layers") // 2
        return config

    @classmethod
    def as_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        return _with_usual_keys(super().as_published(published))

    @model_validator(mode="before")
    @classmethod
    def _completed(cls, config: dict[str, Any]) -> dict[str, Any]:
        return _with_usual_keys(config)

    def layer(self, index: int) -> Layer:
        last = ShortcutMLPConfig(self.ffn_hidden_size, name="mlps.1")
        return (
            Sublayer(self.mixer(index), self.norm("input_layernorm.0")),
            Sublayer(self.feed_forward(index), self.norm("post_attention_layernorm.0")),
            Sublayer(replace(self.mixer(index), name="self_attn.1"), self.norm("input_layernorm.1")),
            Sublayer(last, self.norm("post_attention_layernorm.1")),
        )

    def mixer(self, layer: int) -> ScaledMLAConfig:
        sizes = (self.q_lora_rank, self.kv_lora_rank, self.qk_nope_head_dim, self.v_head_dim)
        return ScaledMLAConfig(
            self.num_attention_heads, *sizes, name="self_attn.0", rotary=self.rotary(), norm_eps=self.latent_norm_eps
        )

    def feed_forward(self, layer: int) -> ShortcutMoEConfig:
        choices = self.n_routed_experts + self.zero_expert_num
        return ShortcutMoEConfig(
            Routing(choices, self.moe_topk, "softmax", False, self.routed_scaling_factor, has_bias=True),
            MLPConfig(self.expert_ffn_hidden_size, name="mlp.experts"),
            MLPConfig(self.ffn_hidden_size, name="mlps.0"),
            "mlp.router.classifier",
            zero_experts=self.zero_expert_num,
        )

    def storage(self) -> Storage:
        bias = (".router.classifier.e_score_correction_bias", ".router.e_score_correction_bias")
        return Storage(Spelling((bias,)), carried=(r"model\.mtp\.",))

    def exported_config(self, config_json: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
        stated = {"num_key_value_heads": self.num_attention_heads, "head_dim": self.qk_rope_head_dim}
        return super().exported_config(config_json, config) | stated


def _with_usual_keys(config: dict[str, Any]) -> dict[str, Any]:
    """The depth and the width, also under the names that code for all families reads."""
    names = {"num_hidden_layers": "num_layers", "intermediate_size": "ffn_hidden_size"}
    return config | {usual: config[own] for usual, own in names.items() if own in config}
