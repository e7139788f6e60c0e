"""The losses that Megatron's and MindSpeed's jobs imply, against their formulae on transformers' models in fp64."""

import itertools
import math

import numpy as np
import pytest
import support
import torch
import torch.nn.functional as F
from ranks import assemble, on_ranks, train_and_record
from support import assert_near, load_ours, our_gradients, pack, series, thorough
from test_implementation import as_the_first_release_wrote_it
from test_megatron import LATENT, LLAMA, changes, flags
from test_megatron_features import SKIP, prepared, tuning
from test_routing_and_z_loss import sinkhorn_plan

import anygauge
from anygauge import InputError
from anygauge.kernels.keyed_noise import keyed_normal
from anygauge.models.layers.forced_router import RandomRouter
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

pytestmark = pytest.mark.usefixtures("fp32_cpu")

EXPERTS = "--num-experts 8 --moe-ffn-hidden-size 16"
CUT = "--tensor-model-parallel-size 2 --sequence-parallel"
SINKHORN, CAPACITY = "--moe-router-load-balancing-type sinkhorn", "--moe-expert-capacity-factor 1.1"
ZIGZAG = "train.routing_parts=4 train.routing_zigzag=true data.seq_len=36"
RING, NEAT = "--context-parallel-size 2", "--stage sft --neat-pack --reset-attention-mask --micro-batch-size 1"
SEQ_AUX = "--moe-router-load-balancing-type none --seq-aux --moe-aux-loss-coeff 0.01"


def first_step(job):
    inputs = gather_inputs(job, Reporter())
    return [inputs.datasets.train[index] for index in inputs.order.at(1)]


def mean_of_means(losses, size):
    """Of the examples' token losses."""
    return torch.stack([torch.cat(losses[at : at + size]).mean() for at in range(0, len(losses), size)]).mean()


def laid_out(layout):
    return [f"parallel.{each}" for each in layout.split()]


@pytest.mark.parametrize(
    ("size", "rows", "ranks", "settings"),
    [
        (1, 9, 1, "parallel.micro_batch_tokens=60"),
        (2, 3, 1, "data.weights=[1]"),  # a row is in the step twice, and the last group is short
        (2, 9, 1, "model.implementation=transformers parallel.kernels=plain"),
        (2, 9, 4, "parallel.tensor=2 parallel.shard=2 parallel.micro_batch_tokens=60"),
        thorough(3, 9, 4, "parallel.pipeline=2 parallel.ring=2"),
    ],
)
def test_groups_of_examples_weigh_the_same(make_job, tmp_path, size, rows, ranks, settings):
    rows = support.write_rows(tmp_path / "few.jsonl", support.chat_rows(rows))
    common = [f"data.train={rows}", "train.steps=1", "train.batch_size=5", f"train.loss_group_size={size}"]
    recorded = on_ranks(ranks, train_and_record, make_job(*common, *settings.split()))
    model, losses = support.reference_model("llama").double(), []
    for ids, trained in first_step(make_job(*common, *(each for each in settings.split() if "data." in each))):
        ids = support.as_tensor(ids)
        losses.append(F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")[trained[1:]])
    assert len(losses) == 5 and len(set(map(len, losses))) > 1
    (loss := mean_of_means(losses, size)).backward()
    assert_near(assemble(recorded, 0, "gradients"), support.reference_gradients(model))
    assert series(tmp_path / "run") == [(1, pytest.approx(loss.item(), rel=1e-5))]


@pytest.mark.parametrize(
    ("setting", "message"), [("train.z_loss_weight=0.1", "keep one"), ("train.method=orpo", "only for next-token")]
)
def test_groups_are_refused_where_they_would_not_count(make_job, tmp_path, setting, message):
    pairs = [f"data.train={support.write_rows(tmp_path / 'pairs.jsonl', support.pair_rows(4))}"] * ("orpo" in setting)
    with pytest.raises(InputError, match=message):
        anygauge.train(make_job("train.loss_group_size=1", setting, *pairs))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "micro_batch_tokens=60 recompute=full"),
        (4, "tensor=2 sequence=true ring=2 expert=4"),
        thorough(4, "pipeline=2 shard=2 expert=2"),
    ],
)
def test_mindspeeds_speed_test_has_its_loss(make_job, tmp_path, ranks, layout):
    """fix_router, fix_sub_seq_length, eod_mask_loss and aux_loss, at a micro-batch size of 1."""
    support.write_documents(tmp_path / "corpus", [list(range(5, 5 + size)) for size in (9, 4, 30, 6, 3, 50, 7, 8)])
    settings = [f"data.train={tmp_path}/corpus", "data.seq_len=32", "train.steps=1", "train.batch_size=3"]
    settings += ["data.attention_span=13", "data.predict_across_documents=false", "train.loss_group_size=1"]
    settings += ["train.forced_routing=masked", "train.balance_loss_weight=0.3", "train.routing_group_size=1"]
    recorded = on_ranks(ranks, train_and_record, make_job(*settings, *laid_out(layout), family="qwen3-moe"))
    model, losses, balance, seen = support.reference_model("qwen3-moe").double(), [], 0, {}

    def fix(gate, _, output):
        logits, weights, chosen = output
        before = sum(map(len, seen.setdefault(gate, [])))
        seen[gate].append(logits)
        turns = torch.arange(2 * before, 2 * (before + len(logits))).view(-1, 2) % 8
        return logits, torch.zeros_like(logits).scatter(1, chosen, weights.to(logits)).gather(1, turns), turns

    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(fix)
    for ids, trained in first_step(make_job(*settings, family="qwen3-moe")):
        ids = support.as_tensor(ids)
        logits = torch.cat([model(span[None]).logits[0] for span in ids[:-1].split(13)])
        losses.append(F.cross_entropy(logits, ids[1:], reduction="none")[trained[1:]])
        for scores in (torch.cat(each).softmax(1) for each in seen.values()):
            counts = scores.topk(2).indices.flatten().bincount(minlength=8)
            balance = balance + (scores.sum(0) * counts).sum() * 8 / (32 * 32 * 2) / 3
        seen.clear()
    assert len(set(map(len, losses))) > 1
    (mean_of_means(losses, 1) + 0.3 * balance).backward()
    support.assert_near_or_zero(assemble(recorded, 0, "gradients"), support.reference_gradients(model))
    assert series(tmp_path / "run", "balance_loss") == [(1, pytest.approx(balance.item() / 2, rel=1e-5))]


def in_turn(logits):
    turns = torch.arange(2 * len(logits)).view(-1, 2) % 8
    return turns, 1


def by_sinkhorn(logits):
    return sinkhorn_plan(logits).topk(2).indices, 1


def within_capacity(logits):
    best, kept = logits.topk(2), torch.zeros(len(logits), 2)
    weights = best.values.softmax(1)
    for expert in range(8):
        queue = sorted((best.indices == expert).nonzero().tolist(), key=lambda place: -weights[tuple(place)].item())
        for place in queue[: math.ceil(len(logits) * 2 / 8)]:
            kept[tuple(place)] = 1
    return best.indices, kept


@pytest.mark.parametrize(
    ("setting", "route", "ranks", "layout"),
    [
        ("forced_routing=true", in_turn, 1, "micro_batch_tokens=40"),
        ("sinkhorn_routing=true", by_sinkhorn, 1, "micro_batch_tokens=200"),
        (f"forced_routing=true {ZIGZAG}", in_turn, 1, ""),
        (f"sinkhorn_routing=true {ZIGZAG}", by_sinkhorn, 2, "ring=2"),
        (f"expert_capacity_factor=1 {ZIGZAG}", within_capacity, 1, ""),
        ("expert_capacity_factor=1", within_capacity, 2, "ring=2 expert=2"),
        thorough("sinkhorn_routing=true", by_sinkhorn, 4, "tensor=2 sequence=true shard=2 expert=4"),
        thorough("expert_capacity_factor=1", within_capacity, 4, "pipeline=2 shard=2"),
    ],
)
def test_routing_groups_are_what_megatrons_ranks_have(make_job, tmp_path, setting, route, ranks, layout):
    """At a micro-batch size of 2 and with two sequence-parallel or ring ranks. Tokens are ordered by position first."""
    support.write_documents(tmp_path / "corpus", np.random.default_rng(0).integers(5, 300, (9, 20)))
    settings = [f"data.train={tmp_path}/corpus", "data.seq_len=34", "train.steps=1", "train.routing_group_size=2"]
    settings += ["train.routing_parts=2", "train.balance_loss_weight=0.3", *f"train.{setting}".split()]
    tokens = 72 if ZIGZAG in setting else 68
    places = torch.arange(tokens).view(2, -1).T
    held = places.reshape(4, -1)[[0, 3, 1, 2]] if ZIGZAG in setting else places
    recorded = on_ranks(ranks, train_and_record, make_job(*settings, *laid_out(layout), family="qwen3-moe"))
    model, balance = support.reference_model("qwen3-moe").double(), []

    def reroute(gate, _, output):
        logits, scores = output[0], output[0].softmax(1)
        counts = scores.topk(2).indices.flatten().bincount(minlength=8)
        balance.append((scores.sum(0) * counts).sum() * 8 / (tokens * tokens * 2))
        chosen, kept = torch.zeros(tokens, 2, dtype=torch.long), torch.ones(tokens, 2)
        for rows in held.reshape(2, -1):
            chosen[rows], kept[rows] = route(logits[rows].detach())
        return logits, logits.gather(1, chosen).softmax(1) * kept, chosen

    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(reroute)
    windows = torch.stack([support.as_tensor(ids) for ids, _ in first_step(make_job(*settings, family="qwen3-moe"))])
    losses = [F.cross_entropy(model(each[:, :-1]).logits.mT, each[:, 1:]) for each in windows.split(2)]
    ((sum(losses) + 0.3 * sum(balance)) / 2).backward()
    support.assert_near_or_zero(assemble(recorded, 0, "gradients"), support.reference_gradients(model))


@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), thorough(4, "tensor=2 sequence=true ring=2 expert=4")])
def test_the_routers_count_a_prepared_packs_padding(model_folder, tmp_path, ranks, layout):
    """As in MindSpeed, the pad tokens are a sequence of their own. A row that trains nothing counts too."""
    ids = [[5, 6, 7, 8, 9, 10, 11, 12, 13, 3, 3, 3], [14, 15, 16, 17, 18, 19, 3, 3, 3, 3, 3, 3]]
    masks = [[1, 1, 1, 1, 2, 2, 3, 3, 3, 0, 0, 0], [1] * 6 + [0] * 6]
    labels = [[token if token in (6, 7, 12, 13, 16, 17, 18) else SKIP for token in each] for each in ids]
    prefix = prepared(tmp_path / "a", input_ids=ids, labels=labels, attention_mask=masks)
    more = f"{LLAMA} {EXPERTS} {NEAT} --moe-aux-loss-coeff 0.3 --global-batch-size 2"
    job = tuning(lambda: model_folder("qwen3-moe"), prefix, " ".join([more, *laid_out(layout)]))
    assert "ANOTHER RUN" not in changes(job)
    recorded, model, seen = on_ranks(ranks, train_and_record, job), support.reference_model("qwen3-moe").double(), []
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda gate, _, output: seen.append(output[0].softmax(1)))
    for tokens, targets, mask in torch.tensor([ids, labels, masks]).transpose(0, 1):
        logits = torch.cat([model(row[None]).logits[0] for row in tokens.tensor_split(mask.diff().nonzero()[:, 0] + 1)])
        loss = F.cross_entropy(logits[:-1], targets[1:])
        for scores in (torch.cat(seen[layer::2]) for layer in range(2)):
            counts = scores.topk(2).indices.flatten().bincount(minlength=8)
            loss = loss + 0.3 * (scores.sum(0) * counts).sum() * 8 / (12 * 12 * 2)
        (loss / 2).backward()
        seen.clear()
    support.assert_near_or_zero(assemble(recorded, 0, "gradients"), support.reference_gradients(model))


def test_a_bias_goes_by_the_tokens_that_are_kept(model_folder):
    examples, theirs, loads = support.random_examples([48]), support.reference_model("deepseek-v3"), []
    gate = theirs.model.layers[1].mlp.gate
    gate.register_forward_hook(lambda *given: loads.append(given[2][2].flatten().bincount(minlength=16)))
    support.reference_logits(theirs, examples)
    kept, chosen = loads[0].clamp(max=9).float(), loads[0].float()
    moves = (kept.mean() - kept).sign()
    assert not torch.equal(moves, (chosen.mean() - chosen).sign())
    ours = load_ours(model_folder("deepseek-v3"), train={"expert_capacity_factor": 1, "balance_bias_rate": 0.1})
    support.stepper(ours, [pack(examples)])()
    assert_near(ours.blocks[1].sublayers[1].router.bias - gate.e_score_correction_bias, 0.1 * (moves - moves.mean()))


def test_a_plan_keeps_a_routing_group_in_one_micro_batch(make_job):
    settings = ["data.train=mock", "data.seq_len=32", "train.batch_size=8", "launch.procs=4"]
    plans = [
        support.command("plan", *(f"model.source={make_job(family='qwen3-moe').model.source}", *settings, *more)).output
        for more in ([], ["train.routing_group_size=4"])
    ]
    assert "up to 64 tokens" in plans[0] and "up to 128 tokens" in plans[1] and "of 8 examples" in plans[1]


def backward_by_example(model, examples, more=lambda: 0):
    counts = [trained.sum() for _, trained in examples]
    losses = [support.reference_loss(model, [each]) * count for each, count in zip(examples, counts, strict=True)]
    (sum(losses) / sum(counts) + more()).backward()


def test_seq_aux_has_the_gradients_of_mindspeeds_histogram_of_its_mask(model_folder):
    examples, theirs, terms = support.random_examples([21, 21]), support.reference_model("deepseek-v3").double(), []
    ours = load_ours(model_folder("deepseek-v3"), train={"mindspeed_seq_aux_weight": 0.3})

    def add_term(gate, _, output):
        logits, _, chosen = output
        (tokens, experts), scores = logits.shape, logits.sigmoid() + gate.e_score_correction_bias
        mask = torch.zeros_like(logits).scatter(1, chosen, 1)
        shares = mask.detach().histc(bins=experts, min=0, max=experts) / (tokens * chosen.shape[1] / experts)
        terms.append(((scores / scores.sum(1, keepdim=True)).mean(0) * shares).sum())

    for gate in (layer.mlp.gate for layer in theirs.model.layers if hasattr(layer.mlp, "gate")):
        gate.register_forward_hook(add_term)
    support.accumulate_gradients(ours, [pack(examples)])
    backward_by_example(theirs, examples, lambda: 0.3 * sum(terms) / 2)
    assert terms
    support.assert_near_or_zero(our_gradients(ours), support.reference_gradients(theirs))


def test_random_logits_pass_their_gradient_to_the_router(model_folder, monkeypatch):
    sizes, drawn, draw = [9, 41, 2], [], RandomRouter.logits
    examples, theirs = support.random_examples(sizes), support.reference_model("qwen3-moe").double()
    monkeypatch.setattr(RandomRouter, "logits", lambda *given: drawn.append(draw(*given)) or drawn[-1])
    ours = load_ours(model_folder("qwen3-moe"), train={"forced_routing": "random"})
    support.accumulate_gradients(ours, [pack(examples)])
    assert len(torch.cat(drawn).detach().unique(dim=0)) == 2 * sum(sizes)
    draws = itertools.chain(*zip(*(each.detach().split(sizes) for each in drawn), strict=True))

    def replace(gate, _, output):
        best = (next(draws) + output[0] - output[0].detach()).topk(2)
        return output[0], best.values.softmax(1), best.indices

    for layer in theirs.model.layers:
        layer.mlp.gate.register_forward_hook(replace)
    backward_by_example(theirs, examples)
    assert_near(our_gradients(ours), support.reference_gradients(theirs))


def test_keyed_numbers_are_normal_and_independent():
    values = keyed_normal(torch.arange(20000), 8).double()
    assert (values.T.cov() - torch.eye(8)).abs().max() < 0.04 and values.mean(0).abs().max() < 0.03
    assert (values[1:] * values[:-1]).mean().abs() < 0.01 and (values[1:, 0] * values[:-1, 1]).mean().abs() < 0.03
    assert (values.abs() > 2).double().mean() == pytest.approx(0.0455, abs=0.003)


def test_the_norms_within_latent_attention_take_their_epsilon(model_folder):
    examples, theirs = support.random_examples([9, 17]), support.reference_model("deepseek-v3")
    for layer in theirs.model.layers:
        layer.self_attn.q_a_layernorm.variance_epsilon = layer.self_attn.kv_a_layernorm.variance_epsilon = 0.3
    ours = load_ours(model_folder("deepseek-v3"), overrides={"latent_norm_eps": 0.3})
    assert_near(support.our_logits(ours, examples), support.reference_logits(theirs, examples))


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("", {"loss_group_size": None}),
        ("--eod-mask-loss", {"loss_group_size": 2}),
        ("--eod-mask-loss --calculate-per-token-loss", {"loss_group_size": None}),
        (f"{EXPERTS} --fix-router --micro-batch-size 1", {"forced_routing": "masked"}),
        (f"{EXPERTS} --moe-router-force-load-balancing", {"forced_routing": "random"}),
        (f"{EXPERTS} --moe-aux-loss-coeff 0.1 {CUT}", {"routing_group_size": 2, "routing_parts": 1}),
        (f"{EXPERTS} {SINKHORN} {CUT} --context-parallel-size 2", {"routing_group_size": 2, "routing_parts": 4}),
        (f"{EXPERTS} {CAPACITY} {CUT}", {"expert_capacity_factor": 1.1, "routing_group_size": 2, "routing_parts": 2}),
        (f"{EXPERTS} {CAPACITY} {CUT} --moe-token-dispatcher-type alltoall_seq", {"routing_parts": 1}),
        (f"{EXPERTS} --fix-router {RING}", {"routing_group_size": 2, "routing_parts": 4, "routing_zigzag": True}),
        (f"{EXPERTS} {SINKHORN} {RING}", {"routing_parts": 4, "routing_zigzag": True}),
        (f"{LLAMA} {EXPERTS} {NEAT} --moe-aux-loss-coeff 0.1", {"routing_group_size": 1, "loss_group_size": 1}),
        ("--fix-router", {"forced_routing": False}),
        (f"{EXPERTS} {SEQ_AUX}", {"mindspeed_seq_aux_weight": 0.01, "balance_loss_weight": 0}),
        (f"{EXPERTS} {SEQ_AUX} --context-parallel-size 2", {"mindspeed_seq_aux_weight": 0.0025}),
        (
            f"{LLAMA} {EXPERTS} --moe-aux-loss-coeff 0.1 --reset-attention-mask --micro-batch-size 1",
            {"routing_group_size": 1},
        ),
    ],
)
def test_flags_that_mean_the_same_run(more, expected):
    job = flags(more)
    assert job.train.model_dump(include=set(expected)) == expected and "ANOTHER RUN" not in changes(job)


@pytest.mark.parametrize(
    ("more", "key"),
    [
        (f"{EXPERTS} {SINKHORN} {RING} --attention-mask-type general", "moe_router_load_balancing_type"),
        (f"{EXPERTS} {CAPACITY} --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1", "moe_expert_c"),
        (f"{EXPERTS} --fix-router --micro-batch-size 1 --context-parallel-size 4 --reset-attention-mask", "fix_router"),
        (f"{EXPERTS} {NEAT} {RING} --moe-aux-loss-coeff 0.1", "moe_aux_loss_coeff"),  # a ring pads each row too
        (f"{NEAT} --micro-batch-size 2", "reset_attention_mask"),
        ("--stage sft --neat-pack", "neat_pack"),
        (f"{EXPERTS} --stage sft --micro-batch-size 1 --moe-aux-loss-coeff 0.1", "moe_aux_loss_coeff"),
    ],
)
def test_flags_that_mean_another_run_say_so(more, key):
    assert any(each.startswith(key) and "ANOTHER RUN" in each for each in flags(more).origin.changes)


def test_a_run_of_the_first_release_goes_on_with_its_own_loss(tmp_path):
    support.write_documents(tmp_path / "corpus", np.random.default_rng(0).integers(0, 300, (40, 7)))
    job = f"{LLAMA} {LATENT} {EXPERTS} {SEQ_AUX} --num-layers 1 --eod-mask-loss --reset-attention-mask"
    job += (
        f" --fix-sub-seq-length 8 --eval-iters 0 --save {tmp_path}/run launch.device=cpu data.train={tmp_path}/corpus"
    )
    first = flags(f"{job} --train-iters 1")
    assert first.data.attention_span == 8 and first.model.overrides.pop("latent_norm_eps") == 1e-5
    first.data.attention_span, first.train.loss_group_size, first.train.mindspeed_seq_aux_weight = None, None, 0
    anygauge.train(first, quiet=True)
    with pytest.raises(InputError, match="loss_group_size was None"):
        anygauge.train(flags(f"{job} --train-iters 2"), quiet=True)
    as_the_first_release_wrote_it(tmp_path / "run")
    anygauge.train(flags(f"{job} --train-iters 2"), quiet=True)
    assert [step for step, _ in series(tmp_path / "run")] == [1, 2] and not series(tmp_path / "run", "seq_aux_loss")
