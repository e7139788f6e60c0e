"""Offers a GPU's fast paths on the CPU, through Triton's interpreter and the stand-ins, and breaks them on purpose."""

import pkgutil
from dataclasses import replace
from functools import partial
from unittest import mock

import attention_stand_ins
import cuda_stand_in
import pytest
import torch
from torch.nn import attention as registry

from anygauge.kernels.attention import dense, flash
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.maxima import left_with
from anygauge.training.trials import judge
from anygauge.training.trials.table import TABLE

SLIGHTLY = 1.002
FLASH_OPERATORS = ("_flash_attention_forward", "_flash_attention_backward")


def offer(patch, *paths, tokens=40):
    """Each is tried as if this CPU had it, and is not timed. `patch` is a MonkeyPatch."""
    patch.setattr(judge, "_CPU_TOKENS", tokens)  # the interpreter is slow
    paths = {*paths, *(needed for path in paths for needed in TABLE[path].needs)}
    for path in paths:
        patch.setitem(
            TABLE, path, replace(TABLE[path], lacks=lambda compute: None, slower=None, rivals=None, tiles=None)
        )
    if any(path.startswith("triton_") for path in paths):  # the interpreter has no limits to try a kernel against
        patch.setattr("anygauge.kernels.triton.launching.first_that_launches", lambda tilings, _: tilings[0])
    if Fast.LORA_MM in paths and Fast.SHORT_LORA_MM not in paths:
        patch.setattr("anygauge.kernels.linear.lora_matmul.MOST_SHORT_TOKENS", 0)
    if paths & {Fast.FLASH, Fast.RING_FLASH}:
        attention_stand_ins.install_flash(patch.setattr, fp32=True)
    if Fast.EFFICIENT in paths:
        attention_stand_ins.install_efficient(patch.setattr)
    if Fast.LATER_FLASH in paths:
        patch.setattr(flash, "later_version", lambda device: "FA3")
        patch.setitem(registry._registry._FLASH_ATTENTION_IMPLS, "FA3", mock.Mock)
    if Fast.CUDNN in paths:
        batched = dense._batched
        patch.setattr(dense, "_BATCHED_MULTIPLE", 8)
        patch.setattr(dense, "_cudnn_takes", lambda *_: True)
        patch.setattr(dense, "_batched", lambda *given: batched(*given[:-1], registry.SDPBackend.MATH))
    if Fast.FP32_GRADIENTS in paths:
        install_fp32_products(patch)
    if Fast.EXPANDABLE_SEGMENTS in paths:
        patch.setattr(torch._C, "_accelerator_setAllocatorSettings", lambda settings: None)
        patch.setattr(torch.cpu, "empty_cache", lambda: None, raising=False)
    if Fast.CUDA_GRAPHS in paths:
        for name in FLASH_OPERATORS:
            patch.setattr(torch.ops.aten, name, cuda_stand_in.as_one_kernel(getattr(torch.ops.aten, name)))
        return cuda_stand_in.install(patch)
    return None


def install_fp32_products(patch):
    """Only CUDA has `out_dtype`. The operators on the meta device check each call."""

    def stand_in(real):
        def product(*given, out_dtype=None, **options):
            if out_dtype is None:
                return real(*given, **options)
            on_meta = {name: each.to("meta") for name, each in options.items()}
            assert real(*(each.to("meta") for each in given), out_dtype=out_dtype, **on_meta).dtype == out_dtype
            assert given[-1].dtype == given[-2].dtype != out_dtype
            return real(*(each.to(out_dtype) for each in given), **options)

        return product

    for name in ("mm", "addmm"):
        patch.setattr(torch, name, stand_in(getattr(torch, name)))


def first(result, given):
    while not isinstance(result, torch.Tensor):
        result = result[0]
    return result


def argument(index):
    return lambda result, given: first(given[index], given)


def only_if(condition, pick=first):
    return lambda result, given: pick(result, given) if condition(given) else None


_TRITON, _ATEN = "anygauge.kernels.triton.", "torch.ops.aten:"


def _both(module, forward=first, backward=first):
    return (f"{_TRITON}{module}:forward", forward), (f"{_TRITON}{module}:backward", backward)


def _flash(condition=lambda given: True):
    return [(_ATEN + name, only_if(condition)) for name in FLASH_OPERATORS]


def _by_argument(name, is_backward):
    return (name, only_if(lambda given: not is_backward(given))), (name, only_if(is_backward))


def _maxima(result, given):
    return left_with(result[0])


def _outcome(result, given):
    """In a replayed step, its loss and norm."""
    calls = given[0].calls
    start = max(index for index, (operation, *_) in enumerate(calls) if operation is torch.ops.aten.stack.default)
    made = (each for *_, results in calls[start:] for each in results if each is not None)
    return next(each for each in made if each.dtype == torch.float32)


# For each path: where its result is made and, if it has one, its gradient; and how to find that tensor.
PLACES = {
    Fast.EXPANDABLE_SEGMENTS: [("torch.cpu:empty_cache", None)],
    Fast.RMS_NORM: _both("rms_norm"),
    Fast.ROPE: _by_argument(_TRITON + "rope:turn", lambda given: given[3] < 0),
    Fast.QKV_ROPE: _both("heads", argument(1)),
    Fast.SWIGLU: _both("activations"),
    Fast.CROSS_ENTROPY: [
        (_TRITON + "cross_entropy:statistics", first),
        (_TRITON + "cross_entropy:write_gradient", argument(0)),
    ],
    Fast.FLASH: _flash(),
    Fast.LATER_FLASH: _flash(lambda given: flash.is_replaced()),
    Fast.EFFICIENT: [(f"{_ATEN}_efficient_attention_{side}", first) for side in ("forward", "backward")],
    Fast.CUDNN: [
        ("anygauge.kernels.attention.dense:_batched", first),
        ("anygauge.kernels.attention.dense:_batched", "hook"),
    ],
    Fast.RING_FLASH: _flash(),
    Fast.SOFTCAP_ATTENTION: _both("softcap_attention"),
    Fast.SPARSE_ATTENTION: _both("sparse_attention"),
    Fast.INDEXER: [(_TRITON + "indexer:ranks_of", first)],
    Fast.INDEXER_LOSS: [(_TRITON + "indexer:head_sums", first), (_TRITON + "indexer:backward", first)],
    Fast.GROUPED_MM: _by_argument(
        "anygauge.kernels.linear.grouped_linear:grouped_mm", lambda given: given[1].ndim == 2
    ),
    Fast.TRITON_GROUPED_MM: [(f"{_TRITON}grouped_linear:{name}", first) for name in ("product", "weight_gradient")],
    Fast.BLOCKED_MM: [
        (f"anygauge.kernels.linear.blocked_products:{name}", first) for name in ("product", "weight_gradient")
    ],
    Fast.PERMUTATION: [
        (_TRITON + "permutation:spread", first),
        (_TRITON + "permutation:collect", only_if(lambda given: torch._C._current_graph_task_id() >= 0)),
    ],
    Fast.CONVOLUTION: _both("convolution", backward=argument(5)),
    Fast.SCAN: _both("state_space", argument(4), argument(6)),
    Fast.DELTA_RULE: _both("delta_rule", argument(3), argument(4)),
    Fast.GATED_NORM: _both("gated_norm"),
    Fast.FP8_CAST: _by_argument(_TRITON + "fp8:cast", lambda given: given[1] == torch.float8_e5m2),
    Fast.FP8_MAXIMA: [(_TRITON + each, _maxima) for each in ("rms_norm:forward", "activations:backward")],
    Fast.FP8_MATMUL: _by_argument("torch:_scaled_mm", lambda given: given[0].dtype == torch.float8_e5m2),
    Fast.NF4: [("bitsandbytes.functional:dequantize_4bit", first)],
    Fast.MXFP4: [(_TRITON + "mxfp4:widen", first)],
    Fast.LORA: _both("lora", backward=lambda result, given: result[2]),
    Fast.LORA_MM: _both("lora_matmul"),
    Fast.SHORT_LORA_MM: _both("lora_matmul"),
    Fast.GROUPED_LORA_MM: _both("lora_matmul", backward=lambda result, given: result[1]),
    Fast.FP32_GRADIENTS: [("torch:addmm", None), ("torch:addmm", first)],
    Fast.ONEDNN: _by_argument(
        "anygauge.kernels.linear.matmul:_onednn_product", lambda given: not given[1].is_contiguous()
    ),
    Fast.FUSED_ADAMW: [("torch:_fused_adamw_", lambda result, given: max(given[0], key=torch.numel))],
    Fast.CUDA_GRAPHS: [("cuda_stand_in:Graph.replay", _outcome)],
    Fast.CPU_LANES: [
        ("anygauge.training.engine:run_in_lanes", first),
        ("anygauge.training.lanes:add_gradient", "grad"),
    ],
}


def faults_of(path):
    wrong = ["wrong"] * bool(PLACES[path][0][1]) + ["wrong gradient"] * (len(PLACES[path]) > 1)
    return ["raises", *wrong]


def break_path(patch, path, fault):
    """Returns the list that will note each call which was spoiled."""
    place, pick = PLACES[path][fault == "wrong gradient"]
    owner, _, name = place.replace(":", ".").rpartition(".")
    owner, spoiled = pkgutil.resolve_name(owner), []
    real = getattr(owner, name)

    def broken(*given, **options):
        result = real(*given, **options)
        if pick == "hook":
            result.register_hook(partial(torch.mul, SLIGHTLY))
            target = result.new_zeros(())
        else:
            target = given[0].grad if pick == "grad" else pick(result, given) if pick else True
        if target is None:
            return result
        spoiled.append(path)
        if fault == "raises":
            raise RuntimeError("the kernel was not built for this card")
        if target.is_floating_point():
            target.data.mul_(SLIGHTLY)
        else:  # the indexer's ranks: one query prefers its worst key
            target[-1].neg_()
        return result

    patch.setattr(owner, name, broken)
    return spoiled


@pytest.fixture
def own_verdicts(tmp_path, monkeypatch):
    """What a test finds of a pretended or broken path must not reach another test."""
    monkeypatch.setattr("anygauge.training.trials.verdicts.cache_folder", lambda: tmp_path / "verdicts")
    return tmp_path / "verdicts"
