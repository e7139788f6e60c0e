"""The options of the `gpt` family that mix in other models' layers. Only anygauge opens such a model."""

import math
from dataclasses import replace
from typing import Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from anygauge.kernels.recurrent.scan import ScanShape
from anygauge.models.config import Layer, ModelConfig, Sublayer, SublayerConfig
from anygauge.models.families.equivalents import Equivalent
from anygauge.models.families.gpt import Gpt
from anygauge.models.layers.attention import AttentionConfig
from anygauge.models.layers.gated_attention import GatedAttentionConfig
from anygauge.models.layers.gated_delta_net import GatedDeltaNetConfig
from anygauge.models.layers.gated_shared_expert import GatedSharedExpertConfig
from anygauge.models.layers.indexer import IndexerConfig
from anygauge.models.layers.latent_moe import LatentMoEConfig
from anygauge.models.layers.layer_norm_delta_net import LayerNormDeltaNetConfig
from anygauge.models.layers.mamba2 import Mamba2Config
from anygauge.models.layers.mla import MLAConfig
from anygauge.models.layers.moe import MoEConfig
from anygauge.models.layers.olmo_attention import OlmoAttentionConfig
from anygauge.parallel.placement import Init

_MIXERS = "MG*"
_STEPS = Init("softplus_is_log_uniform", 0.1, 0.001)
_MAMBA_EPS = 1e-5  # Megatron's, whatever the other norms have


class GptVariants(Gpt):
    hybrid_layer_pattern: str | None = Field(None, pattern=r"^[MG*E-]+$", max_length=2048)
    linear_attention_layers: list[NonNegativeInt] = Field(default_factory=list)
    attention_output_gate: bool = False
    qk_norm_all_heads: bool = False
    shared_expert_gate: bool = False
    moe_latent_size: PositiveInt | None = None
    post_norm: bool = False
    embedding_multiplier: PositiveFloat = 1.0
    logits_multiplier: PositiveFloat = 1.0
    num_nextn_predict_layers: NonNegativeInt = Field(0, le=64)
    mtp_layer_pattern: str | None = Field(None, pattern=r"^([MG*][E-]?|[E-])$")
    mtp_shares_weights: bool = False
    mtp_from_stream: bool = False
    mamba_num_heads: PositiveInt | None = None
    mamba_head_dim: PositiveInt = 64
    mamba_state_dim: PositiveInt = 128
    mamba_num_groups: PositiveInt = 8
    mamba_conv_kernel: PositiveInt = 4
    time_step_limit: tuple[NonNegativeFloat, PositiveFloat] | None = None
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4
    kv_lora_rank: PositiveInt | None = None
    q_lora_rank: NonNegativeInt | None = None
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = Field(64, multiple_of=2)
    v_head_dim: PositiveInt = 128
    index_topk: PositiveInt | None = None
    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128

    @model_validator(mode="after")
    def _variants_fit(self) -> Self:
        pattern = self.hybrid_layer_pattern or ""
        if 0 < len(pattern) < self.num_hidden_layers:
            raise ValueError("hybrid_layer_pattern needs a letter for each layer")
        if pattern and self.linear_attention_layers:
            raise ValueError("with a hybrid_layer_pattern, write G in it in place of linear_attention_layers")
        if "E" in pattern + (self.mtp_layer_pattern or "") and not self.num_experts:
            raise ValueError("an E in a pattern needs num_experts")
        if self.attention_output_gate + self.qk_norm_all_heads + bool(self.kv_lora_rank) > 1:
            raise ValueError("keep only one of attention_output_gate, qk_norm_all_heads and kv_lora_rank")
        if self.qk_norm_all_heads and not (self.qk_norm and self.norm_type == "rms_norm"):
            raise ValueError("qk_norm_all_heads needs qk_norm, and rms_norm as norm_type")
        if self.kv_lora_rank and self.sliding_window:
            raise ValueError("latent attention has no sliding_window")
        if self.index_topk and not (self.kv_lora_rank and self.q_lora_rank):
            raise ValueError("index_topk needs kv_lora_rank and q_lora_rank")
        if self.index_topk and self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim must be at least qk_rope_head_dim")
        if self.num_nextn_predict_layers and self.has_position_table:
            raise ValueError("multi-token prediction needs rope or none as position_embedding_type")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        return self

    @property
    def rotary_size(self) -> int:
        return self.qk_rope_head_dim if self.kv_lora_rank else super().rotary_size

    def architecture(self) -> ModelConfig:
        return replace(
            super().architecture(),
            embedding_scale=self.embedding_multiplier,
            logit_scale=self.logits_multiplier,
            shares_predictor=self.mtp_shares_weights,
            predicts_from_stream=self.mtp_from_stream,
        )

    def layer(self, index: int) -> Layer:
        if self.hybrid_layer_pattern:
            return self._layer_of(self.hybrid_layer_pattern[index])
        is_routed = isinstance(self.feed_forward(index), MoEConfig)
        return self._layer_of(("G" if index in self.linear_attention_layers else "*") + ("E" if is_routed else "-"))

    def predictors(self) -> tuple[Layer, ...]:
        own = self.mtp_layer_pattern
        return (self._layer_of(own) if own else self.layer(self.num_hidden_layers - 1),) * self.num_nextn_predict_layers

    def _layer_of(self, letters: str) -> Layer:
        makers = {"M": self._mamba, "G": self._delta_net, "*": self._attention, "E": self._experts}
        sublayers = []
        for letter in letters:
            mixes, config = letter in _MIXERS, self._dense_mlp if letter == "-" else makers[letter]()
            before, after = ("input_layernorm", "post_self_attn") if mixes else ("post_attention_layernorm", "post_mlp")
            sublayers.append(
                Sublayer(config, self.norm(before), self.norm(f"{after}_layernorm") if self.post_norm else None)
            )
        return tuple(sublayers)

    def _attention(self) -> SublayerConfig:
        if self.kv_lora_rank:
            return self._latent_attention(self.kv_lora_rank)
        kind = GatedAttentionConfig if self.attention_output_gate else AttentionConfig
        return self.mixer(0).as_variant(OlmoAttentionConfig if self.qk_norm_all_heads else kind)

    def _latent_attention(self, rank: int) -> MLAConfig:
        """As in Megatron, it always has RoPE, only its output has a bias, and sparse attention has no dropout."""
        keys = self.index_topk
        return MLAConfig(
            *(self.num_attention_heads, self.q_lora_rank or None, rank, self.qk_nope_head_dim, self.v_head_dim),
            rotary=self.rotary(),
            indexer=IndexerConfig(self.index_n_heads, self.index_head_dim, keys, self.norm_eps) if keys else None,
            norm_eps=self.norm_eps,
            norm_type=self.norm_type if self.qk_norm else None,
            output_bias=self.attention_bias,
            dropout=0.0 if keys else self.attention_dropout,
        )

    def _mamba(self) -> Mamba2Config:
        heads = self.mamba_num_heads or 2 * self.hidden_size // self.mamba_head_dim
        if not heads or heads % self.mamba_num_groups:
            raise ValueError("mamba_num_groups must divide mamba_num_heads")
        limit = self.time_step_limit or (0.0, math.inf)
        scan = ScanShape(heads, self.mamba_head_dim, self.mamba_num_groups, self.mamba_state_dim, limit)
        output = Init("normal", self.initializer_range / self.num_hidden_layers**0.5)
        return Mamba2Config(scan, self.mamba_conv_kernel, False, True, _STEPS, output, _MAMBA_EPS, "mamba")

    def _delta_net(self) -> GatedDeltaNetConfig:
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        kind = LayerNormDeltaNetConfig if self.norm_type == "layer_norm" else GatedDeltaNetConfig
        sizes = self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim
        return kind(*heads, *sizes, self.norm_eps)

    def _experts(self) -> MoEConfig:
        mixture = self.mixture()
        if self.shared_expert_gate and mixture.shared:
            mixture = replace(mixture, shared=GatedSharedExpertConfig(**vars(mixture.shared)))
        if not self.moe_latent_size:
            return mixture
        names = "mlp.fc1_latent_proj", "mlp.fc2_latent_proj"
        return LatentMoEConfig(**vars(mixture), latent=self.moe_latent_size, bias=self.mlp_bias, projection_names=names)

    def _equivalent(self) -> Equivalent | None:
        own = GptVariants.model_fields.keys() - Gpt.model_fields.keys()
        return None if self.model_dump(include=own, exclude_defaults=True) else super()._equivalent()
