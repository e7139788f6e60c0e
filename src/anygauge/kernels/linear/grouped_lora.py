"""A stack of frozen experts, each with adapters of its own."""

import torch
from torch import Tensor

from anygauge.kernels.linear.grouped_linear import RowGroups, grouped_linear
from anygauge.kernels.linear.lora_matmul import lora_matmul
from anygauge.kernels.linear.lora_products import LoraLayout
from anygauge.kernels.linear.method import PLAIN, LinearMethod
from anygauge.kernels.linear.projection import LoraInside, Rebuild


def grouped_lora_linear(
    x: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    groups: RowGroups,
    layout: LoraLayout,
    dropout: float = 0.0,
    rebuild: Rebuild | None = None,
    method: LinearMethod = PLAIN,
) -> Tensor:
    """A is [adapters x groups x rank, in], and B [adapters x groups x their outputs, rank]."""
    if inside := lora_matmul(x, layout, dropout, method, groups.ends):
        return LoraInside.apply(x, weight, None, a, b, rebuild, inside)
    y = grouped_linear(x, weight, groups, rebuild, method)
    if dropout:
        x, rebuild = torch.nn.functional.dropout(x, dropout), None
    a, b = (each.unflatten(0, (len(layout.columns), len(groups), -1)) for each in (a, b))
    lows = grouped_linear(x, a.transpose(0, 1).flatten(1, 2), groups, rebuild) * layout.scale
    updates = (grouped_linear(low, own_b, groups) for low, own_b in zip(lows.split(layout.rank, 1), b, strict=True))
    bases = y.split([part.stop - part.start for part in layout.parts], 1)
    parts = [base + next(updates) if part.adapted else base for base, part in zip(bases, layout.parts, strict=True)]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]
