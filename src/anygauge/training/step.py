"""One optimizer step, on any layout. It queues work on the device and reads nothing back."""

from dataclasses import dataclass

import torch
from torch import Tensor

from anygauge.models.pack import Pack
from anygauge.parallel.collectives import all_reduce
from anygauge.parallel.gradients import finished_gradients, squared_norm
from anygauge.training.engine import Engine
from anygauge.training.optimizer import AdamW


@dataclass(frozen=True)
class Batch:
    packs: list[Pack]  # this rank's
    trained_tokens: int  # over all ranks


def train_step(engine: Engine, optimizer: AdamW, batch: Batch, lr: float, update: int, loss_scale: float) -> Tensor:
    """Returns [mean loss, gradient norm], on the device and the same on every rank.

    Every trained token of the step weighs the same, however the step was cut.
    """
    own_loss = engine.accumulate_gradients(batch.packs, loss_scale / batch.trained_tokens)
    gradients = finished_gradients(optimizer.trained, engine.mesh)
    own_squares = squared_norm(gradients, optimizer.trained, engine.mesh, engine.device)
    total_loss, squares = all_reduce(torch.stack((own_loss, own_squares)), engine.mesh.world)
    outcome = torch.stack((total_loss / batch.trained_tokens, squares.sqrt() / loss_scale)).float()
    optimizer.step(gradients, outcome, lr, update, loss_scale)
    return outcome
