"""Grouped-query attention, over a pack or over one growing sequence."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from anygauge.kernels.attention import causal_attention
from anygauge.kernels.linear import Rebuild
from anygauge.kernels.rope import rotate
from anygauge.models.architecture import Architecture
from anygauge.models.layers import Norm, Projection
from anygauge.models.pack import Pack
from anygauge.parallel.context import context_attention
from anygauge.parallel.mesh import Mesh


class KvCache:
    """Each layer's keys and values for the tokens so far."""

    def __init__(self) -> None:
        self.length = 0
        self._layers: dict[int, Tensor] = {}  # [2, capacity, kv heads, head size]

    def extend(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        stop = self.length + k.shape[0]
        held = self._layers.get(layer)
        if held is None or held.shape[1] < stop:
            self._layers[layer] = k.new_empty((2, 2 * stop, *k.shape[1:]))
            if held is not None:
                self._layers[layer][:, : self.length] = held[:, : self.length]
        both = self._layers[layer]
        both[:, self.length : stop] = torch.stack((k, v))
        return both[0, :stop], both[1, :stop]


@dataclass(frozen=True)
class Context:
    """What every layer is told of the tokens that it gets."""

    cos: Tensor
    sin: Tensor
    sequence: Pack | KvCache


class Attention(nn.Module):
    def __init__(self, shape: Architecture, layer: int, mesh: Mesh) -> None:
        super().__init__()
        name, std = f"model.layers.{layer}.self_attn", shape.init_std
        self.layer, self.window, self.head_size, self.mesh = layer, shape.windows[layer], shape.head_size, mesh
        self.heads = [heads // mesh.tensor.size for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        q, k, v = shape.qkv_widths
        widths: dict[str, tuple[int, ...]] = {"q_proj": (q,), "k_proj": (k,), "v_proj": (v,)}
        if shape.packed_qkv_name:
            widths = {shape.packed_qkv_name: (q, k, v)}
        self.qkv = Projection(name, shape.hidden, widths, shape.qkv_bias, std, mesh)
        self.output = Projection(name, q, {"o_proj": (shape.hidden,)}, shape.output_bias, std, mesh, splits_input=True)
        self.q_norm, self.k_norm = (
            Norm(f"{name}.{norm}", shape.head_size, shape.norm_eps, sees_part=True) if shape.qk_norm else None
            for norm in ("q_norm", "k_norm")
        )

    def forward(self, x: Tensor, rebuild: Rebuild | None, context: Context) -> Tensor:
        q, k, v = self.qkv(x, rebuild).unflatten(1, (-1, self.head_size)).split(self.heads, dim=1)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = rotate(q, context.cos, context.sin), rotate(k, context.cos, context.sin)
        sequence = context.sequence
        if isinstance(sequence, KvCache):
            mixed = causal_attention(q, *sequence.extend(self.layer, k, v), self.window)
        else:
            mixed = context_attention(q, k, v, sequence.offsets, sequence.lengths, self.window, self.mesh)
        return self.output(mixed.flatten(1))
