"""The large matrix products, on whichever library is fastest here.

PyTorch's x86 builds carry both MKL and oneDNN and use MKL for fp32. Which is faster depends on the CPU.
"""

import contextlib
import functools
import hashlib
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from anygauge.job.environment import environment
from anygauge.job.places import cache_folder, write_atomically
from anygauge.kernels import dispatch
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.spans import spans

# Below this many multiplications, oneDNN's set-up for a new shape costs more than it can gain.
MIN_ONEDNN_WORK = 2**24
_SLAB_ROWS = 1024  # of a weight's gradient. oneDNN copies that part of `dy`, and can't add in place


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x [tokens, in] times weight [out, in], transposed."""
    return _onednn_product(x, weight) if _use_onednn(x, weight) else x @ weight.T


def add_product(base: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`base + product(x, weight)`, added inside the product. May overwrite `base`."""
    if _use_onednn(x, weight):
        return torch.ops.mkldnn._linear_pointwise.binary(x, base, _gapless(weight), None, "add")
    return base.addmm_(x, weight.T)


def weight_gradient(dy: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """dy [tokens, out] transposed, times x [tokens, in]. The result has x's type, or the weight's `dtype`."""
    if _sums_in_fp32(x, dtype):
        return torch.mm(dy.T, x, out_dtype=dtype)
    if not _use_onednn(dy.T, x.T):
        return dy.T @ x
    gradient = x.new_empty((dy.shape[1], x.shape[1]))
    for rows, slab in _onednn_gradient(dy, x):
        gradient[rows] = slab
    return gradient


def add_weight_gradient(total: Tensor, dy: Tensor, x: Tensor) -> None:
    """`total` is in fp32."""
    if _sums_in_fp32(x, total.dtype):
        torch.addmm(total, dy.T, x, out_dtype=total.dtype, out=total)
    elif _use_onednn(dy.T, x.T):
        for rows, slab in _onednn_gradient(dy, x):
            total[rows].add_(slab)
    elif x.dtype == total.dtype:
        total.addmm_(dy.T, x)
    else:
        total.add_(dy.T @ x)


def prefers_onednn(x: Tensor, work: int) -> bool:
    """For a product of this many multiplications."""
    return work >= MIN_ONEDNN_WORK and x.dtype == torch.float32 and dispatch.allows(Fast.ONEDNN, x.device)


def with_small_caches(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """oneDNN and PyTorch's layer over it each keep the last 1,024 shapes, and read these sizes at their first use.

    Every micro-batch has new shapes. Their entries lie between its activations, and keep the heap from being reused.
    Two lanes of a dense model need 16 at a time.
    """
    return environment({"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "24", "LRU_CACHE_CAPACITY": "1"})


@functools.cache
def cpu_library() -> str:
    """Measured once per machine and stored, so that timing noise can't change a resumed run's rounding."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()):
        return "BLAS"
    machine = f"{torch.cpu.get_capabilities().get('cpu_name')} {torch.__version__} {torch.get_num_threads()}"
    record = cache_folder() / f"matmul-{hashlib.sha256(machine.encode()).hexdigest()[:16]}"
    with contextlib.suppress(OSError):
        return record.read_text(encoding="utf-8")
    with with_small_caches(torch.device("cpu")):
        library = _time_libraries()
    with contextlib.suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(record, library)
    return library


def _time_libraries() -> str:
    x, weight = torch.ones(512, 1024), torch.ones(1024, 1024)
    best = {"MKL": float("inf"), "oneDNN": float("inf")}
    for _ in range(8):
        for name, multiply in (("MKL", torch.nn.functional.linear), ("oneDNN", _onednn_product)):
            start = time.perf_counter()
            multiply(x, weight)
            multiply(x, weight.T)  # the backward pass's layout
            best[name] = min(best[name], time.perf_counter() - start)
    return "oneDNN" if best["oneDNN"] < 0.9 * best["MKL"] else "MKL"


def _sums_in_fp32(x: Tensor, dtype: torch.dtype) -> bool:
    """The tensor cores sum 16-bit products in fp32 anyway. To store that sum saves a cast and a rounding."""
    return x.element_size() == 2 and dtype == torch.float32 and dispatch.takes(Fast.FP32_GRADIENTS, x.device)


def _use_onednn(x: Tensor, weight: Tensor) -> bool:
    return len(x) >= 16 and prefers_onednn(x, len(x) * weight.numel()) and dispatch.takes(Fast.ONEDNN, x.device)


def _onednn_product(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, _gapless(weight), None, "none", [], "")


def _onednn_gradient(dy: Tensor, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """A weight's gradient, a slab of rows at a time."""
    inputs = _gapless(x.T)  # once for all slabs
    for rows in spans(dy.shape[1], _SLAB_ROWS):
        yield rows, _onednn_product(dy.T[rows], inputs)


def _gapless(weight: Tensor) -> Tensor:
    """For some columns of a wider matrix, oneDNN falls back to code that is hundreds of times slower."""
    return weight if weight.T.is_contiguous() else weight.contiguous()
