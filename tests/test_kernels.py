"""Each kernel's paths against a naive fp64 formula, forward and backward."""

import importlib.util
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from pretending import install_fp32_products
from support import PeakBytes, assert_near

from anygauge.kernels import head_loss
from anygauge.kernels.activations import Activation
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.linear import matmul
from anygauge.kernels.linear.projection import linear
from anygauge.kernels.rms_norm import rms_norm
from anygauge.kernels.rope import rotate

TRITON = [path for path in Fast if path.startswith("triton_") and path != Fast.FP8_MAXIMA]  # which changes others
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
interpreted = [needs_triton, pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these kernels")]


@pytest.fixture(
    params=["cpu", pytest.param("interpreter", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request, monkeypatch, switch_on):
    device = torch.device("cuda" if request.param == "cuda" else "cpu")
    if request.param == "interpreter":  # which has no limits to try a kernel against
        monkeypatch.setattr("anygauge.kernels.triton.launching.first_that_launches", lambda tilings, _: tilings[0])
    if request.param != "cpu":
        switch_on(TRITON, device)
    return device


@pytest.fixture(params=list(TOLERANCE), ids=str)
def dtype(request):
    return request.param


def compare(ours, naive, shapes, device, dtype, frozen=()):
    torch.manual_seed(0)
    values = [torch.randn(shape).to(dtype) for shape in shapes]
    fast = [value.to(device, copy=True).requires_grad_(i not in frozen) for i, value in enumerate(values)]
    exact = [value.double().requires_grad_(i not in frozen) for i, value in enumerate(values)]
    result, expected = ours(*fast), naive(*exact)
    assert_near(result, expected, TOLERANCE[dtype])
    gradient = torch.randn(expected.shape).to(dtype)
    result.backward(gradient.to(result))
    expected.backward(gradient.double())
    for index, (mine, theirs) in enumerate(zip(fast, exact, strict=True)):
        if index not in frozen:
            assert_near(mine.grad, theirs.grad, TOLERANCE[dtype], f"gradient {index}")


@pytest.mark.parametrize("shape", [(37, 48), (70, 1100), (9, 3, 16)])
@pytest.mark.parametrize("frozen", [(), (1,)])
def test_rms_norm(device, dtype, shape, frozen):
    def naive(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight

    compare(lambda x, weight: rms_norm(x, weight, 0.1), naive, [shape, shape[-1:]], device, dtype, frozen)


def gelu(x):
    return x * (1 + torch.erf(x / math.sqrt(2))) / 2


def gelu_tanh(x):
    return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def gated(function):
    return lambda x: function(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1]


def clamped_swiglu(x):
    gate, up = x[:, ::2].clamp(max=1), x[:, 1::2].clamp(-1, 1)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


ACTIVATIONS = {
    "swiglu": (Activation(), gated(lambda x: x * torch.sigmoid(x))),
    "geglu": (Activation("gelu"), gated(gelu)),
    "geglu-tanh": (Activation("gelu_pytorch_tanh"), gated(gelu_tanh)),
    "gelu": (Activation("gelu", gated=False), gelu),
    "gelu-tanh": (Activation("gelu_pytorch_tanh", gated=False), gelu_tanh),
    "relu2": (Activation("relu2", gated=False), lambda x: x.clamp(min=0) ** 2),
    "gated-relu2": (Activation("relu2"), gated(lambda x: x.clamp(min=0) ** 2)),
    "gpt-oss": (Activation(interleaved=True, alpha=1.702, up_offset=1.0, limit=1.0), clamped_swiglu),
}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(device, dtype, name, weighted):
    """In bf16, some values lie right on the limit."""
    activation, naive = ACTIVATIONS[name]
    compare(
        lambda x, *factors: activation(x, *(each.float() for each in factors)),
        lambda x, factors=None: naive(x) if factors is None else naive(x) * factors[:, None],
        [(3, 1100 * (1 + activation.gated)), *[(3,)] * weighted],
        device,
        dtype,
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_keeps_only_its_input_and_holds_what_it_says(name, weighted):
    activation, result_bytes = ACTIVATIONS[name][0], 4 * 16 * 512
    with PeakBytes() as counted:
        x = torch.randn(16, 512 * (1 + activation.gated), requires_grad=True)
        total = (2 * activation(x, torch.ones(16, requires_grad=True) if weighted else None)).sum()
        kept = sum(counted.live.values())
        total.backward()
    assert round(kept / result_bytes) == activation.kept() == 1 + activation.gated
    assert round((counted.peak - kept) / result_bytes) == activation.passing(False, weighted)


def test_rope_of_a_slice_of_the_heads(device, dtype):
    angles = torch.rand(7, 6, generator=torch.Generator().manual_seed(0)) * 6

    def naive(x):
        turned = torch.complex(x[:, 1:20, :6], x[:, 1:20, 6:]) * torch.exp(1j * angles.double())[:, None]
        return torch.cat([turned.real, turned.imag], -1)

    cos, sin = angles.cos().to(device), angles.sin().to(device)
    compare(lambda x: rotate(x[:, 1:20], cos, sin), naive, [(7, 23, 12)], device, dtype)


@pytest.mark.parametrize("frozen", [(), (1,)])
def test_head_loss_over_several_chunks(device, dtype, frozen, monkeypatch):
    monkeypatch.setattr(head_loss, "chunk_tokens", lambda vocabulary, device: 4)
    targets = torch.tensor([0, 8999, 8192, 8191, 5, 5, 77, 4000, 1, 2])
    compare(
        lambda x, weight: head_loss.head_loss(x / 4, weight, targets.to(device), 8.0),
        lambda x, weight: F.cross_entropy(x / 4 @ weight.T, targets, reduction="sum"),
        [(10, 16), (9000, 16)],
        device,
        dtype,
        frozen,
    )


@pytest.mark.parametrize("softcap", [1.5, 30.0])
def test_head_loss_with_a_soft_cap(device, dtype, softcap):
    targets = torch.tensor([0, 8999, 8192, -1, 5])

    def naive(x, weight):
        return F.cross_entropy(softcap * (x @ weight.T / softcap).tanh(), targets, ignore_index=-1, reduction="sum")

    def ours(x, weight):
        return head_loss.head_loss(x, weight, targets.to(device), 8.0, softcap=softcap)

    compare(ours, naive, [(5, 4), (9000, 4)], device, dtype)


def test_a_soft_cap_takes_no_second_chunk_of_logits():
    logits, targets, factors = torch.randn(64, 5000), torch.zeros(64, dtype=torch.int64), torch.ones(64)
    with PeakBytes() as counted:
        head_loss.cross_entropy(logits, targets, factors, None, 30.0)
    assert counted.peak < 0.1 * logits.nbytes


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_head_loss_over_a_shared_vocabulary(device, softcap):
    x, weight, targets = torch.randn(6, 8), torch.randn(51, 8), torch.tensor([0, 24, 25, 50, 7, 30])
    whole = x.double().requires_grad_(), weight.double().requires_grad_()
    logits = whole[0] @ whole[1].T
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    (expected := F.cross_entropy(logits, targets, reduction="sum")).backward()
    x, weight = x.to(device).requires_grad_(), weight.to(device).requires_grad_()
    for mine, other in itertools.permutations((slice(0, 25), slice(25, 51))):
        theirs = [logits[:, other].logsumexp(1), (logits * F.one_hot(targets, 51))[:, other].sum(1)]
        theirs = torch.stack(theirs).detach().float().to(device)[None]
        shared = head_loss.SharedVocabulary(26, lambda own, theirs=theirs: torch.cat((own, theirs)))
        loss = head_loss.head_loss(x, weight[mine], targets.to(device) - mine.start, 1.0, shared, softcap=softcap)
        assert_near(loss, expected, 1e-5)
        loss.backward()
    assert_near({"x": x.grad, "weight": weight.grad}, {"x": whole[0].grad, "weight": whole[1].grad}, 1e-5)


def test_head_loss_without_gradients(device):
    x, weight, targets = torch.randn(6, 8), torch.randn(50, 8), torch.arange(6)
    with torch.no_grad():
        loss = head_loss.head_loss(x.to(device), weight.to(device), targets.to(device))
    assert_near(loss, F.cross_entropy(x.double() @ weight.double().T, targets, reduction="sum"), 1e-5)


@pytest.fixture(params=["MKL", "oneDNN", pytest.param("cuda", marks=pytest.mark.gpu)])
def product_device(request, monkeypatch, switch_on):
    if request.param == "oneDNN" and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    switch_on([Fast.ONEDNN] * (request.param == "oneDNN"))
    monkeypatch.setattr(matmul, "MIN_ONEDNN_WORK", 0)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


def test_linear(product_device, dtype):
    compare(linear, F.linear, [(20, 16), (24, 16), (24,)], product_device, dtype)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_gets_no_weight_with_gaps(monkeypatch, switch_on):
    switch_on([Fast.ONEDNN])
    monkeypatch.setattr(matmul, "MIN_ONEDNN_WORK", 0)
    real, given = torch.ops.mkldnn._linear_pointwise, []
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda *each: given.append(each[1]) or real(*each))
    dy, x = torch.randn(20, 24), torch.randn(20, 32)[:, :16]
    assert_near(matmul.weight_gradient(dy, x, torch.float32), dy.double().T @ x.double(), 1e-6)
    assert [weight.is_contiguous() or weight.T.is_contiguous() for weight in given] == [True]


def test_a_weights_gradient_in_several_slabs(product_device, monkeypatch):
    monkeypatch.setattr(matmul, "_SLAB_ROWS", 17)
    compare(linear, F.linear, [(20, 16), (40, 16), (40,)], product_device, torch.float32)
    dy, x, total = (torch.randn(shape, device=product_device) for shape in ((20, 40), (20, 16), (40, 16)))
    expected = total.double() + dy.double().T @ x.double()
    matmul.add_weight_gradient(total, dy, x)
    assert_near(total, expected, 1e-6)


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_of_fp32_weights_are_never_rounded_to_16_bits(on, monkeypatch, switch_on):
    if on == "cpu":
        install_fp32_products(monkeypatch)
    switch_on([Fast.FP32_GRADIENTS], on)
    torch.manual_seed(0)
    x, dy = torch.randn(40, 16, device=on).half(), torch.randn(40, 24, device=on).half()
    weight, exact = torch.randn(24, 16, device=on, requires_grad=True), dy.double().T @ x.double()
    linear(x, weight, None).backward(dy)
    assert_near(weight.grad, exact, 1e-6)
    matmul.add_weight_gradient(weight.grad, dy, x)
    assert_near(weight.grad, 2 * exact, 1e-6)


def test_the_matrix_library_is_timed_once_per_machine(tmp_path, monkeypatch):
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        pytest.skip("this build has one library")
    monkeypatch.setenv("ANYGAUGE_CACHE", str(tmp_path))
    first = matmul.cpu_library.__wrapped__()
    monkeypatch.setattr(matmul, "_time_libraries", lambda: "another")
    assert first in ("MKL", "oneDNN") and matmul.cpu_library.__wrapped__() == first
