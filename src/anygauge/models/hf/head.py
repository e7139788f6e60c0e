"""The two heads of a model of transformers: its own logits, or our fused head on its weights."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy

from anygauge.kernels.head_divergence import Logits
from anygauge.kernels.head_loss import HeadUpdate, joined
from anygauge.models.loss import Head
from anygauge.models.pack import Pack
from anygauge.parallel.mesh import Mesh


class LogitsHead(Head):
    """transformers has already computed the logits."""

    def __init__(self, logits: Tensor, pack: Pack, mesh: Mesh) -> None:
        super().__init__(pack, mesh)
        self._logits = logits.float()

    def cross_entropy(self, expected_gradient: float = 1.0) -> Tensor:
        loss = super().cross_entropy(expected_gradient)
        if self.z_loss is None:
            return loss
        squares = self._logits.logsumexp(1).square().sum()
        self.z_loss.squares.add_(squares.detach())
        return loss + self.z_loss.weight * (squares - squares.detach())

    def log_probabilities(self, temperature: float = 1.0) -> Tensor:
        return -cross_entropy(self._tempered(temperature), self.pack.targets, reduction="none")

    def divergence(self, teacher: Logits, reverse: bool, temperature: float, expected_gradient: float) -> Tensor:
        ours, theirs = self._tempered(temperature).log_softmax(1), teacher.of(slice(None)).log_softmax(1)
        first, second = (ours, theirs) if reverse else (theirs, ours)
        return (first.exp() * (first - second)).sum()

    def _tempered(self, temperature: float) -> Tensor:
        return self._logits if temperature == 1 else self._logits / temperature


@dataclass(frozen=True)
class LinearTable:
    """A linear module as `ChunkedHead` reads it. `pairs` hold what an adapter may add to it."""

    module: Any
    pairs: tuple[Any, ...]
    logit_scale: float
    mesh: Mesh
    first: int = 0

    @property
    def weight(self) -> Tensor:
        return self.module.weight

    def head_update(self, x: Tensor) -> HeadUpdate | None:
        """A bias is an update of rank one. The logits' scale is already in x, but not in the bias."""
        updates = [pair.head_update(x) for pair in self.pairs]
        if self.module.bias is not None:
            updates.append(HeadUpdate(x.new_full((len(x), 1), self.logit_scale), self.module.bias.to(x.dtype)[:, None]))
        rows = next((each.token_rows for each in self.pairs if each.token_rows is not None), None)
        return joined(*updates, rows and rows.head_update(x, self.weight))
