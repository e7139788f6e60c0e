"""The model that a loss compares with. Only a teacher is a second model: any other is this one, with other weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from anygauge.models.lora import without_adapters
from anygauge.models.loss import Loss
from anygauge.models.pack import Pack
from anygauge.models.weights.starting import StartingWeights
from anygauge.parallel.placement import local, trained_parameters, trained_state
from anygauge.training.engine import Engine


def with_reference(engine: Engine, packs: Sequence[Pack]) -> Sequence[Pack]:
    """Adds to the packs what the loss asks of its reference."""
    if engine.reference is None:
        return packs
    packs = [pack.to(engine.device) for pack in packs]
    with engine.reference() as reference:
        values = [reference.forward(pack, engine.loss.of_reference) for pack in packs]
    pairs = zip(packs, values, strict=True)  # only a pipeline's last stage has values, and needs them
    return [pack if own is None else replace(pack, extras=pack.extras | {"reference": own}) for pack, own in pairs]


@contextmanager
def base_model(engine: Engine) -> Iterator[Engine]:
    """This model with its adapters switched off. Under FSDP2, nothing is gathered while the weights change."""
    with engine.in_evaluation(), without_adapters(engine.modules), engine.in_evaluation():
        yield engine


def swaps_weights(loss: Loss) -> bool:
    """Pairs need no `StartingModel`: they are all scored before the first step, and the run stores that."""
    return loss.reference == "start" and loss.examples != "pairs"


class StartingModel:
    """This model as it was before the first step. Those weights wait on the host, and are swapped in when needed."""

    def __init__(self, engine: Engine, weights: StartingWeights) -> None:
        trained = trained_parameters(engine.modules) + trained_state(engine.modules)
        self._engine, self._other = engine, [(each, weights.read(placed)) for each, placed in trained if placed.pieces]
        weights.close()

    @contextmanager
    def __call__(self) -> Iterator[Engine]:
        with self._engine.in_evaluation():
            try:
                self._swap()
                with self._engine.in_evaluation():
                    yield self._engine
            finally:
                self._swap()

    def _swap(self) -> None:
        for tensor, other in self._other:
            held: Tensor = local(tensor).to("cpu", copy=True)
            local(tensor).copy_(other)
            other.copy_(held)
