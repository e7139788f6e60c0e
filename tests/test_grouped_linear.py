"""Each path of the experts' products against fp64, and how often each makes the host wait."""

import numpy as np
import pytest
import support
import torch
from support import assert_near, thorough
from test_kernels import TOLERANCE, compare, interpreted

from anygauge.kernels.dispatch import Fast
from anygauge.kernels.linear.grouped_linear import grouped_linear

PATHS = {"plain": set(), "pytorch": {Fast.GROUPED_MM}, "triton": {Fast.TRITON_GROUPED_MM}, "blocks": {Fast.BLOCKED_MM}}
ON_CPU = ["plain", "pytorch", "blocks", pytest.param("triton", marks=interpreted)]
CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def ends_of(sizes, device):
    return torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)


def check(sizes, inputs, outputs, device, dtype, frozen=()):
    def naive(x, weight):
        return torch.cat([rows @ matrix.T for rows, matrix in zip(x[:, 1:].split(sizes), weight, strict=True)])

    shapes = [(sum(sizes), inputs + 1), (len(sizes), outputs, inputs)]
    ends = ends_of(sizes, device)
    compare(lambda x, weight: grouped_linear(x[:, 1:], weight, ends), naive, shapes, device, dtype, frozen)


@pytest.fixture
def poisoned(monkeypatch):
    """What no path writes is then NaN, and not a lucky zero."""
    real = torch.Tensor.new_empty

    def new_empty(*arguments, **settings):
        made = real(*arguments, **settings)
        return made.fill_(torch.nan) if made.is_floating_point() else made

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("inputs", "outputs"), [(130, 136), (1, 3)])
@pytest.mark.parametrize("path", ON_CPU)
def test_several_tiles_of_every_kind_and_empty_groups(path, inputs, outputs, dtype, switch_on, poisoned):
    taken = switch_on(PATHS[path])
    check([0, 129, 1, 0], inputs, outputs, CPU, dtype)
    assert taken == PATHS[path]


@pytest.mark.parametrize("seed", [0, 1, *map(thorough, range(2, 8))])
@pytest.mark.parametrize("path", ON_CPU)
def test_random_sizes_of_groups(path, seed, switch_on, poisoned):
    switch_on(PATHS[path])
    rng = np.random.default_rng(seed)
    sizes = rng.choice([0, 0, 0, 1, 2, 17, 63, 64, 65, 127, 128, 129], rng.integers(0, 19)).tolist()
    sizes.insert(rng.integers(len(sizes) + 1), int(rng.integers(1, 300)))
    check(sizes, *rng.integers(1, 24, 2).tolist(), CPU, (torch.float32, torch.float16)[seed % 2])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_large_experts_on_a_cpu_take_onednn_and_not_pytorchs_loop(switch_on, monkeypatch, poisoned):
    taken = switch_on([Fast.ONEDNN, Fast.GROUPED_MM])
    monkeypatch.setattr("anygauge.kernels.linear.matmul.MIN_ONEDNN_WORK", 20 * 24 * 32)
    check([0, 129, 1, 0, 30], 24, 32, CPU, torch.float32)
    assert taken == {Fast.ONEDNN}


@pytest.mark.parametrize("frozen", [(0,), (1,)])
@pytest.mark.parametrize("path", ON_CPU)
def test_a_frozen_side(path, frozen, switch_on):
    switch_on(PATHS[path])
    check([3, 0, 5], 6, 4, CPU, torch.float32, frozen)


@pytest.mark.parametrize("path", ON_CPU)
def test_fp32_weights_under_fp16_rows(path, switch_on):
    switch_on(PATHS[path])
    ends = ends_of([4, 0, 5], CPU)
    compare(
        lambda x, weight: grouped_linear(x, weight.float(), ends),
        lambda x, weight: torch.cat((x[:4] @ weight[0].T, x[4:] @ weight[2].T)),
        [(9, 6), (3, 5, 6)],
        CPU,
        torch.float16,
    )


def test_no_rows_take_no_path_and_give_a_zero_gradient(switch_on):
    taken = switch_on([Fast.GROUPED_MM, Fast.TRITON_GROUPED_MM])
    x, weight = torch.ones(0, 4, requires_grad=True), torch.ones(2, 3, 4, requires_grad=True)
    grouped_linear(x, weight, ends_of([0, 0], CPU)).sum().backward()
    assert not taken and x.grad.shape == (0, 4) and torch.equal(weight.grad, torch.zeros(2, 3, 4))


@pytest.mark.parametrize(
    ("capability", "dtype", "width", "in_blocks"),
    [
        ((7, 5), torch.float16, 16, False),
        ((7, 5), torch.float16, 1024, True),
        ((7, 5), torch.float32, 1024, False),
        ((8, 6), torch.float16, 1024, False),
    ],
)
@interpreted[0]
@interpreted[1]
def test_a_t4_takes_blocks_where_that_gains_its_tensor_cores(
    capability, dtype, width, in_blocks, switch_on, monkeypatch
):
    monkeypatch.setattr("anygauge.kernels.linear.grouped_linear.nvidia_capability", lambda device: capability)
    taken = switch_on(PATHS["triton"] | PATHS["blocks"])
    check([2], 264, width, CPU, dtype, frozen=(0,))
    assert taken == PATHS["blocks" if in_blocks else "triton"]


@pytest.mark.parametrize("sizes", [[96, 0, 0, 0], [0, 0, 0, 97], [24] * 4, [25, 25, 25, 21], [1, 49, 0, 46]], ids=str)
def test_blocks_cover_any_load_in_several_batches(sizes, switch_on, poisoned, monkeypatch):
    monkeypatch.setattr("anygauge.kernels.linear.blocked_products._MOST_VALUES", 600)
    taken = switch_on(PATHS["blocks"])
    check(sizes, 6, 4, CPU, torch.float32)
    assert taken


def test_pytorchs_product_is_preferred(switch_on):
    taken = switch_on([Fast.GROUPED_MM, Fast.TRITON_GROUPED_MM])
    check([3, 5], 6, 4, CPU, torch.float32)
    assert taken == {Fast.GROUPED_MM}


@pytest.mark.parametrize(
    ("path", "expected"), [("plain", 1), ("blocks", 0), pytest.param("triton", 0, marks=interpreted)]
)
def test_a_layer_with_adapters_reads_its_sizes_at_most_once(path, expected, model_folder, switch_on, monkeypatch):
    switch_on(PATHS[path])
    model = support.load_ours(model_folder("qwen3-moe"), {"rank": 2, "targets": ["gate_proj", "up_proj", "down_proj"]})
    experts, reads = model.blocks[0].sublayers[1].experts, []
    rows, counts = torch.randn(9, experts.gate_up.inputs, requires_grad=True), torch.tensor([4, 0, 0, 5, 0, 0, 0, 0])
    for name in ("tolist", "item", "__int__", "__index__", "__bool__"):
        real = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, real=real: reads.append(x) or real(x))
    experts.multiply(rows, torch.ones(9), counts).sum().backward()
    assert len(reads) == expected and experts.gate_up.lora_b.grad.any() and experts.down.lora_b.grad.any()


# The experts' load is uneven, and their tiles outnumber a card's processors.
LOAD = [0, 1, 3000, 127, 128, 129, 0, *range(10, 570, 10), 0]


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "outputs"), [(1024, 768), (1000, 6), (6, 1000)])
@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
@pytest.mark.parametrize("path", list(PATHS))
def test_real_widths_on_a_gpu(path, dtype, inputs, outputs, switch_on, poisoned):
    taken = switch_on(PATHS[path], CUDA)
    check(LOAD, inputs, outputs, CUDA, dtype)
    waits = path == "triton" and inputs == 1024 and dtype.itemsize == 2 and torch.cuda.get_device_capability() < (8, 0)
    assert taken == (set() if waits else PATHS[path])


@pytest.mark.gpu
def test_triton_repeats_itself_and_never_waits_for_the_gpu(switch_on):
    taken, ends = switch_on(PATHS["triton"], CUDA), ends_of(LOAD, CUDA)
    shapes = ((sum(LOAD), 1024), (len(LOAD), 256, 1024))
    given = [torch.randn(shape, device=CUDA, dtype=torch.float16, requires_grad=True) for shape in shapes]

    def results():
        y = grouped_linear(*given, ends)
        return y, *torch.autograd.grad(y, given, y.detach() / 32)

    first = results()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = results()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert taken and all(map(torch.equal, first, second))


@pytest.mark.gpu
def test_rows_past_32_bit_offsets_equal_the_first_ones(switch_on):
    taken, rows = switch_on(PATHS["triton"], CUDA), 2**31 // 4096 + 16
    x = torch.randn(1, 4096, device=CUDA).half().repeat(rows, 1).requires_grad_()
    weight = (torch.randn(1, 16, 4096, device=CUDA) / 64).repeat(3, 1, 1).requires_grad_()
    y = grouped_linear(x, weight, ends_of([8, rows - 16, 8], CUDA))
    y.backward(y.detach())
    assert taken and y[0].any()
    for result in (y, x.grad, weight.grad):
        assert_near(result[-1], result[0], TOLERANCE[torch.float16])
