"""Kills a rank with SIGKILL at a random moment of each run, and checks that the run still equals the unbroken one.

    python benchmarks/kills.py --count 50

The moments take turns: during a save, during a step, and anywhere from the ranks' start to the writing of the model.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

MOMENTS = ("save", "step", "any time")

_STEPS, _SAVE_EVERY = 24, 2
_JOB = ["model.source=tiny_llama", "model.init=random", "data.train=mock", "data.seq_len=32", "data.val_size=4"]
_JOB += [f"train.steps={_STEPS}", "train.batch_size=4", "train.eval_every=8", f"checkpoint.every={_SAVE_EVERY}"]
_JOB += ["checkpoint.keep=1", "launch.device=cpu", "launch.procs=2"]


def kill_ranks(pid, running, output, moments, rng, steps, seconds):
    """Kills one of a supervisor's two ranks at each moment, and returns where the kills landed."""
    kills, dead = [], set()

    def wait_for(condition, pause=0.005):
        while running() and not condition():
            time.sleep(pause)

    def ranks():
        with suppress(psutil.Error):
            return [each for each in psutil.Process(pid).children() if each.pid not in dead]
        return []

    for moment, step in zip(moments, sorted(rng.sample(range(1, steps - 2), len(moments))), strict=True):
        wait_for(lambda: len(ranks()) == 2, pause=0.05)
        if moment == "any time":
            time.sleep(rng.uniform(0, seconds))
        else:
            wait_for(lambda step=step: _last_step(output) >= step)
            wait_for(lambda moment=moment: moment == "step" or _is_saving(output))
            time.sleep(rng.uniform(0, 0.03 if moment == "step" else 0.005))
        living, where = ranks(), f"after step {_last_step(output)}{', in a save' * _is_saving(output)}"
        with suppress(psutil.Error, IndexError):  # the run may have just finished
            rng.choice(living).kill()
            kills.append(where)
        dead |= {each.pid for each in living}
    return kills


def _train(output, moments, rng, seconds=0.0):
    """One command, which must mend its kill by itself."""
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "anygauge", "train", *_JOB, f"output={output}", "launch.restarts=1"]
        supervisor = subprocess.Popen(command, stdout=log, stderr=log)
        kills = kill_ranks(supervisor.pid, lambda: supervisor.poll() is None, output, moments, rng, _STEPS, seconds)
        status = supervisor.wait()
        log.seek(0)
        text = log.read()
    if status:
        raise RuntimeError(f"The run ended with status {status}:\n{text}")
    return text, kills


def _is_saving(output):
    return any((output / "checkpoints").glob(".unfinished-*"))


def _lines(output):
    with suppress(FileNotFoundError):
        return [json.loads(line) for line in (output / "metrics.jsonl").read_text().split("\n")[:-1]]
    return []


def _last_step(output):
    return max((line["step"] for line in _lines(output)), default=0)


def _learned(output):
    figures = [[line.get(key) for key in ("step", "loss", "grad_norm", "lr", "eval_loss")] for line in _lines(output)]
    return figures, {file.name: file.read_bytes() for file in (output / "model").glob("*.safetensors")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=50, help="runs that lose a rank")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, killed, lost, in_saves = random.Random(options.seed), 0, 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        whole = Path(scratch, "whole")
        _train(whole, [], rng)
        expected, seconds = _learned(whole), _lines(whole)[-1]["time"] - _lines(whole)[0]["time"] + 1
        assert len(expected[0]) > _STEPS and expected[1]
        while killed < options.count:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                output = Path(folder, "run")
                try:
                    text, kills = _train(output, [MOMENTS[killed % 3]], rng, seconds)
                    problem = None if _learned(output) == expected else "DIFFERS"
                except RuntimeError as error:
                    text, kills, problem = "", ["somewhere"], f"LOST. {error}"
            if problem or "Starting again" in text:
                where = kills[0] if kills else "nowhere"
                killed, lost, in_saves = killed + 1, lost + bool(problem), in_saves + ("save" in where)
                print(f"{killed:3}  killed {where}: {problem or 'equal, bit for bit'}", flush=True)
            else:
                seconds *= 0.7
                print("     the run had finished before the kill, which does not count", flush=True)
    print(f"{killed} kills, {in_saves} of them in a save: {lost} runs lost or changed.")
    return int(lost > 0)


if __name__ == "__main__":
    sys.exit(main())
