"""The base of the architectures with attention and feed-forward networks. The defaults are what most of them do."""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from gguf import ExpertGatingFuncType, GGUFWriter
from torch import Tensor

from anygauge.kernels.activations import SWIGLU, Activation
from anygauge.models.layers.attention import AttentionConfig
from anygauge.models.layers.mlp import MLPConfig
from anygauge.models.layers.moe import MoEConfig
from anygauge.models.layers.rotary import Rotary
from anygauge.serving.gguf.architectures import rope
from anygauge.serving.gguf.architectures.architecture import Architecture, Named, Names, period_of

_MOST_EXPERTS = 512


def mlp_names(module: str, suffix: str = "") -> Names:
    return {f"{module}.{part}_proj": f"ffn_{part}{suffix}" for part in ("gate", "up", "down")}


def attention_names(module: str) -> Names:
    return {f"{module}.{part[0]}_proj": f"attn_{part}" for part in ("q", "k", "v", "output")}


class TransformerGguf(Architecture):
    names: ClassVar[Names] = {
        "input_layernorm": "attn_norm",
        **attention_names("self_attn"),
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "post_attention_layernorm": "ffn_norm",
        **mlp_names("mlp"),
        "mlp.gate": "ffn_gate_inp",
        **mlp_names("mlp.experts", "_exps"),
    }
    activation: ClassVar[Activation] = SWIGLU
    activation_called: ClassVar[str] = ""  # any other, if its function's name doesn't say what differs
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    yarn_keys: ClassVar[tuple[str, ...]] = ()  # that need not have llama.cpp's values
    turns_neighbours: ClassVar[bool] = False  # its RoPE does, and not one value from each half of a head
    has_output_bias: ClassVar[bool] = False  # of attention
    has_mlp_bias: ClassVar[bool] = False
    has_head_dim: ClassVar[bool] = True  # the heads need not add up to the hidden size
    has_window: ClassVar[bool] = False
    needs_experts: ClassVar[bool] = False

    @cached_property
    def attention(self) -> AttentionConfig:
        """One that sees all tokens, if there is any."""
        full = [each for each in self.all_of(AttentionConfig) if each.window is None]
        return full[0] if full else self.first_of(AttentionConfig, "attention layers")

    @property
    def rotary(self) -> Rotary | None:
        return self.attention.rotary or next(filter(None, (each.rotary for each in self.config.sublayer_configs)), None)

    @cached_property
    def mixture(self) -> MoEConfig | None:
        return next(iter(self.all_of(MoEConfig)), None)

    @property
    def window(self) -> int | None:
        return next(filter(None, (each.window for each in self.config.sublayer_configs)), None)

    def lacks(self) -> dict[str, bool]:
        dense, mixture = self.all_of(MLPConfig), self.mixture
        activations = {each.activation for each in (*dense, *([mixture.expert] if mixture else ()))}
        another = self.activation_called or f"an activation other than {self.activation.function}"
        lacks = {
            another: bool(activations - {self.activation}),
            f"more than {_MOST_EXPERTS} experts": self.config.experts > _MOST_EXPERTS,
            "no experts": self.needs_experts and not mixture,
            "mlp_bias": not self.has_mlp_bias and any(each.bias for each in dense),
        }
        if rotary := self.rotary:
            lacks[f"{rotary.scaling.rope_type} RoPE scaling"] = rotary.scaling.rope_type not in self.rope_types
            lacks |= {f"its own {key} for YaRN": key not in self.yarn_keys for key in rope.own_yarn_keys(rotary)}
        return super().lacks() | lacks | self.attention_lacks() | (self.mixture_lacks(mixture) if mixture else {})

    def attention_lacks(self) -> dict[str, bool]:
        return {
            "attention_bias": not self.has_output_bias and self.attention.output_bias,
            "a head_dim of its own": not self.has_head_dim and self.attention.qkv_widths[0] != self.config.hidden,
        }

    def mixture_lacks(self, mixture: MoEConfig) -> dict[str, bool]:
        return {
            "dense layers": bool(self.all_of(MLPConfig)),
            "norm_topk_prob off": not mixture.routing.normalised,
            "expert_bias": mixture.routing.has_bias,
        }

    def warnings(self) -> Iterator[str]:
        if self.window == (length := self.context_length()) != self.config.max_positions:
            yield f"llama.cpp has no sliding window for this model, so the context is set to its {length:,} tokens."

    def context_length(self) -> int:
        """Within a window's length, it changes nothing that llama.cpp slides none."""
        assert self.config.max_positions is not None
        return min(self.config.max_positions, (not self.has_window and self.window) or self.config.max_positions)

    def feed_forward_length(self) -> int | list[int]:
        return next(each.width for each in self.config.sublayer_configs if isinstance(each, MLPConfig | MoEConfig))

    def kv_heads(self) -> int | list[int]:
        return self.attention.kv_heads

    def rope_factor(self, rotary: Rotary) -> float:
        return rotary.amplitude / rope.usual_amplitude(rotary)

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_context_length(self.context_length())
        writer.add_feed_forward_length(self.feed_forward_length())
        self.describe_attention(writer)
        if rotary := self.rotary:
            rope.describe_rope(writer, rotary)
            if rotary.scaling.rope_type in ("yarn", "longrope"):
                writer.add_rope_scaling_attn_factors(self.rope_factor(rotary))
        if mixture := self.mixture:
            self.describe_mixture(writer, mixture)

    def describe_attention(self, writer: GGUFWriter) -> None:
        writer.add_head_count(self.attention.heads)
        writer.add_head_count_kv(self.kv_heads())
        writer.add_key_length(self.attention.head_size)
        writer.add_value_length(self.attention.head_size)

    def describe_mixture(self, writer: GGUFWriter, mixture: MoEConfig) -> None:
        writer.add_expert_count(mixture.experts)
        writer.add_expert_used_count(mixture.routing.per_token)
        writer.add_expert_feed_forward_length(mixture.width)
        if mixture.shared:
            writer.add_expert_shared_feed_forward_length(mixture.shared.width)

    def adjusted(self, name: str, tensor: Tensor) -> Tensor:
        if self.turns_neighbours and self.rotary and name.startswith(("attn_q.", "attn_k.")):
            return rope.with_pairs_adjacent(tensor, self.rotary.head_size, self.rotary.head_size)
        return super().adjusted(name, tensor)

    def constants(self) -> Iterator[Named]:
        if self.rotary and self.rotary.scaling.rope_type == "llama3":
            yield "rope_freqs.weight", rope.divisors(self.rotary)


class SlidingWindowsGguf(TransformerGguf):
    """All but the last of every so many layers have a sliding window."""

    has_window = True
    usual_period: ClassVar[int]
    needs_window: ClassVar[bool] = False

    @property
    def period(self) -> int | None:
        return period_of([each.window is None for each in self.all_of(AttentionConfig)], self.usual_period)

    @property
    def local_rotary(self) -> Rotary | None:
        return next((each.rotary for each in self.all_of(AttentionConfig) if each.window), None)

    def attention_lacks(self) -> dict[str, bool]:
        return super().attention_lacks() | {
            "layer_types that don't repeat": self.period is None,
            "only sliding layers": bool(self.attention.window),
            "no sliding layers": self.needs_window and not self.window,
        }

    def describe_attention(self, writer: GGUFWriter) -> None:
        super().describe_attention(writer)
        if self.window and self.period and self.local_rotary:
            writer.add_sliding_window(self.window)
            writer.add_rope_freq_base_swa(self.local_rotary.theta)
            if self.period != self.usual_period:
                writer.add_sliding_window_pattern(self.period)


class BiasedRoutingGguf(TransformerGguf):
    """DeepSeek-V3's routing, whose settings llama.cpp reads from the file."""

    def mixture_lacks(self, mixture: MoEConfig) -> dict[str, bool]:
        routing = mixture.routing
        return {"groups of one expert": routing.groups_per_token < routing.groups == routing.experts}

    def describe_mixture(self, writer: GGUFWriter, mixture: MoEConfig) -> None:
        super().describe_mixture(writer, mixture)
        routing = mixture.routing
        writer.add_expert_gating_func(ExpertGatingFuncType[routing.scoring.upper()])
        writer.add_expert_weights_norm(routing.normalised)
        writer.add_expert_weights_scale(routing.scale)
        if routing.groups_per_token < routing.groups:
            writer.add_expert_group_count(routing.groups)
            writer.add_expert_group_used_count(routing.groups_per_token)
