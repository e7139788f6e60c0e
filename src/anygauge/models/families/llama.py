"""Llama 2 and 3, and the config.json keys that every family shares."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from anygauge.models.architecture import Architecture
from anygauge.models.rotary import RopeScaling, Rotary


class Family(BaseModel):
    """A family is its config.json, with transformers' defaults. A `Literal` refuses what the decoder can't compute."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: RopeScaling | None = None
    initializer_range: PositiveFloat = 0.02
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_dropout: Literal[0] | None = 0
    partial_rotary_factor: Literal[1] | None = 1

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if (self.head_dim or self.hidden_size / self.num_attention_heads) % 2:
            raise ValueError("the head size (head_dim, or hidden_size / num_attention_heads) must be an even number")
        return self

    def architecture(self) -> Architecture:
        head_size = self.head_dim or self.hidden_size // self.num_attention_heads
        pad = self.pad_token_id
        return Architecture(
            vocabulary=self.vocab_size,
            hidden=self.hidden_size,
            intermediate=self.intermediate_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=head_size,
            windows=(None,) * self.num_hidden_layers,
            rotary=Rotary(head_size, self.rope_theta, self.rope_scaling or RopeScaling(), self.max_position_embeddings),
            norm_eps=self.rms_norm_eps,
            init_std=self.initializer_range,
            max_positions=self.max_position_embeddings,
            tied=self.tie_word_embeddings,
            pad_id=pad % self.vocab_size if pad is not None and abs(pad) < self.vocab_size else None,
        )

    def exported_config(self, config: dict[str, Any]) -> dict[str, Any]:
        """config.json for a folder that transformers opens with no remote code."""
        return {key: value for key, value in config.items() if key != "auto_map"}

    def exported_tensors(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """One logical tensor, under the names that go with `exported_config`."""
        yield name, tensor


class Llama(Family):
    attention_bias: bool = False
    mlp_bias: bool = False

    def architecture(self) -> Architecture:
        bias = self.attention_bias
        return replace(super().architecture(), qkv_bias=bias, output_bias=bias, mlp_bias=self.mlp_bias)
