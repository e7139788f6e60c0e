"""Collectives on plain tensors, along the first dimension, and a way to make one the backward pass of another."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anygauge.parallel.mesh import Group

Collective = Callable[[Tensor, Group], Tensor]

# torch 2.13 renamed these, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def identity(x: Tensor, group: Group) -> Tensor:
    return x.view_as(x)


def all_reduce(x: Tensor, group: Group) -> Tensor:
    if group.size > 1:
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, group=group.handle)
    return x


def all_gather(x: Tensor, group: Group) -> Tensor:
    whole = x.new_empty((group.size * x.shape[0], *x.shape[1:]))
    _all_gather(whole, x.contiguous(), group=group.handle)
    return whole


def reduce_scatter(x: Tensor, group: Group) -> Tensor:
    part = x.new_empty((x.shape[0] // group.size, *x.shape[1:]))
    _reduce_scatter(part, x.contiguous(), group=group.handle)
    return part


def all_to_all(x: Tensor, group: Group) -> Tensor:
    received = x.new_empty(x.shape)
    dist.all_to_all_single(received, x.contiguous(), group=group.handle)
    return received


@contextmanager
def as_one(tensors: list[Tensor], device: torch.device | None = None) -> Iterator[Tensor]:
    """The tensors end to end, so that one collective serves them all. What it leaves there is copied back."""
    flat = torch.cat([each.flatten() for each in tensors]).to(device)
    yield flat
    for each, values in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
        each.copy_(values.view_as(each))


def paired(x: Tensor, group: Group, forward: Collective, backward: Collective) -> Tensor:
    return x if group.size == 1 else _Paired.apply(x, group, forward, backward)


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, forward: Collective, backward: Collective) -> Tensor:
        ctx.group, ctx.collective = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.collective(dy, ctx.group), None, None, None
