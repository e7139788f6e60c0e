"""Pre-trains a very small Llama on a text with AdamW and with Muon, each at several rates, and compares them by tokens.

python benchmarks/muon.py tinyshakespeare.txt

Each length is a run of its own, with a whole schedule. The rates are tried at the first length. The best of each
optimizer then runs at the others, and with other seeds.
"""

import argparse
import tempfile
from pathlib import Path

import anygauge

JOB = Path(__file__).parents[1] / "examples/pretrain.yaml"
SHAPE = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 2}
SMALL = [f"model.overrides.{key}={value}" for key, value in SHAPE.items()]
SMALL += ["train.batch_size=32", "data.seq_len=64", "data.test_size=0", "train.eval_every=null"]
SMALL += ["checkpoint.every=null", "train.precision=fp32", "launch.procs=1"]


def held_out_loss(settings: list[str], kind: str, lr: float, steps: int, seed: int = 0) -> float:
    own = [f"optimizer.kind={kind}", f"optimizer.lr={lr}", f"schedule.min_lr={lr / 10}", f"train.seed={seed}"]
    own += [f"train.steps={steps}", f"schedule.warmup_steps={max(1, steps // 10)}"]
    with tempfile.TemporaryDirectory() as scratch:
        job = anygauge.load_job(JOB, [*settings, *own, f"output={Path(scratch, 'run')}"])
        loss = anygauge.train(job, quiet=True).eval_loss
    tokens = steps * job.train.batch_size * job.data.seq_len
    print(f"| {kind} | {lr:g} | {tokens:,} | {seed} | {loss:.3f} |", flush=True)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("keys", nargs="*", help="key=value, over examples/pretrain.yaml")
    parser.add_argument("--rates", nargs="+", type=float, default=[0.0015, 0.003, 0.006, 0.012, 0.024, 0.048])
    parser.add_argument("--steps", nargs="+", type=int, default=[400, 600, 800])
    parser.add_argument("--seeds", type=int, default=2, help="at the first length")
    options = parser.parse_args()
    settings, (first, *others) = [*SMALL, f"data.train={options.text}", *options.keys], options.steps
    print("| Optimizer | Rate | Tokens | Seed | Held-out loss |\n|---|---|---|---|---|")
    for kind in ("adamw", "muon"):
        best = min(options.rates, key=lambda lr: held_out_loss(settings, kind, lr, first))
        for seed in range(1, options.seeds):
            held_out_loss(settings, kind, best, first, seed)
        for steps in others:
            held_out_loss(settings, kind, best, steps)


if __name__ == "__main__":
    main()
