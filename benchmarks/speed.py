"""Measures training speed beside the peers, each in a process of its own, and prints a table per workload.

python benchmarks/speed.py C1 --repeats 3
"""

import argparse
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from contenders import train_ours, train_peer, train_torchtitan
from workloads import WORKLOADS, Workload

OURS = "anygauge"


def measure(contender: str, workload: Workload, lengths: Path | None, scratch: Path) -> dict[str, Any]:
    started, rows = time.time(), workload.rows(lengths)
    if contender == OURS:
        lines = train_ours(workload, rows, scratch)
    else:
        lines = (train_torchtitan if contender.startswith("torchtitan") else train_peer)(
            contender, workload, rows, scratch
        )
    warm_up, timed = lines[: workload.steps], lines[workload.steps :]
    tokens = sum(line["tokens"] for line in timed)
    assert tokens == sum(len(prompt) + len(answer) for prompt, answer in rows), "it trained on other tokens"
    assert all(0 < (line["grad_norm"] or 0) < math.inf for line in lines), "a gradient is zero or not finite"
    losses = [statistics.mean(line["loss"] for line in part) for part in (warm_up, timed)]
    assert losses[1] < losses[0], "the loss did not fall"
    import torch

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    # torchtitan logs the memory that it has reserved, so pre-training is compared by that.
    on_gpu = torch.cuda.max_memory_reserved if workload.pretrains else torch.cuda.max_memory_allocated
    return {
        "speed": tokens / (timed[-1]["time"] - warm_up[-1]["time"]),
        "peak": lines[-1].get("reserved") or (on_gpu() if workload.device == "cuda" else resident),
        "first_step": lines[0]["time"] - started,
        "losses": losses,
    }


def measure_apart(contender: str, name: str, lengths: Path | None) -> dict[str, Any] | str:
    """The measurement, or why there is none."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, __file__, name, "--as", contender, "--scratch", scratch]
        environment = os.environ | {"ANYGAUGE_CACHE": scratch, "UNSLOTH_DISABLE_STATISTICS": "1"}
        done = subprocess.run(
            command + (["--lengths", str(lengths)] if lengths else []), env=environment, capture_output=True, text=True
        )
        if done.returncode:
            return (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1][:120]
        return dict(json.loads((Path(scratch) / "measured.json").read_bytes()))


def print_table(name: str, results: dict[str, list[Any]]) -> None:
    print(f"\n| {name} | Tokens/s (range) | Peak GiB | First step, s | Loss, both passes |\n|---|---|---|---|---|")
    medians = {}
    for contender, runs in results.items():
        if failure := next((run for run in runs if isinstance(run, str)), None):
            print(f"| {contender} | not measured: {failure} | | | |")
            continue
        speeds = [run["speed"] for run in runs]
        medians[contender] = statistics.median(speeds)
        print(
            f"| {contender} | {medians[contender]:,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f}) "
            f"| {max(run['peak'] for run in runs) / 2**30:.1f} "
            f"| {statistics.median(run['first_step'] for run in runs):.0f} "
            f"| {runs[0]['losses'][0]:.4f}, {runs[0]['losses'][1]:.4f} |"
        )
    ours = medians.pop(OURS, None)
    if ours and medians:
        best = max(medians, key=medians.__getitem__)
        print(f"\n{name}: {ours / medians[best]:.2f}x the best peer measured, {best}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--peers", nargs="*", help="library:batching, such as unsloth:sorted-16; default: all")
    parser.add_argument("--lengths", type=Path, help="a JSON list of [prompt tokens, answer tokens]; default: drawn")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--as", dest="contender", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        result = measure(options.contender, WORKLOADS[options.workloads[0]], options.lengths, options.scratch)
        (options.scratch / "measured.json").write_text(json.dumps(result))
        return
    failed = False
    for name in options.workloads:
        peers = WORKLOADS[name].peers if options.peers is None else options.peers
        results: dict[str, list[Any]] = {contender: [] for contender in (OURS, *peers)}
        for _ in range(options.repeats):  # by turns, so that a busy spell on the machine hits all alike
            for contender, runs in results.items():
                runs.append(measure_apart(contender, name, options.lengths))
        print_table(name, results)
        failed |= any(isinstance(run, str) for run in results[OURS])
    sys.exit(failed)


if __name__ == "__main__":
    main()
