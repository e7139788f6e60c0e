"""`anygauge plan`: its predictions against real steps, its advice, and what it does without the job's files."""

import json
import random
from dataclasses import asdict
from pathlib import Path

import counting
import pytest
import support
from ranks import on_ranks
from support import thorough
from typer.testing import CliRunner

import anygauge
from anygauge import InputError
from anygauge.cli.app import app
from anygauge.data.packing import deal, deal_rows
from anygauge.memory.step_size import StepSize
from anygauge.parallel.layout import Layout
from anygauge.planning import search
from anygauge.planning.planner import Planner
from anygauge.training.reporting.reporter import Reporter

GIB = 2**30
MOCK = "model.init=random data.train=mock"
SMALL_8B = f"{MOCK} model.source=llama3_8b model.overrides.num_hidden_layers=8"


def plan(settings, **options):
    return anygauge.plan(anygauge.load_job(None, settings.split()), **{"hardware": "H100", "quiet": True} | options)


def command(*arguments):
    return CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False)


@pytest.mark.parametrize(
    ("ranks", "preset", "layout"),
    [
        (2, "tiny_llama", "sharding=full recompute=full"),
        (2, "tiny_deepseek_v3", "tensor=2 expert=2 recompute=full"),
        thorough(2, "tiny_llama", "pipeline=2 pipeline_schedule=zero_bubble"),
        thorough(2, "tiny_llama", "replicate=2"),
        thorough(4, "tiny_llama", "pipeline=2 sharding=full"),
        thorough(2, "tiny_llama", "pipeline=2 pipeline_schedule=interleaved"),
        thorough(2, "tiny_llama", "tensor=2 sequence=true recompute=selective"),
        thorough(4, "tiny_llama", "ring=2 ulysses=2"),
        thorough(2, "tiny_deepseek_v32", "ulysses=2"),
        thorough(2, "tiny_mamba2", "ring=2"),
    ],
)
def test_memory_and_traffic_are_those_of_real_steps(ranks, preset, layout, tmp_path):
    settings = f"{MOCK} model.source={preset} data.seq_len=128 train.batch_size=4 train.steps=1 train.precision=fp32"
    settings += f" launch.procs={ranks} launch.device=cpu output={tmp_path}/run parallel.micro_batch_tokens=128"
    settings += "".join(f" parallel.{each}" for each in layout.split())
    measured = counting.over_ranks(on_ranks(ranks, counting.measure_rank, settings.split()))
    planned = plan(settings, hardware=None)
    assert planned.peak_bytes_per_rank == pytest.approx(measured.peak, rel=0.1)
    assert sum(planned.sent_bytes_per_step.values()) == pytest.approx(measured.sent, rel=0.05)


def test_a_step_of_equal_examples_is_cut_as_training_cuts_it():
    rng = random.Random(0)
    for _ in range(200):
        examples, length, shard = rng.randint(1, 200), rng.randint(2, 90), rng.randint(1, 5)
        groups = deal([length] * examples, budget := rng.randint(1, 400), shard)
        cut = StepSize(examples, length, examples * length).cut(budget, Layout(shard=shard))
        assert cut == (max(map(len, groups)) * length, len(groups) // shard)


def test_no_smaller_step_has_a_fuller_micro_batch_than_the_largest_is_planned_with():
    rng = random.Random(0)
    for _ in range(300):
        lengths, examples = sorted(rng.randint(2, 90) for _ in range(40)), rng.randint(1, 30)
        budget, layout = rng.randint(1, 1500), Layout(shard=rng.randint(1, 3))
        size = StepSize(examples, lengths[-1], sum(lengths[-examples:]), varies=True)
        for step in (lengths[-examples:], rng.sample(lengths, examples), lengths[:examples]):
            packs, rows = (
                [[step[place] for place in group] for group in dealer(step, budget, layout.shard) if group]
                for dealer in (deal, deal_rows)
            )
            assert max(map(sum, packs)) <= size.cut(budget, layout).tokens
            assert max(len(each) * max(each) for each in rows) <= size.cut_into_rows(budget, layout).tokens


def test_the_plan_has_the_steps_the_tokens_and_the_choices_of_the_run(make_job):
    job = make_job("lora.rank=4", "train.epochs=1.5")
    planned = anygauge.plan(job, quiet=True)
    assert not Path(job.output).exists() and len(planned.notes) == 2 and "only 5 steps" in planned.notes[0]
    result = anygauge.train(job, quiet=True)
    assert (planned.steps, planned.tokens) == (result.steps, sum(n for _, n in support.series(job.output, "tokens")))
    chosen = json.loads((result.output / "run.json").read_text())["choices"]["micro_batching"]
    assert [planned.parallel[key] for key in ("micro_batch_tokens", "recompute")] == [*chosen.values()][:2]
    assert planned.parameters == support.reference_model("llama").num_parameters()
    assert planned.trainable_parameters == sum(each.numel() for each in support.saved_tensors(result.model).values())


def test_deepseek_v3_on_1024_ranks():
    done = command("plan", "deepseek_v3.pretrain", "--hardware", "h100", "--json")
    planned = json.loads(done.stdout)
    assert (planned["parameters"], planned["fits"], planned["nodes"]) == (671_026_404_352, True, 128)
    assert planned["peak_bytes_per_rank"] == sum(planned["peak_bytes_by_kind"].values())
    assert planned["peak_bytes_by_kind"]["optimizer"] == pytest.approx(8 * planned["parameters"] / 256, rel=0.01)
    matrices = 6 * planned["active_parameters"] * planned["tokens_per_step"]
    assert matrices < planned["flops_per_step"] < 1.2 * matrices


@support.needs_shared
def test_reference_job_003_at_full_size():
    planned = anygauge.plan(support.SHARED / "reference-jobs/003-mindspeed-long-context.yaml", hardware="910B")
    assert (planned.procs, planned.tokens_per_step, planned.fits) == (8, 4 * 131072, True)
    assert planned.peak_bytes_by_kind["optimizer"] == pytest.approx(8 * planned.parameters / 8, rel=0.01)
    assert planned.sent_bytes_per_step.keys() == {"context", "offload", "shard", "tensor"}


@pytest.mark.parametrize(
    ("settings", "first"),
    [
        ("parallel.recompute=none data.seq_len=65536 launch.procs=8", "parallel.recompute=auto"),
        ("data.seq_len=524288 launch.procs=8", "parallel."),
        ("model.overrides.num_hidden_layers=32 launch.procs=1", "parallel.offload_optimizer=true"),
        thorough("model.overrides.num_hidden_layers=32 parallel.replicate=4 parallel.shard=1", "parallel."),
    ],
)
def test_each_remedy_fits_when_it_is_pasted(settings, first):
    planned = plan(settings := f"{SMALL_8B} {settings}")
    assert not planned.fits and planned.remedies[0].overrides[0].startswith(first)
    for remedy in planned.remedies:
        changed = plan(" ".join([settings, *remedy.overrides]))
        assert changed.fits and changed.peak_bytes_per_rank == pytest.approx(remedy.peak_bytes_per_rank)
        assert not remedy.changes_what_is_learned


@pytest.mark.parametrize(
    ("gib", "offered"), [(24, [[], ["model.quantization=nf4"]]), (6, [["model.quantization=nf4"]])]
)
def test_lora_is_offered_last_and_marked(tmp_path, gib, offered):
    (tmp_path / "box.yaml").write_text(f"like: H100\ndevice: cpu\ndevices_per_node: 1\nmemory_gib: {gib}\n")
    planned = plan(f"{SMALL_8B} model.init=pretrained", hardware=tmp_path / "box.yaml")
    same, learning = planned.remedies[: -len(offered)], planned.remedies[-len(offered) :]
    assert [each.overrides for each in learning] == [["lora.rank=16", *more] for more in offered]
    assert all(each.changes_what_is_learned for each in learning)
    if gib == 24:
        assert [(each.overrides[0].split("=")[0], each.changes_what_is_learned) for each in same] == [
            ("launch.nodes", False)
        ]


def test_search_finds_the_best_of_all_layouts_and_its_overrides_give_that_plan():
    settings = f"{SMALL_8B} data.seq_len=32768 train.batch_size=2 launch.procs=4"
    planned = plan(settings, search=True)
    times = [option.estimated_step_seconds for option in planned.search]
    assert len(times) == 5 and times == sorted(times) and times[0] < planned.estimated_step_seconds
    everything = search.fastest(Planner(anygauge.load_job(None, settings.split()), "H100", Reporter()).forecast, 999)
    assert times == [each.timing.seconds for each in everything[:5]]
    for option in planned.search[:2]:
        assert all(each.startswith("parallel.") for each in option.overrides)
        changed = plan(" ".join([settings, *option.overrides]))
        assert changed.fits and changed.estimated_step_seconds == pytest.approx(option.estimated_step_seconds)


@pytest.mark.parametrize(
    ("settings", "procs"),
    [
        ("", 8),
        ("parallel.tensor=2 parallel.pipeline=3", 6),
        ("launch.nodes=2 parallel.shard=4 parallel.replicate=1", 2),
    ],
)
def test_auto_procs_fill_a_machine_if_the_layout_allows(settings, procs):
    planned = plan(f"{MOCK} model.source=tiny_llama {settings}")
    assert planned.procs == procs and f"taken as {procs}" in planned.notes[0]


def test_files_that_are_only_on_the_cluster_are_listed_as_unchecked(model_folder, rows, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_bytes((model_folder() / "config.json").read_bytes())
    base = f"model.source={tmp_path} data.seq_len=100 train.batch_size=8"
    planned = plan(f"{base} data.train=/cluster/corpus model.tokenizer=/cluster/tokenizer lora.adapter=/cluster/a")
    assert (planned.steps, planned.tokens_per_step, planned.fits) == (None, 800, True)
    assert sum(note.startswith("Not checked") for note in planned.notes) == 3
    assert "does not download owner/rows" in str(plan(f"{base} data.train=owner/rows").notes)
    assert "has no tokenizer" in str(plan(f"{base} data.train={rows}").notes)
    with_tokenizer = f"{base} data.train={rows} model.tokenizer={model_folder()} data.val=/cluster/val.jsonl"
    assert plan(with_tokenizer).steps == 2
    monkeypatch.setattr("anygauge.planning.data._MOST_TEXT_BYTES", 10)
    assert "does not tokenize" in str(plan(with_tokenizer).notes)


def test_local_weights_and_rows_are_checked(make_job, rows):
    with pytest.raises(InputError, match="gate_proj"):
        anygauge.plan(make_job("model.overrides.intermediate_size=64", "model.overrides.hidden_size=32"), quiet=True)
    rows.write_text("{")
    with pytest.raises(InputError, match=r"rows\.jsonl"):
        anygauge.plan(make_job(), quiet=True)


def test_a_profile_reads_the_same_from_yaml_and_json(tmp_path):
    (tmp_path / "a.yaml").write_bytes(b"\xef\xbb\xbfversion: 1\r\nname: half\r\nlike: a100\r\nmemory_gib: 38\r\n")
    (tmp_path / "a.json").write_text('{\n\t"name": "half", "like": "A100", "memory_gib": 38}')
    one, other = (plan(f"{MOCK} model.source=tiny_llama", hardware=tmp_path / name) for name in ("a.yaml", "a.json"))
    assert asdict(one) == asdict(other) and (one.hardware, one.usable_bytes_per_rank) == ("half", int(0.9 * 38 * GIB))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("like: H100\nmemory_gb: 4", "unknown key memory_gb. Did you mean memory_gib"),
        ("like: H10", "Did you mean H100"),
        ("like: H100\ntflops: 0", "tflops can't be 0"),
        ("memory_gib: 4", "it lacks device, tflops"),
        ("version: 2", "has version 2"),
        ("", "should hold a profile's keys"),
    ],
)
def test_a_bad_profile_is_explained(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        plan(f"{MOCK} model.source=tiny_llama", hardware=tmp_path / "mine.yaml")


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("--hardware ascend-910b", 0, "Ascend 910B, bf16"),
        ("launch.device=rocm", 0, "so the plan is for MI300X"),
        ("--hardware h100 launch.procs=1 parallel.recompute=none data.seq_len=9999999", 0, "DOES NOT FIT"),
        ("--hardware MI300", 2, "Did you mean MI300X?"),
        ("parallel.tensor=3", 2, "This layout is impossible"),
        ("parallel.tensr=2", 2, "Did you mean parallel.tensor?"),
        ("launch.nodes=1000000 launch.procs=8", 2, "at most 1,048,576 ranks"),
        ("data.seq_len=1000000000", 2, "data.seq_len of at most"),
        ("train.batch_size=1000000000", 2, "train.batch_size of at most"),
        ("train.epochs=1e9", 2, "train.epochs of at most"),
        ("model.overrides.num_hidden_layers=100000", 2, "over the limit of 2,048"),
        ("model.overrides.hidden_size=1000000000000", 2, "hidden_size is over the limit"),
    ],
)
def test_the_status_tells_an_answer_from_bad_input(arguments, status, text):
    done = command("plan", *f"{MOCK} model.source=tiny_llama {arguments}".split())
    assert done.exit_code == status and text in done.output


def test_a_job_that_does_not_fit_this_machine_still_has_its_dry_run(monkeypatch):
    settings = f"{MOCK} model.source=tiny_llama model.overrides.num_hidden_layers=1 data.seq_len=8"
    monkeypatch.setattr("anygauge.planning.hardware.free_memory", lambda device: 2**12)
    monkeypatch.setattr("anygauge.planning.remedies._MOST_RANKS", 8)
    done = command("plan", *settings.split(), "launch.device=cpu", "--dry-run")
    assert done.exit_code == 0 and "DOES NOT FIT" in done.stdout and "profiles of --hardware: H100" in done.stdout
    last = done.stdout.splitlines()[-1]
    assert last.startswith("The dry run passed on rank 0 of 1") and "out of memory" in last


@pytest.mark.parametrize(
    ("settings", "hardware", "nodes", "procs"),
    [
        ("launch.procs=4", "this machine", 1, 4),
        ("launch.procs=128", "H100", 16, 8),
        ("launch.procs=12", "H100", 2, 6),
        ("launch.nodes=2", "H100", 2, 8),
        ("parallel.tensor=2 parallel.pipeline=4", "H100", 1, 8),
        ("launch.nodes=2 launch.device=cpu", "this machine", 2, 1),
    ],
)
def test_a_job_for_a_cluster_is_not_judged_against_a_laptop(settings, hardware, nodes, procs, monkeypatch):
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda check_available: None)
    monkeypatch.setattr("anygauge.planning.site.allowed_cpus", lambda: range(4))
    planned = plan(f"{MOCK} model.source=tiny_llama {settings}", hardware=None)
    assert planned.hardware.startswith(hardware) and (planned.nodes, planned.procs) == (nodes, procs)


def test_train_gives_fake_backend_to_plan(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NGPU", "16")
    monkeypatch.setenv("LOCAL_RANK", "0")  # as torchtitan's script does
    flags = "--comm.mode=fake_backend --training.seq_len 8 model.overrides.num_hidden_layers=1"
    done = command("train", "--dialect", "torchtitan", *flags.split())
    assert done.exit_code == 0 and "DOES NOT FIT" not in done.stdout and not list(tmp_path.iterdir())
    assert done.stdout.splitlines()[-1].startswith("The dry run passed on ranks 0, 15 of 16")
