"""Whether a path is worth a trial here. Each function returns what stands in the way, or None."""

import functools
import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from anygauge.devices.device import FP8_CAPABILITY, Compute, kind_of, nvidia_capability
from anygauge.devices.out_of_memory import ALLOCATOR_VARIABLES
from anygauge.kernels.attention import flash
from anygauge.kernels.linear.matmul import cpu_library

_AMPERE = (8, 0)


def triton(compute: Compute) -> str | None:
    return _not_for(compute, kind_of(compute.device).triton) or triton_problem()


@functools.cache
def triton_problem() -> str | None:
    """Triton builds its launchers with a C compiler and Python's headers, which slim container images lack."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, such as gcc"
    return None if Path(sysconfig.get_path("include"), "Python.h").exists() else "Triton needs Python's headers"


def triton_products(compute: Compute) -> str | None:
    """Before Ampere, Triton's products use no tensor cores, and are slower than PyTorch's."""
    return triton(compute) or _older_than(compute, _AMPERE)


def triton_tensor_cores(compute: Compute) -> str | None:
    """In fp32 the products would use no tensor cores either."""
    return triton_products(compute) or _needs_16_bits(compute)


def triton_fp8(compute: Compute) -> str | None:
    return triton(compute) or (None if compute.device.type == "cpu" else fp8_matmul(compute))


def fp8_matmul(compute: Compute) -> str | None:
    return _not_for(compute, nvidia_capability(compute.device) is not None) or _older_than(compute, FP8_CAPABILITY)


def flash_attention(compute: Compute) -> str | None:
    if problem := _not_for(compute, kind_of(compute.device).flash) or _older_than(compute, _AMPERE):
        return problem
    if compute.device.type == "cuda" and not torch.backends.cuda.is_flash_attention_available():
        return "this build of torch lacks it"
    return _needs_16_bits(compute)


def later_flash(compute: Compute) -> str | None:
    installed = flash.later_version(compute.device)
    return flash_attention(compute) or (None if installed else "none is installed for this card")


def cudnn_attention(compute: Compute) -> str | None:
    nvidia = nvidia_capability(compute.device) is not None
    return _not_for(compute, nvidia) or _older_than(compute, _AMPERE) or _needs_16_bits(compute)


def efficient_attention(compute: Compute) -> str | None:
    """ROCm's takes neither a window nor several examples."""
    return _not_for(compute, nvidia_capability(compute.device) is not None)


def grouped_mm(compute: Compute) -> str | None:
    """On any other card or type, PyTorch reads the sizes back and loops over the experts."""
    major, _ = nvidia_capability(compute.device) or (0, 0)
    if compute.device.type == "cpu" or (major in (9, 10) and compute.precision == "bf16"):
        return None
    return "PyTorch has a kernel only for bf16 on Hopper and on data-centre Blackwell"


def blocked_mm(compute: Compute) -> str | None:
    if problem := _not_for(compute, nvidia_capability(compute.device) is not None):
        return problem
    return _needs_16_bits(compute) if _older_than(compute, _AMPERE) else "Triton can use this card's tensor cores"


def fp32_gradients(compute: Compute) -> str | None:
    return _not_for(compute, nvidia_capability(compute.device) is not None) or _needs_16_bits(compute)


def bitsandbytes(compute: Compute) -> str | None:
    return None if importlib.util.find_spec("bitsandbytes") else "bitsandbytes is not installed"


def onednn(compute: Compute) -> str | None:
    if problem := _not_for(compute, compute.device.type == "cpu"):
        return problem
    if compute.precision != "fp32":
        return f"PyTorch itself takes oneDNN for {compute.precision}"
    backends = torch.backends
    has_both = backends.mkldnn.is_available() and backends.mkldnn.enabled and backends.mkl.is_available()
    return None if has_both else "this build of torch has only one matrix library"


def onednn_is_slower(compute: Compute) -> str | None:
    return None if cpu_library() == "oneDNN" else "MKL is as fast on this CPU"


def fused_adamw(compute: Compute) -> str | None:
    return _not_for(compute, kind_of(compute.device).fused_adamw)


def expandable_segments(compute: Compute) -> str | None:
    own_settings = next((f"{name} is set" for name in ALLOCATOR_VARIABLES if os.environ.get(name)), None)
    nvidia = nvidia_capability(compute.device) is not None
    return _not_for(compute, nvidia) or own_settings or (None if sys.platform == "linux" else "it needs Linux")


def cuda_graphs(compute: Compute) -> str | None:
    return _not_for(compute, kind_of(compute.device).graphs)


def cpu_lanes(compute: Compute) -> str | None:
    if problem := _not_for(compute, compute.device.type == "cpu"):
        return problem
    if torch.get_num_threads() % 2:
        return "it needs an even number of threads"
    return None if compute.precision == "fp32" else "it needs fp32"


def _not_for(compute: Compute, offered: bool) -> str | None:
    return None if offered else f"not offered on {kind_of(compute.device).label} devices"


def _older_than(compute: Compute, least: tuple[int, int]) -> str | None:
    too_old = (nvidia_capability(compute.device) or least) < least
    return f"it needs compute capability {least[0]}.{least[1]}" if too_old else None


def _needs_16_bits(compute: Compute) -> str | None:
    return "it needs bf16 or fp16" if compute.precision == "fp32" else None
