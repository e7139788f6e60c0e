"""Each kernel's paths against a naive fp64 formula, forward and backward."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, assert_near

from anygauge.kernels import attention, dispatch, head_loss, matmul
from anygauge.kernels.linear import LoraLayout, linear, lora_linear
from anygauge.kernels.rms_norm import rms_norm
from anygauge.kernels.rope import rotate
from anygauge.kernels.swiglu import swiglu

TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
interpreted = [needs_triton, pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these kernels")]


@pytest.fixture(
    params=["cpu", pytest.param("interpreter", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request, monkeypatch):
    if request.param == "interpreter":
        monkeypatch.setattr(dispatch, "use_triton", lambda device: True)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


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


def test_swiglu(device, dtype):
    compare(swiglu, lambda x: x[:, :1100] * torch.sigmoid(x[:, :1100]) * x[:, 1100:], [(5, 2200)], device, dtype)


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


def test_head_loss_without_gradients(device):
    x, weight, targets = torch.randn(6, 8), torch.randn(50, 8), torch.arange(6)
    with torch.no_grad():
        loss = head_loss.head_loss(x.to(device), weight.to(device), targets.to(device))
    assert_near(loss, F.cross_entropy(x.double() @ weight.double().T, targets, reduction="sum"), 1e-5)


@pytest.fixture(params=["MKL", "oneDNN", pytest.param("cuda", marks=pytest.mark.gpu)])
def product_device(request, monkeypatch):
    if request.param == "oneDNN" and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(matmul, "cpu_library", lambda: request.param)
    monkeypatch.setattr(matmul, "_MIN_ONEDNN_WORK", 0)
    return torch.device("cuda" if request.param == "cuda" else "cpu")


def test_linear(product_device, dtype):
    compare(linear, F.linear, [(20, 16), (24, 16), (24,)], product_device, dtype)


@pytest.mark.parametrize("columns", [((0, 16), (16, 24), (24, 32)), ((0, 16), (24, 32))])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_lora_linear(product_device, dtype, columns, dropout, monkeypatch):
    mask = torch.rand(20, 12, generator=torch.Generator().manual_seed(0)) >= dropout
    monkeypatch.setattr(torch, "native_dropout", lambda x, p, _: (x * mask.to(x) / (1 - p), mask.to(x.device)))
    widths = [stop - start for start, stop in columns]

    def naive(x, weight, bias, a, b):
        y = F.linear(x, weight, bias)
        for (start, stop), one_a, one_b in zip(columns, a.split(3), b.split(widths), strict=True):
            y = y + F.pad(0.5 * (x * mask / (1 - dropout)) @ one_a.T @ one_b.T, (start, 32 - stop))
        return y

    shapes = [(20, 12), (32, 12), (32,), (3 * len(columns), 12), (sum(widths), 3)]
    layout = LoraLayout(columns, 3, 0.5)
    compare(lambda *tensors: lora_linear(*tensors, layout, dropout), naive, shapes, product_device, dtype, (1, 2))


def test_the_matrix_library_is_timed_once_per_machine(tmp_path, monkeypatch):
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        pytest.skip("this build has one library")
    monkeypatch.setenv("ANYGAUGE_CACHE", str(tmp_path))
    first = matmul.cpu_library.__wrapped__()
    monkeypatch.setattr(matmul, "_time_libraries", lambda: "another")
    assert first in ("MKL", "oneDNN") and matmul.cpu_library.__wrapped__() == first


def naive_attention(q, k, v, lengths, behind):
    example = torch.repeat_interleave(torch.tensor(lengths))
    age = torch.arange(len(q))[:, None] - torch.arange(len(q))
    visible = (example[:, None] == example) & (age >= 0) & (age <= behind)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


@pytest.fixture
def flash_stand_in(monkeypatch):
    """Puts FlashAttention's documented behaviour under PyTorch's real varlen_attn, to check how we call that."""

    def attend(q, k, v, offsets, longest, causal, options):
        lengths, left = offsets.diff().tolist(), options["window_size_left"]
        assert (
            offsets.dtype == torch.int32 and longest == max(lengths) and (causal or options["window_size_right"] == 0)
        )
        return naive_attention(q.double(), k.double(), v.double(), lengths, len(q) if left < 0 else left).to(q.dtype)

    def forward(q, k, v, offsets, _, longest, __, ___, causal, *rest, **options):
        unused = [torch.zeros(1) for _ in range(3)]
        return attend(q, k, v, offsets, longest, causal, options), torch.zeros(q.shape[1], len(q)), *unused

    def backward(dy, q, k, v, out, lse, offsets, _, longest, __, ___, causal, *rest, **options):
        with (
            torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
            torch.enable_grad(),
        ):
            inputs = [x.detach().requires_grad_() for x in (q, k, v)]
            return torch.autograd.grad(attend(*inputs, offsets, longest, causal, options), inputs, dy)

    importlib.import_module("torch.nn.attention.varlen")  # while the real operators are still in place
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", forward)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_backward", backward)
    monkeypatch.setattr(attention, "has_flash", lambda *_: True)


@pytest.mark.parametrize("path", ["cpu", "flash call", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("window", [None, 1, 6, 30])
def test_packed_attention(path, dtype, window, monkeypatch, request):
    monkeypatch.setattr(attention, "_QUERY_BLOCK", 8)
    if path == "flash call":
        request.getfixturevalue("flash_stand_in")
    device = torch.device("cuda" if path == "cuda" else "cpu")
    lengths, offsets = (5, 1, 21, 6), torch.tensor([0, 5, 6, 27, 33], dtype=torch.int32, device=device)
    compare(
        lambda q, k, v: attention.packed_attention(q, k, v, offsets, lengths, window),
        lambda q, k, v: naive_attention(q, k, v, lengths, (window or 33) - 1),
        [(33, 4, 16), (33, 2, 16), (33, 2, 16)],
        device,
        dtype,
        frozen=(0, 1) if window == 1 else (),  # one visible key leaves them no gradient
    )


@needs_triton
def test_every_triton_kernel_compiles_for_hopper(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tests" / "compile_for_hopper.py"]
    done = subprocess.run(
        command, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    sources = (ROOT / "src/anygauge/kernels/triton").glob("*.py")
    assert len(set(done.stdout.split())) == sum(source.read_text().count("@triton.jit") for source in sources)
