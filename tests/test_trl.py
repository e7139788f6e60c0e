"""TRL's recipes, against TRL's own trainers, which read the same file."""

import json
import random
from pathlib import Path

import datasets
import pytest
import support
import trl
import yaml
from support import assert_near, command, series
from transformers import AutoTokenizer

import anygauge
from anygauge.dialects.usage import command_line
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

pytestmark = pytest.mark.usefixtures("fp32_cpu")

COMMON = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2, "logging_steps": 1}
COMMON |= {"bf16": False, "use_cpu": True, "train_sampling_strategy": "sequential", "save_strategy": "no"}
COMMON |= {"adam_epsilon": 1e-4, "disable_tqdm": True, "gradient_checkpointing": False}
ONE_PASS = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
PAIRS = support.pair_rows(8)
# KTO's baseline joins prompts with other rows' answers, and we cut those to the longest row.
LONGEST = {"prompt": "small river " * 4, "chosen": "under north " * 5}


def said(role, text):
    return [{"role": role, "content": text}]


ROWS = {
    "chats": [
        {
            "messages": said("user", row["prompt"])
            + said("assistant", row["chosen"])
            + said("user", "red")
            + said("assistant", row["rejected"])
        }
        for row in PAIRS
    ],
    "texts": [{"text": row["chosen"], "instruction": "unread", "output": "unread"} for row in PAIRS],
    "completions": [{"prompt": row["prompt"] + " ", "completion": row["chosen"]} for row in PAIRS],
    "chat completions": [
        {"prompt": said("user", row["prompt"]), "completion": said("assistant", row["chosen"])} for row in PAIRS
    ],
    "text pairs": [row | {"chosen": " " + row["chosen"], "rejected": " " + row["rejected"]} for row in PAIRS],
    "labelled": [
        {"prompt": said("user", row["prompt"]), "completion": said("assistant", row["chosen"]), "label": place % 3 > 0}
        for place, row in enumerate([*PAIRS[1:], LONGEST])
    ],
    "chat pairs": [
        {side: said("user", row["prompt"]) + said("assistant", row[side]) for side in ("chosen", "rejected")}
        for row in PAIRS
    ],
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recipe(name="recipe.yaml", **keys):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(
        yaml.safe_dump({"model_name_or_path": "some/model", "dataset_name": "some/rows", "output_dir": "out"} | keys)
    )
    return name


def job_with(*words, **keys):
    return anygauge.load_job(recipe(**keys), words)


def trained_by_trl(trainer, file, start=None):
    """As TRL's own scripts put it together. `start` is an adapter whose weights the new one takes."""
    import peft

    name = trainer.upper()
    parser = trl.TrlParser((trl.ScriptArguments, getattr(trl, f"{name}Config"), trl.ModelConfig))
    script, arguments, model = parser.parse_args_and_config(["--config", file, "--output_dir", "theirs"])
    rows = datasets.Dataset.from_list(
        [json.loads(line) for line in Path(script.dataset_name, "train.jsonl").read_text().splitlines()]
    )
    made = getattr(trl, f"{name}Trainer")(
        model=model.model_name_or_path, args=arguments, train_dataset=rows, peft_config=trl.get_peft_config(model)
    )
    if start:
        peft.set_peft_model_state_dict(made.model, peft.load_peft_weights(str(start)))
    made.train()
    return made.model, [line for line in made.state.log_history if "loss" in line]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("trainer", "rows", "keys"),
    [
        ("sft", "chats", {"max_length": 56, "warmup_steps": 0.3, "lr_scheduler_type": "cosine", "learning_rate": 3e-3}),
        ("sft", "texts", {}),
        ("sft", "completions", {"loss_type": "dft", "learning_rate": 3e-3, "adam_epsilon": 1e-5}),
        ("sft", "completions", {"use_peft": True, "lora_dropout": 0.0, "learning_rate": 1e-2}),
        ("sft", "chat completions", {"weight_decay": 0.5, "learning_rate": 3e-3}),
        ("dpo", "text pairs", {"learning_rate": 1e-3, "max_length": 10}),
        ("dpo", "chat pairs", {"use_peft": True, "beta": 0.5, "learning_rate": 1e-2}),
        ("kto", "labelled", ONE_PASS | {"undesirable_weight": 2.0, "learning_rate": 1e-3}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_losses_rates_and_weights_equal_those_of_trl(model_folder, trainer, rows, keys):
    Path("rows").mkdir()
    support.write_rows(Path("rows/train.jsonl"), ROWS[rows])
    file = recipe(**COMMON | keys, model_name_or_path=str(model_folder("qwen2")), dataset_name="rows")
    job, start = anygauge.load_job(file, ["--trainer", trainer]), None
    assert job.data.shuffle == (trainer == "kto")
    if job.data.shuffle:  # the two draw other random numbers
        order = datasets.Dataset.from_list(ROWS[rows]).shuffle(seed=42)
        job.data.train, job.data.shuffle = str(support.write_rows(Path("shuffled.jsonl"), order)), False
    result = anygauge.train(job, quiet=True)
    if keys.get("use_peft"):  # a run at rate 0 leaves the adapter that both start from
        still = anygauge.load_job(file, ["--trainer", trainer, "output=start", "optimizer.lr=0", "train.steps=1"])
        start = anygauge.train(still, quiet=True).model
    model, theirs = trained_by_trl(trainer, file, start)
    assert len(theirs) == 4
    for ours, key in (("loss", "loss"), ("grad_norm", "grad_norm"), ("lr", "learning_rate")):
        assert [value for _, value in series(result.output, ours)] == pytest.approx([e[key] for e in theirs], rel=1e-4)
    assert_near(support.saved_tensors(result.model), support.trained_by_logical_name(model))


@pytest.mark.parametrize("rows", ["text pairs", "chat pairs"])
def test_a_recipe_that_cuts_prompts_has_the_pairs_of_those_releases(model_folder, rows):
    """TRL 0.25 tokenized the three texts apart, added EOS, and kept the prompt's end and then the sequence's."""
    support.write_rows(Path("rows.jsonl"), ROWS[rows])
    keys = {"model_name_or_path": str(model_folder()), "dataset_name": "rows.jsonl", "output_dir": "dpo"}
    assert command("prepare", recipe(**keys, max_prompt_length=3, max_length=8), "--dump", "dump").exit_code == 0
    tokenizer, expected = AutoTokenizer.from_pretrained(model_folder()), []
    for row in ROWS[rows]:
        texts = trl.maybe_apply_chat_template(trl.maybe_extract_prompt(row), tokenizer)
        for side in ("chosen", "rejected"):
            prompt, answer = (tokenizer.encode(texts[key], add_special_tokens=False) for key in ("prompt", side))
            ids, labels = prompt[-3:] + answer, [False] * len(prompt[-3:]) + [True] * (len(answer) + 1)
            expected.append({"ids": [*ids, tokenizer.eos_token_id][-8:], "trained": [False, *labels[-8:][1:]]})
    assert list(map(json.loads, Path("dump").read_text().splitlines())) == expected


def test_a_prompt_to_sample_from_keeps_its_end(model_folder):
    support.write_rows(Path("rows.jsonl"), [{"prompt": said("user", row["prompt"])} for row in PAIRS])
    keys = {"model_name_or_path": str(model_folder()), "dataset_name": "rows.jsonl", "reward_funcs": ["length"]}
    whole, cut = (
        gather_inputs(job_with("grpo.rewards=length", **keys, max_prompt_length=most), Reporter()).datasets.train
        for most in (None, 5)
    )
    assert [cut[row][0].tolist() for row in range(8)] == [whole[row][0][-5:].tolist() for row in range(8)]


@pytest.mark.parametrize(
    ("name", "keys", "method"),
    [
        ("recipe.yaml", {"packing": False}, "auto"),
        ("recipe.yaml", {}, "auto"),
        ("recipe.yaml", {"beta": 0.2, "output_dir": "out/zephyr-dpo"}, "dpo"),
        ("orpo/full.yaml", {"beta": 0.2, "output_dir": "after-dpo"}, "orpo"),
        ("recipe.yaml", {"desirable_weight": 2}, "kto"),
        ("recipe.yaml", {"loss_type": "simpo", "cpo_alpha": 0}, "simpo"),
        ("recipe.yaml", {"center_rewards_coefficient": 0.01}, "reward"),
        ("recipe.yaml", {"teacher_model_name_or_path": "t", "max_completion_length": 9}, "distill"),
        ("sft.yaml", {"reward_funcs": ["mine.accuracy"], "use_peft": True}, "grpo"),
    ],
)
def test_the_trainer_is_found_by_the_keys_and_then_by_name(name, keys, method):
    assert anygauge.load_job(recipe(name, **keys), ignore_unknown=True).train.method == method


def test_where_the_trainer_is_in_doubt_the_command_says_it():
    doubtful = {"recipe.yaml": {"beta": 0.1}, "rloo.yaml": {"num_generations": 4, "reward_funcs": "a"}}
    for name, keys in (doubtful | {"sft.yaml": {"max_seq_length": 9, "packing": False, "reward_funcs": "a"}}).items():
        with pytest.raises(anygauge.InputError, match="--trainer "):
            anygauge.load_job(recipe(name, **keys))
    _, *words = command_line("trl", ["kto", "--config", "recipe.yaml", "--learning_rate", "3e-6"])
    converted = yaml.safe_load(command("convert", *words).stdout)
    assert (converted["train"]["method"], converted["optimizer"]["lr"]) == ("kto", 3e-6)


@pytest.mark.filterwarnings("ignore")
def test_grpos_keys_and_defaults_are_those_of_its_config():
    import trl

    rng = random.Random(0)
    for _ in range(10):
        keys = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": rng.choice([2, 4]), "bf16": False}
        keys |= rng.choice([{}, {"steps_per_generation": 8}, {"generation_batch_size": 48, "num_generations": 4}])
        keys |= rng.choice([{}, {"beta": 0.04, "epsilon_high": 0.28, "num_iterations": 2, "scale_rewards": False}])
        job, theirs = job_with(**keys, reward_funcs=["mine.short"]), trl.GRPOConfig("theirs", **keys)
        ours, answers = job.grpo, job.train.batch_size * job.grpo.samples
        assert (answers, answers * ours.steps_per_round) == (
            4 * theirs.gradient_accumulation_steps,
            theirs.generation_batch_size,
        )
        assert (ours.max_tokens, ours.kl_weight, ours.passes) == (
            theirs.max_completion_length,
            theirs.beta,
            theirs.num_iterations,
        )
        assert (ours.clip_low, ours.clip_high, ours.scale_advantages) == (
            theirs.epsilon,
            theirs.epsilon_high,
            theirs.scale_rewards,
        )
        assert (job.optimizer.lr, ours.rewards) == (theirs.learning_rate, ["short"])
    assert job_with(per_device_train_batch_size=4, num_generations=14, reward_funcs="a").train.batch_size == 2
    with pytest.raises(anygauge.InputError, match="must divide the 8 answers"):
        job_with("launch.procs=2", per_device_train_batch_size=4, num_generations=14, reward_funcs="a")


@pytest.mark.parametrize(
    ("keys", "prompt"),
    [
        ({"reward_funcs": ["mine.format"]}, "red"),
        ({"reward_funcs": ["format"], "dataset_prompt_column": "problem"}, said("user", "blue")),
    ],
    ids=["TRL", "open-r1"],
)
def test_a_grpo_recipe_trains_with_rewards_from_code(model_folder, keys, prompt):
    support.write_rows(Path("rows.jsonl"), [{"prompt": "red", "problem": "blue", "input": "unread"}] * 2)
    seen = []

    def format(prompts, completions, **columns):
        seen.extend(prompts)
        return list(range(len(completions)))

    keys |= {"model_name_or_path": str(model_folder()), "dataset_name": "rows.jsonl", "max_completion_length": 4}
    result = anygauge.train(job_with(**COMMON | keys, num_generations=2), code=format, quiet=True)
    assert len(series(result.output, "reward")) == 2 and seen == [prompt] * 8


def test_a_mixture_keeps_its_splits_shares_and_template():
    listed = [{"id": "a/b", "config": "c", "split": "train_sft", "weight": 0.25}, {"id": "d/e", "split": "train[:7]"}]
    job = job_with(dataset_mixture={"datasets": listed, "test_split_size": 100}, chat_template=support.CHAT_TEMPLATE)
    assert [each.model_dump(exclude_none=True, exclude={"columns", "roles"}) for each in job.data.entries("train")] == [
        {"source": "a/b", "config": "c", "split": "train_sft", "sample": 0.25},
        {"source": "d/e", "max_rows": 7},
    ]
    assert (job.data.val_size, job.data.template) == (100, support.CHAT_TEMPLATE)
    Path("native.yaml").write_text(command("convert", "recipe.yaml").stdout)
    assert anygauge.load_job("native.yaml") == job
    assert job_with(eval_strategy="epoch").data.entries("val")[0].split == "test" and not job_with().data.val


def test_ranks_that_accelerate_gives_to_one_example_do_not_multiply_the_batch(monkeypatch):
    monkeypatch.setenv("PARALLELISM_CONFIG_CP_SIZE", "4")
    assert job_with("launch.procs=8", per_device_train_batch_size=3).train.batch_size == 6


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"loss_type": "ipo", "output_dir": "dpo"}, "loss_type=ipo: it is not supported"),
        ({"packing": True, "packing_strategy": "wrapped"}, "packing_strategy=wrapped"),
        ({"loss_type": "simpo"}, "cpo_alpha=1.0 .by default."),
        ({"dataset_train_split": "train[10:20]"}, "only a split or its first rows"),
        ({"use_peft": True, "lora_target_modules": r".*layers\.[0-3]\..*q_proj"}, "in each layer"),
        ({"use_peft": True, "lora_target_modules": "(q_proj"}, "not a usable regular expression"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_would_be_another_run_is_refused(keys, message):
    with pytest.raises(anygauge.InputError, match=message):
        job_with(**keys)
