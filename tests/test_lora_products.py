"""An adapted projection on each path against a naive fp64 formula, forward and backward."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import thorough
from test_grouped_linear import poisoned  # noqa: F401
from test_kernels import compare, dtype, interpreted, product_device  # noqa: F401

from anygauge.kernels.dispatch import Fast
from anygauge.kernels.linear.lora_products import LoraLayout
from anygauge.kernels.linear.method import PLAIN, LinearMethod
from anygauge.kernels.linear.projection import lora_linear

DEVICES = [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]


class AddsAfter(LinearMethod):
    adds_inside = False


def check(patch, layout, tokens, inputs, device, kind, dropout=0.0, method=PLAIN, frozen=(1, 2)):
    mask = torch.rand(tokens, inputs, generator=torch.Generator().manual_seed(0)) >= dropout
    patch.setattr(torch, "native_dropout", lambda x, p, _: (x * mask.to(x) / (1 - p), mask.to(x.device)))
    widths = [stop - start for start, stop in layout.columns]

    def naive(x, weight, bias, a, b):
        y = F.linear(x, weight, bias)
        for (start, stop), one_a, one_b in zip(layout.columns, a.split(layout.rank), b.split(widths), strict=True):
            update = layout.scale * (x * mask / (1 - dropout)) @ one_a.T @ one_b.T
            y = y + F.pad(update, (start, layout.outputs - stop))
        return y

    shapes = [(tokens, inputs), (layout.outputs, inputs), (layout.outputs,)]
    shapes += [(layout.rank * len(widths), inputs), (sum(widths), layout.rank)]
    compare(lambda *tensors: lora_linear(*tensors, layout, dropout, None, method), naive, shapes, device, kind, frozen)


@pytest.mark.parametrize("columns", [((0, 16), (16, 24), (24, 32)), ((0, 16), (24, 32))])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("method", [PLAIN, AddsAfter()], ids=["before", "after"])
def test_separate_products(product_device, dtype, columns, dropout, method, monkeypatch):  # noqa: F811
    check(monkeypatch, LoraLayout(columns, 3, 0.5, 32), 20, 12, product_device, dtype, dropout, method)


@pytest.mark.parametrize("seed", [*range(6), *map(thorough, range(6, 24))])
@pytest.mark.parametrize("device", DEVICES)
def test_fused_products_of_random_layouts(device, seed, monkeypatch, switch_on, poisoned):  # noqa: F811
    """Adapters end inside tiles, and leave some outputs out."""
    rng, taken = np.random.default_rng(seed), switch_on([Fast.LORA], device)
    edges = [0, *np.cumsum(rng.choice([1, 5, 64, 70, 130], rng.integers(1, 5))).tolist()]
    maps = list(itertools.pairwise(edges))
    adapted = sorted(rng.choice(len(maps), rng.integers(1, len(maps) + 1), replace=False))
    layout = LoraLayout(tuple(maps[each] for each in adapted), int(rng.choice([1, 3, 16, 32])), 0.25, edges[-1])
    sizes = int(rng.choice([1, 64, 65, 150])), int(rng.choice([7, 128, 200]))
    dropout, method = 0.25 * (seed % 3 == 1), AddsAfter() if seed % 4 > 1 else PLAIN
    frozen = (0, 1, 2) if seed % 5 == 4 else (1, 2)
    check(monkeypatch, layout, *sizes, device, (torch.float32, torch.float16)[seed % 2], dropout, method, frozen)
    assert taken == {Fast.LORA}


@pytest.mark.parametrize("device", DEVICES)
def test_no_tokens_give_gradients_of_zero(device, switch_on, poisoned):  # noqa: F811
    switch_on([Fast.LORA], device)
    x, a, b = (torch.ones(shape, device=device, requires_grad=True) for shape in ((0, 8), (4, 8), (6, 2)))
    layout = LoraLayout(((0, 3), (3, 6)), 2, 1.0, 6)
    lora_linear(x, torch.ones(6, 8, device=device), None, a, b, layout).sum().backward()
    assert a.grad.eq(0).all() and b.grad.eq(0).all()


def test_more_ranks_than_a_tile_holds_take_separate_products(monkeypatch, switch_on):
    taken = switch_on([Fast.LORA])
    check(monkeypatch, LoraLayout(((0, 4), (4, 8), (8, 12)), 64, 0.5, 12), 5, 6, "cpu", torch.float32)
    assert not taken
