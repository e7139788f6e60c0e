"""Megatron-LM's GPT: a decoder whose norm, activation, positions, biases, dropout and experts are all options."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, PrivateAttr, model_validator
from torch import Tensor

from anygauge.kernels.activations import Activation, ActivationName
from anygauge.models.config import InitStyle, ModelConfig, NormConfig, NormType, SublayerConfig
from anygauge.models.families.equivalents import EQUIVALENTS, Equivalent, written_as
from anygauge.models.families.family import OWN_TYPE, NamedTensors
from anygauge.models.families.llama import PartialRotary, Rate
from anygauge.models.layers.attention import AttentionConfig
from anygauge.models.layers.mlp import MLPConfig
from anygauge.models.layers.moe import MoEConfig
from anygauge.models.layers.router import Routing


class Gpt(PartialRotary):
    """The defaults are GPT-2's and Megatron's, without dropout."""

    other_spellings: ClassVar[dict[str, str]] = {"rms_norm_eps": "norm_eps"}

    tie_word_embeddings: bool = True
    init_style: InitStyle = "megatron"
    norm_type: NormType = "layer_norm"
    norm_eps: PositiveFloat = 1e-5
    qk_norm: bool = False
    hidden_act: ActivationName = "gelu"  # type: ignore[assignment]
    gated_mlp: bool | None = None  # by default, only SiLU is gated
    position_embedding_type: Literal["learned_absolute", "rope", "none"] = "learned_absolute"
    rope_interleave: bool = False
    sliding_window: PositiveInt | None = None
    attention_bias: bool = True
    qkv_bias: bool | None = None  # by default, as attention_bias
    mlp_bias: bool = True
    attention_dropout: Rate = 0.0  # type: ignore[assignment]
    hidden_dropout: Rate = 0.0
    embedding_dropout: Rate | None = None  # by default, as hidden_dropout
    num_experts: NonNegativeInt = 0
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt | None = None
    shared_expert_intermediate_size: NonNegativeInt = 0
    moe_layer_freq: PositiveInt | list[Literal[0, 1]] = 1
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0
    expert_bias: bool = False  # it sways the choice of experts. The experts' own biases follow mlp_bias
    router_bias: bool = False

    _unjoined: dict[str, Tensor] = PrivateAttr(default_factory=dict)

    @classmethod
    def standard_config(cls, published: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        if equivalent := written_as(published):
            published = equivalent.own_config(published)
        return {"tie_word_embeddings": True} | super().standard_config(published, overrides)

    @classmethod
    def own_tensors(cls, files: NamedTensors, published: dict[str, Any]) -> NamedTensors:
        equivalent = written_as(published)
        return equivalent.own_tensors(files) if equivalent else files

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if not self.num_experts:
            return self
        if isinstance(self.moe_layer_freq, list) and len(self.moe_layer_freq) < self.num_hidden_layers:
            raise ValueError("as a list, moe_layer_freq needs a 0 or a 1 for each layer")
        return self

    @property
    def has_position_table(self) -> bool:
        return self.position_embedding_type == "learned_absolute"

    def architecture(self) -> ModelConfig:
        return replace(
            super().architecture(),
            learned_positions=self.has_position_table,
            hidden_dropout=self.hidden_dropout,
            embedding_dropout=self._embedding_dropout,
        )

    def norm(self, name: str) -> NormConfig:
        return NormConfig(name, self.norm_eps, self.norm_type)

    def mixer(self, layer: int) -> AttentionConfig:
        return replace(
            super().mixer(layer),
            rotary=self.rotary() if self.position_embedding_type == "rope" else None,
            window=self.sliding_window,
            qkv_bias=self.attention_bias if self.qkv_bias is None else self.qkv_bias,
            output_bias=self.attention_bias,
            qk_norms=(self.norm("q_norm"), self.norm("k_norm")) if self.qk_norm else None,
            interleaved=self.rope_interleave,
            dropout=self.attention_dropout,
        )

    def feed_forward(self, layer: int) -> SublayerConfig:
        every = self.moe_layer_freq
        is_routed = self.num_experts and (every[layer] if isinstance(every, list) else layer % every == 0)
        return self.mixture() if is_routed else self._dense_mlp

    def mixture(self) -> MoEConfig:
        shared = self.shared_expert_intermediate_size
        choice = (self.num_experts, self.num_experts_per_tok, self.scoring_func, self.norm_topk_prob)
        routing = Routing(
            *choice, self.routed_scaling_factor, has_bias=self.expert_bias, has_logit_bias=self.router_bias
        )
        width, dense = self.moe_intermediate_size or self.intermediate_size, self._dense_mlp
        shared_expert = replace(dense, width=shared, name="mlp.shared_experts") if shared else None
        return MoEConfig(routing, replace(dense, width=width, name="mlp.experts"), shared_expert)

    def exported_config(self, config_json: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
        config_json = super().exported_config(config_json, config)
        if (equivalent := self._equivalent()) is None:
            return config_json
        return equivalent.their_config(config_json, self._settled()) | {OWN_TYPE: "gpt"}

    def exported_tensors(self, name: str, tensor: Tensor, config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
        if (equivalent := self._equivalent()) is None:
            yield name, tensor
        else:
            yield from equivalent.their_tensors(name, tensor, self._unjoined)

    @property
    def _dense_mlp(self) -> MLPConfig:
        gated = self.hidden_act == "silu" if self.gated_mlp is None else self.gated_mlp
        names = ("gate_proj", "up_proj") if gated else ("up_proj",)
        return MLPConfig(self.intermediate_size, self.mlp_bias, Activation(self.hidden_act, gated), input_names=names)

    @property
    def _embedding_dropout(self) -> float:
        return self.hidden_dropout if self.embedding_dropout is None else self.embedding_dropout

    def _settled(self) -> dict[str, Any]:
        """Every key, with the defaults that follow from other keys filled in."""
        attention = self.mixer(0)
        return self.model_dump() | {
            "num_key_value_heads": attention.kv_heads,
            "head_dim": attention.head_size,
            "qkv_bias": attention.qkv_bias,
            "gated_mlp": self._dense_mlp.gated,
            "embedding_dropout": self._embedding_dropout,
        }

    def _equivalent(self) -> Equivalent | None:
        attention = self.mixer(0)
        facts = self._settled() | {
            "grouped": attention.kv_heads < attention.heads,
            "heads_fill_hidden": attention.qkv_widths[0] == self.hidden_size,
            "heads_divide_hidden": self.hidden_size % attention.heads == 0,
        }
        return next((each for each in EQUIVALENTS.values() if each.needs.items() <= facts.items()), None)
