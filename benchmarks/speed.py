"""Measures training speed beside the peers, each in a process of its own, and prints the tables.

python benchmarks/speed.py --chart docs/speed.png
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
from dataclasses import asdict
from pathlib import Path
from typing import Any

from contenders import train_ours, train_peer, train_torchtitan
from floor import floor_speed
from report import FLOOR, OURS, Outcome, draw, print_contenders, print_summary
from workloads import WORKLOADS, Workload

_SPARSE = "S1"


def measure(contender: str, workload: Workload, lengths: Path | None, scratch: Path) -> dict[str, Any]:
    started, rows = time.time(), workload.rows(lengths)
    if contender == FLOOR:
        return {"speed": floor_speed(workload, rows, scratch)}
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


def measure_apart(contender: str, workload: Workload, lengths: Path | None, short: bool) -> dict[str, Any] | str:
    """The measurement, or why there is none."""
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "workload.json").write_text(json.dumps(asdict(workload)))
        command = [sys.executable, __file__, "--as", contender, "--scratch", scratch]
        # In the full form every run is a first run, and pays for its trials.
        environment = os.environ | {"UNSLOTH_DISABLE_STATISTICS": "1"} | ({} if short else {"ANYGAUGE_CACHE": scratch})
        done = subprocess.run(
            command + (["--lengths", str(lengths)] if lengths else []), env=environment, capture_output=True, text=True
        )
        if done.returncode:
            lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
            return next((line for line in reversed(lines) if "Error: " in line), lines[-1])[:160]
        return dict(json.loads((Path(scratch) / "measured.json").read_bytes()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    everything = [*(name for name in WORKLOADS if not name.startswith("toy")), _SPARSE]
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(everything)}")
    parser.add_argument("--chart", type=Path, help="draw the measured workloads into this picture")
    parser.add_argument("--peers", nargs="*", help="library:batching, such as unsloth:sorted-16; default: all")
    parser.add_argument("--lengths", type=Path, help="a JSON list of [prompt tokens, answer tokens]; default: drawn")
    parser.add_argument("--repeats", type=int, help="turns of each contender; default: 5, or 1 in the short form")
    parser.add_argument("--short", action="store_true", help="few steps, and the layers that this device holds")
    parser.add_argument("--as", dest="contender", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        workload = Workload(**json.loads((options.scratch / "workload.json").read_bytes()))
        result = measure(options.contender, workload, options.lengths, options.scratch)
        (options.scratch / "measured.json").write_text(json.dumps(result))
        return
    if unknown := set(options.workloads) - {*WORKLOADS, _SPARSE}:
        parser.error(f"there is no workload {min(unknown)}")
    (gibibytes, precision, hardware), outcomes = machine(), []
    print(f"Measured on {hardware}.")
    has_gpu = gibibytes > 0
    if options.short:  # each needs nothing from the network
        everything = [name for name in everything[1:-1] if (WORKLOADS[name].device == "cuda") == has_gpu]
    names, turns = options.workloads or everything, options.repeats or (1 if options.short else 5)
    for name in (name for name in names if name != _SPARSE):
        workload = WORKLOADS[name]
        if workload.device == "cuda" and not has_gpu:
            outcomes.append(Outcome(name, {OURS: ["there is no CUDA device"]}))
            continue
        if options.short:
            workload = workload.shortened(*((gibibytes, precision) if workload.device == "cuda" else (0, "fp32")))
            print(f"\n{name}: {workload.title}")
        peers = workload.peers if options.peers is None else options.peers
        contenders = (OURS, *peers, *[FLOOR] * (not (workload.pretrains or options.short)))
        outcomes.append(Outcome(name, {contender: [] for contender in contenders}))
        for _ in range(turns):  # by turns, so that a busy spell on the machine hits all alike
            for contender, runs in outcomes[-1].runs.items():
                runs.append(measure_apart(contender, workload, options.lengths, options.short))
        print_contenders(outcomes[-1])
    if _SPARSE in names and has_gpu:
        subprocess.run([sys.executable, Path(__file__).with_name("sparse_attention.py"), _SPARSE], check=True)
    print_summary(outcomes)
    if options.chart:
        draw(outcomes, {name: each.title for name, each in WORKLOADS.items()}, options.chart)
    failures = (each.failure(OURS) for each in outcomes if has_gpu or WORKLOADS[each.name].device == "cpu")
    # A small card refuses the largest models, and an older one FP8.
    sys.exit(any(failure and not (options.short and "InputError" in failure) for failure in failures))


def machine() -> tuple[float, str, str]:
    """The GPU's GiB, or 0, its fastest type, and the hardware's names.

    They are asked of another process, so that this one holds none of the GPU's memory.
    """
    program = (
        "import json, torch; from anygauge.devices.device import Compute; c = torch.cuda; "
        "cpu = f\"{torch.get_num_threads()} threads of {Compute(torch.device('cpu'), 'fp32').hardware}\"; "
        "found = (c.mem_get_info()[1], c.is_bf16_supported(False), f'{c.get_device_name()} and {cpu}') "
        "if c.is_available() else (0, False, cpu); print(json.dumps(found))"
    )
    size, has_bf16, hardware = json.loads(subprocess.check_output([sys.executable, "-c", program]).splitlines()[-1])
    return size / 2**30, "bf16" if has_bf16 else "fp16", hardware


if __name__ == "__main__":
    main()
