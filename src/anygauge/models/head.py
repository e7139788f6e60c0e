"""The fused head. It works in chunks of tokens, so that tokens x vocabulary logits never exist."""

import math
from functools import partial
from typing import Protocol

from torch import Tensor

from anygauge.kernels.head_divergence import Logits, head_divergence
from anygauge.kernels.head_loss import HeadUpdate, SharedVocabulary, head_loss, token_losses
from anygauge.models.config import ModelConfig
from anygauge.models.loss import Head
from anygauge.models.pack import WEIGHT, Pack
from anygauge.parallel import tensor
from anygauge.parallel.collectives import all_gather
from anygauge.parallel.mesh import Mesh


class OutputTable(Protocol):
    """This rank's rows of a head, from the token `first` on."""

    @property
    def weight(self) -> Tensor: ...

    @property
    def first(self) -> int: ...

    @property
    def mesh(self) -> Mesh: ...

    def head_update(self, x: Tensor) -> HeadUpdate | None: ...


class ChunkedHead(Head):
    def __init__(self, normed: Tensor, table: OutputTable, config: ModelConfig, pack: Pack) -> None:
        super().__init__(pack, table.mesh)
        ranks, hidden = self.mesh.tensor, tensor.enter(normed, self.mesh).index_select(0, pack.trained)
        hidden = hidden if config.logit_scale == 1 else hidden * config.logit_scale
        self._logits = Logits(hidden, table.weight, table.head_update(hidden), config.logit_softcap)
        shared = SharedVocabulary(math.ceil(config.vocabulary / ranks.size), partial(all_gather, group=ranks))
        self._targets, self._shared = pack.targets - table.first, shared if ranks.size > 1 else None

    def cross_entropy(self, expected_gradient: float = 1.0) -> Tensor:
        hidden, weight, update, softcap = self._logits
        each = self.token_losses = hidden.new_empty(len(hidden)).float() if "source" in self.pack.extras else None
        options = self._shared, update, softcap, self.z_loss, each, self.pack.extras.get(WEIGHT)
        return head_loss(hidden, weight, self._targets, expected_gradient, *options)

    def log_probabilities(self, temperature: float = 1.0) -> Tensor:
        hidden, weight, update, softcap = self.logits(temperature)
        return -token_losses(hidden, weight, self._targets, self._shared, update, softcap)

    def logits(self, temperature: float = 1.0) -> Logits:
        return self._logits.divided_by(temperature)

    def divergence(self, teacher: Logits, reverse: bool, temperature: float, expected_gradient: float) -> Tensor:
        return head_divergence(self.logits(temperature), teacher, reverse, expected_gradient, self._shared)
