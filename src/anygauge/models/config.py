"""What the decoder needs to know of a model, whatever its family."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from anygauge.models.layers.costs import Exchange, Footprint, Setting, tensor_exit
from anygauge.models.layers.rotary import Rotary
from anygauge.parallel.layout import Layout
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import Init, Piece, Shape

NormType = Literal["rms_norm", "layer_norm"]
InitStyle = Literal["transformers", "megatron", "torchtitan", "torchtitan_gpt_oss", "torchtitan_transformers"]


class SublayerConfig(ABC):
    """The sizes and weight names of one sublayer, such as attention or an MLP. Subclasses are frozen dataclasses."""

    rotary: Rotary | None = None  # its RoPE, whose table it finds in `Context.rope`
    window: int | None = None  # how many tokens a query sees, if it is sliding-window attention
    rebuilt_for = ""  # the module for whose gradient selective recomputation makes the input again
    capturable = False  # whether its work is fixed by a pack's size, so that a CUDA graph can replay it
    tiles = False  # whether it can run on some of the tokens at a time, reading nothing of theirs from the `Context`
    needs_layer_before = False  # in its own pipeline stage, since it reads what that left in the `Context`

    @abstractmethod
    def build(self, layer: str, config: "ModelConfig", mesh: Mesh) -> nn.Module:
        """A module from the normed tokens, a `Rebuild` of them and the `Context` to the sublayer's output.

        The names of its weights start with `layer`.
        """

    @abstractmethod
    def active_weights(self, hidden: int) -> int:
        """The number of weights that one token is multiplied by."""

    def footprint(self, setting: Setting) -> Footprint | None:
        """Its activation memory, by a formula. Without one, `traced_footprint` measures it cautiously."""
        return None

    def lent_bytes(self, setting: Setting) -> float:
        """What it leaves in the `Context` for each token. Recomputing whole layers does not free that."""
        return 0

    def exchanges(self, setting: Setting) -> list[Exchange]:
        """Its collectives, in the forward pass's order."""
        return [tensor_exit(setting)]

    @property
    def experts(self) -> int:
        return 0

    @property
    def drops_out(self) -> bool:
        return False

    @property
    def shares_prefixes(self) -> bool:
        """Whether it takes a pack in which answers share their prompt. One that treats each token alone does."""
        return False

    def cache_values(self) -> int:
        """What it keeps of each token while the model generates."""
        return 0

    def needs_host(self, device: torch.device) -> bool:
        """Whether the kernels that are switched on would make a `capturable` sublayer read the host's lengths."""
        return False

    def most_tokens_in_a_graph(self, device: torch.device) -> float:
        return math.inf

    def mixing_flops(self, lengths: NDArray[np.float64]) -> float:
        """The FLOPs of both passes over examples of these lengths, without those of the weight matrices."""
        return 0.0

    def broken_rule(self, layout: Layout) -> str | None:
        """Why this parallel layout can't divide it, if it can't."""
        return None

    def depth_scaled(self, style: InitStyle) -> tuple[str, ...]:
        """The names of the projections whose new weights Megatron-LM or torchtitan draws smaller in a deeper model."""
        return ()

    def stacked_names(self, name: str) -> list[str]:
        """If its tensor of this name stacks several published tensors by rows, as experts do, their names."""
        return []


@dataclass(frozen=True)
class NormConfig:
    name: str  # of its module in the published weights, within the module that holds it
    eps: float
    kind: NormType = "rms_norm"
    offset: float = 0.0  # it multiplies by `offset + weight`. Gemma's is 1, so its new weights are 0


@dataclass(frozen=True)
class Sublayer:
    """One residual step: x + residual_scale * post_norm(f(pre_norm(x))), where `config` builds f."""

    config: SublayerConfig
    pre_norm: NormConfig | None
    post_norm: NormConfig | None = None
    residual_scale: float = 1.0
    stream_scale_name: str | None = None  # of a stored number that then multiplies the sum, as in Gemma 4


Layer = tuple[Sublayer, ...]


class LayerInputsConfig(ABC):
    """What the layers are given beside the stream, such as Gemma 4's per-layer embeddings."""

    @abstractmethod
    def build(self, config: "ModelConfig", mesh: Mesh) -> nn.Module:
        """A module that takes the tokens, their embeddings and the `Context`, and adds to `Context.passed`."""


@dataclass(frozen=True)
class WeightNames:
    """The published names of the modules that belong to no sublayer."""

    embedding: str = "model.embed_tokens"
    head: str = "lm_head"
    layers: str = "model.layers"
    positions: str = "model.embed_positions"
    mtp_norms: tuple[str, str, str] = ("enorm", "hnorm", "shared_head.norm")  # of the token, the state and the result
    mtp_projection: str = "eh_proj"

    @property
    def trunk(self) -> str:
        """The module that holds the embedding and the layers."""
        return self.layers.rpartition(".")[0]


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    hidden: int
    layers: tuple[Layer, ...]
    final_norm: NormConfig
    init_std: float
    max_positions: int | None
    tied: bool
    pad_id: int | None
    names: WeightNames = WeightNames()
    fp32_stream: bool = False
    outgrows_fp16: bool = False  # its stream does, so in fp16 that is held in fp32 too
    predictors: tuple[Layer, ...] = ()  # each predicts one token further ahead than the one before
    shares_predictor: bool = False  # they are all one layer, with one set of weights
    predicts_from_stream: bool = False  # each takes the states before the norm that the head reads, and not after it
    init_style: InitStyle = "transformers"
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None  # applied after the scale
    learned_positions: bool = False
    embedding_dropout: float = 0.0
    hidden_dropout: float = 0.0  # of what each sublayer adds to the stream
    layer_inputs: LayerInputsConfig | None = None
    stacked_lora: bool = False  # each stack of experts has one LoRA pair, as PEFT's `target_parameters` gives it
    is_reward_model: bool = False  # in place of a head for the next token, it has one for a score
    shares_prompts: bool = False  # its packs may have `prefixes`

    @property
    def depth(self) -> int:
        return len(self.layers)

    @cached_property
    def experts(self) -> int:
        """In each layer that routes."""
        return max(each.experts for each in self._distinct_configs)

    @property
    def drops_out(self) -> bool:
        return bool(self.embedding_dropout or self.hidden_dropout) or any(
            each.drops_out for each in self._distinct_configs
        )

    @property
    def capturable(self) -> bool:
        return all(each.capturable for each in self._distinct_configs)

    @property
    def distinct_predictors(self) -> tuple[Layer, ...]:
        return self.predictors[:1] if self.shares_predictor else self.predictors

    @property
    def init(self) -> Init:
        return Init("normal", self.init_std)

    @property
    def sublayer_configs(self) -> list[SublayerConfig]:
        return [sublayer.config for layer in (*self.layers, *self.predictors) for sublayer in layer]

    @cached_property
    def layer_costs(self) -> tuple[int, ...]:
        """The weights that a token is multiplied by in each layer. A pipeline is balanced by them."""
        return tuple(map(self._cost, self.layers))

    @cached_property
    def stage_starts(self) -> tuple[int, ...]:
        """The layers that a pipeline's stage can start with."""
        needs = (any(each.config.needs_layer_before for each in layer) for layer in self.layers)
        return tuple(index for index, is_tied in enumerate(needs) if not is_tied)

    @property
    def head_cost(self) -> int:
        """The same for everything after the last layer."""
        return (1 + len(self.predictors)) * self.vocabulary * self.hidden + sum(map(self._cost, self.predictors))

    def stream_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self.fp32_stream or (self.outgrows_fp16 and dtype == torch.float16) else dtype

    def broken_rule(self, layout: Layout) -> str | None:
        return next(filter(None, (each.broken_rule(layout) for each in self._distinct_configs)), None)

    def stacked_names(self, name: str) -> list[str]:
        if self.stacked_lora and ".lora_" in name:
            return []
        return next(filter(None, (each.stacked_names(name) for each in self._distinct_configs)), [])

    def unstacked(self, name: str, shape: Shape) -> dict[str, Piece]:
        """A logical tensor as it is published: for a stack of experts, one tensor for each expert and projection."""
        whole, names = Piece.whole(name, *shape), self.stacked_names(name) or [name]
        if names == [name]:
            return {name: whole}
        rows = shape[0] // len(names)
        return {each: whole.narrow(0, index * rows, rows) for index, each in enumerate(names)}

    def _cost(self, layer: Layer) -> int:
        return sum(sublayer.config.active_weights(self.hidden) for sublayer in layer)

    @cached_property
    def _distinct_configs(self) -> list[SublayerConfig]:
        return list(dict.fromkeys(self.sublayer_configs))


def pairs_seen(lengths: NDArray[np.float64], most: int | None) -> float:
    """Of a query and a key, where a query sees at most this many of the tokens up to it."""
    seen = np.minimum(lengths, most or lengths)
    return float((seen * (lengths - seen / 2)).sum())
