"""Calls each Triton kernel's launcher, compiling for an absent card in place of the launch, and prints what it needs.

    python tests/compile_kernels.py bfloat16 [--card a100] [--only sparse] [--small]

The shapes are those of real models. Every launcher is called at several lengths, and only the first may compile.
A kernel that the card has no room for is refused as its driver would refuse it, so smaller tiles are tried.
"""

import argparse
import contextlib
import io
import re
import tempfile
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from anygauge.kernels import dispatch, head_loss
from anygauge.kernels.activations import SWIGLU, Activation
from anygauge.kernels.attention import indexer
from anygauge.kernels.attention.dense import packed_attention
from anygauge.kernels.attention.key_blocks import Reach
from anygauge.kernels.attention.options import AttentionOptions
from anygauge.kernels.attention.sparse import sparse_attention
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.heads import normed_rotated_heads, rotated_heads
from anygauge.kernels.linear import fp8, lora_matmul, mxfp4
from anygauge.kernels.linear.grouped_linear import RowGroups, grouped_linear
from anygauge.kernels.linear.grouped_lora import grouped_lora_linear
from anygauge.kernels.linear.lora_products import LoraLayout, Saved, thin_products
from anygauge.kernels.linear.projection import lora_linear
from anygauge.kernels.operands import Heads, Index
from anygauge.kernels.permutation import Permutation
from anygauge.kernels.recurrent import delta_net, gated_norm, scan
from anygauge.kernels.rms_norm import stream_norm
from anygauge.kernels.triton import rms_norm, rope
from anygauge.training.trials import tile_choices

LENGTHS = (5, 1, 16, 18, 48)  # Triton tells 1 and multiples of 16 from other numbers, and addresses likewise
WITH_PRODUCTS = {
    Fast.SCAN,
    Fast.DELTA_RULE,
    Fast.SPARSE_ATTENTION,
    Fast.INDEXER,
    Fast.INDEXER_LOSS,
    Fast.SOFTCAP_ATTENTION,
    Fast.LORA,
    Fast.LORA_MM,
    Fast.SHORT_LORA_MM,
    Fast.GROUPED_LORA_MM,
}


class Card(NamedTuple):
    """Also stands in for Triton's driver."""

    arch: int | str
    shared_kib: int  # the most that one program can have
    not_offered: frozenset[Fast] = frozenset()

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32) if isinstance(self.arch, int) else GPUTarget("hip", self.arch, 64)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


NO_FP8 = frozenset({Fast.FP8_CAST})
CARDS = {
    "t4": Card(75, 64, NO_FP8 | WITH_PRODUCTS),
    "a100": Card(80, 163, NO_FP8),
    "a10": Card(86, 99, NO_FP8),
    "rtx3090": Card(86, 99, NO_FP8),
    "l4": Card(89, 99),
    "rtx4090": Card(89, 99),
    "h100": Card(90, 227),
    "b200": Card(100, 227),
    "rtx5090": Card(120, 99),
    "mi300x": Card("gfx942", 64, NO_FP8),
}


def blank(*shape):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def dense_layers(tokens):
    for width, trains in ((4096, False), (128, True)):
        x, weight = blank(tokens, width), torch.ones(width, dtype=torch.float32 if trains else dtype)
        rms_norm.backward(x, x, weight, rms_norm.forward(x, weight, 1e-6)[1], trains)
    rope.turn(blank(tokens, 16, 192), torch.zeros(tokens, 32), torch.zeros(tokens, 32), 1, 128, interleaved=True)
    rope.turn(blank(tokens, 96, 128)[:, :32], torch.zeros(tokens, 64), torch.zeros(tokens, 64), -1)
    x, turns, scales = blank(tokens, 4096), torch.zeros(2, tokens, 64), torch.ones(2, 128, requires_grad=True)
    torch.autograd.backward(stream_norm(x, x, x[0].detach(), 1e-6, dtype), (x, x))
    rotated_heads(blank(tokens, 96, 128), *turns, Heads(32, 32, False))[0].sum().backward()
    normed_rotated_heads(blank(tokens, 32, 128), *turns, Heads(16, 8, False, 1e-6), *scales)[0].sum().backward()
    normed_rotated_heads(blank(tokens, 32, 128), *turns[..., :32], Heads(16, 8, False, 1e-6), *scales)[
        0
    ].sum().backward()


def activations_and_loss(tokens):
    gpt_oss = Activation(interleaved=True, alpha=1.702, up_offset=1.0, limit=7.0)
    for activation in (SWIGLU, Activation("gelu_pytorch_tanh"), Activation("gelu", gated=False)):
        activation(blank(tokens, 2 * 11008)).sum().backward()
    for activation in (SWIGLU, gpt_oss, Activation("relu2", gated=False)):
        activation(blank(tokens, 2 * 2880), torch.ones(tokens)).sum().backward()
    head_loss.chunk_tokens = lambda vocabulary, device: 17
    for rows, softcap in ((64000, None), (262144, 30.0)):
        head_loss.head_loss(blank(tokens, 1), blank(rows, 1), torch.zeros(tokens, dtype=torch.int64), softcap=softcap)
    z_loss = head_loss.ZLoss(1e-4, torch.zeros(()))
    head_loss.head_loss(blank(tokens, 1), blank(64000, 1), torch.zeros(tokens, dtype=torch.int64), z_loss=z_loss)


def softcap_attention(tokens):
    """Gemma 2's, at 9B and at 27B."""
    for heads, size in [(4, 32)] if options.small else [(16, 256), (32, 128)]:
        qkv, offsets = (
            blank(tokens, 2 * heads, size).split([heads, heads // 2, heads // 2], 1),
            torch.arange(tokens + 1),
        )
        asked = AttentionOptions(window=17, softcap=50.0)
        packed_attention(*qkv, offsets.int(), (tokens,), asked).sum().backward()


def fp8_casts(tokens):
    fp8.cast(blank(tokens, 11008), fp8.VALUES)
    fp8.cast(blank(tokens, 11008), fp8.GRADIENTS, transposed=True)
    with dispatch.only({*offered, Fast.FP8_MAXIMA}, torch.device("cpu")):
        for trains in (False,) if options.small else (False, True):
            x, weight = blank(tokens, 4096), torch.ones(4096, requires_grad=trains)
            torch.autograd.backward(stream_norm(x, x, weight, 1e-6, dtype), (x, x))
        SWIGLU(blank(tokens, 2 * 11008)).sum().backward()


def experts(tokens):
    by_expert = Permutation.sorting(torch.zeros(tokens, 8))
    by_expert.collect(by_expert.spread(blank(tokens, 7168)))


def mxfp4_weights(tokens):
    mxfp4.dequantise(torch.zeros(16 * tokens, dtype=torch.uint8), torch.zeros(tokens, dtype=torch.uint8), dtype)


def with_each_of_its_tiles(path, choices, work):
    """As its trial does. The card must have room for the first."""
    for tiles in choices[: 1 if options.small else None]:
        lacking = () if tiles == choices[0] else (triton.OutOfResources,)
        with dispatch.only({path: tiles}, torch.device("cpu")), contextlib.suppress(*lacking):
            work().sum().backward()


def expert_products(tokens):
    """With fp32 weights, as in full fine-tuning, and through an adapter of an odd rank."""
    ends = torch.full((8,), tokens, dtype=torch.int32)
    for inputs, outputs in ((2048, 1536), (2048, 6), (6, 768))[: 1 if options.small else None]:
        weight = torch.zeros(8, outputs, inputs, requires_grad=True)
        grouped_linear(blank(tokens, inputs), weight, ends).sum().backward()
    if Fast.LORA in offered and dtype != torch.float32 and not options.small:
        work = partial(grouped_linear, blank(tokens, 2048), torch.zeros(8, 1536, 2048, requires_grad=True), ends)
        with_each_of_its_tiles(Fast.TRITON_GROUPED_MM, tile_choices.FOR_EXPERTS, work)


def adapters_inside(tokens):
    """Llama 3's QKV and a projection of other sizes, which must not compile again; then Qwen3-30B's experts."""
    if dtype == torch.float32:
        return
    lora_matmul.MOST_SHORT_TOKENS = 0
    for columns, inputs in ((((0, 4096), (4096, 5120), (5120, 6144)), 4096), (((0, 8),), 8)):
        layout = LoraLayout(columns, 16, 2.0, columns[-1][1])
        x, weight = blank(tokens, inputs), torch.empty(layout.outputs, inputs, dtype=dtype)
        work = partial(lora_linear, x, weight, None, blank(layout.ranks, inputs), blank(layout.outputs, 16), layout)
        with_each_of_its_tiles(Fast.LORA_MM, (*tile_choices.FOR_LONG_STEPS, *tile_choices.FOR_SHORT_STEPS), work)
    layout, groups = LoraLayout(((0, 768), (768, 1536)), 16, 2.0, 1536), RowGroups(torch.full((8,), tokens).int())
    a, b = torch.zeros(8 * 32, 2048, requires_grad=True), torch.zeros(8 * 1536, 16, requires_grad=True)
    weight = torch.empty(8, 1536, 2048, dtype=dtype)
    work = partial(grouped_lora_linear, blank(tokens, 2048), weight, a, b, groups, layout)
    with_each_of_its_tiles(Fast.GROUPED_LORA_MM, tile_choices.FOR_EXPERTS, work)


def adapters(tokens):
    """Llama 3's QKV, its down projection with dropout and the most ranks, and q and v alone after an FP8 product."""
    for columns, rank, inputs, dropout, adds in (
        (((0, 4096), (4096, 5120), (5120, 6144)), 16, 4096, 0.0, False),
        (((0, 4096),), 128, 14336, 0.1, False),
        (((0, 4096), (5120, 6144)), 6, 4096, 0.0, True),
    )[: 1 if options.small else None]:
        layout = LoraLayout(columns, rank, 2.0, columns[-1][1])
        a, b = blank(len(columns) * rank, inputs), blank(layout.blocks[-1][2].stop, rank)
        x, y = blank(tokens, inputs).detach(), blank(tokens, layout.outputs).detach()
        thin, mask = thin_products(layout, x.device), x.bool() if dropout else None
        low = x.new_zeros(tokens, len(a))
        kept = thin.forward(low, b.detach(), y if adds else None)[1]
        thin.backward(y, Saved(x, low, a.detach(), kept, mask, dropout), True, x if adds else None)


def mamba2(tokens):
    gate, inputs = blank(tokens, 4384).split([2048, 2336], dim=1)
    *weights, scale = (torch.zeros(size, requires_grad=True) for size in ((2304, 4), 2304, 32, 32, 32, 2048))
    y = scan.convolved_scan(inputs, scan.ScanWeights(*weights), torch.arange(tokens), scan.ScanShape(32, 64, 1, 128))
    gated_norm.gated_norm(y, gate, scale, 1, 1e-5).sum().backward()


def gated_delta_net(tokens):
    """Heads of 128 in fp32 take the plain path."""
    size = 32 if options.small or dtype == torch.float32 else 128
    shape = delta_net.DeltaShape(16, heads := options.value_heads, size, size)
    gate, inputs = blank(tokens, heads * size + sum(shape.sections)).split([heads * size, sum(shape.sections)], dim=1)
    sizes = (sum(shape.convolved), 4), heads, heads, heads * size
    *weights, scale = (torch.zeros(each, requires_grad=True) for each in sizes)
    y = delta_net.delta_net(inputs, delta_net.DeltaWeights(*weights), torch.arange(tokens), shape)
    gated_norm.gated_norm(y, gate, scale, heads, 1e-6, gate_last=True).sum().backward()


def sparse(tokens):
    heads, rank, index_heads, index_size = (16, 32, 16, 32) if options.small else (options.heads, 512, 64, 128)
    bounds = np.stack((np.zeros(tokens, np.int64), np.arange(tokens)))
    reach, q, keys = Reach(bounds, torch.tensor(bounds)), blank(tokens, heads, rank + 64), blank(tokens, rank + 64)
    index = Index(blank(tokens, index_heads, index_size), blank(tokens, index_size), torch.ones(tokens, index_heads))
    selected = indexer.select_keys(index, reach, 2048)
    out, log_sums = sparse_attention(q, keys, rank, 0.1, reach, selected)
    out.backward(out)
    indexer.indexer_loss(index, indexer.Teacher(q, keys, 0.1, abs, log_sums), reach, selected, torch.ones(tokens))


def with_inlined(function):
    named = (function.fn.__globals__.get(name) for name in function.fn.__code__.co_names)
    inlined = (each for each in named if isinstance(each, triton.JITFunction))
    return {f"{function.fn.__module__.split('.')[-1]}.{function.fn.__name__}"}.union(*map(with_inlined, inlined))


def refuse_what_cannot_launch(metadata):
    for what, needed, most in (
        ("shared memory", metadata.shared, card.shared_kib * 1024),
        ("tensor memory", getattr(metadata, "tmem_size", None) or 0, 512),
        ("threads", metadata.num_warps * metadata.target.warp_size, 1024),
    ):
        if needed > most:
            raise triton.OutOfResources(needed, most, what)


def registers_and_spills(compiled, report):
    if "ptx" in compiled.asm:
        return [re.search(rf"(\d+) {what}", report)[1] for what in ("registers", "bytes spill stores")]
    return [re.search(rf"; {what}: (\d+)", compiled.asm["amdgcn"])[1] for what in ("TotalNumVgprs", "ScratchSize")]


def compile_only(kernel, *arguments, grid, warmup, run=triton.JITFunction.run, **settings):
    with contextlib.redirect_stdout(io.StringIO()) as log:
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **settings)
    name, metadata = f"{kernel.fn.__module__.split('.')[-1]}.{kernel.fn.__name__}", compiled.metadata
    refuse_what_cannot_launch(metadata)
    if compiled.hash in seen:
        return
    assert tokens == LENGTHS[0], f"{name} is compiled again for {tokens} tokens"
    seen.add(compiled.hash)
    functions.update(with_inlined(kernel))
    report, code = log.getvalue(), compiled.asm["ptx" if "ptx" in compiled.asm else "amdgcn"]
    products = next((each for each in ("tcgen05", "wgmma", "mma.sync", "mfma") if each in code), "")
    stages = max([metadata.num_stages, *map(int, re.findall(r"tt\.num_stages = (\d+)", compiled.asm["ttir"]))])
    assert products != "tcgen05" or stages == 1, f"{name} pipelines products in tensor memory: see safe_stages"
    products += ", serialized" * ("serialized" in report)
    row = (name, metadata.num_warps, stages, *registers_and_spills(compiled, report), round(metadata.shared / 1024))
    print(f"| {' | '.join(map(str, row))} | {products} |")


# Each with the path that it is of no use without.
GROUPS = {
    "dense_layers": (dense_layers, Fast.RMS_NORM),
    "activations_and_loss": (activations_and_loss, Fast.SWIGLU),
    "softcap_attention": (softcap_attention, Fast.SOFTCAP_ATTENTION),
    "fp8_casts": (fp8_casts, Fast.FP8_CAST),
    "experts": (experts, Fast.PERMUTATION),
    "expert_products": (expert_products, Fast.TRITON_GROUPED_MM),
    "adapters": (adapters, Fast.LORA),
    "adapters_inside": (adapters_inside, Fast.LORA_MM),
    "mxfp4_weights": (mxfp4_weights, Fast.MXFP4),
    "mamba2": (mamba2, Fast.CONVOLUTION),
    "gated_delta_net": (gated_delta_net, Fast.CONVOLUTION),
    "sparse": (sparse, Fast.SPARSE_ATTENTION),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dtype")
parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
parser.add_argument("--card", choices=CARDS, default="h100")
parser.add_argument("--heads", type=int, default=128, help="of sparse attention, on one tensor-parallel rank")
parser.add_argument("--value-heads", type=int, default=32, help="of Gated DeltaNet, which has 16 key heads")
parser.add_argument("--small", action="store_true", help="fewer and smaller shapes, which compile quickly")
options = parser.parse_args()
card, dtype, seen, functions = CARDS[options.card], getattr(torch, options.dtype), set(), set()

triton.runtime.driver.set_active(card)
triton.JITFunction.run, triton.knobs.nvidia.dump_ptxas_log = compile_only, True
offered = {path for path in Fast if path.startswith("triton_")} - card.not_offered - {Fast.FP8_MAXIMA}
print(f"Triton {triton.__version__}, {options.card}, {options.dtype}\n")
print("| Kernel | Warps | Stages | Registers | Spilled bytes | Shared KiB | Products |\n|---|---|---|---|---|---|---|")
# A cached kernel comes without ptxas's report.
with tempfile.TemporaryDirectory() as triton.knobs.cache.dir, dispatch.only(offered, torch.device("cpu")):
    for tokens in LENGTHS:
        for group, path in map(GROUPS.get, options.only):
            if path in offered:
                group(tokens)
print(f"\n{len(functions)} functions")
