"""The loop against a plain transformers + PEFT loop, and the faults that other trainers have."""

import itertools
import json
import math

import numpy as np
import pytest
import support
import torch
import transformers
from support import accumulate_gradients, assert_near, load_ours, metrics, our_gradients, pack, series
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.flop_counter import FlopCounterMode

import anygauge
from anygauge import RunError
from anygauge.checkpoint.store import Checkpoint, Progress
from anygauge.devices import device as devices
from anygauge.job.optimizer_keys import OptimizerSection
from anygauge.job.schedule_keys import ScheduleSection
from anygauge.job.schema import LaunchSection
from anygauge.kernels.attention import dense
from anygauge.kernels.dispatch import Fast
from anygauge.optim.adamw import AdamW
from anygauge.optim.schedule import learning_rate
from anygauge.training import loop, step
from anygauge.training.reporting.efficiency import FlopCounter
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs
from anygauge.training.skipping import count_step


@pytest.mark.parametrize("family", ["llama3", "llama-tied", "mistral", "qwen2", "qwen3", "baichuan"])
@pytest.mark.parametrize("method", ["full", "lora"])
def test_several_steps_equal_a_plain_loop(make_job, model_folder, family, method):
    lora = []
    if method == "lora":  # Baichuan's one adapter on W_pack has no counterpart in a Llama
        lora = ["lora.rank=4", "lora.alpha=6"] + ["lora.targets=o_proj,gate_proj,down_proj"] * (family == "baichuan")
        start = anygauge.train(make_job(*lora, "optimizer.lr=0", "train.steps=1", family=family, output="start")).model
    settings = ["train.epochs=2", "schedule.warmup_steps=2", "parallel.micro_batch_tokens=70", "optimizer.eps=1e-6"]
    job = make_job(*lora, *settings, "optimizer.weight_decay=0.3", "optimizer.clip_norm=0.2", family=family)
    result = anygauge.train(job)

    model = support.reference_model(family)
    if method == "lora":
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, start, is_trainable=True)
    trained = support.trained_by_logical_name(model)
    first = {name: parameter.detach().clone() for name, parameter in trained.items()}
    exempt = {name for name in trained if "norm" in name or name.endswith("bias")}
    groups = [
        {"params": [trained[name] for name in trained if name not in exempt], "weight_decay": 0.3},
        {"params": [trained[name] for name in exempt], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, eps=1e-6, foreach=False)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 6)
    inputs, lines = gather_inputs(job, Reporter()), metrics(result.output)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    for line in lines:
        examples = [inputs.datasets.train[index] for index in inputs.order.at(line["step"])]
        loss = support.reference_loss(model, examples)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 0.2)
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4) and norm > 0.2
        assert line["lr"] == pytest.approx(schedule.get_last_lr()[0], rel=1e-9)
        assert line["tokens"] == sum(len(ids) for ids, _ in examples)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    ours = support.saved_tensors(result.model)
    assert_near(ours, trained)
    assert_near({name: ours[name] - first[name] for name in ours}, {n: trained[n] - first[n] for n in trained}, 5e-3)


def test_rows_with_1_and_30_trained_tokens_give_one_gradient_however_they_are_split(model_folder):
    (a, _), (b, _), (c, _) = support.random_examples([12, 31, 7])
    examples = [(a, np.arange(12) == 11), (b, np.arange(31) > 0), (c, np.zeros(7, bool))]
    reference = support.reference_model("llama")
    support.reference_loss(reference, examples).backward()
    for groups in ([[0, 1, 2]], [[0], [1], [2]], [[2, 1], [0]]):
        model = load_ours(model_folder())
        accumulate_gradients(model, [pack([examples[index] for index in group]) for group in groups])
        assert_near(our_gradients(model), support.reference_gradients(reference))


def test_100_small_steps_in_bf16_move_a_weight_of_1_as_in_fp32(model_folder):
    model = load_ours(model_folder(), dtype=torch.bfloat16, init="random")
    optimizer, expected = AdamW(model, OptimizerSection()), torch.ones(32, requires_grad=True)
    plain = torch.optim.AdamW([expected], lr=1e-6, weight_decay=0)
    for update in range(1, 101):
        expected.grad = torch.full((32,), 0.01)
        gradients = [torch.full_like(parameter, 0.01) for parameter, _ in optimizer.trained]
        optimizer.step(gradients, torch.tensor([1.0, 0.5]), 1e-6, update, 1.0)
        plain.step()
    assert_near(1 - model.norm.weight, 1 - expected, 1e-3)
    assert 0.9e-4 < 1 - model.norm.weight[0] < 1.1e-4


@pytest.mark.parametrize(
    ("settings", "theirs"),
    [
        ({"shape": "linear", "warmup_steps": 3}, lambda o: transformers.get_linear_schedule_with_warmup(o, 3, 20)),
        ({"shape": "constant", "warmup_ratio": 0.11}, lambda o: transformers.get_constant_schedule_with_warmup(o, 3)),
        (
            {"min_lr": 0.05, "warmup_steps": 2},
            lambda o: transformers.optimization.get_cosine_with_min_lr_schedule_with_warmup(o, 2, 20, min_lr=0.05),
        ),
        (
            {"shape": "sqrt", "warmup_steps": 2, "decay_steps": 6},
            lambda o: transformers.get_wsd_schedule(o, 2, 6, num_training_steps=20, decay_type="1-sqrt"),
        ),
        ({"shape": "inverse_sqrt", "warmup_steps": 3}, lambda o: transformers.get_inverse_sqrt_schedule(o, 3)),
        ({"shape": "linear", "end_step": 12}, lambda o: transformers.get_linear_schedule_with_warmup(o, 0, 12)),
    ],
)
def test_schedules_equal_those_of_transformers(settings, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    schedule = theirs(optimizer)
    for number in range(1, 21):
        assert learning_rate(ScheduleSection(**settings), 0.5, number, 20) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


def poison(monkeypatch, calls):
    """Makes these steps' gradients NaN."""
    real, count = step.finished_gradients, iter(range(1, 1000))

    def finished(*arguments):
        gradients = real(*arguments)
        if next(count) in calls:
            gradients[-1].view(-1)[0] = math.nan
        return gradients

    monkeypatch.setattr(step, "finished_gradients", finished)


def test_a_nan_step_is_skipped_and_logged(make_job, monkeypatch):
    poison(monkeypatch, {2})
    run = anygauge.train(
        make_job("train.steps=3", "train.log_every=10", "checkpoint.every=1", "checkpoint.keep=3")
    ).output
    skipped, last = metrics(run)
    assert (skipped["step"], skipped["grad_norm"], skipped["skipped"]) == (2, None, True) and "skipped" not in last
    for file in ("weights", "exp_avg", "exp_avg_sq"):
        one, two, three = ((run / f"checkpoints/step-00000{n}/{file}.safetensors").read_bytes() for n in (1, 2, 3))
        assert one == two != three
    assert Checkpoint(run / "checkpoints/step-000003").progress.updates == 2


def test_lasting_nans_stop_the_run_at_the_last_good_checkpoint(make_job, monkeypatch, tmp_path):
    poison(monkeypatch, range(11, 100))
    with pytest.raises(RunError, match=r"not finite for 5 steps. The last good checkpoint is .*step-000010"):
        anygauge.train(make_job("train.steps=30", "checkpoint.every=10"))
    assert not (tmp_path / "run/model").exists() and len(metrics(tmp_path / "run", "skipped")) == 5


def test_a_run_that_never_updates_does_not_pass_as_finished(make_job, monkeypatch):
    poison(monkeypatch, range(100))
    with pytest.raises(RunError, match="Every step was skipped"):
        anygauge.train(make_job("train.steps=2"))


def test_weights_that_an_update_wrecked_are_not_saved(make_job, tmp_path):
    with pytest.raises(RunError, match=r"not finite, so it was not saved. Nothing was saved.\nLower optimizer.lr"):
        anygauge.train(make_job("train.steps=1", "optimizer.lr=1e38"))
    assert not list((tmp_path / "run").rglob("*.safetensors"))


def test_fp16_overflow_skips_the_step_and_lowers_the_scale(make_job, native_half_types, monkeypatch):
    monkeypatch.setattr(loop, "FIRST_LOSS_SCALE", 2.0**26)
    run = anygauge.train(make_job("train.precision=fp16", "train.steps=16", "train.batch_size=10")).output
    lines = metrics(run)
    for line, following in itertools.pairwise(lines):
        assert following["loss_scale"] == line["loss_scale"] / (2 if line.get("skipped") else 1)
    assert all(line.get("skipped") for line in lines[:5]) and lines[-1]["loss"] < lines[0]["loss"]
    assert Checkpoint(run / "checkpoints/step-000016").progress.loss_scale == lines[-1]["loss_scale"]
    exact = metrics(anygauge.train(make_job("train.steps=1", "train.batch_size=10", output="fp32")).output)[0]
    assert next(line["grad_norm"] for line in lines if line["grad_norm"]) == pytest.approx(exact["grad_norm"], rel=0.01)


def test_a_loss_scale_that_bottoms_out_names_the_remedy(make_job, monkeypatch, tmp_path):
    poison(monkeypatch, range(100))
    with pytest.raises(RunError, match=r"train\.precision=bf16"):
        anygauge.train(make_job("train.precision=fp16", "train.steps=50"))
    assert [scale for _, scale in series(tmp_path / "run", "loss_scale")][15:] == [2, 1, 1, 1, 1, 1]


def test_auto_scales_the_loss_on_a_device_whose_best_type_is_fp16(make_job, monkeypatch):
    monkeypatch.setattr(devices, "native_precisions", lambda device: ("fp16", "fp32"))
    assert series(anygauge.train(make_job("train.precision=auto")).output, "loss_scale")[0] == (1, 65536)


def test_the_loss_scale_rises_again_after_a_quiet_stretch():
    progress = Progress(loss_scale=8.0)
    for _ in range(2000):
        assert progress.loss_scale == 8
        count_step(progress, 1.0, 1.0, scaled=True)
    assert progress.loss_scale == 16


@pytest.mark.parametrize(
    ("capabilities", "asked", "used", "says_so"),
    [
        ({"avx2": True}, "auto", "fp32", False),
        ({"avx2": True}, "bf16", "fp32", True),
        ({"avx512_bf16": True}, "fp16", "fp32", True),
        ({"avx512_bf16": True}, "auto", "bf16", False),
        ({"amx_bf16": True}, "fp32", "fp32", False),
    ],
)
def test_a_cpu_computes_only_in_a_type_that_it_has(monkeypatch, capabilities, asked, used, says_so):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    compute = devices.choose_compute(LaunchSection(device="cpu"), asked)
    assert compute.precision == used and any("computes in fp32" in note for note in compute.notes) == says_so


@pytest.mark.parametrize("lora", [None, {"dropout": 0.1}])
def test_a_step_reads_nothing_back_from_its_device(model_folder, lora, switch_on):
    """Reading a meta tensor's value raises, as waiting for a GPU's would stall."""
    model = load_ours(model_folder("qwen3"), lora, device="meta", dtype=torch.bfloat16)
    packs = [pack(support.random_examples([9, 20]))] * 2
    switch_on([Fast.FUSED_ADAMW], torch.device("meta"))
    assert support.stepper(model, packs)().shape == (2,)


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [None, {"dropout": 0.1}])
def test_a_gpu_step_does_not_synchronise(model_folder, card_paths, lora):
    card_paths("cuda", torch.bfloat16)
    model = load_ours(model_folder("qwen3"), lora, device="cuda", dtype=torch.bfloat16)
    take_step = support.stepper(model, [pack(support.random_examples([9, 20]))] * 2)
    first = take_step(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = take_step(2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert second[0] < first[0]


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 2e-2), ("fp16", 2e-2)])
def test_a_gpu_run_follows_the_cpu_run(make_job, precision, tolerance):
    settings = ["lora.rank=8", "data.val_size=2", "train.epochs=3"]
    cpu = anygauge.train(make_job(*settings, output="cpu"))
    gpu = anygauge.train(make_job(*settings, "launch.device=cuda", f"train.precision={precision}"))
    assert (gpu.loss, gpu.eval_loss) == pytest.approx((cpu.loss, cpu.eval_loss), rel=tolerance)


@pytest.mark.parametrize("lora", [None, {"rank": 4, "extra_modules": "embed_tokens"}])
def test_the_operations_behind_mfu_are_those_that_pytorch_counts(model_folder, lora, monkeypatch):
    monkeypatch.setattr(dense, "causal_attention", lambda q, k, v, *_: q + (k + v).sum(1, keepdim=True))
    model, packed = load_ours(model_folder(), lora), pack(support.random_examples([9, 20]))
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **options: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counted:
        accumulate_gradients(model, [packed])
    attending = 2 * 12 * 32 * (9**2 + 20**2) / 2  # layers x 3 passes of 2 products x width x causal pairs
    assert FlopCounter(model).flops(np.array([9, 20]), len(packed.targets)) == counted.get_total_flops() + attending


def test_the_run_folder_holds_the_contract(make_job, tmp_path):
    job = make_job(
        "lora.rank=2", "data.val_size=0.15", "train.epochs=2.5", "train.eval_every=epoch", "train.log_every=2"
    )
    run = anygauge.train(job).output
    assert [number for number, _ in series(run)] == [2, 4, 5]
    assert [number for number, _ in series(run, "eval_loss")] == [0, 2, 4, 5]
    assert {"step", "loss", "grad_norm", "lr", "tokens", "tokens_per_second"} <= metrics(run)[0].keys()
    (rank,) = json.loads((run / "ranks.json").read_text())
    assert rank.keys() == {"rank", "host", "device", "parameters", "tokens"} and rank["tokens"] > 0
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, pytest.approx(event.value)) for event in events] == series(run)
    saved = {file.name for file in (run / "model").iterdir()}
    assert {
        "adapter_model.safetensors",
        "adapter_config.json",
        "tokenizer.json",
        "chat_template.jinja",
        "README.md",
    } <= saved
    assert len({file.stat().st_mode for file in (run / "model").iterdir()}) == 1
    repeat = anygauge.train(anygauge.load_job(run / "job.yaml", {"output": tmp_path / "repeat"}))
    support.assert_same_run(repeat.output, run)


def test_keep_best_leaves_the_step_with_the_lowest_held_out_loss(make_job, tmp_path):
    held_out = support.write_rows(tmp_path / "val.jsonl", support.chat_rows(6, seed=5))
    settings = [
        "train.steps=40",
        "train.eval_every=2",
        "optimizer.lr=3e-2",
        "schedule.shape=constant",
        "checkpoint.keep=1",
    ]
    run = anygauge.train(make_job(f"data.val={held_out}", "train.keep_best=true", *settings)).output
    best_step, best_loss = min(series(run, "eval_loss"), key=lambda point: point[1])
    assert 0 < best_step < 40
    assert anygauge.evaluate(run)["val.jsonl"].loss == pytest.approx(best_loss, rel=1e-6)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [f"step-{best_step:06d}", "step-000040"]


@pytest.mark.parametrize(
    ("blank", "extra", "warns"),
    [("zero", "", True), ("twin", "", True), ("zero", "embed_tokens,lm_head", False), (None, "", False)],
)
def test_blank_and_frozen_template_markers_get_a_warning(make_job, tmp_path, capsys, blank, extra, warns):
    model = support.reference_model("llama")
    table = model.model.embed_tokens.weight.data
    table[2] = {"zero": 0, "twin": table[330] * 1.001, None: table[2]}[blank]
    model.save_pretrained(tmp_path / "base")
    support.save_tokenizer(tmp_path / "base")
    anygauge.train(make_job(f"model.source={tmp_path / 'base'}", f"lora.extra_modules={extra}", "train.steps=1"))
    assert ("never learned the template's <|im_end|>" in capsys.readouterr().out.partition("step 1/")[0]) == warns


def test_training_leaves_the_callers_random_state_alone(make_job):
    job = make_job("lora.dropout=0.1")
    before = torch.get_rng_state()
    anygauge.train(job)
    assert torch.equal(torch.get_rng_state(), before)
