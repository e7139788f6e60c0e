"""Calls each Triton kernel's launcher at a real model's shapes, compiling for sm_90 in place of the launch."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from anygauge.kernels import dispatch, gated_norm, scan
from anygauge.kernels.triton import cross_entropy, rms_norm, rope, swiglu


class AbsentHopper:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, *arguments, grid, warmup, run=triton.JITFunction.run, **options):
    compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
    assert compiled.asm["cubin"] and compiled.metadata.shared <= 99 * 1024  # an RTX 4090 has no more
    named = (kernel.fn.__globals__.get(name) for name in kernel.fn.__code__.co_names)
    for function in (kernel, *(inlined for inlined in named if isinstance(inlined, triton.JITFunction))):
        print(f"{function.fn.__module__}.{function.fn.__name__}")


triton.runtime.driver.set_active(AbsentHopper())
triton.JITFunction.run = compile_only

dtype = getattr(torch, sys.argv[1])
for width, trains in ((4096, False), (128, True)):
    x, weight = torch.zeros(5, width, dtype=dtype), torch.ones(width, dtype=torch.float32 if trains else dtype)
    rms_norm.backward(x, x, weight, rms_norm.forward(x, weight, 1e-6)[1], trains)
gate_up = torch.zeros(5, 2 * 11008, dtype=dtype)
swiglu.backward(swiglu.forward(gate_up), gate_up)
swiglu.backward(swiglu.forward(gate_up, torch.ones(5)), gate_up, torch.ones(5))
rope.turn(torch.zeros(5, 16, 192, dtype=dtype), torch.zeros(5, 32), torch.zeros(5, 32), 1, 128, interleaved=True)
rope.turn(torch.zeros(5, 96, 128, dtype=dtype)[:, :32], torch.zeros(5, 64), torch.zeros(5, 64), -1)
logits, targets = torch.zeros(5, 64000, dtype=dtype), torch.zeros(5, dtype=torch.int64)
cross_entropy.write_gradient(logits, targets, cross_entropy.statistics(logits, targets)[0], 0.5)

# Mamba-2 370M.
dispatch.use_triton = lambda device: True
gate, inputs = torch.zeros(5, 4384, dtype=dtype, requires_grad=True).split([2048, 2336], dim=1)
*weights, scale = (torch.zeros(size, requires_grad=True) for size in ((2304, 4), 2304, 32, 32, 32, 2048))
y = scan.convolved_scan(inputs, scan.ScanWeights(*weights), torch.arange(5), scan.ScanShape(32, 64, 1, 128))
gated_norm.gated_norm(y, gate, scale, 1, 1e-5).sum().backward()
