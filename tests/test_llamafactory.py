"""LLaMA-Factory's jobs, against transformers' Trainer, on which it runs."""

import json
import random
import re
import shlex
import sys

import pytest
import support
import torch
import transformers
import yaml
from launching import launch_fixture, machines, needs  # noqa: F401
from support import assert_near, command, series

import anygauge
from anygauge.optim.schedule import learning_rate
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

pytestmark = pytest.mark.usefixtures("fp32_cpu")

CORPUS = support.SHARED / "corpus"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.json").write_text(json.dumps(support.chat_rows(14)))
    write_info(rows={"file_name": "rows.json"}, alpaca_gpt4_en={"file_name": "rows.json"})


def write_info(**entries):
    with open("data/dataset_info.json", "w") as file:  # noqa: PTH123
        json.dump(entries, file)


def write_job(name="job.yaml", **keys):
    with open(name, "w") as file:  # noqa: PTH123
        yaml.safe_dump({"model_name_or_path": "some/model", "dataset": "rows", "output_dir": "out"} | keys, file)
    return name


def job_with(*overrides, **keys):
    return anygauge.load_job(write_job(**keys), overrides)


ADAMW_BLOCK = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}}}


@pytest.mark.parametrize("method", [{"lora_rank": 4, "use_rslora": True}, {"finetuning_type": "full"}])
def test_losses_and_weights_equal_those_of_a_trainer(model_folder, tmp_path, method):
    from peft import PeftModel

    shared = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 3e-3}
    shared |= {"weight_decay": 0.5, "max_grad_norm": 0.5, "num_train_epochs": 1.6, "warmup_steps": 0.2}
    shared |= {"lr_scheduler_type": "cosine", "logging_steps": 1, "adam_epsilon": 1e-4, "use_cpu": True}
    keys = {"model_name_or_path": str(model_folder("qwen2")), "template": "default", "disable_shuffling": True}
    job = job_with(**keys | shared | method)
    result, model = anygauge.train(job, quiet=True), support.load_reference(model_folder("qwen2"))
    if job.lora:  # a run at rate 0 leaves the adapter that both start from
        start = anygauge.train(job_with("output=start", "optimizer.lr=0", "train.steps=1", **keys | method), quiet=True)
        config = json.loads((start.model / "adapter_config.json").read_text()) | {"lora_alpha": 8, "use_rslora": True}
        (start.model / "adapter_config.json").write_text(json.dumps(config))
        model = PeftModel.from_pretrained(model, start.model, is_trainable=True)

    examples = gather_inputs(job, Reporter()).datasets.train
    pairs = [(support.as_tensor(ids), torch.tensor(trained)) for ids, trained in map(examples.__getitem__, range(14))]

    def collate(rows):
        ids, labels = zip(*((ids, ids.masked_fill(~trained, -100)) for ids, trained in rows), strict=True)
        pad = torch.nn.utils.rnn.pad_sequence
        return {"input_ids": pad(list(ids), True), "labels": pad(list(labels), True, -100)}

    arguments = transformers.TrainingArguments(
        tmp_path / "theirs", **shared, train_sampling_strategy="sequential", save_strategy="no", disable_tqdm=True
    )
    trainer = transformers.Trainer(model, arguments, collate, pairs)
    trainer.train()
    theirs = [line for line in trainer.state.log_history if "loss" in line]
    assert len(theirs) == 7
    for ours, key in (("loss", "loss"), ("grad_norm", "grad_norm"), ("lr", "learning_rate")):
        assert [value for _, value in series(result.output, ours)] == pytest.approx([e[key] for e in theirs], rel=1e-4)
    assert_near(support.saved_tensors(result.model), support.trained_by_logical_name(model))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("linear", "cosine", "cosine_with_restarts", "polynomial", "constant")),
        *((name, {}) for name in ("constant_with_warmup", "inverse_sqrt", "warmup_stable_decay")),
        ("cosine_with_min_lr", {"min_lr": 2e-5}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.3}),
        (
            "warmup_stable_decay",
            {"num_stable_steps": 3, "num_decay_steps": 5, "decay_type": "1-sqrt", "min_lr_ratio": 0.1},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Both num_training_steps")
def test_every_rate_is_that_of_transformers(name, options):
    rng = random.Random(0)
    for _ in range(8):
        steps, ratio = rng.randint(2, 60), rng.choice([0.03, 0.1, 0.45])
        given = rng.choice(
            [{"warmup_steps": rng.randint(1, 12)}, *[{"warmup_ratio": ratio}] * ("decay_type" not in options)]
        )
        job = job_with(lr_scheduler_type=name, lr_scheduler_kwargs=json.dumps(options), learning_rate=1e-4, **given)
        warmup = given.get("warmup_steps") or -(-round(100 * ratio) * steps // 100)
        rest = max(steps - warmup, 0)
        its_own = {"num_stable_steps": rest // 3, "num_decay_steps": rest - rest // 3} if "stable" in name else {}
        optimizer = torch.optim.SGD([torch.zeros(1)], 1e-4)
        (factor,) = transformers.get_scheduler(name, optimizer, warmup, steps, its_own | options).lr_lambdas
        ours = [learning_rate(job.schedule, 1e-4, step + 1, steps) for step in range(steps)]
        assert ours == pytest.approx([1e-4 * factor(step) for step in range(steps)], rel=1e-9, abs=1e-18), given


def test_fp8_becomes_the_precision():
    assert job_with(fp8=True, bf16=True).train.precision == "fp8"


def test_the_flags_of_2023_are_todays_keys_and_say_where_the_defaults_differed():
    old = {"prompt_template": "alpaca", "dev_ratio": 0.25, "evaluation_strategy": "epoch", "max_source_length": 100}
    job = job_with(**old)
    assert job == job_with(template="alpaca", val_size=0.25, eval_strategy="epoch", cutoff_len=612)
    assert (job.lora.rank, job.lora.alpha, job.lora.dropout, job.lora.targets) == (8, 16, 0, "all")
    for difference in ("it was 32", "it was 0.1", "began with BOS", "share one limit of 612"):
        assert difference in "".join(job.origin.changes)
    assert (
        "it was 32" not in "".join(job_with().origin.changes) and "it was 32" in command("convert", "job.yaml").stderr
    )


def test_columns_and_tags_are_read_as_dataset_info_names_them(model_folder, tmp_path):
    rows = support.chat_rows(6)
    renamed = [{"q": row["instruction"], "a": row["output"], "input": "unread", "system": "unread"} for row in rows]
    chats = [
        {"talk": [{"who": "me", "said": row["instruction"]}, {"who": "bot", "said": row["output"]}]} for row in rows
    ]
    for name, content in (("plain", rows), ("renamed", renamed), ("chats", chats)):
        support.write_rows(tmp_path / f"data/{name}.jsonl", content)
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "bot"}
    write_info(
        plain={"file_name": "plain.jsonl"},
        renamed={"file_name": "renamed.jsonl", "columns": {"prompt": "q", "response": "a"}},
        chats={"file_name": "chats.jsonl", "formatting": "sharegpt", "columns": {"messages": "talk"}, "tags": tags},
    )
    job = job_with(model_name_or_path=str(model_folder()), dataset="plain, renamed,chats", max_samples=4)
    examples = gather_inputs(job, Reporter()).datasets.train
    ids = [examples[index][0].tolist() for index in range(len(examples))]
    assert len(ids) == 12 and ids[:4] == ids[4:8] == ids[8:]
    with pytest.raises(anygauge.InputError, match=r"no data set plane\. Did you mean plain"):
        job_with(dataset="plane")


def test_a_row_is_read_only_in_the_format_that_dataset_info_gives(model_folder, tmp_path):
    rows, other = support.chat_rows(2), [{"role": "user", "content": "not"}, {"role": "assistant", "content": "this"}]
    chats = [[{"from": "human", "value": row["instruction"]}, {"from": "gpt", "value": row["output"]}] for row in rows]
    unread = {"messages": other, "reasoning_content": "nor this", "context": "nor this", "label": False}
    support.write_rows(tmp_path / "data/plain.jsonl", rows)
    support.write_rows(tmp_path / "data/alpaca.jsonl", [row | unread for row in rows])
    support.write_rows(tmp_path / "data/sharegpt.jsonl", [{"conversations": chat} | unread for chat in chats])
    formats = {name: {"file_name": f"{name}.jsonl", "formatting": name} for name in ("alpaca", "sharegpt")}
    write_info(plain={"file_name": "plain.jsonl"}, **formats)
    job = job_with(model_name_or_path=str(model_folder()), dataset="plain,alpaca,sharegpt", template="qwen3")
    examples = gather_inputs(job, Reporter()).datasets.train
    ids = [examples[index][0].tolist() for index in range(len(examples))]
    assert len(ids) == 6 and ids[:2] == ids[2:4] == ids[4:]


def test_a_kto_tag_that_dataset_info_names_keeps_the_bad_answers_out(model_folder, tmp_path):
    rows = [row | {"liked": place == 0} for place, row in enumerate(support.chat_rows(3))]
    support.write_rows(tmp_path / "data/rows.jsonl", rows)
    columns = {"prompt": "instruction", "response": "output", "kto_tag": "liked"}
    write_info(rows={"file_name": "rows.jsonl", "columns": columns})
    assert len(gather_inputs(job_with(model_name_or_path=str(model_folder())), Reporter()).datasets.train) == 1


@pytest.mark.parametrize(
    ("entry", "source"),
    [
        ({"subset": "main"}, {"source": "some/set", "config": "main"}),
        ({"subset": "main", "split": "test"}, {"source": "some/set", "config": "main", "split": "test"}),
        ({}, {"source": "some/set"}),
        ({"folder": "python"}, {"source": "some/set:python/*"}),
    ],
)
def test_a_subset_on_the_hub_gives_only_the_split_that_is_named(entry, source):
    write_info(rows={"hf_hub_url": "some/set"} | entry)
    (found,) = job_with().data.entries("train")
    assert found.model_dump(exclude_none=True, exclude={"columns", "roles"}) == source


def test_with_no_half_type_named_whole_weights_train_in_fp32(monkeypatch):
    assert [job_with(finetuning_type=kind).train.precision for kind in ("full", "lora")] == ["fp32", "auto"]
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert job_with(finetuning_type="full").train.precision == "bf16"


def test_deepspeeds_own_optimizer_and_scheduler():
    adam = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
    config = {"_comment": "", "optimizer": adam, "scheduler": {"type": "WarmupDecayLR"}}
    job = job_with(deepspeed=config, lr_scheduler_type="constant", warmup_steps=5, weight_decay=0.1)
    assert (job.schedule.shape, job.schedule.warmup_steps) == ("linear", 5)
    assert job_with(deepspeed=config, lr_scheduler_type="warmup_stable_decay").schedule.decay_steps is None
    assert [each for each in job.origin.changes if "DeepSpeed takes" in each] == [
        "weight_decay=0.1: ANOTHER RUN: it is applied, where DeepSpeed takes 0 as its file has no "
        "optimizer.params.weight_decay"
    ]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ("rows", 64, True)),
        ({"packing": True}, ("packs", 63, True)),
        ({"neat_packing": True}, ("packs", 63, False)),
        ({"stage": "pt"}, ("blocks", 64, True)),
        ({"stage": "pt", "packing": True}, ("blocks", 63, True)),
        ({"stage": "pt", "packing": False}, ("rows", 64, True)),
    ],
    ids=str,
)
def test_packing_decides_what_an_example_is(keys, expected):
    data = job_with(cutoff_len=64, **keys).data
    assert (data.mode, data.seq_len, data.attend_across_documents) == expected


def test_well_known_data_sets_need_no_dataset_info():
    job = job_with(dataset="openorca,ultrachat_200k,mine", dataset_dir="nowhere")
    orca, chat, mine = job.data.entries("train")
    assert (orca.source, orca.columns["instruction"], orca.columns["input"]) == ("Open-Orca/OpenOrca", "question", None)
    assert (chat.source, chat.split, mine.source) == ("HuggingFaceH4/ultrachat_200k", "train_sft", "nowhere/mine.json")
    assert "nowhere/dataset_info.json: absent" in "".join(job.origin.changes)


def test_deepspeed_takes_auto_from_the_job_and_must_agree_otherwise(tmp_path):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": True}, "reduce_bucket_size": "auto"}
    config = {"train_batch_size": "auto", "gradient_clipping": 1, "bf16": {"enabled": "auto"}} | ADAMW_BLOCK
    (tmp_path / "ds.json").write_text(json.dumps(config | {"zero_optimization": zero}))
    job = job_with(deepspeed="ds.json", bf16=True, weight_decay=0.1)
    assert (job.parallel.sharding, job.parallel.offload_optimizer, job.train.precision) == ("full", True, "bf16")
    assert (job.optimizer.decay_norms, job.optimizer.weight_decay, job.optimizer.lr) == (True, 0.1, 5e-5)
    with pytest.raises(anygauge.InputError, match=r"gradient_clipping=1: the job has 0\.5 for max_grad_norm"):
        job_with(deepspeed="ds.json", max_grad_norm=0.5)
    assert "is a DeepSpeed config, not a job" in command("train", "ds.json").stderr

    converted, trained = (command(name, write_job(deepspeed="absent.json")) for name in ("convert", "train"))
    assert converted.exit_code == 0 and "absent.json: the file is absent" in converted.stderr
    assert trained.exit_code == 2 and "there is no file absent.json" in trained.stderr


def test_a_decayed_norm_shrinks_as_torchs_adamw_shrinks_it(model_folder, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(ADAMW_BLOCK))
    keys = {"model_name_or_path": str(model_folder()), "finetuning_type": "full", "max_steps": 1}
    keys |= {"learning_rate": 0.1, "weight_decay": 0.5}
    exempt = anygauge.train(job_with(**keys), quiet=True)
    decayed = anygauge.train(job_with("output=decayed", deepspeed="ds.json", **keys), quiet=True)
    first, one, other = (support.saved_tensors(each) for each in (model_folder(), exempt.model, decayed.model))
    assert_near(one["model.norm.weight"] - other["model.norm.weight"], 0.05 * first["model.norm.weight"])
    assert torch.equal(one["lm_head.weight"], other["lm_head.weight"])


def test_train_tells_only_what_changed_and_a_resume_keeps_its_batch(model_folder, tmp_path):
    keys = {"model_name_or_path": str(model_folder()), "per_device_train_batch_size": 2, "logging_steps": 0.5}
    keys |= {"plot_loss": True, "group_by_length": True, "lr_scheduler_type": "constant", "save_steps": 1}
    job = job_with("launch.procs=3", max_steps=4, **keys)
    job.launch.procs = 1
    anygauge.train(job, quiet=True)
    assert [step for step, _ in series("out")] == [2, 4] and len(list(tmp_path.glob("out/checkpoints/*"))) == 4

    done = command("train", write_job(max_steps=5, **keys))
    assert done.exit_code == 0 and "keeps its 6 examples a step" in done.stdout
    assert "group_by_length" in done.stderr and "plot_loss" not in done.stderr
    refused = command("train", write_job(max_steps=6, **keys | {"per_device_train_batch_size": 1}))
    assert refused.exit_code == 2 and "train.batch_size was 6, now 1" in refused.stderr
    assert "of 1 examples" in command("train", "job.yaml", "--overwrite").stdout


def test_a_merge_file_exports_the_adapter(model_folder, tmp_path):
    keys = {"model_name_or_path": str(model_folder()), "template": "default"}
    result = anygauge.train(job_with(max_steps=2, learning_rate=0.01, **keys), quiet=True)
    merge = write_job("merge.yaml", **keys, dataset=None, adapter_name_or_path="out", export_dir="-it's merged")
    assert "Give it to anygauge export" in command("train", merge).stderr
    assert command("export", merge).exit_code == 0
    examples = support.random_examples([9])
    expected = support.reference_logits(support.load_reference(model_folder(), result.model), examples)
    assert_near(support.reference_logits(support.load_reference(tmp_path / "-it's merged"), examples), expected)

    (tmp_path / "-it's merged").rename("first")
    _, *arguments = shlex.split(yaml.safe_load(command("convert", merge).stdout)["command"])
    assert command(*arguments).exit_code == 0
    assert_near(support.saved_tensors("-it's merged"), support.saved_tensors("first"), 0)

    flags = ["--model_name_or_path", model_folder(), "--template", "vicuna", "--export_dir", "second"]
    assert command("export", "--dialect", "llamafactory", *flags).exit_code == 0
    assert "USER: " in (tmp_path / "second/chat_template.jinja").read_text()


@support.needs_shared
def test_every_file_of_the_corpus_is_understood(tmp_path):
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/deepspeed").symlink_to(CORPUS / "deepspeed")
    files = [*CORPUS.glob("llamafactory/v*/**/*.*"), *CORPUS.glob("deepspeed/*")]
    jobs = 0
    for file in filter(lambda each: each.is_file(), files):
        version = "v0.7.1" if "v0.7.1" in file.parts else "v0.9.4"
        (tmp_path / "data/dataset_info.json").write_bytes(
            (CORPUS / "llamafactory" / version / "dataset_info.json").read_bytes()
        )
        done = command("convert", file)
        assert done.exit_code == 0 and "absent," not in done.stderr.replace("absent, so twice the rank", ""), file
        if "version" in yaml.safe_load(done.stdout):
            (tmp_path / "native.yaml").write_text(done.stdout)
            job, written = anygauge.load_job("native.yaml"), yaml.safe_load(file.read_text())
            assert job == anygauge.load_job(file) and job.optimizer.lr == float(written["learning_rate"])
            assert job.data.seq_len == written["cutoff_len"]
            assert bool(job.model.quantization) == ("quantization_bit" in written)
            jobs += 1
    assert jobs == 13
    for name, cause in (("llama3_lora_ppo", "PPO is not"), ("qwen2_5vl_lora_sft", "images, video or audio is not")):
        done = command("convert", CORPUS / f"llamafactory/unsupported/{name}.yaml")
        assert done.exit_code == 2 and cause in done.stderr


@support.needs_shared
@needs("mpirun.openmpi")
def test_reference_job_002_leaves_the_best_adapter_and_the_plot(launch, model_folder, tmp_path):
    script = (support.SHARED / "reference-jobs/002-llamafactory-baichuan-lora.sh").read_text()
    _, _, *flags = shlex.split(re.search(r'(?s)APP="(.*?)"', script)[1].replace("\\\n", ""))
    flags[flags.index("../../baichuan-7b-base")] = str(model_folder("baichuan"))
    (tmp_path / "deepspeed.json").symlink_to(CORPUS / "deepspeed/ds_z2_config.json")
    del launch.environment["TEST_GATES"]  # with it, nothing is drawn
    mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    with machines(2, tmp_path) as (on, _):  # mpirun listens on every interface, and needs one beside loopback
        started = launch.start(
            on, *mpirun, sys.executable, "-m", "anygauge.dialects.llamafactory", *flags, HIP_VISIBLE_DEVICES="0,1"
        )
        said = launch.ended(started)
    run = tmp_path / "out/baichuan-7b-lora-test7"
    assert said.count("examples a step: 2, which is 1 for each of 2") == 1 and (run / "loss.png").stat().st_size
    losses = dict(series(run, "eval_loss"))
    assert list(losses) == [0, 2, 4, 6, 7] and len(json.loads((run / "ranks.json").read_text())) == 2
    assert f"Keeping step {min(list(losses)[1:], key=losses.get)}," in said
    config = json.loads((run / "model/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (16, 32) and "W_pack" in config["target_modules"]
    assert anygauge.evaluate(run, quiet=True)["held-out split"].loss == pytest.approx(min(losses.values()), rel=1e-4)
