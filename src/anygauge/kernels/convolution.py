"""Causal depthwise convolution and SiLU over packed examples. `scan` ties the two directions into autograd.

`x` is [tokens, width] and `weight` is [width, taps], whose last tap meets the current token. A token at position p
of its example sees no more than p tokens before it.
"""

import torch
from torch import Tensor
from torch.nn.functional import silu


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor) -> Tensor:
    return silu(_convolve(x, weight, bias, positions), inplace=True)


def backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, dx: Tensor
) -> tuple[Tensor, Tensor]:
    """Fills `dx`, and returns the fp32 gradients of the weight and of a bias."""
    dsum = torch.ops.aten.silu_backward(dy, _convolve(x, weight, bias, positions))
    by_lag = _by_lag(weight)
    total, dby_lag = dsum * by_lag[0], torch.zeros_like(by_lag)
    dby_lag[0] = (dsum * x).sum(0)
    for lag in range(1, len(by_lag)):
        reaching = dsum[lag:] * (positions[lag:, None] >= lag)
        total[:-lag].addcmul_(reaching, by_lag[lag])
        dby_lag[lag] = reaching.mul_(x[:-lag]).sum(0)
    dx.copy_(total)
    return dby_lag.flip(0).T, dsum.sum(0)


def continued(window: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For one sequence: the fp32 result for all but the first `taps - 1` rows of `window`, which are its past."""
    total = (window.unfold(0, weight.shape[1], 1) * weight.float()).sum(2)
    return silu(total if bias is None else total.add_(bias), inplace=True)


def _by_lag(weight: Tensor) -> Tensor:
    return weight.float().T.flip(0).contiguous()


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor) -> Tensor:
    by_lag = _by_lag(weight)
    total = x * by_lag[0] if bias is None else torch.addcmul(bias, x, by_lag[0])
    for lag in range(1, len(by_lag)):
        total[lag:].addcmul_(x[:-lag] * (positions[lag:, None] >= lag), by_lag[lag])
    return total
