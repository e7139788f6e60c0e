import json
import os
import re
import subprocess
import sys

import pytest
from gpu_check import stages as gpu_check_stages
from report import Outcome
from support import ROOT
from workloads import WORKLOADS

import anygauge
from anygauge.planning.hardware import find_profile


@pytest.mark.thorough
def test_the_benchmark_runs_at_toy_size(tmp_path):
    command = [
        sys.executable,
        ROOT / "benchmarks/speed.py",
        "toy-lora",
        "toy-pretraining",
        "--repeats=1",
        "--chart",
        tmp_path / "speed.png",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "not measured" not in done.stdout, done.stdout + done.stderr
    assert re.search(r"toy-lora .*\(peft:sorted-4\) \| [\d.]+x \| \d+%", done.stdout)
    assert done.stdout.count("| anygauge |") == 2 and (tmp_path / "speed.png").stat().st_size


def test_a_ratio_is_the_median_over_the_turns():
    speeds = {"anygauge": [10, 40, 30], "slow": [1, 1, 1], "peer": [10, 10, 20]}
    outcome = Outcome("C1", {name: [{"speed": speed} for speed in own] for name, own in speeds.items()})
    assert outcome.ratio == "1.50x (1.00 to 4.00)"


def gpu_check(tmp_path, *arguments):
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--report", tmp_path / "report.md", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stdout + done.stderr
    return (tmp_path / "report.md").read_text()


@pytest.mark.thorough
def test_the_gpu_check_reports_what_ran_and_what_could_not(tmp_path):
    report = gpu_check(tmp_path, "--only", "doctor", "tests", "--patience", "3")
    assert "sees no GPU" in report and "| doctor | passed |" in report and "| tests | needs a GPU |" in report
    assert re.search(r"fused_adamw +ok +\S+ +[\d.]+x", report) and str(ROOT) not in report


def test_the_gpu_check_keeps_to_its_time(tmp_path):
    assert "| doctor | ran out of time |" in gpu_check(tmp_path, "--only", "doctor", "--patience", "0.001")
    every_stage = gpu_check_stages(80).values()
    assert sum(stage.seconds for stage in every_stage) + 5 < 600


@pytest.mark.parametrize(("card", "precision"), [("T4", "fp16"), ("RTX 4090", "bf16"), ("H100", "bf16")])
def test_the_short_workloads_fit_the_cards(tmp_path, card, precision):
    for name in ("L2", "L3", "P1", "M1"):
        short = WORKLOADS[name].shortened(find_profile(card).memory_gib + 1.5, precision)
        (tmp_path / "config.json").write_text(json.dumps(short.config()))
        settings = {
            "model": {"source": tmp_path, "init": "random"},
            "data": {"train": "mock", "seq_len": short.length or 600},
            "lora": None if short.pretrains else {},
            "train": {"batch_size": short.rows_per_step, "steps": 1},
            "launch": {"procs": 1},
        }
        assert anygauge.plan(anygauge.load_job(None, settings), hardware=card, quiet=True).fits, name
        assert (short.config() == WORKLOADS[name].config()) == (card == "H100")
