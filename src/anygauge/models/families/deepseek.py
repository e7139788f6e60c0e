"""DeepSeek-V3, with latent attention and a mixture of experts; and V3.2, whose attention is sparse."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from anygauge.models.config import Layer, ModelConfig, SublayerConfig
from anygauge.models.families.family import fit_per_layer
from anygauge.models.families.llama import Transformer
from anygauge.models.layers.indexer import IndexerConfig
from anygauge.models.layers.mla import MLAConfig
from anygauge.models.layers.mlp import MLPConfig
from anygauge.models.layers.moe import MoEConfig
from anygauge.models.layers.router import Routing

# What transformers derives or ignores, and would trust if an override had left it behind.
_DERIVED_KEYS = ("head_dim", "qk_head_dim")


class DeepSeekMixture(Transformer):
    """DeepSeek-V3's feed-forward networks and multi-token prediction, which other families have taken over."""

    other_spellings: ClassVar[dict[str, str]] = {"num_local_experts": "n_routed_experts"}

    first_k_dense_replace: NonNegativeInt = 3
    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: PositiveInt = 256
    n_shared_experts: NonNegativeInt = 1
    num_experts_per_tok: PositiveInt = 8
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    scoring_func: Literal["sigmoid", "softmax"] = "sigmoid"
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5
    num_nextn_predict_layers: NonNegativeInt = 1
    mtp_from_stream: bool = False  # our own key

    @classmethod
    def standard_config(cls, published: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        config = super().standard_config(published, overrides)
        config.setdefault("num_nextn_predict_layers", config.pop("num_mtp_layers", 1))
        return config

    def architecture(self) -> ModelConfig:
        return replace(super().architecture(), predicts_from_stream=self.mtp_from_stream)

    def feed_forward(self, layer: int) -> SublayerConfig:
        if not self._routes(layer):
            return super().feed_forward(layer)
        routing = Routing(
            self.n_routed_experts,
            self.num_experts_per_tok,
            self.scoring_func,
            self.norm_topk_prob,
            self.routed_scaling_factor,
            self.n_group,
            self.topk_group,
            has_bias=True,
        )
        width, shared = self.moe_intermediate_size, self.moe_intermediate_size * self.n_shared_experts
        shared_expert = MLPConfig(shared, name="mlp.shared_experts") if shared else None
        return MoEConfig(routing, MLPConfig(width, name="mlp.experts"), shared_expert)

    def predictors(self) -> tuple[Layer, ...]:
        return (self.layer(self.num_hidden_layers - 1),) * max(1, self.num_nextn_predict_layers)

    def exported_config(self, config_json: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
        return super().exported_config(config_json, config) | {"num_nextn_predict_layers": len(config.predictors)}

    def exported_tensors(self, name: str, tensor: Tensor, config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
        """The published files repeat the embedding and the head in each predictor."""
        yield name, tensor
        tables = {
            "embed_tokens": config.names.embedding,
            "shared_head.head": config.names.embedding if config.tied else config.names.head,
        }
        for layer in range(config.depth, config.depth + len(config.predictors)):
            for copy in (copy for copy, table in tables.items() if name == f"{table}.weight"):
                yield f"{config.names.layers}.{layer}.{copy}.weight", tensor.clone()

    def _routes(self, layer: int) -> bool:
        return layer >= self.first_k_dense_replace


class LatentAttention(Transformer):
    """The sizes of DeepSeek's attention, which LongCat has too."""

    other_keys = (*Transformer.other_keys, "num_key_value_heads")

    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    latent_norm_eps: PositiveFloat = 1e-6  # our own key. transformers always takes this value

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.qk_rope_head_dim % 2:
            raise ValueError("qk_rope_head_dim must be an even number")
        return self

    @property
    def rotary_size(self) -> int:
        return self.qk_rope_head_dim


class DeepSeekV3(DeepSeekMixture, LatentAttention):
    max_position_embeddings: PositiveInt = 4096
    q_lora_rank: NonNegativeInt | None = 1536
    rope_interleave: bool = True
    attention_bias: Literal[False] = False
    moe_layer_freq: Literal[1] = 1
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    @classmethod
    def standard_config(cls, published: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        config = super().standard_config(published, overrides)
        fit_per_layer(config, "mlp_layer_types", {"first_k_dense_replace"}, overrides)
        if config.get("model_type") == "kimi_k2":  # transformers opens it only under this name
            config["model_type"] = "deepseek_v3"
        return {key: value for key, value in config.items() if key not in _DERIVED_KEYS}

    def mixer(self, layer: int) -> MLAConfig:
        sizes = (self.kv_lora_rank, self.qk_nope_head_dim, self.v_head_dim)
        return MLAConfig(
            self.num_attention_heads,
            self.q_lora_rank or None,
            *sizes,
            self.rope_interleave,
            rotary=self.rotary(),
            norm_eps=self.latent_norm_eps,
        )

    def exported_config(self, config_json: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
        stated = {"num_key_value_heads": self.num_attention_heads, "q_lora_rank": self.q_lora_rank or None}
        return super().exported_config(config_json, config) | stated


class DeepSeekV32(DeepSeekV3):
    other_spellings: ClassVar[dict[str, str]] = {"num_experts": "n_routed_experts"} | DeepSeekV3.other_spellings

    max_position_embeddings: PositiveInt = 163840
    q_lora_rank: PositiveInt = 1536
    rope_interleave: Literal[True] = True
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128
    index_topk: PositiveInt = 2048
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    @model_validator(mode="after")
    def _indexer_fits(self) -> Self:
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim must be at least qk_rope_head_dim")
        return self

    def mixer(self, layer: int) -> MLAConfig:
        indexer = IndexerConfig(self.index_n_heads, self.index_head_dim, self.index_topk)
        return replace(super().mixer(layer), indexer=indexer)

    def exported_config(self, config_json: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
        return super().exported_config(config_json, config) | {"architectures": ["DeepseekV32ForCausalLM"]}

    def _routes(self, layer: int) -> bool:
        return self.mlp_layer_types[layer] == "sparse" if self.mlp_layer_types else super()._routes(layer)
