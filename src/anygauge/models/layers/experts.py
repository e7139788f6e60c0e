"""A layer's routed experts. Each of their matrices is stacked with those of the others, and multiplied by groups."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from anygauge.job.errors import InputError
from anygauge.kernels.cases.case import Case
from anygauge.kernels.cases.dense import ActivationCase
from anygauge.kernels.cases.experts import GroupedLoraCase, GroupedProductCase
from anygauge.kernels.cases.products import ProductCase, cases_of_storage
from anygauge.kernels.linear.grouped_linear import RowGroups, grouped_linear
from anygauge.kernels.linear.grouped_lora import grouped_lora_linear
from anygauge.kernels.linear.lora_products import LoraLayout
from anygauge.kernels.linear.projection import Rebuild
from anygauge.models.config import ModelConfig
from anygauge.models.layers.mlp import MLPConfig
from anygauge.models.layers.pieces import ZEROS
from anygauge.models.layers.projection import LoraPair, Matrix, lora_init
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import ExpertModule, Piece, Placement, Sections


def stacks_of(expert: MLPConfig) -> dict[str, tuple[str, ...]]:
    """The two stacks as transformers 5 names them, each with the matrices of one expert that it holds."""
    return {"gate_up_proj" if expert.gated else "up_proj": expert.input_names, "down_proj": (expert.down_name,)}


class Experts(ExpertModule):
    def __init__(self, layer: str, expert: MLPConfig, hidden: int, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.activation, name, (first, last) = expert.activation, f"{layer}.{expert.name}", stacks_of(expert).items()
        self.gate_up = Stack(name, *first, hidden, (1 + expert.gated) * expert.width, expert.bias, config, mesh)
        self.gate_up.halves = "interleaved" if self.activation.interleaved else "apart" if expert.gated else None
        self.down = Stack(name, *last, expert.width, hidden, expert.bias, config, mesh)

    def forward(self, work: Callable[..., Any], rows: Tensor, weights: Tensor) -> Any:
        """FSDP2 gathers the matrices once for this call, in which `work` may multiply several times."""
        return work(rows, weights)

    def multiply(self, rows: Tensor, weights: Tensor, counts: Tensor, rebuild: Rebuild | None = None) -> Tensor:
        """A row's weight goes in before the last product, so that its result need not be kept for the backward pass."""
        groups, fixed = RowGroups(counts.cumsum(0, dtype=torch.int32)), weights.detach()
        gate_up = self.gate_up(rows, groups, rebuild)
        again = Rebuild(lambda kept: self.activation(kept, fixed), gate_up)
        return self.down(self.activation(gate_up, weights), groups, again, weights)

    def cases(self) -> list[Case]:
        return [ActivationCase(self.down.inputs, self.activation, weighted=True)]


class Stack(Matrix):
    """The same maps of each of this rank's experts. Stacked by rows, they divide evenly over any number of shards."""

    bias: nn.Parameter | None
    halves: Literal["apart", "interleaved"] | None = None  # how an expert's gate and up lie in it

    def __init__(
        self,
        parent: str,
        name: str,
        maps: tuple[str, ...],
        inputs: int,
        outputs: int,
        bias: bool,
        config: ModelConfig,
        mesh: Mesh,
    ) -> None:
        super().__init__()
        self.name, self.inputs, self.outputs = f"{parent}.{name}", inputs, outputs
        self.maps = [self.name] if config.stacked_lora else [f"{parent}.{each}" for each in maps]
        # Job files name the projections as a dense model has them.
        usual = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
        if len(self.maps) == 1:
            self.aliases = {self.maps[0]: (*usual, *maps)}
        else:
            self.aliases = {own: (alias,) for own, alias in zip(self.maps, usual, strict=True)}
        self._experts, self._group = config.experts, mesh.expert
        self._adapted: list[str] = []
        self.declare("weight", Placement((self._own(self.name, outputs, inputs),), config.init))
        self.bias = None
        if bias:
            self.declare("bias", Placement((self._own(f"{self.name}_bias", 1, outputs),), ZEROS))

    def adapt(self, pairs: dict[str, LoraPair], dropout: float) -> None:
        names, ((rank, scale), *others) = list(pairs), set(pairs.values())
        if others:
            raise InputError(
                f"The adapter's rank_pattern or alpha_pattern differs between {' and '.join(names)}, which are stored "
                "as one matrix. Merge it with PEFT and use the result as model.source."
            )
        width, places = self._map_outputs, map(self.maps.index, names)
        self._lora = LoraLayout(tuple((each * width, (each + 1) * width) for each in places), rank, scale, self.outputs)
        self._adapted, self._dropout = names, dropout
        a = tuple(self._own(f"{name}.lora_A.weight", rank, self.inputs) for name in names)
        b = tuple(self._own(f"{name}.lora_B.weight", self._map_outputs, rank) for name in names)
        self.declare("lora_a", Placement(a, lora_init(self.inputs)))
        self.declare("lora_b", Placement(b, ZEROS))

    def forward(self, x: Tensor, groups: RowGroups, rebuild: Rebuild | None, factors: Tensor | None = None) -> Tensor:
        """If x's rows have been multiplied by `factors`, so is the bias."""
        weight = self.weight if self.method.packed_bytes else self.weight.unflatten(0, (len(groups), -1))
        if self._adapted:
            adapters = self.each_a, self.lora_b, groups, self._lora, self._dropout if self.training else 0.0
            y = grouped_lora_linear(x, weight, *adapters, rebuild, self.method)
        else:
            y = grouped_linear(x, weight, groups, rebuild, self.method)
        if self.bias is None:
            return y
        # As a product, it needs neither each row's expert nor atomic sums.
        column = x.new_ones(len(x), 1) if factors is None else factors[:, None].to(x.dtype)
        return y + grouped_linear(column, self.bias[:, :, None], groups)

    def sections(self) -> dict[str, Sections]:
        def cut(rows: int, halves: str | None) -> Sections:
            if halves == "apart":
                return Sections((rows // 2,) * 2 * self._experts)
            return Sections((rows,) * self._experts, 2 if halves else 1)

        sections = {self.name: cut(self.outputs, self.halves)}
        for name in self._adapted:
            sections[f"{name}.lora_A.weight"] = cut(self._lora.rank, None)
            sections[f"{name}.lora_B.weight"] = cut(self._map_outputs, self.halves if len(self.maps) == 1 else None)
        return sections

    def cases(self) -> list[Case]:
        groups = self._group.part(self._experts)[1]
        cases = cases_of_storage(self.method, self.inputs)
        cases.append(GroupedProductCase(groups, self.outputs, self.inputs, self.weight.requires_grad))
        cases.append(ProductCase(self.outputs, self.inputs, self.weight.requires_grad))  # of one expert, on a CPU
        if self.bias is not None:
            cases.append(GroupedProductCase(groups, self.outputs, 1, self.bias.requires_grad))
        if self._adapted:
            cases.append(GroupedProductCase(groups, self._lora.ranks, self.inputs, True))
            cases.append(GroupedProductCase(groups, self._map_outputs, self._lora.rank, True))
            if self.method.is_ordinary and not (self._dropout and self.training):
                cases.append(GroupedLoraCase(groups, self._lora, self.inputs, self.lora_a.requires_grad))
        return cases

    @property
    def _map_outputs(self) -> int:
        return self.outputs // len(self.maps)

    def _own(self, name: str, rows: int, columns: int) -> Piece:
        first, count = self._group.part(self._experts)
        return Piece.whole(name, self._experts * rows, columns).narrow(0, first * rows, count * rows)
