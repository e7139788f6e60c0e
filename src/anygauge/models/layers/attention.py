"""Grouped-query attention, over a pack or over one growing sequence."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from anygauge.kernels import dispatch
from anygauge.kernels.attention import dense, flash
from anygauge.kernels.attention.options import AttentionOptions
from anygauge.kernels.attention.shared_prefix import shared_prefix_attention
from anygauge.kernels.cases.case import Case
from anygauge.kernels.cases.dense import QkvRopeCase, RopeCase
from anygauge.kernels.cases.shared_prefix import SharedPrefixCase
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.heads import Qkv, normed_rotated_heads, rotated_heads
from anygauge.kernels.linear.projection import Rebuild
from anygauge.kernels.operands import Heads
from anygauge.kernels.rope import rotate
from anygauge.models.config import InitStyle, ModelConfig, NormConfig, SublayerConfig, pairs_seen
from anygauge.models.layers.attention_costs import DenseAttention
from anygauge.models.layers.cached_attention import cached_attention
from anygauge.models.layers.context import Context
from anygauge.models.layers.costs import Exchange, Footprint, Setting, tensor_exit
from anygauge.models.layers.norms import RMSNorm, build_norm
from anygauge.models.layers.pieces import own_rows
from anygauge.models.layers.projection import Projection
from anygauge.models.layers.rotary import Rotary
from anygauge.parallel.context import attention_cases, context_attention
from anygauge.parallel.layout import Layout
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import PlacedModule, Placement

Variant = TypeVar("Variant", bound="AttentionConfig")


@dataclass(frozen=True)
class AttentionConfig(SublayerConfig):
    heads: int
    kv_heads: int
    head_size: int
    rotary: Rotary | None = None
    window: int | None = None  # None attends to the whole example
    scale: float | None = None  # of the scores. None is 1 / sqrt(head_size)
    softcap: float | None = None  # of the scores
    sinks_name: str | None = None  # of its learned sinks, if it has them
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norms: tuple[NormConfig, NormConfig] | None = None  # of each query head and each key head, before RoPE
    interleaved: bool = False  # RoPE turns neighbours, and not one value from each half
    dropout: float = 0.0
    name: str = "self_attn"
    qkv_names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # or one name, if they are published as one tensor
    output_name: str = "o_proj"

    rebuilt_for = "qkv"
    capturable = True

    @property
    def drops_out(self) -> bool:
        return self.dropout > 0

    @property
    def shares_prefixes(self) -> bool:
        """LongRoPE turns a prompt's keys by the length of the whole sequence."""
        return not (self.rotary and self.rotary.switches_at)

    def cache_values(self) -> int:
        return sum(self.qkv_widths[1:])

    @property
    def changes_scores(self) -> bool:
        return bool(self.softcap or self.sinks_name)

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size

    @property
    def projections(self) -> dict[str, tuple[int, ...]]:
        """Those of the input, by name, each with the widths of its sections."""
        sections = [self.qkv_widths] if len(self.qkv_names) == 1 else [(width,) for width in self.qkv_widths]
        return dict(zip(self.qkv_names, sections, strict=True))

    def as_variant(self, kind: type[Variant], **own: Any) -> Variant:
        """The same sizes in a subclass, with that class's own fields."""
        return kind(**vars(self) | own)

    def build(self, layer: str, config: ModelConfig, mesh: Mesh) -> nn.Module:
        return Attention(f"{layer}.{self.name}", self, config, mesh)

    def active_weights(self, hidden: int) -> int:
        return hidden * (sum(map(sum, self.projections.values())) + self.qkv_widths[0])

    def needs_host(self, device: torch.device) -> bool:
        return not dense.in_one_call(device, self.head_size, bool(self.softcap))

    def most_tokens_in_a_graph(self, device: torch.device) -> float:
        """Memory-efficient attention clears room for every example to be as long as the whole padded step."""
        switches_at = self.rotary.switches_at if self.rotary else None  # only the host knows which examples are longer
        return min(math.inf if self.softcap or flash.serves(device, self.head_size) else 2048, switches_at or math.inf)

    def mixing_flops(self, lengths: NDArray[np.float64]) -> float:
        return 12 * self.qkv_widths[0] * pairs_seen(lengths, self.window)

    def broken_rule(self, layout: Layout) -> str | None:
        if self.kv_heads % layout.tensor:
            return f"tensor ({layout.tensor}) must divide the model's {self.kv_heads} key-value heads"
        if self.heads % (layout.tensor * layout.ulysses):
            return f"tensor x ulysses ({layout.tensor * layout.ulysses}) must divide the model's {self.heads} heads"
        if self.dropout and layout.ring > 1:
            return f"ring ({layout.ring}) has no attention dropout, and needs model.overrides.attention_dropout=0"
        return None

    def depth_scaled(self, style: InitStyle) -> tuple[str, ...]:
        return (self.output_name,)

    def footprint(self, setting: Setting) -> Footprint | None:
        return None if self.changes_scores and self.drops_out else self.fused_footprint(setting)

    def fused_footprint(self, setting: Setting) -> Footprint:
        core = self._core(setting)
        (kept, passing), (q, k, v) = core.footprint(), (width // setting.layout.tensor for width in self.qkv_widths)
        kept += bool(self.qk_norms) * (setting.size * (q + k) + 4 * (core.heads + core.kv_heads))
        passing += self.drops_out * dense.dropout_bytes(setting.kernels.stand_in, core.heads, setting.tokens)
        passing = max(passing, setting.entering("qkv", q + k + v) - kept)
        return Footprint(setting.rebuilt_input_of("qkv", setting.hidden) + kept, passing)

    def exchanges(self, setting: Setting) -> list[Exchange]:
        return [*self._core(setting).exchanges(), tensor_exit(setting)]

    def _core(self, setting: Setting) -> DenseAttention:
        heads, kv_heads = (each // setting.layout.tensor for each in (self.heads, self.kv_heads))
        window = self.window if (self.window or setting.longest) < setting.longest else None
        options = not self.dropout, window, bool(self.softcap), bool(self.sinks_name)
        return DenseAttention(setting, heads, kv_heads, self.head_size, self.head_size, *options)


class Attention(PlacedModule):
    """A variant overrides `split_heads`, or `forward` around `attend`."""

    sinks: nn.Parameter

    def __init__(self, name: str, sizes: AttentionConfig, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.cache_name, self.head_size, self.mesh = name, sizes.head_size, mesh
        self.shares_prompts = config.shares_prompts
        self.options = AttentionOptions(sizes.window, sizes.scale, sizes.softcap)
        if sizes.sinks_name:
            self.declare("sinks", Placement(own_rows(f"{name}.{sizes.sinks_name}", (sizes.heads,), mesh), config.init))
        self.heads = [heads // mesh.tensor.size for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads)]
        self.rotary, self.rotary_pairs = sizes.rotary, sizes.rotary.pairs if sizes.rotary else 0
        self.interleaved, self.dropout = sizes.interleaved, sizes.dropout
        self.qkv = Projection(name, config.hidden, sizes.projections, sizes.qkv_bias, config.init, mesh)
        outputs: dict[str, tuple[int, ...]] = {sizes.output_name: (config.hidden,)}
        mixed = sizes.qkv_widths[0]
        self.output = Projection(name, mixed, outputs, sizes.output_bias, config.init, mesh, splits_input=True)
        self.q_norm, self.k_norm = (
            build_norm(name, norm, sizes.head_size, partial_gradient=True) if norm else None
            for norm in sizes.qk_norms or (None, None)
        )

    def forward(self, x: Tensor, rebuild: Rebuild | None, context: Context) -> Tensor:
        q, k, v = self.split_heads(self.qkv(x, rebuild).unflatten(1, (-1, self.head_size)), context)
        return self.output(self.attend(q, k, v, context).flatten(1))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        options = replace(self.options, sinks=self.sinks) if hasattr(self, "sinks") else self.options
        if cache := context.cache:
            return cached_attention(self.cache_name, q, k, v, options, cache)
        pack, dropout = context.pack, self.dropout if self.training else 0.0
        if pack.has_prefixes:
            return shared_prefix_attention(q, k, v, context.shared_prefixes, options, dropout)
        if self.mesh.context.size == 1:
            return dense.packed_attention(q, k, v, pack.offsets, pack.lengths, options, dropout)
        return context_attention(q, k, v, pack.offsets, pack.lengths, options, self.mesh, dropout)

    def cases(self) -> list[Case]:
        (queries, keys, _), size, norm = self.heads, self.head_size, self.q_norm
        cases = attention_cases(queries, keys, (size, size), self.options, self.mesh, hasattr(self, "sinks"))
        if self.shares_prompts and not self.options.softcap:
            cases.append(SharedPrefixCase(queries, keys, size, size, self.options))
        if self.rotary_pairs:
            rope = size, self.rotary_pairs, 0, self.interleaved, 0 if norm else len(self.qkv.weight)
            cases += [RopeCase(heads, *rope) for heads in (queries, keys)]
        if self.rotary_pairs and size % 2 == 0 and self.mesh.context.size == 1:
            heads = Heads(queries, keys, self.interleaved, norm.eps if norm else 0.0)
            trains, offset = (norm.weight.requires_grad, norm.offset) if norm else (False, 0.0)
            cases.append(QkvRopeCase(heads, size, bool(norm), trains, offset, self.rotary_pairs))
        return cases

    def split_heads(self, qkv: Tensor, context: Context) -> Qkv:
        """They stay where the projection put them only if attention keeps them there. Else both copies would live."""
        q_norm, k_norm, alone = self.q_norm, self.k_norm, self.mesh.context.size == 1
        rope = context.rope[self.rotary] if self.rotary else None
        one_call = dense.in_one_call(qkv.device, self.head_size, bool(self.options.softcap)) and not self.dropout
        if alone and (qkv.is_cpu or one_call) and rope and self.head_size % 2 == 0:
            heads = Heads(self.heads[0], self.heads[1], self.interleaved, q_norm.eps if q_norm else 0.0)
            if q_norm is None or k_norm is None:
                return rotated_heads(qkv, *rope, heads)
            fusable = type(q_norm) is type(k_norm) is RMSNorm and q_norm.eps == k_norm.eps
            if fusable and dispatch.allows(Fast.QKV_ROPE, qkv.device):
                return normed_rotated_heads(qkv, *rope, heads, q_norm.gain, k_norm.gain)
        q, k, v = qkv.split(self.heads, dim=1)
        q, k = self.positioned(q, q_norm, context), self.positioned(k, k_norm, context)
        return q, k, v.contiguous() if alone else v  # as a view, v would keep the unrotated q and k alive

    def positioned(self, heads: Tensor, norm: nn.Module | None, context: Context) -> Tensor:
        """Queries or keys, normed and then rotated."""
        heads = heads if norm is None else norm(heads)
        return rotate(heads, *context.rope[self.rotary], 0, self.interleaved) if self.rotary else heads
