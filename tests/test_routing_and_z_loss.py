"""z-losses, other ways to route and Megatron's kinds of expert, against formulae on transformers' models."""

import itertools
import math

import pytest
import support
import torch
import torch.nn.functional as F
from ranks import assemble, on_ranks, train_and_record
from support import assert_near, load_ours, our_gradients, pack, series
from test_gpt import gpt, job_for, weights_of
from test_kernels import compare, device, dtype  # noqa: F401

import anygauge
from anygauge import InputError
from anygauge.checkpoint.store import Checkpoint
from anygauge.kernels import head_loss
from anygauge.kernels.sinkhorn import balanced_scores
from anygauge.models.kv_cache import KVCache
from anygauge.models.layers.context import Context
from anygauge.models.pack import UNTRAINED
from anygauge.parallel.mesh import ALONE
from anygauge.parallel.placement import Piece
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

pytestmark = pytest.mark.usefixtures("fp32_cpu")


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_the_heads_z_loss(device, dtype, softcap, monkeypatch):  # noqa: F811
    monkeypatch.setattr(head_loss, "chunk_tokens", lambda vocabulary, device: 3)
    targets, each = torch.tensor([0, 8999, 8192, -1, 5]), torch.ones(5, device=device)
    z_loss, expected = head_loss.ZLoss(0.05, torch.zeros((), device=device)), []

    def ours(x, weight):
        loss = head_loss.head_loss(x, weight, targets.to(device), 8.0, softcap=softcap, z_loss=z_loss, each=each)
        return loss + 0.05 * z_loss.squares

    def naive(x, weight):
        logits = softcap * (x @ weight.T / softcap).tanh() if softcap else x @ weight.T
        expected.append(F.cross_entropy(logits, targets, ignore_index=-1, reduction="none"))
        return expected[0].sum() + 0.05 * logits[targets >= 0].logsumexp(1).square().sum()

    compare(ours, naive, [(5, 4), (9000, 4)], device, dtype)
    assert_near(each, expected[0], 1e-5 if dtype == torch.float32 else 3e-2)


def sinkhorn_plan(logits):
    """The matrix of exp(logits) with its rows and columns scaled to even sums, in fp64 and to convergence."""
    cost, by_expert = logits.double().exp(), torch.ones(logits.shape[1], dtype=torch.float64)
    for _ in range(500):
        by_token = 1 / len(cost) / (cost @ by_expert)
        by_expert = 1 / len(by_expert) / (by_token @ cost)
    return by_token[:, None] * cost * by_expert


def test_sinkhorn_balances_each_example_without_its_padding():
    logits = torch.randn(91, 8, generator=torch.Generator().manual_seed(0)) + torch.arange(8)
    examples, real = torch.tensor([0] * 60 + [1] * 28 + [2] + [3] * 2), torch.ones(91)
    real[50:60] = real[-2:] = 0
    scores = balanced_scores(logits, examples, real, 4)
    for rows in (slice(0, 50), slice(60, 88)):
        plan = sinkhorn_plan(logits[rows])
        assert_near(scores[rows].softmax(1), plan / plan.sum(1, keepdim=True), 2e-3)
    assert scores.isfinite().all() and torch.equal(scores[88].argsort(), logits[88].argsort())


def route_by_sinkhorn(gate, _, output):
    logits = output[0]
    chosen = sinkhorn_plan(logits.detach()).topk(2).indices
    weights = logits.softmax(1).gather(1, chosen)
    return logits, weights / weights.sum(1, keepdim=True), chosen


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "micro_batch_tokens=60 recompute=full"),
        (4, "tensor=2 ring=2 expert=4"),
        support.thorough(4, "pipeline=2 ulysses=2"),
        support.thorough(4, "tensor=2 sequence=true shard=2"),
    ],
)
def test_both_z_losses_and_sinkhorn_have_the_gradients_of_their_formulae(make_job, tmp_path, ranks, layout):
    rows = support.write_rows(tmp_path / "four.jsonl", support.chat_rows(4))
    settings = [f"data.train={rows}", "train.steps=1", "train.z_loss_weight=0.03", "train.router_z_loss_weight=0.2"]
    settings += ["train.sinkhorn_routing=true"]
    job = make_job(*settings, *(f"parallel.{each}" for each in layout.split()), family="qwen3-moe")
    recorded = on_ranks(ranks, train_and_record, job)
    data = gather_inputs(make_job(*settings, family="qwen3-moe"), Reporter()).datasets.train
    model, routed, scored, targets = support.reference_model("qwen3-moe"), [], [], []
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(route_by_sinkhorn)
        layer.mlp.gate.register_forward_hook(lambda _, __, output: routed.append(output[0]))
    for (segment,) in map(data.segments, range(4)):
        own = support.as_tensor(segment.targets)
        scored.append(model(support.as_tensor(segment.inputs)[None]).logits[0][own != UNTRAINED])
        targets.append(own[own != UNTRAINED])
    figures = {
        "loss": F.cross_entropy(torch.cat(scored), torch.cat(targets)),
        "z_loss": torch.cat(scored).logsumexp(1).square().mean(),
        "router_z_loss": torch.cat(routed).logsumexp(1).square().mean(),
    }
    (figures["loss"] + 0.03 * figures["z_loss"] + 0.2 * 2 * figures["router_z_loss"]).backward()
    assert_near(assemble(recorded, 0, "gradients"), support.reference_gradients(model))
    for key, value in figures.items():
        assert series(tmp_path / "run", key) == [(1, pytest.approx(value.item(), rel=1e-5))], key


def test_the_z_loss_on_transformers_own_logits(make_job):
    settings = ["train.steps=1", "train.z_loss_weight=0.03"]
    whole = make_job(*settings, "model.implementation=transformers", "parallel.kernels=plain", output="whole")
    fused, plain = (on_ranks(1, train_and_record, job) for job in (make_job(*settings), whole))
    assert_near(assemble(plain, 0, "gradients"), assemble(fused, 0, "gradients"))


def test_evaluation_routes_without_sinkhorn(model_folder):
    examples, theirs = support.random_examples([9, 41]), support.reference_model("qwen3-moe")
    ours = load_ours(model_folder("qwen3-moe"), train={"sinkhorn_routing": True})
    assert_near(support.our_logits(ours, examples), support.reference_logits(theirs, examples))


def route_in_turn(gate, _, output):
    logits, turns = output[0], itertools.cycle(range(8))
    chosen = torch.tensor([[next(turns), next(turns)] for _ in logits])
    weights = logits.softmax(1).gather(1, chosen)
    return logits, weights / weights.sum(1, keepdim=True), chosen


def drop_beyond_capacity(gate, _, output):
    logits, weights, chosen = output
    capacity, kept = math.ceil(len(logits) * 2 / 8 * 1.1), torch.zeros_like(weights)
    for expert in range(8):
        queue = sorted((chosen == expert).nonzero().tolist(), key=lambda place: -weights[tuple(place)].item())
        for place in queue[:capacity]:
            kept[tuple(place)] = 1
    assert len(logits) < 40 or not kept.all()
    return logits, weights * kept, chosen


@pytest.mark.parametrize(
    ("train", "formula"),
    [({"forced_routing": True}, route_in_turn), ({"expert_capacity_factor": 1.1}, drop_beyond_capacity)],
)
def test_forcing_and_dropping_have_the_logits_and_gradients_of_their_formulae(model_folder, train, formula):
    examples, theirs = support.random_examples([9, 41, 2]), support.reference_model("qwen3-moe")
    ours = load_ours(model_folder("qwen3-moe"), train=train)
    for layer in theirs.model.layers:
        layer.mlp.gate.register_forward_hook(formula)
    assert_near(support.our_logits(ours, examples), support.reference_logits(theirs, examples))
    support.accumulate_gradients(ours, [pack(examples)])
    counts = [trained.sum() for _, trained in examples]
    losses = (support.reference_loss(theirs, [each]) * count for each, count in zip(examples, counts, strict=True))
    (sum(losses) / sum(counts)).backward()
    assert_near(our_gradients(ours), support.reference_gradients(theirs))


@torch.no_grad()
def test_generation_drops_no_token(model_folder):
    ((ids, _),) = examples = support.random_examples([41])
    ours = load_ours(model_folder("qwen3-moe"), train={"expert_capacity_factor": 0.1})
    expected = support.reference_logits(support.reference_model("qwen3-moe"), examples)[-1:]
    assert_near(ours.next_logits([ids.tolist()], KVCache()), expected)


def test_a_forced_run_has_an_even_load_and_says_that_it_learns_no_routing(tmp_path):
    settings = ["data.train=mock", "data.seq_len=32", "train.steps=2", "train.batch_size=2", "launch.device=cpu"]
    arguments = ["train", "tiny_deepseek_v3.pretrain", *settings, "train.forced_routing=true", f"output={tmp_path}/run"]
    assert "learns no routing" in " ".join(support.command(*arguments).output.split())
    assert series(tmp_path / "run", "expert_load_max") == series(tmp_path / "run", "expert_load_min") == [(2, 1)]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", ["train.forced_routing=true"], "no experts"),
        ("llama", ["train.expert_capacity_factor=1"], "no experts"),
        ("qwen3-moe", ["train.forced_routing=true", "train.expert_capacity_factor=1"], "keeps the load even"),
        ("qwen3-moe", ["train.forced_routing=true", "train.sinkhorn_routing=true"], "forced_routing chooses"),
        ("qwen3-moe", ["train.forced_routing=true", "PAIRS"], "train.forced_routing .* DPO"),
        ("llama", ["train.router_z_loss_weight=0.1"], "no experts"),
        ("llama", ["train.sinkhorn_routing=true"], "no experts"),
        ("deepseek-v3", ["train.sinkhorn_routing=true"], "groups of experts"),
        ("deepseek-v3-direct", ["train.sinkhorn_routing=true", "train.balance_bias_rate=0.1"], "without the routers'"),
        ("deepseek-v32", ["train.router_z_loss_weight=0.1", "train.indexer=warmup"], "warm-up freezes"),
        ("deepseek-v32", ["train.z_loss_weight=0.1", "train.indexer=warmup"], "warm-up freezes"),
        ("llama", ["train.z_loss_weight=0.1", "PAIRS"], "DPO alone.*train.z_loss_weight"),
        ("qwen3-moe", ["train.sinkhorn_routing=true", "PAIRS"], "train.sinkhorn_routing .* DPO"),
    ],
)
def test_a_key_that_cannot_apply_is_refused(make_job, tmp_path, family, settings, message):
    pairs = support.write_rows(tmp_path / "pairs.jsonl", support.pair_rows(4))
    with pytest.raises(InputError, match=message):
        anygauge.train(make_job(*(each.replace("PAIRS", f"data.train={pairs}") for each in settings), family=family))


EXPERTS = {"num_experts": 4, "moe_intermediate_size": 10, "shared_expert_intermediate_size": 12, "router_bias": True}
KINDS = [({}, F.gelu), ({"hidden_act": "silu"}, F.silu), ({"hidden_act": "relu2"}, lambda x: x.relu().square())]


@pytest.mark.parametrize(("options", "activation"), KINDS)
def test_experts_with_biases_and_any_activation_equal_their_formula(options, activation):
    model, prefix = gpt(EXPERTS | options), "model.layers.0.mlp."
    weights = {name: each.double().requires_grad_() for name, each in weights_of(model).items() if prefix in name}
    of = {name.removeprefix(prefix): each for name, each in weights.items()}
    gated, x, dy = activation is F.silu, *torch.randn(2, 21, 32, generator=torch.Generator().manual_seed(0))
    stack = "experts.gate_up_proj" if gated else "experts.up_proj"

    def act(inner):
        return activation(inner.chunk(2, 1)[0]) * inner.chunk(2, 1)[1] if gated else activation(inner)

    def shared(name, x):
        return F.linear(x, of[f"shared_experts.{name}.weight"], of[f"shared_experts.{name}.bias"])

    def routed(name, expert, x):
        return F.linear(x, of[name].chunk(4)[expert], of[f"{name}_bias"][expert])

    best = F.linear(x.double(), of["gate.weight"], of["gate.bias"]).topk(2)
    inner = torch.cat([shared(name, x.double()) for name in ["gate_proj"] * gated + ["up_proj"]], 1)
    expected = shared("down_proj", act(inner))
    for expert in range(4):
        share = (best.values.softmax(1) * (best.indices == expert)).sum(1, keepdim=True)
        expected = expected + share * routed("experts.down_proj", expert, act(routed(stack, expert, x.double())))
    expected.backward(dy.double())
    layer, packed = model.blocks[0].sublayers[1], pack(support.random_examples([22]))
    (y := layer(x, None, Context(packed, packed.positions, {}, ALONE, None))).backward(dy)
    assert_near(y, expected, 1e-5)
    assert_near(our_gradients(layer), {name: each.grad for name, each in weights.items()}, 1e-5)


def test_such_experts_train_alike_on_several_ranks_and_load_again(tmp_path):
    settings = ["train.sinkhorn_routing=true", "optimizer.weight_decay=0.1"]
    alone = on_ranks(1, train_and_record, job_for(tmp_path / "one", EXPERTS, *settings))
    job = job_for(tmp_path / "two", EXPERTS, *settings, "parallel.expert=2", "parallel.tensor=2")
    spread = on_ranks(4, train_and_record, job)
    torch.testing.assert_close(*(assemble(each, 1, "gradients") for each in (spread, alone)), rtol=1e-4, atol=1e-6)
    trained = last_weights(tmp_path / "two")
    loaded = weights_of(load_ours(tmp_path / "two" / "model"))
    torch.testing.assert_close({name: loaded[name] for name in trained}, trained, rtol=0, atol=0)


def last_weights(run):
    checkpoint = Checkpoint(max((run / "checkpoints").glob("step-*")))
    return {name: checkpoint.weight(Piece.whole(name, *shape)) for name, shape in checkpoint.shapes.items()}
