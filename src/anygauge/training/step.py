"""One optimizer step, on any layout. It queues work on the device and reads nothing back."""

import torch
from torch import Tensor

from anygauge.models.objective import LossContext
from anygauge.models.pack import Batch
from anygauge.optim import Optimizer
from anygauge.parallel.collectives import all_reduce
from anygauge.parallel.gradients import finished_gradients, squared_norm
from anygauge.training.engine import Engine
from anygauge.training.groups import ONE_GROUP, ReplicaGroups
from anygauge.training.reference import with_reference


def train_step(
    engine: Engine,
    optimizer: Optimizer,
    batch: Batch,
    lr: float,
    update: int,
    loss_scale: float,
    groups: ReplicaGroups = ONE_GROUP,
) -> Tensor | None:
    """Returns the mean loss, the gradient norm and the engine's metrics, on the device and the same on every rank.

    No token's weight depends on how the step was cut. If a group failed, nothing has changed.
    In a step for a CUDA graph the numbers, the batch's too, are tensors on the device: only compute with them.
    """
    denominator = engine.loss.denominator(batch)
    factors = loss_scale / denominator, loss_scale / batch.tokens
    contexts = [LossContext(engine.objective, *factors) for _ in batch.packs]
    own_loss = engine.accumulate_gradients(with_reference(engine, batch.packs), contexts)
    metrics, layers = engine.metrics, engine.metrics.layers
    terms = own_loss[None], metrics.own(contexts, own_loss), metrics.sources.own(batch.packs, contexts, own_loss)
    own = torch.cat(terms)
    gradients = finished_gradients(optimizer.trained, engine.mesh)
    if not groups.sum([*gradients, own]):
        return None
    own_squares = squared_norm(gradients, optimizer.trained, engine.mesh, engine.device)
    totals = all_reduce(torch.cat((own_squares[None], own)), engine.mesh.world)
    (squares,), (loss,), measured, by_source = totals.split([1, *map(len, terms)])
    figures = metrics.figures(measured, batch.tokens, denominator)
    outcome = torch.stack((loss / denominator, squares.sqrt() / loss_scale, *figures))
    outcome = (torch.cat((outcome, metrics.sources.figures(by_source))) if len(by_source) else outcome).float()
    before = layers.before_update(gradients) if layers else None
    optimizer.step(gradients, outcome[:2], lr, update, loss_scale)
    metrics.move_biases(measured, outcome[:2])
    return torch.cat((outcome, layers.after_update(*before, loss_scale).float())) if layers and before else outcome
