"""The output head and cross-entropy in chunks of tokens, so that tokens x vocabulary logits never exist.

Each chunk's gradient is computed while its logits are at hand, which spares the backward pass a second product.
"""

from typing import Any

import torch
from torch import Tensor

from anygauge.kernels import dispatch
from anygauge.kernels.matmul import product


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor, expected_gradient: float = 1.0) -> Tensor:
    """The summed loss of `targets` [tokens] under the logits `hidden @ weight.T`, in fp32.

    `expected_gradient` is the factor that the caller will put on the result. It is applied before the gradients are
    rounded to the compute type, which is what keeps small fp16 gradients from vanishing.
    """
    return _HeadLoss.apply(hidden, weight, targets, expected_gradient, torch.is_grad_enabled())


def chunk_tokens(vocabulary: int, device: torch.device) -> int:
    """Enough tokens for an efficient product: 64 MiB of fp32 logits on a CPU, 512 MiB of bf16 on a GPU."""
    return max(64, (2**24 if device.type == "cpu" else 2**28) // vocabulary // 64 * 64)


def _cross_entropy(logits: Tensor, targets: Tensor, factor: float | None) -> tuple[Tensor, Tensor]:
    """Each token's loss and, given a factor, the gradient of `factor * loss`. Overwrites the logits."""
    if dispatch.use_triton(logits.device):
        from anygauge.kernels.triton.cross_entropy import cross_entropy

        return cross_entropy(logits, targets, factor), logits
    scores = logits.float()
    scores -= scores.amax(1, keepdim=True)
    chosen = scores.gather(1, targets[:, None])
    total = scores.exp_().sum(1, keepdim=True)
    if factor is not None:
        scores.mul_(factor / total).scatter_add_(1, targets[:, None], torch.full_like(total, -factor))
        logits = scores.to(logits.dtype)
    return total.log() - chosen, logits


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, factor: float, training: bool) -> Tensor:
        dhidden = torch.empty_like(hidden) if training else None
        dweight = torch.zeros_like(weight, dtype=torch.float32) if training and ctx.needs_input_grad[1] else None
        head = weight.to(hidden.dtype)
        loss = hidden.new_zeros((), dtype=torch.float32)
        size = chunk_tokens(weight.shape[0], hidden.device)
        for start in range(0, hidden.shape[0], size):
            chunk = slice(start, start + size)
            x = hidden[chunk]
            losses, dlogits = _cross_entropy(product(x, head), targets[chunk], factor if training else None)
            loss += losses.sum()
            if dhidden is not None:
                dhidden[chunk] = product(dlogits, head.T)
            if dweight is not None and x.dtype == torch.float32:
                dweight.addmm_(dlogits.T, x)
            elif dweight is not None:
                dweight += dlogits.T @ x
            del dlogits  # or two chunks of logits would be alive at once
        ctx.factor = factor
        ctx.save_for_backward(dhidden, dweight)
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        dhidden, dweight = ctx.saved_tensors
        rest = dloss / ctx.factor
        return dhidden.mul_(rest), None if dweight is None else dweight.mul_(rest), None, None, None
