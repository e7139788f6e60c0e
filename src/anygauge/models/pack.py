"""The one batch format: examples laid end to end, with no padding."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Pack:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each example
    offsets: Tensor  # [examples + 1], int32: where each example starts
    lengths: tuple[int, ...]  # the same boundaries, on the host
    trained: Tensor  # [trained tokens]: the places whose next token is in the loss
    targets: Tensor  # [trained tokens]: those next tokens

    def to(self, device: torch.device) -> Self:
        def move(tensor: Tensor) -> Tensor:
            # A copy from pageable memory would wait for the device.
            return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

        tensors = {name: move(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, lengths=self.lengths, **tensors)
