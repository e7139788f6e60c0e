"""Random numbers that follow from a key for each row, so that it doesn't matter which rank draws a row, or when."""

import torch
from torch import Tensor

_BITS = 23  # with a half added, fp32 still holds them


def scrambled(keys: Tensor) -> Tensor:
    """SplitMix64's finaliser (Steele et al., 2014), on int64, whose products wrap around."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ _shifted(keys, shift)) * (factor - 2**64)
    return keys ^ _shifted(keys, 31)


def keyed_normal(keys: Tensor, columns: int) -> Tensor:
    """[keys, columns] of standard normal fp32 numbers."""
    bits = scrambled(scrambled(keys)[:, None] + torch.arange(columns, device=keys.device))
    return torch.special.ndtri((_shifted(bits, 64 - _BITS).float() + 0.5) / 2**_BITS)


def _shifted(keys: Tensor, by: int) -> Tensor:
    """As if they had no sign."""
    return (keys >> by) & (2 ** (64 - by) - 1)
