"""The output head and cross-entropy in chunks of tokens, so that tokens x vocabulary logits never exist.

Each chunk's gradient is computed while its logits are at hand, which spares the backward pass a second product.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anygauge.kernels import dispatch
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.linear.matmul import add_weight_gradient, product
from anygauge.kernels.spans import spans

Gather = Callable[[Tensor], Tensor]
# From a chunk's logits, which it may overwrite, and its place among the tokens, to its summed loss. Given a factor, it
# also returns the gradient of `factor * loss` by the logits.
Criterion = Callable[[Tensor, slice, float | Tensor | None], tuple[Tensor, Tensor]]

_CAPPED_PARTS = 16  # of a chunk's rows. A soft cap needs a second buffer, as large as one part


@dataclass(frozen=True)
class SharedVocabulary:
    largest_part: int  # every rank must cut the tokens into the same chunks
    gather: Gather  # joins the ranks' tensors along their first dimension


class HeadUpdate(NamedTuple):
    """LoRA on the head adds `low @ b.T` to the logits. Any further columns of `low` add to the logits' `columns`."""

    low: Tensor  # [tokens, rank + len(columns)]
    b: Tensor  # [vocabulary, rank]
    columns: Tensor | None = None


class ZLoss(NamedTuple):
    """weight * logsumexp(logits) ** 2 for each token, as in PaLM (arXiv:2204.02311). It shows only in the gradient."""

    weight: float
    squares: Tensor  # an fp32 number, to which the tokens' squares are added


def joined(*updates: HeadUpdate | None) -> HeadUpdate | None:
    """Their sum. Only the last may have `columns`."""
    if len(present := [each for each in updates if each is not None]) < 2:
        return next(iter(present), None)
    lows, bs, columns = zip(*present, strict=True)
    return HeadUpdate(torch.cat(lows, 1), torch.cat(bs, 1), columns[-1])


def with_update(logits: Tensor, update: HeadUpdate | None, chunk: slice = slice(None)) -> Tensor:
    """Of this chunk of the tokens. Overwrites the logits."""
    if update is not None and (rank := update.b.shape[1]):
        logits.addmm_(update.low[chunk, :rank], update.b.T)
    if update is not None and update.columns is not None:
        logits.index_add_(1, update.columns, update.low[chunk, update.b.shape[1] :])
    return logits


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    expected_gradient: float | Tensor = 1.0,
    shared: SharedVocabulary | None = None,
    update: HeadUpdate | None = None,
    softcap: float | None = None,
    z_loss: ZLoss | None = None,
    each: Tensor | None = None,
    token_weights: Tensor | None = None,
) -> Tensor:
    """The summed loss of `targets` [tokens] under the logits `hidden @ weight.T`, in fp32.

    `expected_gradient` is the factor that the caller will put on the result. It is applied before the gradients are
    rounded to the compute type, which is what keeps small fp16 gradients from vanishing.

    Where ranks share the vocabulary, `weight` is this rank's rows and targets count from its first row. Each rank
    gets the whole loss, and its part of `hidden`'s gradient. Otherwise a negative target leaves its token out.

    `each` [tokens] is filled with the tokens' own losses, which have no gradient. `token_weights` [tokens] multiply
    them in the sum.
    """

    def criterion(logits: Tensor, chunk: slice, factor: float | Tensor | None) -> tuple[Tensor, Tensor]:
        own = targets[chunk]
        counted = torch.ones_like(own, dtype=torch.bool) if shared else own >= 0
        shares = counted.float() if token_weights is None else counted * token_weights[chunk]
        factors = None if factor is None else shares * factor
        gather, z_weight = shared.gather if shared else None, z_loss.weight if z_loss else 0.0
        losses, dlogits, lse = cross_entropy(logits, own, factors, gather, softcap, z_weight)
        losses = losses.where(counted, 0)
        if z_loss is not None:
            z_loss.squares.add_(lse.square().where(counted, 0).sum())
        if each is not None:
            each[chunk] = losses
        return (losses if token_weights is None else losses * shares).sum(), dlogits

    size = chunk_tokens(weight.shape[0] if shared is None else shared.largest_part, hidden.device)
    return chunked_loss(hidden, weight, update, criterion, expected_gradient, size)


def chunked_loss(
    hidden: Tensor, weight: Tensor, update: HeadUpdate | None, criterion: Criterion, factor: float | Tensor, size: int
) -> Tensor:
    """The sum of the criterion over chunks of `size` tokens. `factor` is the expected gradient."""
    low, b, columns = update or (None, None, None)
    return _HeadLoss.apply(hidden, weight, low, b, columns, criterion, factor, size, torch.is_grad_enabled())


def token_losses(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    shared: SharedVocabulary | None = None,
    update: HeadUpdate | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Each token's own loss, in fp32. Their factors come later, so the backward pass computes the logits again."""
    size = chunk_tokens(weight.shape[0] if shared is None else shared.largest_part, hidden.device)
    gather, (low, b, columns) = shared and shared.gather, update or (None, None, None)
    return _TokenLosses.apply(hidden, weight, low, b, columns, targets, size, gather, softcap)


def softcapped(logits: Tensor, softcap: float | None) -> Tensor:
    """softcap * tanh(logits / softcap), as in Gemma 2 (arXiv:2408.00118)."""
    return logits if softcap is None else (logits / softcap).tanh() * softcap


def chunk_tokens(vocabulary: int, device: torch.device) -> int:
    """Enough tokens for an efficient product: 64 MiB of fp32 logits on a CPU, 512 MiB of bf16 on a GPU."""
    return max(64, (2**24 if device.type == "cpu" else 2**28) // vocabulary // 64 * 64)


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    factors: Tensor | None,
    gather: Gather | None,
    softcap: float | None = None,
    z_weight: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss; given its factor, the gradient of `factor * (loss + z_weight * lse ** 2)`; and its lse.

    Overwrites the logits.
    """
    if dispatch.takes(Fast.CROSS_ENTROPY, logits.device):
        from anygauge.kernels.triton import cross_entropy as fused

        lse, chosen = _over_ranks(fused.statistics(logits, targets, softcap), gather)
        if factors is not None:
            fused.write_gradient(logits, targets, lse, factors, softcap, z_weight)
        return lse - chosen, logits, lse
    scores, columns = logits.float(), targets.clamp(0, logits.shape[1] - 1)[:, None]
    here = columns[:, 0] == targets
    chosen, highest = softcapped(scores.gather(1, columns)[:, 0] * here, softcap), softcapped(scores.amax(1), softcap)
    total, target_slopes = (
        _exponentiate(scores, highest, softcap),
        here * (1 - (chosen / softcap) ** 2 if softcap else 1),
    )
    lse, chosen = _over_ranks(torch.stack((total.log() + highest, chosen)), gather)
    if factors is not None:
        by_lse = factors * (1 + 2 * z_weight * lse) if z_weight else factors
        scores.mul_((by_lse * (highest - lse).exp())[:, None])
        logits = scores.scatter_add_(1, columns, (-factors * target_slopes)[:, None]).to(logits.dtype)
    return lse - chosen, logits, lse


def _exponentiate(scores: Tensor, highest: Tensor, softcap: float | None) -> Tensor:
    """Each row's sum of exp(capped score - highest). Each score is replaced by its term's derivative."""
    if softcap is None:
        return scores.sub_(highest[:, None]).exp_().sum(1)
    total = torch.empty_like(highest)
    for rows in spans(len(scores), len(scores) // _CAPPED_PARTS + 1):
        squashed = scores[rows].div_(softcap).tanh_()
        terms = torch.add(-highest[rows, None], squashed, alpha=softcap).exp_()
        total[rows] = terms.sum(1)
        torch.ops.aten.tanh_backward.grad_input(terms, squashed, grad_input=squashed)
        del terms
    return total


def _over_ranks(statistics: Tensor, gather: Gather | None) -> tuple[Tensor, Tensor]:
    """From [2, tokens]: the log-sum-exp of this rank's logits, and the target's logit or 0 where it is elsewhere."""
    if gather is None:
        return statistics[0], statistics[1]
    everyones = gather(statistics[None])
    return everyones[:, 0].logsumexp(0), everyones[:, 1].sum(0)


def _update_of(low: Tensor | None, b: Tensor | None, columns: Tensor | None) -> HeadUpdate | None:
    return None if low is None or b is None else HeadUpdate(low, b, columns)


def _zero_gradients(update: HeadUpdate | None) -> HeadUpdate | None:
    return update and HeadUpdate(torch.zeros_like(update.low), torch.zeros_like(update.b, dtype=torch.float32))


def _add_gradients(gradients: HeadUpdate | None, update: HeadUpdate | None, dlogits: Tensor, chunk: slice) -> None:
    if gradients is not None and update is not None:
        if rank := update.b.shape[1]:
            gradients.low[chunk, :rank] = dlogits @ update.b
            gradients.b.add_(dlogits.T @ update.low[chunk, :rank])
        if update.columns is not None:
            gradients.low[chunk, rank:] = dlogits.index_select(1, update.columns)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        low: Tensor | None,
        b: Tensor | None,
        columns: Tensor | None,
        criterion: Criterion,
        factor: float | Tensor,
        size: int,
        training: bool,
    ) -> Tensor:
        dhidden = torch.empty_like(hidden) if training and not 0 < len(hidden) <= size else None
        dweight = torch.zeros_like(weight, dtype=torch.float32) if training and ctx.needs_input_grad[1] else None
        head, update = weight.to(hidden.dtype), _update_of(low, b, columns)
        dupdate = _zero_gradients(update) if training else None
        loss = hidden.new_zeros((), dtype=torch.float32)
        for chunk in spans(hidden.shape[0], size):
            x = hidden[chunk]
            own, dlogits = criterion(with_update(product(x, head), update, chunk), chunk, factor if training else None)
            loss += own
            if dhidden is not None:
                dhidden[chunk] = product(dlogits, head.T)
            elif training:  # the only chunk, which needs no copy
                dhidden = product(dlogits, head.T)
            if dweight is not None:
                add_weight_gradient(dweight, dlogits, x)
            _add_gradients(dupdate, update, dlogits, chunk)
            del dlogits  # or two chunks of logits would be alive at once
        ctx.factor = factor
        ctx.save_for_backward(dhidden, dweight, *(dupdate or (None, None))[:2])
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        rest = dloss / ctx.factor
        return *(None if each is None else each.mul_(rest) for each in ctx.saved_tensors), *[None] * 5


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        low: Tensor | None,
        b: Tensor | None,
        columns: Tensor | None,
        targets: Tensor,
        size: int,
        gather: Gather | None,
        softcap: float | None,
    ) -> Tensor:
        head, losses = weight.to(hidden.dtype), hidden.new_empty(len(hidden), dtype=torch.float32)
        for chunk in spans(len(hidden), size):
            logits = with_update(product(hidden[chunk], head), _update_of(low, b, columns), chunk)
            losses[chunk] = cross_entropy(logits, targets[chunk], None, gather, softcap)[0]
            del logits
        ctx.size, ctx.gather, ctx.softcap = size, gather, softcap
        ctx.save_for_backward(hidden, weight, low, b, columns, targets)
        return losses

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, low, b, columns, targets = ctx.saved_tensors
        dupdate = _zero_gradients(update := _update_of(low, b, columns))
        head, dhidden = weight.to(hidden.dtype), torch.empty_like(hidden)
        dweight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for chunk in spans(len(hidden), ctx.size):
            x, factors = hidden[chunk], dlosses[chunk].contiguous()
            dlogits = with_update(product(x, head), update, chunk)
            dlogits = cross_entropy(dlogits, targets[chunk], factors, ctx.gather, ctx.softcap)[1]
            dhidden[chunk] = product(dlogits, head.T)
            if dweight is not None:
                add_weight_gradient(dweight, dlogits, x)
            _add_gradients(dupdate, update, dlogits, chunk)
            del dlogits  # or two chunks of logits would be alive at once
        return dhidden, dweight, *(dupdate or (None, None))[:2], *[None] * 5
