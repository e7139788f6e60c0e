"""A projection, plain or with fused LoRA, and its backward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anygauge.kernels.linear.lora_matmul import LoraMatmul, lora_matmul
from anygauge.kernels.linear.lora_products import LoraLayout, Saved, thin_products
from anygauge.kernels.linear.matmul import weight_gradient
from anygauge.kernels.linear.method import PLAIN, LinearMethod

# Weight gradients that are still to be computed. A zero-bubble pipeline runs them when a rank would otherwise wait.
Postponed = list[Callable[[], None]]


@dataclass(frozen=True)
class Rebuild:
    """How to compute a projection's input again, from a tensor that is kept anyway: selective recomputation."""

    function: Callable[[Tensor], Tensor]
    source: Tensor


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    rebuild: Rebuild | None = None,
    postponed: Postponed | None = None,
    method: LinearMethod = PLAIN,
) -> Tensor:
    return _Linear.apply(x, weight, bias, rebuild, None if postponed is None else (postponed, weight), method)


def lora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    layout: LoraLayout,
    dropout: float = 0.0,
    rebuild: Rebuild | None = None,
    method: LinearMethod = PLAIN,
) -> Tensor:
    """`x W' + bias + scale * dropout(x) A' B'`, for a frozen weight and bias."""
    a, b = a.to(x.dtype), b.to(x.dtype)
    if inside := lora_matmul(x, layout, dropout, method):
        return LoraInside.apply(x, weight, bias, a, b, rebuild, inside)
    return _LoraLinear.apply(x, weight, bias, a, b, layout, dropout, rebuild, method)


def keep_input(ctx: Any, x: Tensor, rebuild: Rebuild | None) -> Tensor:
    ctx.rebuild = rebuild and rebuild.function
    return x if rebuild is None else rebuild.source


def kept_input(ctx: Any, kept: Tensor) -> Tensor:
    return kept if ctx.rebuild is None else ctx.rebuild(kept)


@torch.no_grad()
def add_gradient(parameter: Tensor, gradient: Tensor) -> None:
    parameter.grad = gradient.to(parameter.dtype) if parameter.grad is None else parameter.grad.add_(gradient)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rebuild: Rebuild | None,
        later: tuple[Postponed, Tensor] | None,
        method: LinearMethod,
    ) -> Tensor:
        ctx.later, ctx.method = later, method
        ctx.save_for_backward(keep_input(ctx, x, rebuild) if ctx.needs_input_grad[1] else None, weight)
        y = method.forward(x, weight)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx = ctx.method.backward(dy, weight) if ctx.needs_input_grad[0] else None
        dweight = None
        if ctx.needs_input_grad[1] and ctx.later is None:
            dweight = weight_gradient(dy, kept_input(ctx, x), weight.dtype)
        elif ctx.needs_input_grad[1]:
            (postponed, parameter), x = ctx.later, kept_input(ctx, x).detach()
            postponed.append(lambda: add_gradient(parameter, weight_gradient(dy, x, parameter.dtype)))
        dbias = dy.sum(0) if ctx.needs_input_grad[2] else None
        return dx, dweight, dbias, None, None, None


class _LoraLinear(torch.autograd.Function):
    """One product accumulates onto the other, so the sum needs no pass of its own. If it can, the large one does."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        layout: LoraLayout,
        dropout: float,
        rebuild: Rebuild | None,
        method: LinearMethod,
    ) -> Tensor:
        dropped, mask = torch.native_dropout(x, dropout, True) if dropout else (x, None)
        low = dropped @ a.T  # [tokens, adapters x rank]
        thin = thin_products(layout, x.device)
        if method.adds_inside:
            update, b = thin.forward(low, b)
            y = method.forward(x, weight, update)
        else:
            y, b = thin.forward(low, b, method.forward(x, weight))
        ctx.thin, ctx.dropout, ctx.method = thin, dropout, method
        ctx.save_for_backward(keep_input(ctx, x, rebuild), weight, a, b, low, mask)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low, mask = ctx.saved_tensors
        needs_dx, method = ctx.needs_input_grad[0], ctx.method
        onto = method.backward(dy, weight) if needs_dx and not method.adds_inside else None
        saved = Saved(kept_input(ctx, x), low, a, b, mask, ctx.dropout)
        dx, da, db = ctx.thin.backward(dy, saved, needs_dx, onto)
        del saved  # a rebuilt input need not outlive the thin products
        if needs_dx and method.adds_inside:
            dx = method.backward(dy, weight, dx)
        return dx, None, None, da, db, None, None, None, None


class LoraInside(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        rebuild: Rebuild | None,
        products: LoraMatmul,
    ) -> Tensor:
        y, low = products.forward(x, weight, a, b)
        ctx.products = products
        ctx.save_for_backward(keep_input(ctx, x, rebuild), weight, a, b, low)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low = ctx.saved_tensors
        dx, dlow = ctx.products.input_gradient(dy, weight, a, b, ctx.needs_input_grad[0])
        da, db = ctx.products.adapter_gradients(dy, dlow, kept_input(ctx, x), low, a)
        return dx, None, None, da, db, None, None
