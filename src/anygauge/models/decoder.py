"""The one decoder. Activations are [tokens, width] throughout: there is no batch dimension."""

import math
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anygauge.job.schema import Recompute
from anygauge.kernels.head_loss import SharedVocabulary, head_loss
from anygauge.kernels.linear import Rebuild
from anygauge.models.architecture import Architecture
from anygauge.models.attention import Attention, Context, KvCache
from anygauge.models.feed_forward import FeedForward
from anygauge.models.layers import Norm, TokenTable
from anygauge.models.pack import Pack
from anygauge.parallel import tensor
from anygauge.parallel.collectives import all_gather
from anygauge.parallel.mesh import ALONE, Mesh
from anygauge.parallel.offload import ActivationOffload
from anygauge.parallel.sharding import Sharding, materialise

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


class Block(nn.Module):
    def __init__(self, shape: Architecture, layer: int, mesh: Mesh) -> None:
        super().__init__()
        name, norm = f"model.layers.{layer}", (shape.hidden, shape.norm_eps, mesh.layout.sequence)
        self.mesh = mesh
        self.mixer_norm = Norm(f"{name}.input_layernorm", *norm)
        self.mixer = Attention(shape, layer, mesh)
        self.feed_forward_norm = Norm(f"{name}.post_attention_layernorm", *norm)
        self.feed_forward = FeedForward(shape, layer, mesh)

    def forward(self, x: Tensor, context: Context, recompute: Recompute) -> Tensor:
        if recompute == "full" and torch.is_grad_enabled():
            return checkpoint(self._compute, x, context, False, use_reentrant=False)
        return self._compute(x, context, recompute == "selective")

    def _compute(self, x: Tensor, context: Context, selective: bool) -> Tensor:
        x = x + self.mixer(*self._normed(self.mixer_norm, x, selective), context)
        return x + self.feed_forward(*self._normed(self.feed_forward_norm, x, selective))

    def _normed(self, norm: Norm, x: Tensor, selective: bool) -> tuple[Tensor, Rebuild | None]:
        def normed(x: Tensor) -> Tensor:
            return tensor.enter(norm(x), self.mesh)

        return normed(x), Rebuild(normed, x) if selective else None


class Decoder(nn.Module):
    """One rank's share of some layers: by default, all of all of them. `allocate` takes it off the meta device."""

    def __init__(self, shape: Architecture, mesh: Mesh = ALONE, layers: range | None = None) -> None:
        super().__init__()
        layers = layers or range(shape.layers)
        self.shape, self.mesh = shape, mesh
        self.is_first, self.is_last = layers.start == 0, layers.stop == shape.layers
        self.dtype = torch.float32
        self.recompute: Recompute = "none"
        self.offloads_activations = False
        self.frequencies = shape.rotary.frequencies()
        table = (shape.vocabulary, shape.hidden, shape.init_std, mesh, shape.tied and len(layers) < shape.layers)
        if self.is_first or (self.is_last and shape.tied):
            self.embedding = TokenTable(EMBEDDING, *table)
        self.blocks = nn.ModuleList(Block(shape, layer, mesh) for layer in layers)
        if self.is_last:
            self.norm = Norm("model.norm", shape.hidden, shape.norm_eps, mesh.layout.sequence)
        if self.is_last and not shape.tied:
            self.untied_head = TokenTable(HEAD, *table)

    @property
    def device(self) -> torch.device:
        return self.frequencies.device

    @property
    def head(self) -> TokenTable:
        return self.embedding if self.shape.tied else self.untied_head

    def allocate(self, device: torch.device, dtype: torch.dtype, sharding: Sharding | None = None) -> None:
        materialise(self, self.blocks, self.mesh, sharding or Sharding(), device, dtype)
        self.dtype, self.frequencies = dtype, self.frequencies.to(device)

    def forward(self, x: Tensor, pack: Pack, expected_gradient: float = 1.0) -> Tensor:
        """From the pack's tokens to the loss, summed over its trained tokens; or a stage's part of that way."""
        x = self.hidden_states(x, pack.positions, pack)
        if not self.is_last:
            return x
        x = tensor.enter(self.norm(x), self.mesh).index_select(0, pack.trained)
        ranks = self.mesh.tensor
        shared = SharedVocabulary(math.ceil(self.shape.vocabulary / ranks.size), partial(all_gather, group=ranks))
        targets = pack.targets - self.head.first
        return head_loss(x, self.head.weight, targets, expected_gradient, shared if ranks.size > 1 else None)

    def next_logits(self, tokens: Tensor, cache: KvCache) -> Tensor:
        """Add tokens to the cached sequence, and score the one after them."""
        positions = torch.arange(cache.length, cache.length + tokens.shape[0], device=tokens.device)
        x = self.hidden_states(tokens, positions, cache)
        cache.length += tokens.shape[0]
        return self.logits(x[-1:])[0]

    def logits(self, hidden_states: Tensor) -> Tensor:
        return (self.norm(hidden_states) @ self.head.weight.to(self.dtype).T).float()

    def hidden_states(self, x: Tensor, positions: Tensor, sequence: Pack | KvCache) -> Tensor:
        angles, amplitude = positions[:, None] * self.frequencies, self.shape.rotary.amplitude
        context = Context(angles.cos() * amplitude, angles.sin() * amplitude, sequence)
        if self.is_first:
            x = self.embedding(x, self.shape.pad_id, self.dtype)
        offload = ActivationOffload()
        for block in self.blocks:
            with offload.layer() if self.offloads_activations else nullcontext():
                x = block(x, context, self.recompute)
        return x
