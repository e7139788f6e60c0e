"""GRPO: against TRL's trainer on the same samples, on several layouts, and across a resume."""

import json
from pathlib import Path

import pytest
import support
from ranks import assemble, on_ranks, train_and_record
from support import assert_near_or_zero, series

import anygauge
from anygauge.training.batches import sampled

pytestmark = pytest.mark.usefixtures("fp32_cpu")

HERE = Path(__file__).with_name("hooks") / "rewards.py"
ROWS = [
    {"prompt": [{"role": "user", "content": row["instruction"]}], "answer": row["output"], "number": number}
    for number, row in enumerate(support.chat_rows(8))
]
GRPO = ["train.method=grpo", "grpo.samples=4", "grpo.max_tokens=9", "train.batch_size=2", "train.steps=3"]
GRPO += ["schedule.shape=constant", "optimizer.eps=1e-3", "optimizer.clip_norm=0", "data.shuffle=false"]


@pytest.fixture
def rows(tmp_path):
    return support.write_rows(tmp_path / "prompts.jsonl", ROWS)


@pytest.fixture(scope="session")
def model_folder(model_folder, tmp_path_factory):
    """With many stop tokens, so that a random model's answers have all lengths."""
    made = {}

    def folder(family="llama"):
        if family not in made:
            made[family] = copy = tmp_path_factory.mktemp(family)
            for file in model_folder(family).iterdir():
                (copy / file.name).write_bytes(file.read_bytes())
            (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, *range(20, 60)]}))
        return made[family]

    return folder


@pytest.fixture
def make_job(make_job):
    return lambda *settings, **options: make_job(*GRPO, "grpo.rewards=uneven", *settings, **options)


def with_samples(job):
    """Also the answers of each round."""
    rounds, real = [], sampled.SampledSource._sample

    def sample(self, *arguments):
        rounds.append(rollouts := real(self, *arguments))
        return rollouts

    sampled.SampledSource._sample = sample
    steps = train_and_record(job, code=HERE)
    return steps, [[each.ids[each.span(at)].tolist() for at in range(len(each.lengths))] for each in rounds]


def train(job):
    return anygauge.train(job, code=HERE, quiet=True)


AS_IN_TRL = {
    "DAPO": (
        ["grpo.mask_cut=true", "grpo.passes=3", "grpo.clip_low=0.02", "grpo.clip_high=0.03"],
        {"mask_truncated_completions": True, "num_iterations": 3, "epsilon": 0.02, "epsilon_high": 0.03},
    ),
    "GRPO": (
        ["grpo.mean_over=answers", "grpo.kl_weight=0.5", "grpo.temperature=0.7"],
        {"loss_type": "grpo", "beta": 0.5, "temperature": 0.7},
    ),
    "Dr. GRPO": (
        ["grpo.mean_over=max_tokens", "grpo.scale_advantages=none", "lora.rank=4", "grpo.kl_weight=0.3"],
        {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.3},
    ),
    "GSPO": (
        [
            "grpo.ratio=sequence",
            "grpo.mean_over=answers",
            "grpo.passes=3",
            "grpo.clip_low=0.05",
            "grpo.scale_advantages=batch",
        ],
        {
            "importance_sampling_level": "sequence",
            "loss_type": "grpo",
            "num_iterations": 3,
            "epsilon": 0.05,
            "scale_rewards": "batch",
        },
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", AS_IN_TRL)
def test_losses_and_gradients_equal_trls_on_the_same_samples(make_job, model_folder, tmp_path, name):
    from datasets import Dataset
    from hooks import rewards
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    settings, options = AS_IN_TRL[name]
    settings = [*settings, "grpo.rewards=uneven,sometimes,later", "grpo.reward_weights=1,0.5,-2"]
    job = make_job(*settings, "parallel.micro_batch_tokens=48")
    ((recorded, rounds),) = on_ranks(1, with_samples, job)
    model, gradients = support.load_reference(model_folder()), []
    if job.lora:  # a run at rate 0 leaves the adapter that both start from
        start = train(make_job(*settings, "optimizer.lr=0", "train.steps=1", output="start"))
        model = support.load_reference(model_folder(), start.model, trainable=True)

    class Recorder(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.append({name: each.clone() for name, each in support.reference_gradients(model).items()})

    class OnOurSamples(GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            return rounds.pop(0), None, None

    same = {"learning_rate": 3e-3, "adam_epsilon": 1e-3, "max_grad_norm": 0, "max_steps": 3, "num_generations": 4}
    same |= {"lr_scheduler_type": "constant", "per_device_train_batch_size": 8, "shuffle_dataset": False}
    same |= {"max_completion_length": 9, "reward_weights": [1, 0.5, -2]}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "logging_steps": 1}
    trainer = OnOurSamples(
        model,
        [rewards.uneven, rewards.sometimes, rewards.later],
        GRPOConfig(str(tmp_path / "theirs"), **same, **plain, **options, disable_tqdm=True),
        Dataset.from_list(ROWS),
        processing_class=AutoTokenizer.from_pretrained(model_folder()),
        callbacks=[Recorder()],
    )
    trainer.train()
    theirs = [line for line in trainer.state.log_history if "loss" in line]
    keys = {
        "loss": "loss",
        "reward": "reward",
        "reward_std": "reward_std",
        "reward/sometimes": "rewards/sometimes/mean",
    }
    keys |= {"kl": "kl", "answer_tokens": "completions/mean_length", "cut_share": "completions/clipped_ratio"}
    for ours, line in zip(support.metrics(job.output), theirs, strict=True):
        shared = {own: line[key] for own, key in keys.items() if key in line}
        assert {key: ours[key] for key in shared} == pytest.approx(shared, rel=1e-4, abs=1e-5)
    if job.grpo.passes > 1:
        assert 0 < series(job.output, "clipped_share")[-1][1] < 1
    elif name == "GRPO":
        assert series(job.output, "entropy")[0][1] == pytest.approx(theirs[0]["entropy"], rel=1e-4)
    for step, expected in enumerate(gradients):
        assert_near_or_zero(assemble([recorded], step, "gradients"), expected)
