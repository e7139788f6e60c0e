"""The one decoder. Activations are [tokens, width] throughout: there is no batch dimension."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anygauge.job.schema import Recompute
from anygauge.kernels.head_loss import head_loss
from anygauge.models.architecture import Architecture
from anygauge.models.attention import Attention, Context, KvCache
from anygauge.models.feed_forward import FeedForward
from anygauge.models.layers import Norm, TokenTable
from anygauge.models.pack import Pack
from anygauge.parallel.placement import allocate

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


class Block(nn.Module):
    def __init__(self, shape: Architecture, layer: int) -> None:
        super().__init__()
        self.mixer_norm = Norm(f"model.layers.{layer}.input_layernorm", shape.hidden, shape.norm_eps)
        self.mixer = Attention(shape, layer)
        self.feed_forward_norm = Norm(f"model.layers.{layer}.post_attention_layernorm", shape.hidden, shape.norm_eps)
        self.feed_forward = FeedForward(shape, layer)

    def forward(self, x: Tensor, context: Context, selective: bool = False) -> Tensor:
        normed = partial(self.mixer_norm, x)
        x = x + self.mixer(normed(), normed if selective else None, context)
        normed = partial(self.feed_forward_norm, x)
        return x + self.feed_forward(normed(), normed if selective else None)


class Decoder(nn.Module):
    """Built on the meta device; `allocate` gives it storage."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape = shape
        self.dtype = torch.float32
        self.recompute: Recompute = "none"
        self.frequencies = shape.rotary.frequencies()
        self.embedding = TokenTable(EMBEDDING, shape.vocabulary, shape.hidden, shape.init_std)
        self.blocks = nn.ModuleList(Block(shape, layer) for layer in range(shape.layers))
        self.norm = Norm("model.norm", shape.hidden, shape.norm_eps)
        self.head = None if shape.tied else TokenTable(HEAD, shape.vocabulary, shape.hidden, shape.init_std)

    @property
    def device(self) -> torch.device:
        return self.frequencies.device

    @property
    def head_weight(self) -> Tensor:
        return (self.embedding if self.head is None else self.head).weight

    def allocate(self, device: torch.device, dtype: torch.dtype) -> None:
        allocate(self, device, dtype)
        self.dtype, self.frequencies = dtype, self.frequencies.to(device)

    def forward(self, pack: Pack, expected_gradient: float = 1.0) -> Tensor:
        """The loss, summed over the pack's trained tokens."""
        x = self.hidden_states(pack.tokens, pack.positions, pack).index_select(0, pack.trained)
        return head_loss(self.norm(x), self.head_weight, pack.targets, expected_gradient)

    def next_logits(self, tokens: Tensor, cache: KvCache) -> Tensor:
        """Add tokens to the cached sequence, and score the one after them."""
        positions = torch.arange(cache.length, cache.length + tokens.shape[0], device=tokens.device)
        x = self.hidden_states(tokens, positions, cache)
        cache.length += tokens.shape[0]
        return self.logits(x[-1:])[0]

    def logits(self, hidden_states: Tensor) -> Tensor:
        return (self.norm(hidden_states) @ self.head_weight.to(self.dtype).T).float()

    def hidden_states(self, tokens: Tensor, positions: Tensor, sequence: Pack | KvCache) -> Tensor:
        angles, amplitude = positions[:, None] * self.frequencies, self.shape.rotary.amplitude
        context = Context(angles.cos() * amplitude, angles.sin() * amplitude, sequence)
        x = self.embedding(tokens, self.shape.pad_id).to(self.dtype)
        for block in self.blocks:
            if self.recompute == "full" and torch.is_grad_enabled():
                x = checkpoint(block, x, context, use_reentrant=False)
            else:
                x = block(x, context, self.recompute == "selective")
        return x
