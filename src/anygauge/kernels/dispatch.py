"""Decides whether an operation takes its Triton path."""

import functools
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from anygauge.devices.device import kind_of


def use_triton(device: torch.device) -> bool:
    return kind_of(device).triton and _triton_works()


@functools.cache
def _triton_works() -> bool:
    # Triton builds its launchers with a C compiler and Python's headers, which slim container images lack.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return bool(compiler) and headers and importlib.util.find_spec("triton") is not None
