"""DPO, against TRL's trainer."""

import json
import math

import pytest
import support
from ranks import assemble, on_ranks, train_and_record
from support import assert_near_or_zero, series

import anygauge
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

pytestmark = pytest.mark.usefixtures("fp32_cpu")

PAIRS = support.pair_rows(12)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def rows(tmp_path):
    return support.write_rows(tmp_path / "pairs.jsonl", PAIRS)


def sides(job):
    pairs = gather_inputs(job, Reporter()).datasets.train
    return [[(each.inputs.tolist(), each.targets.tolist()) for each in pairs.segments(i)] for i in range(len(pairs))]


@pytest.mark.parametrize("lora", [[], ["lora.rank=4"]], ids=["full", "LoRA"])
def test_losses_and_gradients_equal_trls(make_job, model_folder, tmp_path, lora):
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    settings = ["data.shuffle=false", "schedule.shape=constant", "optimizer.eps=1e-3", "optimizer.clip_norm=0", *lora]
    job = make_job(*settings, "train.dpo_beta=0.3", "parallel.micro_batch_tokens=150")
    recorded = on_ranks(1, train_and_record, job)
    model, gradients = support.load_reference(model_folder()), []
    options = {"ref_model": support.load_reference(model_folder())}
    if lora:  # a run at rate 0 leaves the adapter that both start from
        start = anygauge.train(make_job(*settings, "optimizer.lr=0", "train.steps=1", output="start"), quiet=True)
        model, options = support.load_reference(model_folder(), start.model, trainable=True), {}

    class Recorder(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.append({name: each.clone() for name, each in support.reference_gradients(model).items()})

    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    texts = [
        {"prompt": tokenizer.apply_chat_template([user(row["prompt"])], tokenize=False, add_generation_prompt=True)}
        | {side: row[side] for side in ("chosen", "rejected")}
        for row in PAIRS
    ]
    same = {"beta": 0.3, "learning_rate": 3e-3, "adam_epsilon": 1e-3, "max_grad_norm": 0, "num_train_epochs": 1}
    same |= {"lr_scheduler_type": "constant", "per_device_train_batch_size": 4, "train_sampling_strategy": "sequential"}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "logging_steps": 1}
    trainer = DPOTrainer(
        model,
        args=DPOConfig(str(tmp_path / "theirs"), **same, **plain, disable_tqdm=True),
        train_dataset=Dataset.from_list(texts),
        processing_class=tokenizer,
        callbacks=[Recorder()],
        **options,
    )
    trainer.train()
    theirs = [line for line in trainer.state.log_history if "loss" in line]
    assert len(theirs) == 3 and theirs[2]["loss"] != pytest.approx(math.log(2), rel=1e-3)
    for ours, key in (("loss", "loss"), ("reward_margin", "rewards/margins")):
        expected = [line[key] for line in theirs]
        assert [value for _, value in series(job.output, ours)] == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert series(job.output, "reward_accuracy")[2][1] == theirs[2]["rewards/accuracies"]
    for step, expected in enumerate(gradients):
        assert_near_or_zero(assemble(recorded, step, "gradients"), expected)


def test_a_pair_that_a_mixture_repeats_within_a_micro_batch_counts_each_time(make_job, tmp_path):
    few, many = (support.write_rows(tmp_path / f"{n}.jsonl", PAIRS[n : 2 * n]) for n in (1, 4))
    settings = (f"data.train=[{few}, {many}]", "data.weights=[1, 1]", "train.steps=2")
    together, apart = (
        anygauge.train(make_job(*settings, f"parallel.micro_batch_tokens={size}", output=str(size)), quiet=True).output
        for size in (4096, 1)
    )
    assert series(together)[0][1] == pytest.approx(math.log(2), rel=1e-5)
    assert dict(series(together, "grad_norm")) == pytest.approx(dict(series(apart, "grad_norm")), rel=1e-3)


def test_a_plan_knows_pairs(make_job):
    job = make_job("lora.rank=4", "train.epochs=1", "data.seq_len=96")
    planned, result = anygauge.plan(job, dry_run=True, quiet=True), anygauge.train(job, quiet=True)
    assert (planned.steps, planned.tokens) == (result.steps, sum(n for _, n in series(job.output, "tokens")))
    assert planned.dry_run_ranks == [0] and "reference model" in str(planned.notes)
    unread = anygauge.plan(make_job("data.train=owner/pairs", "data.mode=pairs", "data.seq_len=96"), quiet=True)
    assert unread.tokens_per_step == 4 * 2 * 96


def test_every_layout_of_a_pair_gives_the_same_tokens(make_job, tmp_path):
    def layouts(prompt, chosen, rejected):
        asked = [user(prompt)]
        return [
            {"instruction": prompt, "input": "", "chosen": chosen, "rejected": rejected},
            {"prompt": asked, "chosen": [assistant(chosen)], "rejected": [assistant(rejected)]},
            {"prompt": prompt, "chosen": [*asked, assistant(chosen)], "rejected": [*asked, assistant(rejected)]},
            {"conversations": [{"from": "human", "value": prompt}]}
            | {"chosen": {"from": "gpt", "value": chosen}, "rejected": {"from": "gpt", "value": rejected}},
            {"instruction": prompt, "output": [chosen, rejected]},
        ]

    other = support.write_rows(tmp_path / "other.jsonl", layouts(**PAIRS[0]))
    assert sides(make_job(f"data.train={other}")) == sides(make_job())[:1] * 5
    (tmp_path / "sheet.csv").write_text("Q;Good;Bad\n" + ";".join(PAIRS[0].values()))
    mapped = make_job(f"data.train={tmp_path / 'sheet.csv'}", "data.columns={prompt: Q, chosen: Good, rejected: Bad}")
    assert sides(mapped) == sides(make_job())[:1]


@pytest.mark.parametrize("template", ["auto", "default"])
def test_long_pairs_keep_one_prompt_and_fit(make_job, template):
    limit = 36 if template == "auto" else 20
    pairs = sides(make_job(f"data.template={template}", f"data.seq_len={limit}"))
    assert max(len(inputs) for pair in pairs for inputs, _ in pair) == limit
    for pair in pairs:
        one, other = (inputs[: 1 + next(i for i, id in enumerate(targets) if id >= 0)] for inputs, targets in pair)
        assert one == other


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "chosen": "b"}, "line 2.*'rejected' is missing"),
        ({"chosen": "a", "rejected": "b"}, "has no prompt"),
        ({"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("b")]}, "the same prompt"),
    ],
)
def test_a_bad_pair_is_named(make_job, tmp_path, row, message):
    with pytest.raises(anygauge.InputError, match=message):
        anygauge.prepare(make_job(f"data.train={support.write_rows(tmp_path / 'bad.jsonl', [PAIRS[0], row])}"))


@pytest.mark.parametrize("lose_references", [False, True])
def test_a_resume_keeps_the_reference_that_the_run_started_with(make_job, tmp_path, lose_references):
    settings = ("schedule.shape=constant", "data.val_size=3", "train.eval_every=2")
    whole = anygauge.train(make_job(*settings, "train.steps=4", output="whole"), quiet=True)
    anygauge.train(make_job(*settings, "train.steps=2"), quiet=True)
    if lose_references:
        (tmp_path / "run/references.npz").write_bytes(b"PK")
    support.assert_same_run(anygauge.train(make_job(*settings, "train.steps=4"), quiet=True).output, whole.output)
    assert series(whole.output, "eval_loss")[0][1] == pytest.approx(math.log(2))


def test_a_continued_adapter_is_its_own_reference_unless_the_base_is_asked_for(make_job, tmp_path):
    first = anygauge.train(make_job("lora.rank=4", "train.epochs=4", "data.val_size=2", output="first"), quiet=True)
    assert first.loss < 0.6 and not (tmp_path / "first/references.npz").exists()
    for reference, loss in (("start", math.log(2)), ("base", first.eval_loss)):
        settings = (f"lora.adapter={first.output}", f"train.dpo_reference={reference}", "data.val_size=2")
        again = anygauge.train(make_job(*settings, "train.steps=1", output=reference), quiet=True)
        assert series(again.output, "eval_loss")[0][1] == pytest.approx(loss, rel=1e-4)


def test_eval_scores_the_chosen_answers(make_job, rows, tmp_path):
    run = anygauge.train(make_job("train.steps=1"), quiet=True).output
    chosen = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
    files = (rows, support.write_rows(tmp_path / "chosen.jsonl", chosen))
    one, other = (anygauge.evaluate(run, {"data.val": file}, quiet=True)[file.name] for file in files)
    assert one == other


def test_llamafactorys_stage_dpo_trains(model_folder, tmp_path):
    support.write_rows(
        tmp_path / "votes.jsonl", [dict(zip(("q", "up", "down"), row.values(), strict=True)) for row in PAIRS]
    )
    entry = {
        "file_name": "votes.jsonl",
        "ranking": True,
        "columns": {"prompt": "q", "chosen": "up", "rejected": "down"},
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps({"votes": entry}))
    flags = [f"--model_name_or_path={model_folder()}", f"--dataset_dir={tmp_path}", f"--output_dir={tmp_path / 'run'}"]
    flags += ["--dataset=votes", "--stage=dpo", "--pref_beta=0.5", "--learning_rate=1e-2", "--template=default"]
    job = anygauge.load_job(None, [*flags, "--pref_loss=sigmoid"], dialect="llamafactory")
    assert job.train.dpo_beta == 0.5 and anygauge.train(job, quiet=True).loss < 0.5
    with pytest.raises(anygauge.InputError, match="pref_loss=ipo: it is not supported"):
        anygauge.load_job(None, [*flags, "--pref_loss=ipo"], dialect="llamafactory")
    with pytest.raises(anygauge.InputError, match="don't suit the stage sft"):
        anygauge.load_job(None, [*flags, "--stage=sft"], dialect="llamafactory")


def test_a_model_of_transformers_learns_preferences_too(make_job, model_folder, tmp_path):
    shape = {"model_type": "phi", "vocab_size": support.VOCABULARY, "hidden_size": 16, "intermediate_size": 16}
    (tmp_path / "config.json").write_text(json.dumps(shape | {"num_hidden_layers": 1, "num_attention_heads": 2}))
    settings = [f"model.source={tmp_path}", f"model.tokenizer={model_folder()}", "model.init=random", "train.epochs=6"]
    losses = [loss for _, loss in series(anygauge.train(make_job(*settings), quiet=True).output)]
    assert losses[0] == pytest.approx(math.log(2), rel=1e-5) and losses[-1] < 0.67
