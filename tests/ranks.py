"""Runs a function on several gloo ranks. They fork from a server that has imported torch, and so start at once."""

import gc
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

import anygauge
from anygauge.optim import Optimizer
from anygauge.training.reporting.metrics import MetricsLog

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "tensorboard.summary.writer.event_file_writer",
        "anygauge.api",
        "anygauge.launch.start",
        "numpy.ma",
        "pytest",
        "support",
        "ranks",
    ]
)
_SECONDS = 240


def on_ranks(count, function, *arguments):
    """Each rank's result. If one raises, the others are ended and its traceback is raised here."""
    return _on_forks(count, True, function, arguments)


def on_processes(count, function, *arguments):
    """The same with no process group. The function gets its process's number first."""
    return _on_forks(count, False, function, arguments)


def _on_forks(count, grouped, function, arguments):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        given = (count, grouped, folder, dict(os.environ), function, arguments)
        processes = [FORKS.Process(target=_rank, args=(rank, *given)) for rank in range(count)]
        for process in processes:
            process.start()
        try:
            while running := [process.sentinel for process in processes if process.exitcode is None]:
                assert wait(running, _SECONDS), "the ranks hang"
                if any(process.exitcode for process in processes):
                    break
        finally:
            for process in processes:
                process.kill()
                process.join()
        errors = sorted(folder.glob("error-*"), key=lambda file: file.stat().st_mtime_ns)
        assert not errors, errors[0].read_text()
        return [torch.load(folder / f"result-{rank}", weights_only=False) for rank in range(count)]


def _rank(rank, count, grouped, folder, environment, function, arguments):
    os.environ.clear()  # the server keeps the variables of the test that started it
    os.environ.update(environment)
    if grouped and Path("/sys/class/net/lo").exists():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["LOCAL_RANK"] = str(rank)
    torch.set_num_threads(1)
    gc.disable()  # a collection would copy every page that is shared with the server
    MetricsLog.plot = lambda self: None
    try:
        if grouped and count > 1:
            dist.init_process_group(
                "gloo", store=dist.FileStore(str(folder / "store"), count), rank=rank, world_size=count
            )
        torch.save(function(*arguments) if grouped else function(rank, *arguments), folder / f"result-{rank}")
    except BaseException:
        (folder / f"error-{rank}").write_text(traceback.format_exc())
        os._exit(1)


def train_and_record(job, **options):
    """This rank's pieces of the trained weights and of their gradients, at each step."""
    steps, real = [], Optimizer.step

    def step(self, gradients, *rest):
        def pieces(tensors):
            pairs = zip(self.trained, tensors, strict=True)
            return [
                (piece, view.clone()) for (_, placement), tensor in pairs for piece, view in placement.split(tensor)
            ]

        steps.append({"weights": pieces([parameter for parameter, _ in self.trained]), "gradients": pieces(gradients)})
        real(self, gradients, *rest)

    Optimizer.step = step
    anygauge.train(job, quiet=True, **options)
    return steps


def assemble(ranks, step, role):
    """Whole tensors from every rank's pieces. They must cover each tensor, and copies must agree to the bit."""
    whole = {}
    for piece, values in (part for steps in ranks for part in steps[step][role]):
        place = whole.setdefault(piece.name, torch.full(piece.full_shape, torch.nan))[piece.box]
        assert (place.isnan() | (place == values.cpu())).all(), f"copies of {piece.name} differ"
        place.copy_(values)
    assert not any(tensor.isnan().any() for tensor in whole.values())
    return whole
