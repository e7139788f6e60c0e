"""Jobs of torchtitan and torchtitan-npu: that they are the same training, and what is said where they are not."""

import gzip
import itertools
import json
import math
import random

import pytest
import support
import tokenizers
from launching import launch_fixture, needs  # noqa: F401
from support import SHARED, needs_shared, series, thorough
from typer.testing import CliRunner

import anygauge
from anygauge import loader
from anygauge.cli.app import app
from anygauge.dialects.torchtitan.flavours import FLAVOURS
from anygauge.job.errors import InputError
from anygauge.job.load import short_job_yaml
from anygauge.models.families.config_file import read_config
from anygauge.models.source import presets
from anygauge.models.spec import ModelSpec
from anygauge.optim.schedule import learning_rate
from anygauge.parallel.layout import choose_layout
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

CORPUS = SHARED / "corpus" / "torchtitan"
SMALL = ["model.overrides.num_hidden_layers=2", "model.overrides.hidden_size=32", "model.overrides.vocab_size=400"]
TOML = """
[job]
dump_folder = "runs/titan"

[model]
name = "qwen3"
flavor = "0.6B"
hf_assets_path = "./assets/qwen"
converters = ["npu_rope", "npu_gmm"]

[optimizer]
lr = 3e-4

[training]
steps = 1_000
seq_len = 512

[checkpoint]
enable = true

[quantize.linear.float8]
filter_fqns = ["output"]
"""


def read(flags, *more):
    return loader.read(None, [*flags.split(), *more], "torchtitan", ignore_unknown=False)


def job_of(flags, *more):
    return read(flags, *more).only_job()


def verdicts(flags):
    return {each.key: each for each in read(flags).verdicts}


def family_of(job):
    return read_config(json.loads(presets()[job.model.source].read_text()), job.model.overrides, "it")[1]


def assert_converts(job, folder):
    (folder / "converted.yaml").write_text(short_job_yaml(job))
    assert anygauge.load_job(folder / "converted.yaml") == job


def write_assets(folder, tokenizer="tests/assets/tokenizer"):
    """What the named data set and the tokenizer need in the working directory. Returns the texts."""
    rng = random.Random(0)
    texts = [support.sentence(rng, 3, 40) for _ in range(80)]
    for each in ("tests/assets/c4_test", tokenizer):
        (folder / each).mkdir(parents=True)
    support.save_tokenizer(folder / tokenizer)
    rows = [{"text": text, "instruction": "unread", "output": "unread"} for text in texts]
    support.write_rows(folder / "tests/assets/c4_test/data.json", rows)
    return texts


def original_rate(update, total, warmup, ratio, shape, floor):
    warmup = min(warmup, total)
    decay = total - warmup if ratio is None else min(round(total * ratio), total - warmup)
    if update < warmup:
        return (update + 1) / warmup
    if update <= total - decay:
        return 1.0
    done = (update - total + decay) / decay
    left = {"linear": 1 - done, "sqrt": 1 - math.sqrt(done), "cosine": (1 + math.cos(math.pi * done)) / 2}[shape]
    return floor + (1 - floor) * left


def test_every_step_has_torchtitans_rate():
    settings = ((1, 2, 7, 30), (0, 1, 2, 7, 200), (None, 0, 0.25, 0.8, 1), ("linear", "sqrt", "cosine"), (0, 0.1, 1))
    for steps, *each, spare in random.Random(0).sample(list(itertools.product(*settings, (0, 0, 9))), 300):
        names = ("warmup_steps", "decay_ratio", "decay_type", "min_lr_factor", "total_steps")
        values = (*each, steps + spare if spare else None)
        flags = [f"--lr_scheduler.{name}={value}" for name, value in zip(names, values, strict=True)]
        job = job_of(f"--training.steps {steps}", *flags)
        ours = [learning_rate(job.schedule, job.optimizer.lr, step + 1, steps) for step in range(steps)]
        theirs = [8e-4 * original_rate(update, steps + spare, *each) for update in range(steps)]
        assert ours == pytest.approx(theirs, rel=1e-12), (steps, flags)


def test_an_override_counts_in_what_follows_from_it():
    flags = "--lr_scheduler.min_lr_factor 0.1 --lr_scheduler.warmup_steps 4 --model.name deepseek_v3"
    assert job_of(flags, "train.steps=50", "optimizer.lr=0.01", "data.seq_len=8192") == job_of(
        f"{flags} --training.steps 50 --optimizer.lr 0.01 --training.seq_len 8192"
    )


@pytest.mark.parametrize(
    ("name", "flavour", "parameters"),  # as torchtitan 0.2.2's own models count them
    [
        ("llama3", "debugmodel", 6_163_712),
        ("llama3", "8B", 8_030_261_248),
        ("llama3", "70B", 70_553_706_496),
        ("llama3", "405B", 405_853_388_800),
        ("qwen3", "debugmodel", 31_987_968),
        ("qwen3", "0.6B", 596_049_920),
        ("qwen3", "1.7B", 1_720_574_976),
        ("qwen3", "4B", 4_022_468_096),
        ("qwen3", "8B", 8_190_735_360),
        ("qwen3", "14B", 14_768_307_200),
        ("qwen3", "32B", 32_762_123_264),
        ("qwen3", "debugmodel_moe", 315_758_848),
        thorough("qwen3", "30B-A3B", 30_532_122_624),
        thorough("qwen3", "235B-A22B", 235_093_634_560),
        ("deepseek_v3", "debugmodel", 33_014_016),
        ("deepseek_v3", "16B", 15_706_484_224),
        thorough("deepseek_v3", "236B", 235_741_434_880),
        thorough("deepseek_v3", "671B", 671_026_404_352),
        thorough("deepseek_v32", "671B_debug_128die", 671_877_929_216),  # as transformers counts V3.2
    ],
)
def test_a_flavour_has_torchtitans_size(name, flavour, parameters):
    job = job_of(f"--model.name {name} --model.flavor {flavour}", "model.tokenizer=null")
    model = ModelSpec.find(job.model, None).trained_as(job.train).build()
    assert sum(each.numel() for each in model.parameters()) == parameters


def test_every_flavour_is_a_model_and_converts(tmp_path):
    masked = set()
    for name, flavours in FLAVOURS.items():
        for flavour in flavours if "." not in name else ():
            job = job_of(f"--model.name {name} --model.flavor {flavour}")
            assert family_of(job).architecture().init_style == "torchtitan"
            assert_converts(job, tmp_path)
            masked |= set() if job.data.attend_across_documents else {flavour}
    flexible = {"debugmodel_flex_attn", "debugmodel_varlen_attn", "8B_flex", "8B_varlen"}
    assert masked == flexible | {"16B", "236B", "671B"}


def test_rope_is_scaled_as_in_torchtitan():
    assert family_of(job_of("--training.seq_len 64")).rotary().scaling.rope_type == "llama3"
    short, long = (
        family_of(job_of(f"--model.name deepseek_v3 --training.seq_len {length}")).rotary() for length in (4096, 4097)
    )
    assert (short.scaling.rope_type, short.sharpness) == ("default", 1)
    assert (long.scaling.factor, long.amplitude) == (40, 1)
    assert long.sharpness == pytest.approx((1 + 0.07 * math.log(40)) ** 2)


def test_experts_are_balanced_by_bias_alone_and_qwens_not_at_all():
    loads = "--checkpoint.enable --checkpoint.initial_load_in_hf"
    assert job_of(f"--model.name deepseek_v3 {loads}").train.balance_bias_rate == 1e-3
    assert job_of("--model.name qwen3 --model.flavor debugmodel_moe").train.balance_loss_weight == 0
    job = job_of("--model.name deepseek_v32 --training.num_mtp_modules 2")
    assert (job.train.mtp_weight, len(family_of(job).predictors()), job.train.indexer) == (0.3, 2, "sparse")


def test_steps_hold_the_windows_that_torchtitan_cuts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = write_assets(tmp_path)
    tokenizer = tokenizers.Tokenizer.from_file("tests/assets/tokenizer/tokenizer.json")
    start, end = map(tokenizer.token_to_id, ("<|endoftext|>", "<|im_end|>"))
    stream = [token for text in texts for token in (start, *tokenizer.encode(text).ids, end)]
    inputs = gather_inputs(job_of("--training.seq_len 16 --training.local_batch_size 3"), Reporter())
    taken = [index for step in range(1, 5) for index in inputs.order.at(step)]
    for number, index in enumerate(taken):
        (segment,) = inputs.datasets.train.segments(index)
        window = stream[17 * number : 17 * (number + 1)]
        assert (segment.inputs.tolist(), segment.targets.tolist()) == (window[:-1], window[1:])
    assert len(taken) == 12


@pytest.mark.parametrize(
    ("flags", "source"),
    [
        ("--training.dataset enwiki-eod", "tests/assets/enwiki"),
        ("--training.dataset_path /data/mine", "/data/mine"),
        ("--training.dataset C4_validation", "allenai/c4:en/c4-validation.*.json.gz"),
        ("--training.dataset c4 --training.steps 10", "allenai/c4:en/c4-train.00000-of-01024.json.gz"),
        ("--training.dataset c4 --training.steps 100000", "allenai/c4:en/c4-train.000??-of-01024.json.gz"),
        ("--training.dataset c4 --training.global_batch_size 8192", "allenai/c4:en/c4-train.*.json.gz"),
        ("--training.dataset c4 --training.dataset_path /data/c4/", "/data/c4/en/c4-train.0000?-of-01024.json.gz"),
        ("--training.dataset my_own data.train=book.txt", "book.txt"),
    ],
)
def test_named_data_sets(flags, source):
    assert job_of(flags).data.train == source


def test_a_copy_of_c4_is_read_as_far_as_the_run_goes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_assets(tmp_path)
    (tmp_path / "c4/en").mkdir(parents=True)
    names = ("c4-train.00000-of-01024.json.gz", "c4-train.00001-of-01024.json.gz", "c4-validation.0-of-8.json.gz")
    for name in names:
        (tmp_path / "c4/en" / name).write_bytes(
            gzip.compress((tmp_path / "tests/assets/c4_test/data.json").read_bytes())
        )
    flags = """--training.dataset c4 --training.dataset_path c4 --training.seq_len 16
    --validation.enable --validation.dataset_path c4"""
    datasets = gather_inputs(job_of(flags), Reporter()).datasets
    assert [file.name for file in (*datasets.train_files, *datasets.evaluation_files)] == [names[0], names[2]]


@pytest.mark.parametrize(
    ("degrees", "more", "batch"),
    [
        ({}, "", 8),
        ({}, "launch.nodes=2 launch.procs=8", 128),
        ({"tensor_parallel": 2, "context_parallel": 2, "pipeline_parallel": 2}, "launch.procs=16", 16),
        ({"tensor_parallel": 2}, "launch.procs=8 parallel.tensor=1", 32),
        ({"data_parallel_replicate": 3}, "", 24),
        ({"data_parallel_replicate": 2, "data_parallel_shard": 4}, "", 64),
        ({"expert_parallel": 8, "tensor_parallel": 2}, "", 32),
        ({"expert_parallel": 8, "tensor_parallel": 2, "expert_tensor_parallel": 2}, "", 64),
        ({}, "--training.global_batch_size 96 launch.procs=4", 96),
        ({}, "--fault_tolerance.enable --fault_tolerance.group_size 3 launch.procs=2", 48),
        ({}, "--fault_tolerance.group_size 3", 8),
    ],
)
def test_examples_a_step(degrees, more, batch):
    flags = [f"--parallelism.{name}_degree={size}" for name, size in degrees.items()]
    assert job_of(f"--model.name deepseek_v3 {more}", *flags).train.batch_size == batch


def test_the_layout():
    flags = "--parallelism.tensor_parallel_degree 2 --parallelism.context_parallel_degree 4"
    ring = job_of(f"{flags} --parallelism.expert_parallel_degree 2").parallel
    assert (ring.tensor, ring.sequence, ring.ring, ring.ulysses, ring.expert) == (2, True, 4, 1, 1)
    npu = job_of(f"{flags} --parallelism.enable_custom_context_parallel --optimizer.swap_optimizer").parallel
    assert (npu.ring, npu.ulysses, npu.offload_optimizer) == (1, 4, True)
    launch = job_of(
        "--fault_tolerance.enable --fault_tolerance.group_size=3 --fault_tolerance.replica_id=2",
        "--fault_tolerance.min_replica_size=2",
    ).launch
    assert (launch.groups, launch.group, launch.min_groups) == (3, 2, 2)


@pytest.mark.parametrize(
    ("flags", "schedule", "layers"),
    [
        ("degree=2", "1f1b", None),
        ("degree=2 schedule=GPipe last_stage_less_layers=3", "1f1b", (4, 2)),
        ("degree=2 schedule=Interleaved1F1B layers_per_stage=2", "interleaved", (1, 2, 2, 1)),
        (
            "degree=2 schedule=InterleavedZeroBubble split_points=layers.1,layers.2,layers.5",
            "zero_bubble",
            (1, 1, 3, 1),
        ),
        ("degree=4 schedule=Interleaved1F1B layers_per_stage=1", "1f1b", None),  # two would have no layer
    ],
)
def test_pipelines(flags, schedule, layers):
    job = job_of("", *(f"--parallelism.pipeline_parallel_{each}" for each in flags.split()))
    layout = choose_layout(job.parallel, job.parallel.pipeline, family_of(job).architecture(), 2048)
    assert (layout.schedule, job.parallel.stage_layers and layout.stage_layers) == (schedule, layers)


def test_a_dry_run_takes_its_ranks_from_ngpu(monkeypatch):
    monkeypatch.delenv("NGPU", raising=False)
    with pytest.raises(InputError, match="NGPU"):
        job_of("--comm.mode=fake_backend")
    monkeypatch.setenv("NGPU", "128")
    monkeypatch.setenv("LOCAL_RANK", "0")
    job = job_of("--comm.mode=fake_backend --parallelism.tensor_parallel_degree 4")
    assert (job.origin.dry_run, job.launch.procs, job.train.batch_size) == (True, 128, 256)
    assert not job_of("").origin.dry_run


def test_initial_weights_load_only_where_torchtitan_loads_them():
    flags = "--model.flavor 8B --checkpoint.initial_load_path /weights --checkpoint.initial_load_in_hf"
    ignored = verdicts(flags)["checkpoint.initial_load_path"]
    assert job_of(flags).model.init == "random" and "checkpoint.enable is false" in ignored.detail
    model = job_of(f"{flags} --checkpoint.enable").model
    assert (model.source, model.init, model.overrides["hidden_size"]) == ("/weights", "pretrained", 4096)
    assert job_of("--checkpoint.enable --checkpoint.initial_load_in_hf --model.hf_assets_path /a").model.source == "/a"


def test_a_job_trains_validates_and_seeds_another(tmp_path, monkeypatch, fp32_cpu):
    monkeypatch.chdir(tmp_path)
    write_assets(tmp_path)
    flags = """--training.seq_len 16 --training.steps 4 --lr_scheduler.warmup_steps 2 --metrics.log_freq 1
    --validation.enable --validation.dataset c4_test --validation.freq 2 --validation.steps 2
    --checkpoint.enable --checkpoint.interval 2"""
    first = anygauge.train(job_of(flags, *SMALL), quiet=True).output
    assert [rate for _, rate in series(first, "lr")] == pytest.approx([4e-4, 8e-4, 8e-4, 4e-4])
    assert {tokens for _, tokens in series(first, "tokens")} == {8 * 16}
    assert [step for step, _ in series(first, "eval_loss")] == [0, 2, 4]

    flags += " --job.dump_folder next --checkpoint.initial_load_path outputs/model --checkpoint.initial_load_in_hf"
    second = anygauge.train(job_of(flags, *SMALL), quiet=True).output
    assert series(second, "eval_loss")[0][1] == pytest.approx(series(first, "eval_loss")[-1][1])


def test_a_file_means_the_same_however_it_is_saved_or_typed(tmp_path):
    def from_file(text, *flags):
        (tmp_path / "job.toml").write_bytes(text.encode())
        return job_of("--job.config-file", str(tmp_path / "job.toml"), *flags)

    clean = from_file(TOML)
    assert (clean.optimizer.lr, clean.train.steps, clean.checkpoint.every, clean.output) == (
        3e-4,
        1000,
        500,
        "runs/titan",
    )
    assert anygauge.load_job(tmp_path / "job.toml") == clean
    assert from_file("\ufeff" + TOML.replace("\n", "\r\n")) == clean
    assert from_file(TOML.replace("3e-4", '"3e-4"').replace("512", '"512"').replace("true", '"True"')) == clean
    assert from_file(TOML.replace("enable =", "enable_checkpoint =").replace("quantize.linear.", "")) == clean
    for converters in ("npu_rope,npu_gmm", "npu_rope npu_gmm"):
        assert clean == job_of(
            f"""--job.dump-folder=runs/titan --model.name qwen3 --model.flavor=0.6B --model.hf-assets-path ./assets/qwen
            --model.converters {converters} --optimizer.lr 3e-4 --training.steps=1000 --training.seq-len 512
            --checkpoint.enable --training.global_batch_size -1"""
        )
    flagged = from_file(TOML, "--checkpoint.no-enable", "--training.seq_len", "64")
    assert (flagged.checkpoint.every, flagged.data.seq_len) == (None, 64)


def test_the_float8_converter_becomes_the_precision():
    flags = "--model.converters quantize.linear.float8"
    assert job_of(flags).train.precision == "fp8" and verdicts(flags)["model.converters"].kind == "changed"


def test_all_that_is_lacking_is_refused_at_once():
    flags = """--model.name llama4 --model.converters quantize.grouped_mm.float8 --optimizer.name Muon
    --checkpoint.enable --checkpoint.initial_load_path /dcp --training.setps 3
    --fault_tolerance.enable --fault_tolerance.group_size 2 --fault_tolerance.semi_sync_method diloco
    --training.dataset pile --training.seq_len long"""
    result = CliRunner().invoke(app, ["train", "--dialect", "torchtitan", *flags.split()], catch_exceptions=False)
    assert result.exit_code == 2
    for named in ("llama4", "float8", "Muon", "pile", "/dcp", "DiLoCo", "training.steps?", "=long"):
        assert named in result.stderr, named


def test_forced_routing_says_how_it_differs():
    flags = "--model.name deepseek_v3 --debug.moe_force_load_balance"
    assert job_of(flags).train.forced_routing and verdicts(flags)["debug.moe_force_load_balance"].kind == "changed"


def test_a_lack_matters_only_where_it_is_switched_on():
    flags = """--quantize.linear.float8.emulate --optimizer.muon_lr 0.1 --fault_tolerance.semi_sync_method diloco
    --debug.moe_force_load_balance --checkpoint.initial_load_path /dcp --validation.dataset pile"""
    assert job_of(flags) == job_of("")
    assert {each.kind for each in verdicts(flags).values() if each.given} == {"no effect"}
    assert job_of("--optimizer.name Adam --optimizer.weight_decay 0").optimizer.weight_decay == 0
    with pytest.raises(InputError, match="L2"):
        job_of("--optimizer.name Adam")
    assert any("fp32" in each for each in job_of("--training.dtype bfloat16").origin.changes)


def test_a_flavour_of_ones_own_is_a_model_source():
    model = job_of("--model.flavor 1B model.source=configs/mine").model
    assert (model.source, model.init, model.overrides) == ("configs/mine", "random", {"init_style": "torchtitan"})


@needs_shared
def test_every_file_of_the_corpus_converts_to_a_job_that_can_be_laid_out(tmp_path):
    files = sorted(CORPUS.glob("*/*.toml"))
    assert len(files) >= 12
    for file in files:
        job = anygauge.load_job(file, ["launch.procs=128"])
        assert choose_layout(job.parallel, 128, family_of(job).architecture(), job.data.seq_len).ranks == 128
        assert_converts(job, tmp_path)


NARROW = {"vocab_size": 400, "num_attention_heads": 2, "q_lora_rank": 32, "index_n_heads": 2, "intermediate_size": 64}


@needs_shared
@needs("bash")
@pytest.mark.parametrize("sizes", [NARROW, thorough({})])
def test_reference_job_000(launch, tmp_path, sizes):
    write_assets(tmp_path, "assets/hf/DeepSeek-V3.2")
    (script,) = (SHARED / "reference-jobs").glob("000*")
    words = ["--training.seq_len", "64", "--training.steps", "3"]
    words += [f"model.overrides.{key}={size}" for key, size in sizes.items()]
    variables = {
        "TRAIN_FILE": "anygauge.dialects.torchtitan",
        "CONFIG_FILE": str(CORPUS / "npu/deepseek_v32_671b_debug.toml"),
    }
    said = launch.ended(launch.start("bash", str(script), *words, NGPU="2", **variables))

    run = tmp_path / "outputs"
    assert said.count("2 for each of 2 data-parallel ranks") == 1
    assert series(run, "tokens") == [(step, 4 * 64) for step in (1, 2, 3)]
    assert [rate for _, rate in series(run, "lr")] == pytest.approx([2.2e-4 * step / 3 for step in (1, 2, 3)])
    losses = [loss for _, loss in series(run)]
    assert losses[-1] < losses[0] and all(loss > 0 for _, loss in series(run, "indexer_loss"))
    assert len(json.loads((run / "ranks.json").read_text())) == 2
    assert json.loads((run / "model/config.json").read_text())["model_type"] == "deepseek_v32"


@needs_shared
@needs("bash")
@pytest.mark.parametrize(
    ("file", "ranks", "words"),
    [
        thorough("debug", 4, "--training.seq_len 8 model.overrides.num_hidden_layers=1"),
        thorough("61layers_4k_128die", 128, ""),
    ],
)
def test_reference_job_000_as_a_dry_run(launch, tmp_path, file, ranks, words):
    (script,) = (SHARED / "reference-jobs").glob("000*")
    variables = {"TRAIN_FILE": "anygauge.dialects.torchtitan", "COMM_MODE": "fake_backend", "NGPU": str(ranks)}
    variables["CONFIG_FILE"] = str(CORPUS / f"npu/deepseek_v32_671b_{file}.toml")
    process = launch.start("bash", str(script), *words.split(), **variables)
    process.wait(900)
    assert launch.ended(process).splitlines()[-1].startswith(f"The dry run passed on ranks 0, {ranks - 1} of {ranks}")
    assert not (tmp_path / "outputs").exists()
