"""Runs `doctor`, the GPU tests and a short form of each benchmark, in under ten minutes, and writes one report.

python benchmarks/gpu_check.py [--report FILE] [--only STAGE ...]

A stage that is still running when its time is up is ended, and the report keeps what it had printed. Time that one
stage leaves goes to the next.
"""

import argparse
import os
import re
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from speed import machine

ROOT = Path(__file__).parents[1]
_SECONDS_TO_SUM_UP = 5  # pytest prints what it has found when it is interrupted
_LAST_LINES = 150


class Stage(NamedTuple):
    seconds: float
    arguments: list[str]  # Python's
    needs_gpu: bool = True


def stages(gibibytes: float) -> dict[str, Stage]:
    """For a card of this size; 0 without one."""
    workers = max(1, min(8, (os.cpu_count() or 2) // 2, int(gibibytes / 6)))
    tests = ["-m", "pytest", "-m", "gpu", "--thorough", "-q", "--tb=line", "-rfE", f"--numprocesses={workers}"]
    sparse_tokens = 2**15 if gibibytes > 40 else 2**12
    return {
        "doctor": Stage(160, ["-m", "anygauge", "doctor"], needs_gpu=False),
        "tests": Stage(120, tests),
        "speed": Stage(190, ["benchmarks/speed.py", "--short"], needs_gpu=False),
        "sparse attention": Stage(
            35, ["benchmarks/sparse_attention.py", "S1", "--repeats=1", f"--tokens={sparse_tokens}"]
        ),
        "QLoRA's memory": Stage(35, ["benchmarks/qlora_memory.py"]),
        "plan's accuracy": Stage(25, ["benchmarks/planning.py", "--gpu", "qwen3-0.6b-recompute"]),
    }


def run(arguments: list[str], seconds: float, environment: dict[str, str]) -> tuple[str, str]:
    """How it ended, and what it printed."""
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, "-u", *arguments]
        process = psutil.Popen(command, stdout=output, stderr=output, cwd=ROOT, env=environment)
        try:
            outcome = "failed" if process.wait(max(seconds, 0)) else "passed"
        except psutil.TimeoutExpired:
            outcome, started = "ran out of time", [process, *process.children(recursive=True)]
            process.send_signal(signal.SIGINT)
            psutil.wait_procs([process], _SECONDS_TO_SUM_UP)
            for each in started:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        output.seek(0)
        return outcome, output.read().decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-check.md")
    parser.add_argument("--only", nargs="+", choices=stages(0), metavar="STAGE", help=", ".join(stages(0)))
    parser.add_argument("--patience", type=float, default=1, help="multiplies every stage's time")
    options = parser.parse_args()
    deadline, gibibytes, rows, details = time.monotonic(), machine()[0], [], []
    title = "# GPU check\n\n" + "**PyTorch sees no GPU here, so nothing below ran on one.**\n\n" * (not gibibytes)
    options.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"ANYGAUGE_CACHE": cache, "COLUMNS": "160"}
        for name, stage in stages(gibibytes).items():
            deadline += stage.seconds * options.patience
            if options.only and name not in options.only:
                continue
            started, outcome, printed = time.monotonic(), "needs a GPU", ""
            if gibibytes or not stage.needs_gpu:
                print(f"{name} ...", flush=True)
                outcome, printed = run(stage.arguments, deadline - started, environment)
            if name == "doctor" and re.search(r"(?m)^\w+ +fallback ", printed):
                outcome = "failed"
            rows.append(f"| {name} | {outcome} | {time.monotonic() - started:.0f} |")
            lines = printed.replace(str(ROOT), ".").replace(str(Path.home()), "~").strip().splitlines()[-_LAST_LINES:]
            details += [f"\n## {name}\n\n`python {' '.join(stage.arguments)}`\n\n````text", *lines, "````"] * bool(
                lines
            )
            table = ["| Stage | Outcome | Seconds |", "|---|---|---|", *rows]
            options.report.write_text(title + "\n".join(table + details) + "\n", encoding="utf-8")
    print(title + "\n".join(table) + f"\n\nThe report is in {options.report}")
    sys.exit(any("| failed |" in row for row in rows))


if __name__ == "__main__":
    main()
