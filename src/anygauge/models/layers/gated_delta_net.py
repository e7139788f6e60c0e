"""Gated DeltaNet (Yang et al., 2024) as in Qwen3.5: a projection, a short convolution, the delta rule and a gated norm.

Tensor-parallel ranks divide its key heads, each with the value heads that it serves. Context ranks trade their tokens
for a share of those.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from anygauge.kernels.cases.case import Case
from anygauge.kernels.cases.recurrent import DeltaNetCase, GatedNormCase
from anygauge.kernels.linear.projection import Rebuild
from anygauge.kernels.recurrent.delta_net import DeltaPast, DeltaShape, DeltaWeights, continued_delta_net, delta_net
from anygauge.kernels.recurrent.delta_rule import CHUNK, SPAN, suits_triton
from anygauge.kernels.recurrent.gated_norm import gated_norm
from anygauge.models.config import InitStyle, ModelConfig, SublayerConfig
from anygauge.models.kv_cache import KVCache
from anygauge.models.layers.context import Context
from anygauge.models.layers.costs import Exchange, Footprint, Setting, others, tensor_exit
from anygauge.models.layers.pieces import ONES, copied, own_rows
from anygauge.models.layers.projection import Projection
from anygauge.parallel.context import trade_back, trade_tokens
from anygauge.parallel.layout import Layout
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Init, Piece, PlacedModule, Placement

_DECAY_RATES = Init("log_of_uniform", 16.0, low=0.01)


@dataclass(frozen=True)
class GatedDeltaNetConfig(SublayerConfig):
    key_heads: int  # must divide the value heads
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    norm_eps: float
    joined: bool = False  # Qwen3-Next publishes two projections, ordered by key head, in place of Qwen3.5's four
    name: str = "linear_attn"

    rebuilt_for = "input"
    capturable = True

    @property
    def shape(self) -> DeltaShape:
        return DeltaShape(self.key_heads, self.value_heads, self.key_size, self.value_size)

    @property
    def width(self) -> int:
        return self.value_heads * self.value_size

    def build(self, layer: str, config: ModelConfig, mesh: Mesh) -> nn.Module:
        return GatedDeltaNet(f"{layer}.{self.name}", self, config, mesh)

    def active_weights(self, hidden: int) -> int:
        return hidden * (2 * self.width + sum(self.shape.sections))

    def mixing_flops(self, lengths: NDArray[np.float64]) -> float:
        return 18 * self.width * self.key_size * float(lengths.sum())  # writing the state, and reading it with k and q

    def broken_rule(self, layout: Layout) -> str | None:
        if self.key_heads % (ranks := layout.tensor * layout.context_ranks):
            return f"tensor x ulysses x ring ({ranks}) must divide the {self.key_heads} key heads of linear attention"
        return None

    def depth_scaled(self, style: InitStyle) -> tuple[str, ...]:
        return ("out_proj",)

    def footprint(self, setting: Setting) -> Footprint:
        size, held = setting.size, self.shape.share(setting.layout.tensor)
        width, mixed = held.convolved[2], sum(held.sections)
        # The gate is a view that keeps the whole projection alive, beside the inputs that the context ranks traded.
        dealt = mixed * (setting.layout.context_ranks > 1 and not self.joined)
        states, mixing = self._rule_bytes(setting)
        entered, leaving = setting.rebuilt_input_of("input", setting.hidden), setting.input_of("output", width)
        own = size * (2 * width + mixed + dealt) + 4 * held.value_heads + states + leaving
        norm = (3 * size if setting.kernels.triton else 16 + size + 8 * (size < 4)) * width
        return Footprint(
            entered + own,
            max(
                size * width + setting.gradient_of("output"),
                max(norm, size * width + mixing) - leaving,
                setting.entering("input", width + mixed) - own,
            ),
        )

    def _rule_bytes(self, setting: Setting) -> tuple[float, float]:
        """For each token: the states that the delta rule keeps, and all that its backward pass allocates."""
        size, held = setting.size, self.shape.share(setting.layout.tensor)
        (keys, _, width), heads, mixed = held.convolved, held.value_heads, sum(held.sections)
        state = width * self.key_size
        if setting.kernels.triton and suits_triton(self.key_size, self.value_size, size):
            chunk = 64 if size == 2 else 32
            return 0, size * (3 * mixed + width + 2 * state / chunk + 2 * heads * chunk) + 52 * heads
        # A span has two states for each chunk, and a few fp32 tensors for each token and each pair in a chunk.
        span = 2 * state / CHUNK + 2 * keys + 3 * width + 7 * heads * self.key_size
        span += 2 * (heads + held.key_heads) * CHUNK
        span *= min(1, SPAN / (setting.tokens * setting.layout.context_ranks))
        return 4 * state / SPAN, (8 + size) * mixed + 4 * span

    def exchanges(self, setting: Setting) -> list[Exchange]:
        layout = setting.layout
        traded = (self.width + sum(self.shape.sections)) / layout.tensor * setting.size * others(layout.context_ranks)
        return [Exchange("context", traded, traded), tensor_exit(setting)]


class GatedDeltaNet(PlacedModule):
    convolution: nn.Parameter
    step_bias: nn.Parameter
    log_decay: nn.Parameter
    norm: nn.Parameter

    def __init__(self, name: str, sizes: GatedDeltaNetConfig, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.name, self.mesh, self.eps, self.joined = name, mesh, sizes.norm_eps, sizes.joined
        self.held = sizes.shape.share(mesh.tensor.size)
        convolved, width, heads = sizes.shape.convolved, sizes.width, sizes.value_heads
        maps: dict[str, tuple[int, ...]]
        if sizes.joined:
            maps = {"in_proj_qkvz": (sum(convolved) + width,), "in_proj_ba": (2 * heads,)}
        else:
            maps = {"in_proj_z": (width,), "in_proj_qkv": convolved, "in_proj_b": (heads,), "in_proj_a": (heads,)}
        self.input = Projection(name, config.hidden, maps, False, config.init, mesh)
        self.output = Projection(name, width, {"out_proj": (config.hidden,)}, False, config.init, mesh, True)
        taps = own_rows(f"{name}.conv1d.weight", convolved, mesh, 1, sizes.taps)
        self.declare("convolution", Placement(taps, config.init))
        self.declare("step_bias", Placement(own_rows(f"{name}.dt_bias", (heads,), mesh), ONES, keeps_fp32=True))
        self.declare("log_decay", Placement(own_rows(f"{name}.A_log", (heads,), mesh), _DECAY_RATES, keeps_fp32=True))
        self.declare("norm", copied([Piece.whole(f"{name}.norm.weight", sizes.value_size)], ONES, True))

    def forward(self, x: Tensor, rebuild: Rebuild | None, context: Context) -> Tensor:
        held, projected = self.held, self.input(x, rebuild)
        if self.joined:
            gate, inputs = _Unjoin.apply(projected, held)
        else:
            gate, inputs = projected.split([held.convolved[2], sum(held.sections)], 1)
        del projected
        return self.output(self.gated(self._mix(inputs, context), gate))

    def gated(self, y: Tensor, gate: Tensor) -> Tensor:
        heads = self.held.value_heads
        return gated_norm(y, gate, self.norm.repeat(heads), heads, self.eps, gate_last=True)

    def cases(self) -> list[Case]:
        held, ranks, width = self.held, self.mesh.context.size, self.held.convolved[2]
        beside, projected = (0, width) if self.joined else (width * (ranks == 1), len(self.input.weight))
        return [
            DeltaNetCase(held.share(ranks), self.convolution.shape[2], self.convolution.requires_grad, beside),
            GatedNormCase(width, held.value_heads, self.eps, self.norm.requires_grad, projected, gate_last=True),
        ]

    def _mix(self, inputs: Tensor, context: Context) -> Tensor:
        ranks, held = self.mesh.context, self.held
        weights = DeltaWeights(self.convolution[:, 0], self.step_bias, self.log_decay)
        if cache := context.cache:
            own = cache.of(self.name, _DeltaCache)
            own.past = own.past or DeltaPast.empty(len(cache.rows), self.convolution.shape[2], held, inputs)
            return continued_delta_net(inputs, weights, own.past, cache.rows, held)
        if ranks.size == 1:
            return delta_net(inputs, weights, context.pack.positions, held)
        weights = DeltaWeights(
            _dealt(weights.convolution.T, held.convolved, ranks.size)[:, ranks.rank].T,
            *(each.view(ranks.size, -1)[ranks.rank] for each in (self.step_bias, self.log_decay)),
        )
        inputs = trade_tokens(_dealt(inputs, held.sections, ranks.size), context.order, self.mesh)
        y = delta_net(inputs, weights, context.whole_positions, held.share(ranks.size))
        return trade_back(y, context.order, self.mesh).flatten(1)


class _DeltaCache:
    """The sequences' states lie in one tensor, so that one call decodes them all."""

    can_rewind = False

    def __init__(self, cache: KVCache) -> None:
        self.past: DeltaPast | None = None

    def select(self, sequences: list[int]) -> None:
        self.past = self.past and DeltaPast(*(each[sequences] for each in self.past))

    def join(self, other: "_DeltaCache", cache: KVCache) -> None:
        assert self.past and other.past
        self.past = DeltaPast(*map(torch.cat, zip(self.past, other.past, strict=True)))

    def bytes_for(self, tokens: int) -> int:
        return sum(each[0].nbytes for each in self.past or ())


def _dealt(columns: Tensor, sections: tuple[int, ...], ranks: int) -> Tensor:
    """[rows, sections] to [rows, ranks, the same sections for one rank's heads]."""
    return torch.cat([each.unflatten(1, (ranks, -1)) for each in columns.split(list(sections), 1)], 2)


def _matching(joined: Tensor, gate: Tensor, inputs: Tensor, shape: DeltaShape) -> list[tuple[Tensor, Tensor]]:
    """Each of q, k, v, z, b and a as two views [tokens, key heads, width]: in Qwen3-Next's order, and in ours."""
    heads = shape.key_heads
    q, k, v, b, a, z = (each.unflatten(1, (heads, -1)) for each in (*inputs.split(list(shape.sections), 1), gate))
    qkvz, ba = (each.unflatten(1, (heads, -1)) for each in joined.tensor_split([-2 * shape.value_heads], 1))
    theirs = (*qkvz.split([each.shape[2] for each in (q, k, v, z)], 2), *ba.chunk(2, 2))
    return list(zip(theirs, (q, k, v, z, b, a), strict=True))


class _Unjoin(torch.autograd.Function):
    """Copies each value once in either direction. Autograd's own splits and joins would copy it two or three times."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor, shape: DeltaShape) -> tuple[Tensor, Tensor]:
        ctx.shape = shape
        gate, inputs = (joined.new_empty(len(joined), width) for width in (shape.convolved[2], sum(shape.sections)))
        for theirs, ours in _matching(joined, gate, inputs, shape):
            ours.copy_(theirs)
        return gate, inputs

    @staticmethod
    def backward(ctx: Any, dgate: Tensor, dinputs: Tensor) -> tuple[Tensor, None]:
        djoined = dgate.new_empty(len(dgate), dgate.shape[1] + dinputs.shape[1])
        for theirs, ours in _matching(djoined, dgate, dinputs, ctx.shape):
            theirs.copy_(ours)
        return djoined, None
