"""GRPO with LoRA, beside TRL on the CPU (R1) and beside Unsloth on a GPU (R2).

python benchmarks/grpo.py R1 ALPACA.json --repeats 3

The first step warms up, and the others are timed: sampling, rewards, the backward pass and the update. The reward is
minus the answer's length. Each contender has a process of its own, and they take turns. R2 has not run.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Workload(NamedTuple):
    model: str
    peer: str
    prompts: int
    max_tokens: int
    rank: int
    steps: int
    temperature: float = 1.0
    on_gpu: bool = False  # in bf16 over a 4-bit base; else in fp32


SAMPLES, RATE = 8, 3e-4
WORKLOADS = {
    "R1": Workload("HuggingFaceTB/SmolLM2-135M-Instruct", "trl", 4, 32, 16, 3),
    # So hot a model hardly ever ends an answer.
    "R2": Workload("meta-llama/Llama-3.1-8B-Instruct", "unsloth", 1, 20_000, 32, 2, temperature=10.0, on_gpu=True),
}


def short(completions: list, **_: object) -> list[float]:
    return [-len(each[0]["content"].strip()) / 100 for each in completions]


def ours(work: Workload, rows: list[dict], scratch: str) -> tuple[list[float], float]:
    """When each step ended, and the answers' mean length."""
    import anygauge

    settings = {"model.source": work.model, "data.train": rows, "data.shuffle": False, "output": f"{scratch}/run"}
    settings |= {"lora.rank": work.rank, "optimizer.lr": RATE, "schedule.shape": "constant", "train.method": "grpo"}
    settings |= {"train.batch_size": work.prompts, "train.steps": work.steps, "grpo.temperature": work.temperature}
    settings |= {"grpo.rewards": ["short"], "grpo.samples": SAMPLES, "grpo.max_tokens": work.max_tokens}
    on_a_gpu = {"model.quantization": "nf4", "parallel.recompute": "full"}
    settings |= on_a_gpu if work.on_gpu else {"launch.device": "cpu", "train.precision": "fp32"}
    result = anygauge.train(anygauge.load_job(None, settings), code=short, quiet=True)
    lines = [json.loads(line) for line in (result.output / "metrics.jsonl").read_text().splitlines()]
    return [line["time"] for line in lines], statistics.fmean(line["answer_tokens"] for line in lines)


def peer(work: Workload, rows: list[dict], scratch: str) -> tuple[list[float], float]:
    if work.on_gpu:
        from unsloth import FastLanguageModel  # it must come before TRL, which it patches

        length, options = work.max_tokens + 512, {"load_in_4bit": True, "fast_inference": True}
        model, tokenizer = FastLanguageModel.from_pretrained(work.model, length, max_lora_rank=work.rank, **options)
        model = FastLanguageModel.get_peft_model(model, work.rank, lora_alpha=32, use_gradient_checkpointing="unsloth")
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    if not work.on_gpu:
        lora = LoraConfig(r=work.rank, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(work.model, dtype="float32"), lora)
        tokenizer = AutoTokenizer.from_pretrained(work.model, padding_side="left")
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.time())

    config = GRPOConfig(
        scratch,
        per_device_train_batch_size=SAMPLES,
        gradient_accumulation_steps=work.prompts,
        num_generations=SAMPLES,
        max_steps=work.steps,
        max_completion_length=work.max_tokens,
        temperature=work.temperature,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        use_cpu=not work.on_gpu,
        bf16=work.on_gpu,
        gradient_checkpointing=work.on_gpu,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        model, short, config, Dataset.from_list(rows), processing_class=tokenizer, callbacks=[Clock()]
    )
    trainer.train()
    key = "completions/mean_length"
    return ends, statistics.fmean(line[key] for line in trainer.state.log_history if key in line)


def measure(work: Workload, data: Path, contender: str) -> tuple[float, float, float]:
    """Seconds a step, peak GiB, and tokens an answer."""
    texts = (f"{row['instruction']}\n{row['input']}".strip("\n") for row in json.loads(data.read_bytes()))
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in texts][: work.prompts * work.steps]
    with tempfile.TemporaryDirectory() as scratch:
        ends, length = (ours if contender == "anygauge" else peer)(work, rows, scratch)
    import torch

    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = torch.cuda.max_memory_reserved() if work.on_gpu else resident
    return (ends[-1] - ends[0]) / (len(ends) - 1), peak / 2**30, length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("data", type=Path, help="a JSON list of rows with an instruction and an input")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--as", dest="contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    work = WORKLOADS[options.workload]
    if options.contender:
        return print(json.dumps(measure(work, options.data, options.contender)))
    runs: dict[str, list] = {"anygauge": [], work.peer: []}
    for _ in range(options.repeats):
        for name, own in runs.items():
            printed = subprocess.check_output([sys.executable, __file__, options.workload, options.data, "--as", name])
            own.append(json.loads(printed.splitlines()[-1]))
    print(f"| {options.workload} | Seconds a step (range) | Peak GiB | Tokens an answer |\n|---|---|---|---|")
    for name, own in runs.items():
        seconds, peaks, lengths = zip(*own, strict=True)
        speed = f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
        print(f"| {name} | {speed} | {max(peaks):.2f} | {statistics.fmean(lengths):.1f} |")


if __name__ == "__main__":
    main()
