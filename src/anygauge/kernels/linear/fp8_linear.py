"""A projection whose weight trains, with all three products in FP8. Each tensor is cast once for both of its uses."""

from typing import Any

import torch
from torch import Tensor

from anygauge.kernels import dispatch
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.linear.fp8 import GRADIENTS, VALUES, Fp8, Scaled, cast, multiply
from anygauge.kernels.linear.projection import Postponed, Rebuild, add_gradient


def fp8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, rebuild: Rebuild | None, postponed: Postponed | None, method: Fp8
) -> Tensor:
    return _Fp8Linear.apply(x, weight, bias, rebuild, None if postponed is None else (postponed, weight), method)


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rebuild: Rebuild | None,
        later: tuple[Postponed, Tensor] | None,
        method: Fp8,
    ) -> Tensor:
        ctx.later, ctx.method, ctx.rebuild = later, method, rebuild and rebuild.function
        forms = cast(x, VALUES, transposed=rebuild is None)
        ctx.save_for_backward(weight, *(forms[1] if rebuild is None else [rebuild.source]))
        y = multiply(forms[0], method.operand(weight, transposed=False), x.dtype)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *kept), dtype = ctx.saved_tensors, dy.dtype
        by_token, by_output = cast(dy, GRADIENTS, transposed=True)
        dx = multiply(by_token, ctx.method.operand(weight, True), dtype) if ctx.needs_input_grad[0] else None
        x = Scaled(*kept) if ctx.rebuild is None else cast(ctx.rebuild(*kept), VALUES, False, True)[0]
        # The tensor cores can store their sums in the weight's own type, which saves a cast and a rounding.
        dweight, summed = None, weight.dtype if dispatch.allows(Fast.FP8_MATMUL, dy.device) else dtype
        if ctx.later is None:
            dweight = multiply(by_output, x, summed)
        else:
            postponed, parameter = ctx.later
            postponed.append(lambda: add_gradient(parameter, multiply(by_output, x, summed)))
        return dx, dweight, dy.sum(0) if ctx.needs_input_grad[2] else None, None, None, None
