"""This rank's share of the model, and how micro-batches go through it. `pipeline_engine.py` adds the pipeline."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from anygauge.data.examples import Packable
from anygauge.data.order import Indices
from anygauge.data.packing import micro_batches
from anygauge.devices.device import widest_float
from anygauge.kernels.linear.casts import keeping_casts
from anygauge.models.language_model import LanguageModel
from anygauge.models.lora import casting_adapters_together
from anygauge.models.loss import Loss, Readout
from anygauge.models.low_precision import fp8_products
from anygauge.models.objective import LossContext
from anygauge.models.pack import Pack
from anygauge.parallel.sharding import Sharding, reshard, set_last_backward
from anygauge.training.batches.marking import InGroups
from anygauge.training.lanes import run_in_lanes
from anygauge.training.step_metrics import StepMetrics


class Engine:
    """Its losses are this rank's term: summed over all ranks, they count each token once."""

    def __init__(self, stages: dict[int, LanguageModel], loss: Loss, sharding: Sharding | None = None) -> None:
        self.stages, self.modules = stages, nn.ModuleList(stages.values())
        self._model = model = next(iter(stages.values()))
        self.mesh, self.device, self._sharding = model.mesh, model.device, sharding or Sharding()
        self.loss, self.objective, self.lanes, self.casts_once = loss, model.objective, 1, False
        # Gives the engine of the model that the loss compares with, unless its values come with the data.
        self.reference: Callable[[], AbstractContextManager[Engine]] | None = None
        self.metrics = StepMetrics(list(stages.values()), loss)
        self._call, self._fp8 = casting_adapters_together(model), fp8_products(self.modules)

    def micro_batches(self, dataset: Packable, indices: Indices, budget: int, trains: bool = False) -> Iterator[Pack]:
        """This rank's share of the examples, cut as its model and its layout need them."""
        padded, lanes = "packing" not in self._model.supports, self.lanes if trains else 1
        if size := self.objective.routing_group:  # held-out examples come in no step, so each is a group
            dataset = InGroups(dataset, indices, size if trains else 1, self.objective)
            indices = dataset.indices
        return micro_batches(dataset, indices, budget, self.mesh, trains, padded, lanes)

    def accumulate_gradients(self, packs: Sequence[Pack], contexts: Sequence[LossContext]) -> Tensor:
        """Adds the gradient of the summed losses times their factors, and returns the main one's sum."""
        with keeping_casts() if self.casts_once else nullcontext():
            losses = self._both_passes([pack.to(self.device) for pack in packs], contexts)
        self._forget_casts()
        return self._own_term(losses)

    def summed_loss(self, pack: Pack, context: LossContext | None = None) -> Tensor:
        """Only the loss gets the context, so the layers do not act as in training."""
        result = self.forward(pack.to(self.device), lambda head, pack, _: self.loss(head, pack, context))
        return self._own_term([] if result is None else [result])

    @torch.no_grad()
    def forward(self, pack: Pack, readout: Readout) -> Tensor | None:
        """In a pipeline, only the rank of the last stage gets a result."""
        return self._model(pack.tokens, pack, readout)

    def evaluating(self, switched_on: bool) -> None:
        self.modules.train(not switched_on)
        reshard(self.modules)
        self._forget_casts()

    @contextmanager
    def in_evaluation(self) -> Iterator[None]:
        before = not self.modules.training
        self.evaluating(True)
        try:
            yield
        finally:
            self.evaluating(before)

    def abandon_step(self) -> None:
        """Drops what a step that did not finish has left."""
        self.modules.zero_grad()
        self.evaluating(False)

    def _both_passes(self, packs: list[Pack], contexts: Sequence[LossContext]) -> list[Tensor]:
        pairs, factor = zip(packs, contexts, strict=True), contexts[0].factor
        forwards = [partial(self._call, pack.tokens, pack, self.loss, context) for pack, context in pairs]
        if self.lanes > 1:
            return run_in_lanes(forwards, factor, [each for each in self._model.parameters() if each.requires_grad])
        losses = []
        for forward in forwards:
            set_last_backward(self._model, self.mesh, self._sharding, last=forward is forwards[-1])
            loss = forward()
            (loss * factor).backward()
            losses.append(loss.detach())
        return losses

    def _forget_casts(self) -> None:
        """Before the weights can change."""
        for method in self._fp8:
            method.forget()

    def _own_term(self, losses: list[Tensor]) -> Tensor:
        if losses and self.mesh.tensor.rank == 0:
            return torch.stack(losses).to(widest_float(self.device)).sum()
        return torch.zeros((), dtype=widest_float(self.device), device=self.device)
