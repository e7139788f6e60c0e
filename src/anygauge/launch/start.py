"""Decides who trains: this process alone, this process as one rank of a launcher's, or ranks that it starts."""

from contextlib import closing
from pathlib import Path

from anygauge.checkpoint.run_folder import RunFolder
from anygauge.devices.device import local_ranks
from anygauge.display.terminal import new_reporter
from anygauge.job.errors import InputError
from anygauge.launch import rank
from anygauge.training import run
from anygauge.training.preflight import Request, check, earlier_record


def train(request: Request) -> run.Result:
    launch = request.job.launch
    if rank.was_launched():
        return rank.train(request)
    if launch.nodes > 1:
        raise InputError(
            f"launch.nodes is {launch.nodes}, and this command starts ranks on one machine. Run it on each as\n"
            f"  torchrun --nnodes {launch.nodes} --nproc-per-node gpu --rdzv-backend c10d --rdzv-endpoint HOST:PORT "
            "-m anygauge train ..."
        )
    procs = local_ranks(launch)
    with closing(new_reporter(request.quiet)) as reporter:
        if procs == 1:
            with rank.alone(request.job) as world:
                return run.train(request, world, reporter)
        # What is wrong with the job is said here, once. The ranks then find its data tokenized.
        folder = RunFolder(Path(request.output))
        with folder.claimed():
            checked = check(request, folder, earlier_record(folder, request), procs, reporter)
        if checked.finished:
            run.report_finished(folder, checked, reporter)
        else:
            from anygauge.launch.elastic import run_ranks

            run_ranks(request, procs)
        return run.read_result(folder, checked)
