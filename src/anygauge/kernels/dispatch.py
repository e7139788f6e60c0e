"""Which fast paths are switched on. None is until it has passed its trial: see `training/trials`.

The switches belong to the process, since autograd and the CPU's lanes run a job's operations on threads of their own.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import torch


class Fast(StrEnum):
    """`doctor` prints these names, and run.json stores them."""

    RMS_NORM = "triton_rms_norm"
    ROPE = "triton_rope"
    QKV_ROPE = "triton_qkv_rope"
    SWIGLU = "triton_swiglu"  # and every other activation
    CROSS_ENTROPY = "triton_cross_entropy"
    FLASH = "flash_attention"
    LATER_FLASH = "flash_attention_3_or_4"
    RING_FLASH = "ring_flash_attention"
    CUDNN = "cudnn_attention"
    EFFICIENT = "efficient_attention"
    SOFTCAP_ATTENTION = "triton_softcap_attention"
    SPARSE_ATTENTION = "triton_sparse_attention"
    INDEXER = "triton_indexer"
    INDEXER_LOSS = "triton_indexer_loss"
    GROUPED_MM = "grouped_mm"
    TRITON_GROUPED_MM = "triton_grouped_mm"
    BLOCKED_MM = "blocked_grouped_mm"
    PERMUTATION = "triton_permutation"
    CONVOLUTION = "triton_convolution"
    SCAN = "triton_scan"
    DELTA_RULE = "triton_delta_rule"
    GATED_NORM = "triton_gated_norm"
    FP8_CAST = "triton_fp8_cast"
    FP8_MAXIMA = "triton_fp8_maxima"
    FP8_MATMUL = "fp8_matmul"
    NF4 = "bitsandbytes_nf4"
    MXFP4 = "triton_mxfp4"
    LORA = "triton_lora"
    LORA_MM = "triton_lora_mm"
    SHORT_LORA_MM = "triton_short_lora_mm"
    GROUPED_LORA_MM = "triton_grouped_lora_mm"
    FP32_GRADIENTS = "fp32_gradients"
    ONEDNN = "onednn_matmul"
    FUSED_ADAMW = "fused_adamw"
    EXPANDABLE_SEGMENTS = "expandable_segments"
    CUDA_GRAPHS = "cuda_graphs"
    CPU_LANES = "cpu_lanes"


class Tiles(NamedTuple):
    """How a kernel cuts a matrix product."""

    rows: int
    columns: int
    step: int  # along the summed dimension
    stages: int  # of those steps that are loaded ahead, at most

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.step}"


# Fast paths, each with the tiles that were the fastest in its trial, if it has a choice of them.
Paths = dict[Fast, Tiles | None]


@dataclass(frozen=True)
class _Switches:
    device_type: str = "cpu"
    on: Paths = field(default_factory=dict)
    taken: set[Fast] = field(default_factory=set)


_switches = _Switches()


def allows(path: Fast, device: torch.device) -> bool:
    return path in _switches.on and device.type == _switches.device_type


def takes(path: Fast, device: torch.device) -> bool:
    """`allows`, for a caller that then runs the path. So a trial can tell whether it has really tried anything."""
    if allowed := allows(path, device):
        _switches.taken.add(path)
    return allowed


def tiles_of(path: Fast) -> Tiles | None:
    return _switches.on.get(path)


@contextmanager
def only(paths: Paths | Iterable[Fast], device: torch.device) -> Iterator[set[Fast]]:
    """Inside, tensors on this kind of device take these paths and no others. Yields those that have been taken."""
    global _switches
    on = dict(paths) if isinstance(paths, Mapping) else dict.fromkeys(paths)
    before, _switches = _switches, _Switches(device.type, on)
    try:
        yield _switches.taken
    finally:
        _switches = before
