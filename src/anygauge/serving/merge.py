"""A saved model's tensors with its adapter merged in, one at a time, and what rounding them costs."""

import math

import torch
from torch import Tensor

from anygauge.job.errors import InputError
from anygauge.kernels.spans import spans
from anygauge.models.layers.projection import EMBEDDING_FACTORS, LINEAR_FACTORS, adaptable_of
from anygauge.models.layers.token_rows import token_rows_of
from anygauge.parallel.placement import Piece
from anygauge.serving.saved_model import SavedModel
from anygauge.training.reporting.reporter import Reporter

_VALUES_AT_ONCE = 2**24  # a table or a stack of experts may have billions


class Merge:
    def __init__(self, saved: SavedModel, dtype_name: str) -> None:
        self._saved, self._dtype_name = saved, dtype_name
        self._tensors = saved.weights.published_tensors()
        self.shapes = {name: each.shape for name, each in self._tensors.items() if ".lora_" not in name}
        self._transposed = {name for each in adaptable_of(saved.model) if each.transposed for name in each.maps}
        self._token_rows = {f"{table}.weight": rows for table, rows in token_rows_of(saved.model).items()}
        self._error_squared = self._update_squared = 0.0

    @property
    def rounding_error(self) -> float:
        return math.sqrt(self._error_squared / self._update_squared) if self._update_squared else 0.0

    def merged(self, name: str) -> tuple[Tensor, float | None]:
        """The tensor in fp32, and the squared norm of what training added to it."""
        weight = self._read(name)
        if (rows := self._token_rows.get(name)) is None:
            return self._with_pair(name, weight)
        ids, values = list(rows.ids), self._read(rows.name)
        change, weight[ids] = values - weight[ids], values
        weight, update = self._with_pair(name, weight)
        return weight, _squared(change) + (update or 0.0)

    def rounded(self, name: str, dtype: torch.dtype) -> Tensor:
        exact, update = self.merged(name)
        self.count_rounding(name, exact, rounded := exact.to(dtype), update)
        return rounded

    def _with_pair(self, name: str, weight: Tensor) -> tuple[Tensor, float | None]:
        adapter = self._saved.spec.adapter
        if adapter is None:
            return weight, _squared(weight)
        if name in adapter.stored_names and name not in adapter.tables.frozen:
            return weight, _squared(self._read(name, with_adapter=False).sub_(weight))
        module = name.removesuffix(".weight")
        for (a, b), transposed in ((LINEAR_FACTORS, module in self._transposed), (EMBEDDING_FACTORS, True)):
            if f"{module}.{a}" in self._tensors:
                pair, scale = (self._read(f"{module}.{b}"), self._read(f"{module}.{a}")), adapter.own_pair(module).scale
                return weight, _add_product(weight.T if transposed else weight, *pair, scale)
        part = self._tensors[name].pieces[0]
        if f"{part.name}.{LINEAR_FACTORS[0]}" in self._tensors:
            return weight, _add_product(weight, *self._pair_of_expert(part), adapter.own_pair(part.name).scale)
        return weight, None

    def count_rounding(self, name: str, exact: Tensor, rounded: Tensor, update: float | None) -> None:
        self._update_squared += update or 0.0
        for rows in _row_spans(exact):
            if rounded[rows].isinf().any():
                raise InputError(f"{name} has values too large for {self._dtype_name}. Export as bf16 or fp32.")
            if update is not None:
                self._error_squared += _squared(exact[rows] - rounded[rows])

    def tell_rounding(self, reporter: Reporter, advice: str) -> None:
        if self._saved.spec.is_qlora:
            reporter.note("The adapter was trained over quantised weights, so it is merged into the values of those.")
        if self.rounding_error:
            measure = "the adapter's update" if self._saved.spec.lora else "the weights"
            reporter.warn(
                f"Rounding to {self._dtype_name} added an error that is {self.rounding_error:.2%} of the size of "
                f"{measure}. {advice}"
            )

    def _pair_of_expert(self, part: Piece) -> tuple[Tensor, Tensor]:
        """B and A, for its rows of a stack that has one pair for all experts."""
        a, b = (self._tensors[f"{part.name}.{factor}"] for factor in LINEAR_FACTORS)
        rank, first = b.shape[1], part.start[0]
        expert = first * (a.shape[0] // rank) // part.full_shape[0]
        read = self._saved.weights.read
        return read(b.rows(first, first + part.shape[0])), read(a.rows(expert * rank, (expert + 1) * rank))

    def _read(self, name: str, with_adapter: bool = True) -> Tensor:
        return self._saved.weights.read(self._tensors[name], with_adapter)


def _row_spans(tensor: Tensor) -> list[slice]:
    return spans(len(tensor), max(1, _VALUES_AT_ONCE * len(tensor) // max(1, tensor.numel())))


def _squared(tensor: Tensor) -> float:
    return sum(float(tensor[rows].square().sum()) for rows in _row_spans(tensor))


def _add_product(weight: Tensor, b: Tensor, a: Tensor, scale: float) -> float:
    """Returns the squared norm of what it adds."""
    squared = 0.0
    for rows in _row_spans(weight):
        update = (b[rows] @ a).mul_(scale)
        weight[rows] += update
        squared += _squared(update)
    return squared
