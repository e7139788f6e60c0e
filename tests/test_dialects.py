"""What all dialects share: recognising a file, reading flags and values, and the account."""

import json
import random
import runpy
import shlex
import time

import pytest
import yaml
from support import command

import anygauge
from anygauge.dialects.catalogue import PROGRAMS
from anygauge.dialects.flags import split_arguments

JOB = {
    "model_name_or_path": "some/model",
    "dataset": "alpaca_en",
    "do_train": True,
    "learning_rate": 0.0001,
    "cutoff_len": 512,
    "bf16": True,
    "fp16": False,
    "use_dora": False,
    "lora_target": "q_proj,v_proj",
    "save_strategy": "no",
}
AS_YAML = yaml.safe_dump(JOB, sort_keys=False)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(tmp_path, content, name="job.yaml", *overrides, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return anygauge.load_job(tmp_path / name, overrides, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("job.yaml", "\ufeff" + AS_YAML.replace("\n", "\r\n")),
        ("job.yaml", AS_YAML.encode("utf-16")),
        ("job.yaml", AS_YAML.replace("0.0001", "1e-4").replace("true", "True").replace("'no'", "no")),
        ("job.yml", AS_YAML.replace("0.0001", '"1e-4"').replace("512", "'512'").replace("false", '"False"')),
        ("job.yaml", AS_YAML.replace("q_proj,v_proj", "[q_proj, v_proj]").replace("512", "5.12e2")),
        ("job.yaml", AS_YAML.replace("q_proj,v_proj", "q_proj, v_proj")),
        ("job.json", "\ufeff" + json.dumps(JOB, indent="\t").replace("\n", "\r\n")),
        ("job", json.dumps(JOB)),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_job(tmp_path, name, content):
    clean = load(tmp_path, AS_YAML, "clean.yaml")
    assert (clean.optimizer.lr, clean.data.seq_len, clean.lora.targets) == (1e-4, 512, ["q_proj", "v_proj"])
    assert load(tmp_path, content, name) == clean


def test_flags_in_any_spelling_and_order_give_the_job_of_the_file(tmp_path):
    expected, rng = load(tmp_path, AS_YAML, "job.yaml", "train.seed=7"), random.Random(0)
    for _ in range(50):
        groups = [["train.seed=7"]]
        for key, value in JOB.items():
            flag = "--" + rng.choice([key, key.replace("_", "-")])
            text = rng.choice([str(value), str(value).lower()])
            bare = [[flag]] if value is True else [[f"--no_{key}"]] if value is False else []
            groups.append(rng.choice([[flag, text], [f"{flag}={text}"], *bare]))
        rng.shuffle(groups)
        words = [word for group in groups for word in group]
        assert anygauge.load_job(None, words, dialect="llamafactory") == expected, words


def test_a_value_may_look_like_a_setting_or_be_negative_and_the_last_flag_wins():
    words = ["--a", "lr=1", "b=2", "--c", "-1", "--d", "x", "y", "--e", "output=z", "--c=3", "--f", "1\r"]
    arguments = split_arguments(words)
    assert arguments.flags == {"a": "lr=1", "d": ["x", "y"], "e": True, "c": "3", "f": "1"}
    assert arguments.overrides == ["b=2", "output=z"]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("job.yaml", AS_YAML + "bf16: false\n", "repeats the key bf16"),
        ("job.json", '{"dataset": "a", "dataset": "b"}', "appears twice"),
        ("job.toml", "[training]\nsteps = 1\nsteps = 2\n", "line 3.*only once"),
        ("job.yaml", AS_YAML + "cutoff-len: 5\n", "cutoff_len appears twice"),
        ("job.yaml", AS_YAML + "eval_strategy: steps\nevaluation_strategy: epoch\n", "the same setting, and differ"),
        ("job.yaml", AS_YAML + BOMB, "aliases included"),
        ("job.yaml", AS_YAML + "#" * 2**20, "over 256 KiB"),
        ("job.toml", "a" + ".a" * 100_000 + " = 1", "20 levels"),
        ("job.toml", "b = {" + "'a'." * 50_000 + "a = 1}", "20 levels"),
        ("job.toml", "a = " + "[" * 100_000, "20 levels"),
        ("job.json", '{"a":' * 500 + "1" + "}" * 500, "20 levels"),
        ("job.py", "def small(): ...", "--dialect torchtitan --module"),
        ("job.toml", "[job]\n".encode("utf-16"), "Save it as UTF-8"),
        ("job.yaml", AS_YAML.replace("512", "many"), "cutoff_len=many: it should be a valid integer"),
        ("job.yaml", AS_YAML.replace("512", "true"), "cutoff_len=true: it needs a value"),
        ("job.yaml", AS_YAML.replace("some/model", "null"), "model_name_or_path is missing"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_a_bad_file_is_refused_quickly_with_its_cause(tmp_path, name, content, message):
    started = time.process_time()
    with pytest.raises(anygauge.InputError, match=message):
        load(tmp_path, content, name)
    assert time.process_time() - started < 5  # these would otherwise take minutes


def test_everything_that_is_wrong_is_named_at_once_and_only_if_it_is_switched_on(tmp_path):
    (tmp_path / "job.yaml").write_text(AS_YAML + "lerning_rate: 1\nuse_galore: false\ngalore_rank: 8\nshift_attn: true")
    done = command("convert", "job.yaml", "--use_dora", "--neftune_noise_alpha", "5", "stage=ppo")
    assert done.exit_code == 2 and not done.stdout and "GaLore" not in done.stderr
    for named in (
        "DoRA",
        "NEFTune",
        "PPO",
        "shifted attention",
        "Unknown key lerning_rate. Did you mean learning_rate",
    ):
        assert named in done.stderr


def test_convert_accounts_for_every_key_and_its_yaml_is_the_same_job(tmp_path):
    given = JOB | {"my_note": "a\x1b[2J\nb", "hf_hub_token": "hf_secret", "flash_attn": "fa2"}
    original = load(tmp_path, yaml.safe_dump(given), "job.yaml", "lora.rank=16", "output=1e3", ignore_unknown=True)
    done = command("convert", "job.yaml", "lora.rank=16", "output=1e3", "--ignore-unknown")
    verdicts = {line[11:].partition("=")[0]: line[:9].strip() for line in done.stderr.splitlines()[1:]}
    assert done.exit_code == 0 and verdicts.keys() >= given.keys()
    assert [verdicts[key] for key in ("cutoff_len", "flash_attn", "my_note")] == ["mapped", "no effect", "changed"]
    assert "hf_secret" not in done.stderr + done.stdout and "\x1b" not in done.stderr
    assert load(tmp_path, done.stdout, "native.yaml") == original and original.lora.alpha == 32
    assert yaml.safe_load(done.stdout)["optimizer"] == {"lr": 1e-4} and "parallel" not in done.stdout


def test_a_change_that_makes_it_another_run_is_marked_and_comes_last(tmp_path):
    job = load(tmp_path, yaml.safe_dump(JOB | {"group_by_length": True, "push_to_hub": True}), "job.yaml")
    *harmless, last = job.origin.changes
    assert last.startswith("group_by_length=true: ANOTHER RUN: ") and "ANOTHER RUN" not in "".join(harmless)
    assert command("convert", "job.yaml").stderr.splitlines()[-1] == f"changed    {last}"
    assert "ANOTHER RUN" not in command("convert", "job.yaml", "group_by_length=false").stderr


def test_a_longer_run_goes_on_although_its_schedule_was_worked_out_from_its_length(model_folder, tmp_path):
    (tmp_path / "job.toml").write_text('[model]\nname = "llama3"\n[lr_scheduler]\nwarmup_steps = 2\ndecay_ratio = 0.8')
    words = ["job.toml", f"model.source={model_folder()}", "data.train=mock", "data.seq_len=8", "train.precision=fp32"]
    words += [f"model.tokenizer={model_folder()}"]
    assert command("train", *words, "--training.steps=1").exit_code == 0
    assert "Resuming after step 1 of 4" in command("train", *words, "--training.steps=4").stdout
    assert "decay_steps" in command("train", *words, "--training.steps=4", "--lr_scheduler.decay_ratio=0.2").stderr


@pytest.mark.parametrize(
    "flags",
    [
        "llamafactory --model_name_or_path m --dataset d --report_to tensorboard wandb --run_name first",
        "bigdl --base_model m --wandb_project llamafactory --wandb_run_name first",
    ],
)
def test_a_job_that_logged_to_wandb_still_does(flags):
    dialect, *words = flags.split()
    train = anygauge.load_job(None, words, dialect=dialect).train
    assert (train.wandb_project, train.wandb_name) == ("llamafactory", "first")


def test_our_own_files_are_never_taken_for_another_programs(tmp_path):
    with pytest.raises(anygauge.InputError, match=r"Unknown key learning_rate\. Did you mean optimizer\.lr"):
        load(tmp_path, "model: {source: m}\nlearning_rate: 1\nlora_rank: 2\nseed: 3\n")
    done = command("train", "model.source=m", "--overwirte")
    assert done.exit_code == 2 and "No such option: --overwirte" in done.stderr
    assert "Did you mean bigdl" in command("convert", "--dialect", "bigdll").stderr


@pytest.mark.parametrize(
    ("environment", "settings", "ranks"),
    [
        ({}, "", 1),
        ({}, "launch.nodes=2 launch.procs=4", 8),
        ({"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "localhost"}, "", 4),
        ({"PMI_RANK": "0", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1"}, "launch.procs=8", 16),
        ({"NPROC_PER_NODE": "2"}, "", 2),
    ],
)
def test_the_batch_follows_the_ranks_of_the_launcher_or_the_job(tmp_path, monkeypatch, environment, settings, ranks):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    job = load(tmp_path, AS_YAML + "gradient_accumulation_steps: 3\n", "job.yaml", *shlex.split(settings))
    assert job.train.batch_size == 24 * ranks
    assert any(change.startswith(f"examples a step: {24 * ranks},") for change in job.origin.changes)


def test_a_file_of_a_trainer_that_we_do_not_read_is_never_run_as_bigdls(tmp_path):
    with pytest.raises(anygauge.InputError, match=r"is missing(?s:.*)The file was read as Axolotl"):
        load(tmp_path, "base_model: m\nlora_r: 4\nnum_epochs: 1\ndata_path: mine\n", ignore_unknown=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("step_scheduler: {max_steps: 3}\nmodel: {_target_: x}\noptimizer: {lr: 1, _target_: y}", "NeMo Automodel"),
        ("model: {_component_: x}\nseed: 1\noutput_dir: o\nbatch_size: 2", "torchtune"),
        (AS_YAML + "train_type: lora", "ms-swift"),
        ("model_name_or_path: m\nseed: 1\n" + "".join(f"own{n}: 1\n" for n in range(3)), "no format.*\n.*2 of its 5"),
    ],
    ids=lambda value: value[:14],
)
def test_a_format_that_we_do_not_read_is_named(tmp_path, content, message):
    with pytest.raises(anygauge.InputError, match=message):
        load(tmp_path, content, ignore_unknown=True)


def test_a_forks_keys_are_listed_at_once_and_none_that_may_choose_the_method_is_passed_over(tmp_path):
    harmless = AS_YAML + "my_note: a\nlog_loss_every: 5\nfused_rope: true\nuse_grpo: false\n"
    with pytest.raises(anygauge.InputError, match=r"(?s)my_note.*log_loss_every.*fused_rope.*--ignore-unknown"):
        load(tmp_path, harmless)
    assert load(tmp_path, harmless, ignore_unknown=True) == load(tmp_path, AS_YAML)
    for key in ("reward_funcs", "use_gspo", "teacher_model", "num_extra_layers", "sequence_parallel_size", "kl_loss"):
        with pytest.raises(anygauge.InputError, match=f"Unknown key {key}.*may choose the method or the model"):
            load(tmp_path, f"{harmless}{key}: 2\n", ignore_unknown=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_dialect_has_its_own_help(name, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["program", "--help"])
    runpy.run_module(f"anygauge.dialects.{name}", run_name="__main__")
    first, *_ = said = capsys.readouterr().out.splitlines()
    assert name in first.lower().replace("-", "") and f"convert --dialect {name}" in said[-1]


def test_only_the_first_of_many_unknown_keys_get_a_suggestion(tmp_path):
    with pytest.raises(anygauge.InputError, match=r"Unknown key cutoff_len99\.\n") as error:
        load(tmp_path, AS_YAML + "".join(f"cutoff_len{number}: 1\n" for number in range(100)), dialect="llamafactory")
    assert str(error.value).count("Did you mean cutoff_len") == 20


MEGATRON = """--dialect megatron --num-layers 1 --hidden-size 8 --num-attention-heads 1 --max-position-embeddings 8
--seq-length 8 --lr 1 --global-batch-size 1 --train-iters 1 --merge-file merges.txt"""
LLAMAFACTORY = "--dialect llamafactory --model_name_or_path m --dataset d"


@pytest.mark.parametrize(
    ("job", "flag"),
    [
        *((MEGATRON, flag) for flag in ("--load", "--vocab-file", "--data-args-path")),
        *((LLAMAFACTORY, flag) for flag in ("--output_dir", "--dataset_dir", "--deepspeed")),
    ],
    ids=lambda value: value[:22],
)
def test_convert_takes_a_path_that_this_machine_cannot_look_at_as_absent(job, flag):
    assert command("convert", *job.split(), flag, "x" * 300).exit_code == 0


def test_a_number_too_large_to_compute_with_is_refused():
    done = command("convert", *LLAMAFACTORY.split(), "--use_rslora", "--lora_rank", "9" * 400)
    assert done.exit_code == 2 and "too large" in done.stderr


def test_converted_yaml_says_what_it_could_not_carry_over():
    written = command("convert", *MEGATRON.split(), "--load", "theirs\noutput: elsewhere").stdout
    assert "# Before it trains: Can't start from theirs" in written
    assert yaml.safe_load(written)["output"] == "runs/megatron"
    written = command("convert", "--dialect", "torchtitan", "--comm.mode=fake_backend", "launch.procs=2").stdout
    assert written.startswith("# The original is a dry run")
