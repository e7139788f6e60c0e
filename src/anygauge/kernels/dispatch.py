"""Decides whether an operation takes its Triton path."""

import functools
import importlib.util
import os
import shutil

import torch


def use_triton(device: torch.device) -> bool:
    return device.type == "cuda" and _triton_works()


@functools.cache
def _triton_works() -> bool:
    # Triton builds its launchers with the C compiler, which slim container images lack.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler) and importlib.util.find_spec("triton") is not None
