"""The modules that hold weights. Each knows the Hugging Face names of what it holds."""

import itertools

import torch
from torch import Tensor, nn

from anygauge.kernels.linear import LoraLayout, Rebuild, linear, lora_linear
from anygauge.kernels.rms_norm import rms_norm
from anygauge.parallel.placement import Init, Piece, PlacedModule

ZEROS = Init("constant", 0.0)


class Projection(PlacedModule):
    """Linear maps of one input, stored and multiplied as one matrix. `widths` names each map and gives its size."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    lora_a: nn.Parameter
    lora_b: nn.Parameter

    def __init__(self, parent: str, inputs: int, widths: dict[str, int], bias: bool, init_std: float) -> None:
        super().__init__()
        self.inputs = inputs
        self.widths = {f"{parent}.{name}": width for name, width in widths.items()}
        self.lora: LoraLayout | None = None
        self.dropout = 0.0
        weights = [Piece.whole(f"{name}.weight", width, inputs) for name, width in self.widths.items()]
        self.declare("weight", weights, Init("normal", init_std))
        self.bias = None
        if bias:
            self.declare("bias", [Piece.whole(f"{name}.bias", width) for name, width in self.widths.items()], ZEROS)

    def adapt(self, names: list[str], rank: int, scale: float, dropout: float) -> None:
        """Give each named map its own LoRA pair, initialised as PEFT does."""
        stops = dict(zip(self.widths, itertools.accumulate(self.widths.values()), strict=True))
        self.lora = LoraLayout(tuple((stops[name] - self.widths[name], stops[name]) for name in names), rank, scale)
        self.dropout = dropout
        a = [Piece.whole(f"{name}.lora_A.weight", rank, self.inputs) for name in names]
        self.declare("lora_a", a, Init("uniform", self.inputs**-0.5))
        self.declare("lora_b", [Piece.whole(f"{name}.lora_B.weight", self.widths[name], rank) for name in names], ZEROS)

    def forward(self, x: Tensor, rebuild: Rebuild = None) -> Tensor:
        if self.lora is None:
            return linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype), rebuild)
        a, b = self.lora_a.to(x.dtype), self.lora_b.to(x.dtype)
        return lora_linear(x, self.weight, self.bias, a, b, self.lora, self.dropout if self.training else 0.0, rebuild)


class Norm(PlacedModule):
    weight: nn.Parameter

    def __init__(self, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.declare("weight", [Piece.whole(f"{name}.weight", width)], Init("constant", 1.0))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class TokenTable(PlacedModule):
    """One row per token: the embedding, or the output head."""

    weight: nn.Parameter

    def __init__(self, name: str, vocabulary: int, width: int, init_std: float) -> None:
        super().__init__()
        self.declare("weight", [Piece.whole(f"{name}.weight", vocabulary, width)], Init("normal", init_std))

    def forward(self, tokens: Tensor, pad_id: int | None) -> Tensor:
        # As in transformers, looking up the config's pad token sends its row no gradient.
        return torch.nn.functional.embedding(tokens, self.weight, pad_id)
