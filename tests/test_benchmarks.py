import re
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.thorough
def test_the_benchmark_runs_at_toy_size():
    command = [sys.executable, ROOT / "benchmarks/speed.py", "toy-lora", "toy-pretraining"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "not measured" not in done.stdout, done.stdout + done.stderr
    assert re.search(r"toy-lora: [\d.]+x the best peer", done.stdout) and done.stdout.count("| anygauge |") == 2
