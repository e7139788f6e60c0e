"""Muon and parameter groups: every tensor's update at every step, against PyTorch's optimizers on whole matrices."""

import math
import re
from dataclasses import replace

import pytest
import support
import torch
from ranks import assemble, on_ranks, train_and_record
from support import assert_near, assert_near_or_zero, load_ours, series, thorough
from test_gpt import job_for

import anygauge
from anygauge import InputError
from anygauge.job.optimizer_keys import OptimizerSection
from anygauge.job.schema import ModelSection, ParallelSection
from anygauge.losses.supervised import Supervised
from anygauge.memory.inventory import ParameterInventory
from anygauge.memory.rank_memory import fullest_rank
from anygauge.memory.step_size import StepSize
from anygauge.memory.workload import MicroBatching, SettledWorkload, Workload
from anygauge.models.layers.costs import Kernels
from anygauge.models.pack import Batch
from anygauge.models.spec import ModelSpec
from anygauge.optim import muon
from anygauge.optim.muon import Muon
from anygauge.parallel import whole_blocks
from anygauge.parallel.layout import Layout
from anygauge.parallel.placement import trained_parameters
from anygauge.training.engine import Engine
from anygauge.training.step import train_step

pytestmark = pytest.mark.usefixtures("fp32_cpu")

LR, DECAY, EPS = 0.01, 0.1, 1e-3
COMMON = [f"optimizer.lr={LR}", f"optimizer.weight_decay={DECAY}", f"optimizer.eps={EPS}", "schedule.shape=constant"]
MUON = [*COMMON, "optimizer.kind=muon"]


@pytest.fixture
def torch_iterates_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)


def matrices_of(name, tensor, family):
    """Views of the logical matrices, or none if AdamW takes the tensor."""
    if ".layers." not in name or tensor.ndim != 2 or name.endswith("bias"):
        return []
    if ".experts." in name:
        parts = tensor.chunk({"deepseek-v3": 16, "qwen3-moe": 8}.get(family) or experts_of(family))
        if not name.endswith("gate_up_proj"):
            return list(parts)
        return [each for x in parts for each in ((x[0::2], x[1::2]) if family == "gpt-oss" else x.chunk(2))]
    if name.endswith("qkv_proj.weight"):
        return list(tensor.split([len(tensor) // 2, len(tensor) // 4, len(tensor) // 4]))
    return list(tensor.chunk(2 if name.endswith("gate_up_proj.weight") else 1))


def experts_of(family):
    return support.FAMILIES[family][1]["num_local_experts"]


class Reference:
    """One of PyTorch's optimizers for each matrix, or tensor. `settings` gives a name's rate by step, and its decay."""

    def __init__(self, weights, split, settings, **of_muon):
        self.weights, self._split, self._settings, self._optimizers = weights, split, settings, {}
        of_muon = {"adjust_lr_fn": "match_rms_adamw"} | of_muon
        for name, tensor in weights.items():
            views, decay = split(name, tensor), settings(name, 0)[1]
            usual = DECAY * (tensor.ndim > 1 and not name.endswith("bias")) if decay is None else decay
            self._optimizers[name] = (
                torch.optim.Muon(views, weight_decay=usual, **of_muon)
                if views
                else torch.optim.AdamW([tensor], eps=EPS, weight_decay=usual)
            )

    def step(self, gradients, step):
        norm = math.sqrt(sum(float(each.square().sum()) for each in gradients.values()))
        for name, optimizer in self._optimizers.items():
            (group,), gradient = optimizer.param_groups, gradients[name] / max(1, norm + 1e-6)
            for view, own in zip(group["params"], self._split(name, gradient) or [gradient], strict=True):
                view.grad = own.clone()
            group["lr"] = self._settings(name, step)[0]
            optimizer.step()


def assert_updates(runs, output, split, settings=lambda name, step: (LR, None), **of_muon):
    """Each run is the ranks' records of some steps, and goes on from the one before."""
    steps = [(recorded, step) for recorded in runs for step in range(len(recorded[0]))]
    start = assemble(*steps[0], "weights")
    reference = Reference({name: each.clone() for name, each in start.items()}, split, settings, **of_muon)
    for number, (recorded, step) in enumerate(steps[:-1]):
        reference.step(assemble(recorded, step, "gradients"), number)
        ours = assemble(*steps[number + 1], "weights")
        moves = ({name: each[name] - start[name] for name in start} for each in (ours, reference.weights))
        assert_near_or_zero(*moves, 2e-4)
    assert len(series(output)) == len(steps) > 2


def record_in_small_rounds(job):
    """Also returns how many matrices this rank orthogonalised."""
    whole_blocks.ROUND_VALUES, counts, real = 3000, [], muon.newton_schulz
    muon.newton_schulz = lambda matrices, keys: counts.append(len(matrices)) or real(matrices, keys)
    return train_and_record(job), sum(counts)


def layout_of(text):
    return [f"parallel.{each}" for each in text.split()]


@pytest.mark.usefixtures("torch_iterates_in_fp32")
@pytest.mark.parametrize(
    ("family", "settings", "layouts"),
    [
        ("llama-biases", [], {"": 1, "tensor=2 shard=2": 4}),
        thorough("qwen3-moe", [], {"expert=2 shard=4": 4, "pipeline=2 replicate=2": 4}),
        ("gpt-oss", [], {"shard=3": 3, "tensor=2 expert=2 sequence=true": 2}),
        ("phi4-mini", [], {"tensor=2": 2, "shard=2 offload_optimizer=true": 2}),
        thorough("deepseek-v3", [], {"tensor=2 ring=2 expert=4": 4, "ulysses=2 pipeline=2 sharding=full": 4}),
        thorough("qwen3-moe", ["lora.rank=3"], {"tensor=2 expert=2": 2, "shard=3": 3}),
        thorough("llama-tied", ["model.implementation=transformers"], {"shard=2": 2, "": 1}),
        thorough("llama-tied", [], {"pipeline=2 pipeline_schedule=zero_bubble": 2, "replicate=2 shard=2": 4}),
    ],
)
def test_muon_equals_pytorchs_and_resumes_on_another_layout(make_job, tmp_path, family, settings, layouts):
    deep = ["model.init=random", "model.overrides.num_hidden_layers=4"] * ("zero_bubble" in str(layouts))
    runs = []
    for steps, (layout, ranks) in zip((2, 4), layouts.items(), strict=True):
        job = make_job(*MUON, *settings, *deep, *layout_of(layout), f"train.steps={steps}", family=family)
        recorded, counts = zip(*on_ranks(ranks, record_in_small_rounds, job), strict=True)
        matrices = sum(len(matrices_of(*each, family)) for each in assemble(recorded, 0, "weights").items())
        assert sum(counts) == 2 * matrices and all(counts)
        runs.append(recorded)
    assert_updates(runs, tmp_path / "run", lambda name, tensor: matrices_of(name, tensor, family))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "settings", "ranks", "layout"),
    [
        ("mamba2-groups", [], 4, "tensor=2 shard=2"),
        ("qwen3.5-moe", ["model.overrides.rms_norm_eps=1e-2"], 4, "tensor=2 expert=4"),
        ("gpt-oss", ["lora.rank=3"], 3, "shard=3"),
        ("qwen3-moe", ["model.implementation=transformers"], 3, "shard=3"),
    ],
)
def test_muon_gives_other_layers_the_update_of_one_process(make_job, family, settings, ranks, layout):
    def moves(count, *keys):
        job = make_job(*MUON, *settings, "train.steps=3", *keys, family=family, output=str(count))
        recorded = on_ranks(count, train_and_record, job)
        start, end = (assemble(recorded, step, "weights") for step in (0, 2))
        return {name: end[name] - start[name] for name in start}

    assert_near_or_zero(moves(ranks, *layout_of(layout)), moves(1), 2e-3)


@pytest.mark.usefixtures("torch_iterates_in_fp32")
@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), thorough(4, "shard=2 pipeline=2")])
def test_muon_can_take_the_table_of_positions(make_job, tmp_path, ranks, layout):
    job = job_for(tmp_path / "run", {}, *MUON, "optimizer.muon_positions=true", "train.steps=3", *layout_of(layout))

    def split(name, tensor):
        return [tensor] if "embed_positions" in name else matrices_of(name, tensor, "gpt")

    assert_updates([on_ranks(ranks, train_and_record, job)], tmp_path / "run", split)
    for command in (anygauge.plan, anygauge.train):
        with pytest.raises(InputError, match="No table of positions"):
            command(make_job(*MUON, "optimizer.muon_positions=true", output="other"))


def test_the_predicted_peak_meets_muons(model_folder):
    wider = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 3}
    spec = ModelSpec.find(ModelSection(source=model_folder(), init="random", overrides=wider), None)
    spec, packs = replace(spec, optimizer=OptimizerSection(kind="muon")), [support.pack(support.random_examples([16]))]
    with support.PeakBytes() as counted:
        model = load_ours(model_folder(), init="random", overrides=wider)
        optimizer, batch = Muon(model, spec.optimizer), Batch(packs, len(packs[0].targets), 16)
        train_step(Engine({0: model}, Supervised()), optimizer, batch, LR, 1, 1.0)
    kernels, layout = Kernels("cpu", 4, triton=False, flash=False), Layout(stage_layers=(3,))
    workload = Workload(ParameterInventory(model, spec), layout, kernels, StepSize(1, 16, 16), ParallelSection())
    run = SettledWorkload(replace(workload, optimizer_states=len(Muon.roles)), MicroBatching(16, "none"))
    assert 0.95 < sum(fullest_rank(run)) / counted.peak < 1.1


def named(model, tensors):
    pairs = zip(trained_parameters(model), tensors, strict=True)
    return {piece.name: view.clone() for (_, placement), x in pairs for piece, view in placement.split(x)}


@pytest.mark.parametrize(
    ("dtype", "ours", "theirs"),
    [
        (torch.bfloat16, {}, {}),
        (
            torch.float32,
            {"muon_momentum": 0.8, "muon_nesterov": False, "muon_steps": 3, "muon_rms": None},
            {"momentum": 0.8, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "original"},
        ),
    ],
)
def test_muons_keys_its_bf16_and_a_skipped_step(model_folder, request, dtype, ours, theirs):
    if dtype == torch.float32:
        request.getfixturevalue("torch_iterates_in_fp32")
    model = load_ours(model_folder(), dtype=dtype)
    optimizer = Muon(model, OptimizerSection(kind="muon", eps=EPS, weight_decay=DECAY, clip_norm=None, **ours))
    start, generator = named(model, optimizer.weights()), torch.Generator().manual_seed(0)
    split = lambda name, tensor: matrices_of(name, tensor, "llama")  # noqa: E731
    reference = Reference(named(model, optimizer.weights()), split, lambda name, step: (LR, None), **theirs)
    for number in (1, 2):
        before = [each.clone() for each in optimizer.state()]
        wild = [torch.full_like(each, torch.inf) for each in optimizer.weights()]
        optimizer.step(wild, torch.tensor([1, torch.inf]), LR, number, 4.0)
        assert all(map(torch.equal, optimizer.state(), before))
        gradients = [torch.randn(each.shape, generator=generator) / 1024 for each in optimizer.weights()]
        reference.step(named(model, gradients), number)
        optimizer.step([4 * each for each in gradients], torch.ones(2), LR, number, 4.0)
    moves = [{n: each[n] - start[n] for n in start} for each in (named(model, optimizer.weights()), reference.weights)]
    assert_near(*moves, 1e-4 if dtype == torch.float32 else 3e-2)


@pytest.mark.parametrize("shape", [(6, 10), (10, 6)])
def test_each_iteration_has_its_own_polynomial_and_the_last_is_repeated(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    coefficients = [(4, -6, 2.5), (2, -1.5, 0.5)]
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for a, b, c in (*coefficients, coefficients[1]):
        values = a * values + b * values**3 + c * values**5
    keys = OptimizerSection(kind="muon", muon_steps=3, muon_coefficients=coefficients)
    torch.testing.assert_close(muon.newton_schulz(matrix[None], keys)[0], (left * values @ right).float())


def stop_after_step_2(line):
    if line["step"] == 2:
        raise anygauge.StopTraining


OWN_SCHEDULE = "{match: [model.embed_tokens.weight, lm_head.weight], lr: 0.03, min_lr: 0.002}"
GROUPS = f"""optimizer.param_groups=[{OWN_SCHEDULE}, {{match: "*.1.*.k_proj.*", lr_scale: 4, weight_decay: 0.5}},
  {{match: ["*.0.mlp.*", "*.v_proj.weight"], frozen: true}}, {{match: "*norm*", lr: 0.005}}]"""
FROZEN = re.compile(r"\.0\.mlp\.|v_proj\.weight")
LINEAR = ["schedule.shape=linear", "schedule.min_lr=0.001", "schedule.warmup_steps=1", "train.steps=4"]
LINEAR += ["schedule.warmup_from_zero=false"]


def test_a_stopped_run_with_muon_and_groups_goes_on_bit_for_bit(make_job, tmp_path):
    anygauge.train(make_job(*MUON, *LINEAR, GROUPS, output="whole"), quiet=True)
    assert anygauge.train(make_job(*MUON, *LINEAR, GROUPS), callbacks=[stop_after_step_2], quiet=True).steps == 2
    with pytest.raises(InputError, match=r"has no exp_avg for .* another optimizer"):
        anygauge.train(make_job(*COMMON, *LINEAR, GROUPS), accept_changes=True, quiet=True)
    anygauge.train(make_job(*MUON, *LINEAR, GROUPS), quiet=True)
    support.assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.usefixtures("torch_iterates_in_fp32")
@pytest.mark.parametrize(
    ("kind", "family", "ranks", "layout"),
    [
        ("adamw", "llama-biases", 1, ""),
        ("muon", "llama-tied", 4, "shard=2 pipeline=2"),
        thorough("adamw", "llama-tied", 4, "shard=2 tensor=2 sharding=full"),
    ],
)
def test_groups_have_their_own_rates_and_decay(make_job, model_folder, tmp_path, kind, family, ranks, layout):
    job = make_job(*COMMON, *LINEAR, GROUPS, f"optimizer.kind={kind}", *layout_of(layout), family=family)
    recorded, output = on_ranks(ranks, train_and_record, job), tmp_path / "run"
    rates = [lr for _, lr in series(output, "lr")]
    assert rates[1:] == pytest.approx([0.01, 0.007, 0.004])

    def settings(name, step):
        if name in ("model.embed_tokens.weight", "lm_head.weight"):  # Megatron's: a line from its peak to its minimum
            return (3 * rates[0] if step == 0 else 0.03 - (0.03 - 0.002) * (step - 1) / 3), None
        if re.search(r"\.1\..*k_proj", name):
            return 4 * rates[step], 0.5
        return rates[step] * (0 if FROZEN.search(name) else 0.5 if "norm" in name else 1), None

    split = (lambda name, tensor: matrices_of(name, tensor, family)) if kind == "muon" else (lambda name, tensor: [])
    assert_updates([recorded], output, split, settings)
    before, after = (support.saved_tensors(each) for each in (model_folder(family), output / "model"))
    assert {name for name in after if torch.equal(before[name], after[name])} == set(filter(FROZEN.search, before))
    gradients = assemble(recorded, 0, "gradients")
    assert not any(".0.mlp." in name for name in gradients)  # they have no gradient, and no state
    norm = math.sqrt(sum(each.square().sum() for name, each in gradients.items() if not FROZEN.search(name)))
    assert series(output, "grad_norm")[0][1] == pytest.approx(norm, rel=1e-5)


def test_freezing_leaves_the_other_gradients_as_they_were(make_job, tmp_path):
    rows = support.write_rows(tmp_path / "one.jsonl", support.chat_rows(1))
    groups = 'optimizer.param_groups=[{match: "model.layers.1.*"}, {match: "*", frozen: true}]'
    settings = [f"data.train={rows}", "train.steps=1", "train.balance_bias_rate=0.1"]
    whole = assemble(
        on_ranks(1, train_and_record, make_job(*settings, family="deepseek-v3", output="a")), 0, "gradients"
    )
    job = make_job(*settings, groups, "parallel.pipeline=2", family="deepseek-v3")
    ours = assemble(on_ranks(2, train_and_record, job), 0, "gradients")
    assert_near_or_zero(ours, {name: each for name, each in whole.items() if name.startswith("model.layers.1.")})


def test_lora_plus_and_a_frozen_factor(make_job, tmp_path):
    groups = 'optimizer.param_groups=[{match: "*.lora_B.*", lr_scale: 16}, {match: "*.q_proj.lora_A.*", frozen: true}]'
    recorded = on_ranks(2, train_and_record, make_job(*COMMON, groups, "lora.rank=3", "train.steps=3"))

    def settings(name, step):
        return LR * (16 if "lora_B" in name else "q_proj" not in name), None

    assert_updates([recorded], tmp_path / "run", lambda name, tensor: [], settings)
    name, saved = "model.layers.0.self_attn.q_proj.lora_A.weight", support.saved_tensors(tmp_path / "run" / "model")
    assert torch.equal(saved[name], assemble(recorded, 0, "weights")[name])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["optimizer.kind=moun"], "no optimizer 'moun'. Did you mean muon"),
        (["optimizer.muon_steps=3"], "set optimizer.kind=muon"),
        (["optimizer.kind=muon", "optimizer.muon_coefficients=[2,-1.5,0.5]"], "three numbers for each iteration"),
        (["optimizer.param_groups=[{match: q_proj, lr: 1}]"], r"'q_proj' matches no tensor.*such as model\.layers"),
        (["optimizer.param_groups=[{match: '*', lr: 1}, {match: '*norm*', lr: 2}]"], "earlier groups take all"),
        (["optimizer.param_groups=[{match: '*', frozen: true}]"], "freezes every tensor"),
        (["optimizer.param_groups=[{match: '*', rate: 1}]"], "with match, and any of lr, lr_scale"),
        (["optimizer.param_groups=[{match: '*', lr: 1, lr_scale: 2}]"], "not both"),
        (["optimizer.param_groups=[{match: '*', lr: 1, frozen: true}]"], "takes no rate"),
        (["optimizer.param_groups=[{match: '*', min_lr: 1}]"], "above its lr"),
        (["optimizer.param_groups=[{match: '*', lr: 1}]", "optimizer.lr=0"], "needs optimizer.lr above 0"),
        (["optimizer.kind=muon", "optimizer.param_groups=[{match: '*_proj.*', frozen: true}]"], "trains none"),
    ],
)
def test_what_cannot_work_is_refused(make_job, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        anygauge.train(make_job(*settings))
    assert not (tmp_path / "run").exists()


def plan_of(kind, *settings, **options):
    job = anygauge.load_job("llama3_8b.pretrain", [f"optimizer.kind={kind}", "launch.nodes=1", *settings])
    return anygauge.plan(job, hardware="H100", quiet=True, **options)


def test_a_plan_counts_muons_state_work_and_traffic():
    settings = [
        "launch.procs=8",
        "parallel.micro_batch_tokens=8192",
        "parallel.recompute=full",
        "parallel.sharding=full",
    ]
    adamw, ours = plan_of("adamw", *settings), plan_of("muon", *settings)
    matrices = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    saved = adamw.peak_bytes_by_kind["optimizer"] - ours.peak_bytes_by_kind["optimizer"]
    assert saved == pytest.approx(4 * matrices / 8, rel=1e-3)
    assert ours.sent_bytes_per_step["optimizer"] == pytest.approx(2 * 2 * matrices / 8 * 7 / 8, rel=1e-3)
    assert ours.estimated_step_seconds > adamw.estimated_step_seconds + 0.02


def test_a_dry_run_takes_a_step_with_muon(make_job):
    job = make_job(*MUON, "launch.procs=8", *layout_of("tensor=2 expert=2 pipeline=2"), family="qwen3-moe")
    assert anygauge.plan(job, dry_run=True, quiet=True).dry_run_ranks == [0, 7]
