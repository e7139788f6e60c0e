"""The table of fast paths. A new one needs a name in `kernels/dispatch.py`, a case that runs it, and a line here."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import torch

from anygauge.devices.device import Compute
from anygauge.devices.out_of_memory import expandable_segments
from anygauge.kernels import dispatch
from anygauge.kernels.attention import flash
from anygauge.kernels.cases import attention, dense, experts, products, recurrent
from anygauge.kernels.cases.case import Case
from anygauge.kernels.dispatch import Fast, Tiles
from anygauge.kernels.linear import matmul
from anygauge.training.trials import conditions, step_cases
from anygauge.training.trials.tile_choices import FOR_EXPERTS, FOR_LONG_STEPS, FOR_SHORT_STEPS, with_tensor_cores

Condition = Callable[[Compute], str | None]


@dataclass(frozen=True)
class FastPath:
    """Its reference is the same case with every fast path off."""

    name: Fast
    case: type[Case]
    lacks: Condition  # why it can't run here
    needs: tuple[Fast, ...] = ()  # it runs only together with these
    second_to: Fast | None = None  # a better path, which leaves this one only the cases that it can't take
    slower: Condition | None = None  # why a new run should not take it, although it works
    rivals: tuple[Fast, ...] | None = None  # a new run takes it only if it beats these, or else the plain path
    tiles: Callable[[Compute], tuple[Tiles, ...]] | None = None  # each is tried, and a new run takes the fastest
    whole_step: bool = False  # it is tried, like its reference, on all the paths accepted before it
    setup: Callable[[torch.device], AbstractContextManager[object]] | None = None  # for a switch inside PyTorch


# fmt: off
TABLE = {path.name: path for path in (
    FastPath(Fast.EXPANDABLE_SEGMENTS, step_cases.AllocationCase, conditions.expandable_segments,
             setup=expandable_segments),
    FastPath(Fast.RMS_NORM, dense.RmsNormCase, conditions.triton),
    FastPath(Fast.ROPE, dense.RopeCase, conditions.triton),
    FastPath(Fast.QKV_ROPE, dense.QkvRopeCase, conditions.triton),
    FastPath(Fast.SWIGLU, dense.ActivationCase, conditions.triton),
    FastPath(Fast.CROSS_ENTROPY, dense.CrossEntropyCase, conditions.triton),
    FastPath(Fast.FLASH, attention.PackedAttentionCase, conditions.flash_attention),
    FastPath(Fast.LATER_FLASH, attention.PackedAttentionCase, conditions.later_flash, needs=(Fast.FLASH,),
             rivals=(Fast.FLASH,), setup=flash.using_later_version),
    FastPath(Fast.EFFICIENT, attention.PackedAttentionCase, conditions.efficient_attention, second_to=Fast.FLASH),
    FastPath(Fast.CUDNN, attention.BatchedAttentionCase, conditions.cudnn_attention,
             rivals=(Fast.FLASH, Fast.LATER_FLASH, Fast.EFFICIENT)),
    FastPath(Fast.RING_FLASH, attention.RingAttentionCase, conditions.flash_attention),
    FastPath(Fast.SOFTCAP_ATTENTION, attention.SoftcapAttentionCase, conditions.triton_tensor_cores),
    FastPath(Fast.SPARSE_ATTENTION, attention.SparseAttentionCase, conditions.triton_products),
    FastPath(Fast.INDEXER, attention.IndexerCase, conditions.triton_products),
    FastPath(Fast.INDEXER_LOSS, attention.IndexerLossCase, conditions.triton_products, needs=(Fast.SPARSE_ATTENTION,)),
    FastPath(Fast.GROUPED_MM, experts.GroupedProductCase, conditions.grouped_mm),
    FastPath(Fast.TRITON_GROUPED_MM, experts.GroupedProductCase, conditions.triton, second_to=Fast.GROUPED_MM,
             tiles=with_tensor_cores(FOR_EXPERTS)),
    FastPath(Fast.BLOCKED_MM, experts.GroupedProductCase, conditions.blocked_mm, second_to=Fast.TRITON_GROUPED_MM,
             rivals=()),
    FastPath(Fast.PERMUTATION, experts.PermutationCase, conditions.triton),
    FastPath(Fast.CONVOLUTION, recurrent.ConvolvedCase, conditions.triton),  # type: ignore[type-abstract]
    FastPath(Fast.SCAN, recurrent.ScanCase, conditions.triton_products),
    FastPath(Fast.DELTA_RULE, recurrent.DeltaNetCase, conditions.triton_products),
    FastPath(Fast.GATED_NORM, recurrent.GatedNormCase, conditions.triton),
    FastPath(Fast.FP8_CAST, products.Fp8CastCase, conditions.triton_fp8),
    FastPath(Fast.FP8_MAXIMA, dense.MaximaCase, conditions.triton_fp8, needs=(Fast.RMS_NORM, Fast.SWIGLU)),
    FastPath(Fast.FP8_MATMUL, products.Fp8ProductCase, conditions.fp8_matmul),
    FastPath(Fast.NF4, products.Nf4Case, conditions.bitsandbytes),
    FastPath(Fast.MXFP4, products.Mxfp4Case, conditions.triton),
    FastPath(Fast.LORA, products.LoraCase, conditions.triton_tensor_cores, rivals=()),
    FastPath(Fast.LORA_MM, products.LongLoraProductCase, conditions.triton_tensor_cores, rivals=(Fast.LORA,),
             tiles=with_tensor_cores(FOR_LONG_STEPS)),
    FastPath(Fast.SHORT_LORA_MM, products.ShortLoraProductCase, conditions.triton_tensor_cores, rivals=(Fast.LORA,),
             tiles=with_tensor_cores(FOR_SHORT_STEPS)),
    FastPath(Fast.GROUPED_LORA_MM, experts.GroupedLoraCase, conditions.triton_tensor_cores,
             rivals=(Fast.GROUPED_MM, Fast.TRITON_GROUPED_MM), tiles=with_tensor_cores(FOR_EXPERTS)),
    FastPath(Fast.FP32_GRADIENTS, products.ProductCase, conditions.fp32_gradients),
    FastPath(Fast.ONEDNN, products.ProductCase, conditions.onednn, slower=conditions.onednn_is_slower,
             setup=matmul.with_small_caches),
    FastPath(Fast.FUSED_ADAMW, step_cases.AdamWCase, conditions.fused_adamw),
    FastPath(Fast.CUDA_GRAPHS, step_cases.ReplayCase, conditions.cuda_graphs, needs=(Fast.FUSED_ADAMW,),
             whole_step=True),
    FastPath(Fast.CPU_LANES, step_cases.LanesCase, conditions.cpu_lanes, whole_step=True),
)}
# fmt: on


@contextmanager
def switched_on(paths: Collection[Fast], device: torch.device) -> Iterator[set[Fast]]:
    """As `dispatch.only`, and with the switches inside PyTorch."""
    with dispatch.only(paths, device) as taken, ExitStack() as stack:
        for setup in filter(None, (TABLE[name].setup for name in paths)):
            stack.enter_context(setup(device))
        yield taken
