import re
import subprocess
import sys

from support import ROOT


def test_the_benchmark_trains_every_contender_on_a_toy_model():
    done = subprocess.run([sys.executable, ROOT / "benchmarks/lora.py", "toy"], capture_output=True, text=True)
    assert done.returncode == 0 and "not measured" not in done.stdout, done.stdout + done.stderr
    assert re.search(r"toy: [\d.]+x the best peer", done.stdout)
