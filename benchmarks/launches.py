"""Counts what a layer of each GPU workload launches and moves in a micro-batch, without a GPU: python launches.py

An operator that computes counts as one launch, and so does a Triton kernel. Neither runs. The bytes are those of the
tensors that each launch is given or makes, so a tensor that is read and written in place counts once.
"""

import argparse
import json
import os
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction
from workloads import RANK, WORKLOADS

from anygauge.data.examples import as_segment
from anygauge.data.packing import pack
from anygauge.job.schema import LoraSection, ModelSection, TrainSection
from anygauge.kernels import dispatch
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.triton import launching
from anygauge.losses.supervised import Supervised
from anygauge.memory.micro_batching import casts_matter
from anygauge.models.objective import LossContext
from anygauge.models.spec import ModelSpec
from anygauge.training.engine import Engine

ALPACA_ROW = 176
IN_FP8 = {Fast.FP8_CAST, Fast.FP8_MAXIMA, Fast.FP8_MATMUL}
ON_AN_H100 = {path for path in Fast if path.startswith("triton_")} - IN_FP8
ON_AN_H100 |= {Fast.FLASH, Fast.GROUPED_MM, Fast.FP32_GRADIENTS}
FREE = ("empty", "new_empty", "_unsafe_view")
PERIOD = 4  # Qwen3.5 repeats after this many layers


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.bytes = Counter(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, name = operation(*args, **(kwargs or {})), operation.overloadpacket.__name__
        if not (operation.is_view or name.startswith(FREE)):
            self.note(name, (args, kwargs, result))
        return result

    def note(self, name, touched):
        """`touched` is an operator's arguments, options and result, or a kernel's arguments by name."""
        self.names[name] += 1
        self.bytes += bytes_of(touched)


def bytes_of(touched):
    tensors = {id(each): each for each in tree_leaves(touched) if isinstance(each, torch.Tensor)}
    return sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors.values())


@contextmanager
def counting(counted, paths):
    """For tensors on the meta device."""

    def launch(kernel, *given, **options):
        arguments = dict(zip(kernel.arg_names, given, strict=False)) | options
        counted.note(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}", arguments)

    InterpretedFunction.run, launching.first_that_launches = launch, lambda tilings, _: tilings[0]
    with dispatch.only(paths, torch.device("meta")), counted:
        yield


def launches(workload, layers, paths):
    with tempfile.TemporaryDirectory() as folder:
        config = workload.config() | {"num_hidden_layers": layers, "vocab_size": 64}
        Path(folder, "config.json").write_text(json.dumps(config))
        lora = None if workload.pretrains else LoraSection(rank=RANK)
        spec = ModelSpec.find(ModelSection(source=folder, init="random"), lora)
        model = (spec.trained_as(TrainSection(precision="fp8")) if workload.fp8 else spec).build()
    model.allocate(torch.device("meta"), torch.bfloat16)
    length, counted = workload.length or ALPACA_ROW, Launches()
    rows = [as_segment((np.zeros(length, np.uint32), np.ones(length, bool)))] * workload.rows_per_step
    engine = Engine({0: model}, Supervised())
    engine.casts_once = workload.pretrains and casts_matter(1, length * len(rows), model.config)
    with counting(counted, paths):
        engine.accumulate_gradients([pack(rows)], [LossContext(model.objective, 1.0, 1.0)])
    return counted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    on_a_gpu = [name for name, each in WORKLOADS.items() if each.device == "cuda"]
    parser.add_argument("workloads", nargs="*", default=on_a_gpu)
    parser.add_argument("--without", nargs="+", type=Fast, default=(), help="fast paths to switch off")
    parser.add_argument("--names", action="store_true", help="also list the launches")
    options = parser.parse_args()
    print("| Workload | Launches in a layer | GB moved in a layer |\n|---|---|---|")
    for name in options.workloads:
        paths = (ON_AN_H100 | (IN_FP8 if WORKLOADS[name].fp8 else set())) - set(options.without)
        fewer, more = (launches(WORKLOADS[name], layers, paths) for layers in (PERIOD, 2 * PERIOD))
        names, moved = more.names - fewer.names, (more.bytes - fewer.bytes) / PERIOD
        print(f"| {name} | {names.total() / PERIOD:.0f} | {moved / 1e9:.2f} |")
        if options.names:
            print({name: count / PERIOD for name, count in names.most_common()})


if __name__ == "__main__":
    main()
