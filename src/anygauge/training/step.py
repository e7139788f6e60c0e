"""One optimizer step. It queues work on the device and reads nothing back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anygauge.models.decoder import Decoder
from anygauge.models.pack import Pack
from anygauge.training.optimizer import AdamW


def accumulate_gradients(model: Decoder, packs: Sequence[Pack], loss_scale: float = 1.0) -> Tensor:
    """Returns the mean loss. Every trained token of the step weighs the same, however the step was cut."""
    trained_tokens = sum(len(pack.targets) for pack in packs)
    factor = loss_scale / trained_tokens
    total = torch.zeros((), dtype=torch.float32, device=model.device)
    for pack in packs:
        loss = model(pack.to(model.device), factor)
        (loss * factor).backward()
        total += loss.detach()
    return total / trained_tokens


def train_step(
    model: Decoder, optimizer: AdamW, packs: Sequence[Pack], lr: float, update: int, loss_scale: float
) -> Tensor:
    """Returns [loss, gradient norm], on the device."""
    loss = accumulate_gradients(model, packs, loss_scale)
    return torch.stack((loss, optimizer.step(loss, lr, update, loss_scale)))
