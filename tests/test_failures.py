"""Ranks that die, hang, crash or run out of disk."""

import errno
import importlib.util
import os
import random
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest
import support
import torch
from launching import STEPS, TRAIN, listening, needs, wait_for
from launching import launch_fixture as launch_fixture
from ranks import FORKS, on_processes

import anygauge
from anygauge import RunError
from anygauge.checkpoint import shards
from anygauge.devices import affinity, topology
from anygauge.launch import children, meeting, process, start
from anygauge.launch.heartbeat import heartbeat
from anygauge.launch.launchers import LaunchEnv
from anygauge.launch.outcome import explained
from anygauge.training import loop
from anygauge.training.reporting.metrics import MetricsLog

TWO = ["launch.procs=2", "parallel.tensor=2"]


def test_the_command_outlives_a_killed_and_a_stopped_rank_and_saves_on_ctrl_c(launch):
    anygauge.train(launch.job("lora.rank=2", "train.steps=1"), quiet=True)  # for --overwrite to remove, once
    launch.hold_after(4, 5, 6)
    command = launch.start(*TRAIN, *launch.settings(*TWO, "launch.timeout=4"), "--overwrite")
    with launch.held(4) as first:
        assert listening([*first, psutil.Process(command.pid)]) == {"127.0.0.1"}
        if len([core for core in topology.read_cores() if affinity.allowed_cpus() & set(core.cpus)]) > 1:
            assert not set(first[0].cpu_affinity()) & set(first[1].cpu_affinity())
        wait_for((launch.output / "checkpoints/step-000002").exists)
        first[1].kill()
    with launch.held(5) as second:
        second[0].suspend()
    with launch.held(6):
        command.send_signal(signal.SIGINT)
        time.sleep(0.5)
    said = launch.ended(command, 130)
    assert re.search(r"Rank 1 was killed by SIGKILL.* Starting again \(1 of 3\)", said)
    assert re.search(r"(Rank 0 has hung|in vain for rank 0).* Starting again \(2 of 3\)", said)
    assert said.count("Resuming after step") == 2 and said.count("step 1/") == 1 and "Traceback" not in said
    assert re.search(r"Stopped after step 7 of 8.*\n$", said) and not psutil.wait_procs(first + second, 0)[1]
    assert (launch.output / "logs/rank-0.log").read_text().count("Rank 0 of") == 3
    anygauge.train(launch.job(), quiet=True)
    launch.assert_equals_one_process()


def train_as_the_command(job):
    MetricsLog.plot = lambda self: None
    os.environ["ANYGAUGE_CACHE"] = str(Path(job.output).parent)
    process.take_over()
    anygauge.train(job, quiet=True)


def test_kills_at_random_moments_lose_nothing(launch):
    spec = importlib.util.spec_from_file_location("kills", support.ROOT / "benchmarks/kills.py")
    spec.loader.exec_module(kills := importlib.util.module_from_spec(spec))
    job = launch.job("launch.procs=2", "checkpoint.every=1", "checkpoint.keep=1")
    supervisor = FORKS.Process(target=train_as_the_command, args=(job,))
    supervisor.start()
    moments = kills.MOMENTS[::-1]
    landed = kills.kill_ranks(supervisor.pid, supervisor.is_alive, launch.output, moments, random.Random(), STEPS, 0.3)
    supervisor.join()
    assert landed and supervisor.exitcode == 0
    launch.assert_equals_one_process()


def train_with_a_fresh_rank(_, job):
    os.environ.update(SLURM_PROCID="0", SLURM_STEP_NUM_TASKS="1", SLURM_LOCALID="0", SLURM_NODEID="0")
    process.take_over()
    children.can_fork = start.can_fork = lambda kind: False
    return anygauge.train(job, quiet=True), os.getpid()


def test_a_rank_that_is_not_forked_trains_as_on_any_accelerator(launch, monkeypatch):
    for name, value in launch.environment.items():
        monkeypatch.setenv(name, value)
    ((result, pid),) = on_processes(1, train_with_a_fresh_rank, launch.job())
    assert (result.model, result.steps) == (launch.output / "model", STEPS)
    assert int(re.search(r"pid (\d+)", (launch.output / "logs/rank-0.log").read_text())[1]) != pid
    launch.assert_equals_one_process()


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_keeps_the_last_checkpoint_and_is_not_retried(launch, small_disk):
    launch.output = small_disk / "run"
    (said,) = on_processes(1, supervise, launch.job(*TWO, "checkpoint.keep=1"), "fill the disk")
    assert re.match(r"(?s)Can't .*No space left.*earlier checkpoints are intact", said)
    assert (launch.output / "logs/rank-1.log").read_text().count("Rank 1 of 2") == 1
    assert [path.name for path in (launch.output / "checkpoints").glob("step-*")] == ["step-000002"]
    (small_disk / "other").unlink()
    anygauge.train(launch.job(), quiet=True)
    launch.assert_equals_one_process()


def test_a_full_disk_is_explained_whichever_write_meets_it():
    assert "No space left on device.\nThe earlier" in str(explained(OSError(errno.ENOSPC, "No space left on device")))


def misbehave(how, output, step=3):
    """On rank 1, in this process or in one that it forks."""
    real, rate = shards.write_tensors, loop.learning_rate

    def learning_rate(schedule, lr, **run):
        if os.environ["RANK"] == "1" and run["step"] == step:
            {
                "crash": lambda: 1 / 0,
                "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
                "fill the disk": lambda: _fill_the_disk(output),
                "sleep": lambda: time.sleep(60),
                "lose the device": lambda: _raise(torch.AcceleratorError("uncorrectable ECC error")),
            }.get(how, int)()
        return 1e38 if how == "diverge" else rate(schedule, lr, **run)

    def write_tensors(*given):
        if os.environ["RANK"] == "1" and how == "stop in a save":
            os.kill(os.getpid(), signal.SIGSTOP)
        real(*given)

    loop.learning_rate, shards.write_tensors = learning_rate, write_tensors


def _fill_the_disk(output):
    wait_for((output / "checkpoints/step-000002").exists)
    (output.parent / "other").write_bytes(bytes(psutil.disk_usage(output).free - 40_000))


def _raise(error):
    raise error


def supervise(_, job, how):
    process.take_over()
    misbehave(how, Path(job.output))
    with pytest.raises(RunError) as raised:
        anygauge.train(job, quiet=True)
    assert not psutil.Process().children()
    return str(raised.value)


@pytest.mark.parametrize(
    ("how", "settings", "attempts", "message"),
    [
        ("crash", [], 1, r"(?s)^Rank 1 failed.*ZeroDivisionError: division by zero$"),
        ("diverge", [], 1, "Lower optimizer.lr"),
        ("die", ["launch.restarts=1"], 2, r"^Rank 1 was killed by SIGKILL.*\n.*launch.restarts=1"),
        # The only save is the last, so rank 0 waits on the hosts' group, which has no time limit.
        ("stop in a save", ["launch.restarts=0", "launch.timeout=3", "checkpoint.every=null"], 1, "^Rank 1 has hung"),
        ("sleep", ["launch.restarts=0", "launch.timeout=3"], 1, "^Rank 0 waited in vain for rank 1"),
    ],
)
def test_only_a_fault_is_retried_and_the_rank_is_named(launch, how, settings, attempts, message):
    (said,) = on_processes(1, supervise, launch.job("launch.procs=2", "train.steps=4", *settings), how)
    assert re.search(message, said), said
    assert (launch.output / "logs/rank-1.log").read_text().count("Rank 1 of 2") == attempts


def as_torchruns_rank(index, job, port, how, restarts):
    place = {"RANK": index, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    place |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RESTART_COUNT": restarts}
    os.environ.update({name: str(value) for name, value in place.items()})
    misbehave(how, Path(job.output), step=5)
    before = affinity.allowed_cpus(), torch.get_num_threads(), dict(os.environ)
    try:
        ending = anygauge.train(job, overwrite=True, quiet=True).steps
    except (Exception, KeyboardInterrupt) as error:
        ending = f"{type(error).__name__} {error} {getattr(error, '__notes__', '')}"
    assert (affinity.allowed_cpus(), torch.get_num_threads(), dict(os.environ)) == before
    return ending


def test_a_restart_by_torchrun_resumes_without_overwriting(launch):
    agent, job = meeting.serve(0, True, 60), launch.job("parallel.tensor=2")
    first = on_processes(2, as_torchruns_rank, job, agent.port, "lose the device", 0)
    assert first[0].startswith("ToldElsewhere") and "ECC" in first[1]
    assert on_processes(2, as_torchruns_rank, job, agent.port, None, 0) == [STEPS] * 2  # its count may lag
    assert "Resuming after step" in (launch.output / "logs/rank-0.log").read_text()
    launch.assert_equals_one_process()


@pytest.mark.parametrize(
    ("how", "endings"),
    [
        ("crash", ["ToldElsewhere", "ZeroDivisionError .*This happened on rank 1"]),
        ("terminate", ["Interrupted Stopped after step 5 ", "Interrupted  $"]),
    ],
)
def test_under_torchrun_an_end_is_told_once_and_a_restart_does_not_train(launch, how, endings):
    agent, job = meeting.serve(0, True, 60), launch.job("parallel.tensor=2")
    assert all(map(re.match, endings, on_processes(2, as_torchruns_rank, job, agent.port, how, 0)))
    before = support.snapshot(launch.output)
    assert all(
        each.startswith("ToldElsewhere") for each in on_processes(2, as_torchruns_rank, job, agent.port, None, 1)
    )
    assert support.snapshot(launch.output) == before


def serve_and_stop(folder):
    store = meeting.serve(0, True, 60)
    Path(folder, f"{os.getpid()}-{store.port}").touch()
    time.sleep(60)


def test_a_store_that_stops_answering_is_noticed(tmp_path):
    server, silent = FORKS.Process(target=serve_and_stop, args=(tmp_path,)), []
    server.start()
    try:
        port = int(wait_for(lambda: list(tmp_path.iterdir()))[0].name.split("-")[1])
        with heartbeat(meeting.Address("127.0.0.1", port).connect(60), LaunchEnv(index=1, count=2), 0.6, silent.append):
            os.kill(server.pid, signal.SIGSTOP)
            wait_for(lambda: None in silent)
            server.kill()
    finally:
        server.kill()
    assert silent[-1] is None


def test_a_read_that_hangs_ends_in_a_time_out(make_job, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr("anygauge.training.batches.prefetch.PrefetchLoader._build", lambda *_: released.wait())
    with pytest.raises(RunError, match=r"Rank 0 waited 0\.2 s .* for its data"):
        anygauge.train(make_job("launch.timeout=0.2"))
    released.set()


@pytest.mark.thorough
@needs("mpirun.mpich")
def test_a_lone_rank_that_hangs_is_found_by_its_supervisor(launch):
    launch.hold_after(3)
    command = launch.start("mpirun.mpich", "-n", "1", *TRAIN, *launch.settings("launch.timeout=4"))
    with launch.held(3, count=1) as (rank,):
        rank.suspend()
    assert "Rank 0 has hung" in launch.ended(command)
    launch.assert_equals_one_process()
