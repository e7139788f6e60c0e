"""An adapted projection on each path against a naive fp64 formula, forward and backward."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import thorough
from test_grouped_linear import poisoned  # noqa: F401
from test_kernels import compare, dtype, interpreted, product_device  # noqa: F401

from anygauge.kernels.dispatch import Fast, Tiles
from anygauge.kernels.linear import lora_matmul
from anygauge.kernels.linear.cuts import MatrixCut
from anygauge.kernels.linear.grouped_linear import RowGroups
from anygauge.kernels.linear.grouped_lora import grouped_lora_linear
from anygauge.kernels.linear.lora_products import LoraLayout
from anygauge.kernels.linear.method import PLAIN, LinearMethod
from anygauge.kernels.linear.nf4 import Nf4
from anygauge.kernels.linear.projection import Rebuild, lora_linear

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


def random_layout(rng, widths):
    maps = list(itertools.pairwise([0, *np.cumsum(widths).tolist()]))
    adapted = sorted(rng.choice(len(maps), rng.integers(1, len(maps) + 1), replace=False))
    return LoraLayout(tuple(maps[each] for each in adapted), int(rng.choice([1, 3, 16, 32])), 0.25, maps[-1][1])


def random_tiles(rng):
    return Tiles(16, *map(int, rng.choice([16, 32, 64], 2)), 2)


@pytest.mark.parametrize("seed", [*range(6), *map(thorough, range(6, 18))])
@pytest.mark.parametrize("device", DEVICES)
def test_lora_inside_the_large_product(device, seed, monkeypatch, switch_on, poisoned):  # noqa: F811
    """Parts end inside tiles and steps, some have no adapter, and the last band of rows is low."""
    rng = np.random.default_rng(seed)
    layout, tokens = random_layout(rng, rng.choice([8, 32, 40], 1 + seed % 4)), (150, 1, 16, 33)[seed // 2 % 4]
    monkeypatch.setattr(lora_matmul, "MOST_SHORT_TOKENS", 16)
    taken = switch_on(dict.fromkeys([Fast.LORA_MM, Fast.SHORT_LORA_MM], random_tiles(rng)), device)
    kind, frozen = (torch.float32, torch.float16)[seed % 2], (0, 1, 2) if seed % 5 == 4 else (1, 2)
    check(monkeypatch, layout, tokens, int(rng.choice([8, 72])), device, kind, frozen=frozen)
    assert taken == {Fast.LORA_MM if tokens > 16 else Fast.SHORT_LORA_MM}


@pytest.mark.parametrize(
    ("layout", "inputs", "dropout"),
    [
        (LoraLayout(((0, 12),), 4, 1.0, 16), 8, 0.0),
        (LoraLayout(((0, 16),), 4, 1.0, 16), 12, 0.0),
        (LoraLayout(((8, 16), (24, 32)), 4, 1.0, 40), 8, 0.0),
        (LoraLayout(((0, 16),), 64, 1.0, 16), 8, 0.0),
        (LoraLayout(((0, 16),), 4, 1.0, 16), 8, 0.25),
    ],
    ids=["odd part", "odd input", "five parts", "high rank", "dropout"],
)
def test_what_lora_inside_cannot_take_goes_the_usual_way(monkeypatch, switch_on, layout, inputs, dropout):
    taken = switch_on([Fast.SHORT_LORA_MM])
    check(monkeypatch, layout, 5, inputs, "cpu", torch.float32, dropout)
    assert not taken


def naive_experts(x, weight, a, b, counts, layout):
    a, b = (each.unflatten(0, (len(layout.columns), len(counts), -1)) for each in (a, b))
    results = []
    for expert, rows in enumerate(x.split(counts)):
        matrix = weight[expert]
        for adapter, (start, stop) in enumerate(layout.columns):
            update = layout.scale * b[adapter, expert] @ a[adapter, expert]
            matrix = matrix + F.pad(update, (0, 0, start, layout.outputs - stop))
        results.append(rows @ matrix.T)
    return torch.cat(results)


@pytest.mark.parametrize("seed", [*range(4), *map(thorough, range(4, 12))])
@pytest.mark.parametrize("paths", [[], [Fast.GROUPED_LORA_MM]], ids=["plain", "inside"])
@pytest.mark.parametrize("device", DEVICES)
def test_experts_with_adapters(device, paths, seed, switch_on, poisoned):  # noqa: F811
    """The adapters are in fp32, as the optimizer holds them, and an expert without rows gets gradients of zero."""
    rng, kind = np.random.default_rng(seed), (torch.float32, torch.float16)[seed % 2]
    layout, inputs = random_layout(rng, [rng.choice([8, 40])] * (2 - (seed % 3 == 2))), int(rng.choice([8, 40]))
    counts = rng.permutation([0, 1, 16, 35, 0, 70][: 3 + seed % 4]).tolist()
    groups = RowGroups(torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32))
    taken = switch_on(dict.fromkeys(paths, random_tiles(rng)), device)

    def ours(x, weight, a, b):
        rebuild = Rebuild(torch.neg, -x.detach()) if seed > 1 else None
        return grouped_lora_linear(x, weight, a.float(), b.float(), groups, layout, 0.0, rebuild)

    shapes = [(sum(counts), inputs), (len(counts), layout.outputs, inputs), (len(counts) * layout.ranks, inputs)]
    shapes.append((len(counts) * layout.blocks[-1][2].stop, layout.rank))
    compare(ours, lambda *given: naive_experts(*given, counts, layout), shapes, device, kind, frozen=(1,))
    assert taken == set(paths)


@pytest.mark.parametrize("device", DEVICES)
def test_lora_inside_the_product_with_experts_in_4_bits(device, switch_on):
    counts, layout, method = [5, 0, 20], LoraLayout(((0, 8), (8, 16)), 4, 0.5, 16), Nf4([MatrixCut.whole(48, 64)])
    packed = method.pack([torch.randn(3 * 16, 64)])
    wide = method.matrix(packed, torch.float32).double().view(3, 16, 64)
    groups = RowGroups(torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32))
    taken = switch_on([Fast.GROUPED_LORA_MM], device)
    compare(
        lambda x, a, b: grouped_lora_linear(x, packed.to(device), a, b, groups, layout, method=method),
        lambda x, a, b: naive_experts(x, wide, a, b, counts, layout),
        [(25, 64), (24, 64), (48, 4)],
        device,
        torch.float32,
    )
    assert taken == {Fast.GROUPED_LORA_MM}
