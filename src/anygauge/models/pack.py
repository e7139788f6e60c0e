"""The one batch format: examples laid end to end, padded only as far as a layout needs to cut them evenly."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Pack:
    """Under context parallelism the tokens are this rank's, and the boundaries those of its position in the ring."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each example
    offsets: Tensor  # [examples + 1], int32: where each example starts
    lengths: tuple[int, ...]  # the same boundaries, on the host
    trained: Tensor  # [trained tokens]: the places whose next token is in the loss
    targets: Tensor  # [trained tokens]: those next tokens
    real_tokens: int

    def to(self, device: torch.device) -> Self:
        def move(tensor: Tensor) -> Tensor:
            # A copy from pageable memory would wait for the device.
            return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

        tensors: dict[str, Any] = {name: move(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors)
