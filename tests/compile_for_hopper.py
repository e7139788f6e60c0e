"""Calls each Triton kernel's launcher at a 7B model's shapes, compiling for sm_90 in place of the launch."""

import torch
import triton
from triton.backends.compiler import GPUTarget

from anygauge.kernels.triton import cross_entropy, rms_norm, rope, swiglu


class AbsentHopper:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, *arguments, grid, warmup, run=triton.JITFunction.run, **options):
    assert run(kernel, *arguments, grid=grid, warmup=True, **options).asm["cubin"]
    print(f"{kernel.fn.__module__}.{kernel.fn.__name__}")


triton.runtime.driver.set_active(AbsentHopper())
triton.JITFunction.run = compile_only

for dtype in (torch.bfloat16, torch.float16):
    for width, trains in ((4096, False), (128, True)):
        x, weight = torch.zeros(5, width, dtype=dtype), torch.ones(width, dtype=torch.float32 if trains else dtype)
        rms_norm.backward(x, x, weight, rms_norm.forward(x, weight, 1e-6)[1], trains)
    gate_up = torch.zeros(5, 2 * 11008, dtype=dtype)
    swiglu.backward(swiglu.forward(gate_up), gate_up)
    rope.turn(torch.zeros(5, 96, 128, dtype=dtype)[:, :32], torch.zeros(5, 64), torch.zeros(5, 64), -1)
    logits, targets = torch.zeros(5, 64000, dtype=dtype), torch.zeros(5, dtype=torch.int64)
    cross_entropy.write_gradient(logits, targets, cross_entropy.statistics(logits, targets)[0], 0.5)
