"""The layers that `gpt` mixes in, against naive fp64 formulae of Megatron's, and the flags that lead to them."""

import math

import pytest
import support
import torch
import torch.nn.functional as F
from ranks import assemble, on_ranks, train_and_record
from support import accumulate_gradients, assert_near, load_ours, our_gradients, pack, thorough
from test_gpt import SIZES, job_for, weights_of
from test_megatron import BASE, LLAMA, assert_converts, changes, flags, spec
from test_megatron_features import EXPERTS, MINDSPEED
from test_routing_and_z_loss import last_weights

import anygauge
from anygauge import InputError
from anygauge.models.kv_cache import KVCache

pytestmark = pytest.mark.usefixtures("fp32_cpu")

EXAMPLES = support.random_examples([9, 23, 3])
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "mamba_state_dim": 8, "mamba_num_groups": 2}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
LATENT = {"kv_lora_rank": 12, "q_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
ROUTED = {"num_experts": 4, "moe_intermediate_size": 10, "shared_expert_intermediate_size": 12, "mlp_bias": False}
RMS = {"norm_type": "rms_norm", "position_embedding_type": "rope"}
TWICE = {"num_nextn_predict_layers": 2}
MODELS = {
    "hybrid": MAMBA | {"hybrid_layer_pattern": "M-*M", "num_hidden_layers": 4, "time_step_limit": [0.001, 0.1]},
    "one predictor twice": MAMBA | ROUTED | RMS | TWICE | {
        "hybrid_layer_pattern": "ME", "moe_latent_size": 8, "mtp_layer_pattern": "*E", "mtp_shares_weights": True,
    },
    "gates": DELTA | ROUTED | TWICE | {
        "linear_attention_layers": [0], "attention_output_gate": True, "shared_expert_gate": True, "norm_eps": 1e-2,
        "position_embedding_type": "rope", "mtp_from_stream": True,
    },
    "norms and scales": RMS | {
        "qk_norm": True, "qk_norm_all_heads": True, "post_norm": True, "embedding_multiplier": 3.0,
        "logits_multiplier": 0.5,
    },
    "latent": LATENT,
    "normed latent": LATENT | {"qk_norm": True, "norm_eps": 0.1},
}  # fmt: skip


class Naive:
    """One example at a time, and one token at a time where there is a state."""

    def __init__(self, weights, options):
        self.weights, self.options = weights, options

    def linear(self, x, name):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, x, name):
        if f"{name}.weight" not in self.weights:
            return x
        bias = self.weights.get(f"{name}.bias")
        x = x if bias is None else x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + self.options.get("norm_eps", 1e-5)).sqrt()
        return x * self.weights[f"{name}.weight"] + (0 if bias is None else bias)

    def convolved(self, x, name):
        taps, bias = self.weights[f"{name}.conv1d.weight"], self.weights.get(f"{name}.conv1d.bias")
        return F.silu(F.conv1d(F.pad(x.T, (3, 0)), taps, bias, groups=len(taps))).T

    def mamba(self, x, name):
        z, mixed, dt = self.linear(x, f"{name}.in_proj").split([32, 64, 4], 1)
        values, b, c = (each.unflatten(1, (-1, 8)) for each in self.convolved(mixed, name).split([32, 16, 16], 1))
        dt = F.softplus(dt + self.weights[f"{name}.dt_bias"]).clamp(*self.options.get("time_step_limit", (0, None)))
        decay, state, ys = (-dt * self.weights[f"{name}.A_log"].exp()).exp(), 0, []
        for t in range(len(x)):
            written = (dt[t, :, None] * values[t])[:, :, None] * b[t].repeat_interleave(2, 0)[:, None]
            state = decay[t, :, None, None] * state + written
            ys.append((state * c[t].repeat_interleave(2, 0)[:, None]).sum(2))
        y = ((torch.stack(ys) + self.weights[f"{name}.D"][:, None] * values).flatten(1) * F.silu(z)).view(-1, 2, 16)
        y = (y / (y.square().mean(2, keepdim=True) + 1e-5).sqrt()).flatten(1)
        return self.linear(y * self.weights[f"{name}.norm.weight"], f"{name}.out_proj")

    def linear_attn(self, x, name):
        mixed, z, b, a = (self.linear(x, f"{name}.in_proj_{each}") for each in ("qkv", "z", "b", "a"))
        q, k, v = self.convolved(mixed, name).unflatten(1, (-1, 8)).split([2, 2, 4], 1)
        q, k = ((each / (each.square().sum(2, keepdim=True) + 1e-6).sqrt()).repeat_interleave(2, 1) for each in (q, k))
        decay = (-self.weights[f"{name}.A_log"].exp() * F.softplus(a + self.weights[f"{name}.dt_bias"])).exp()
        state, ys = x.new_zeros(4, 8, 8), []
        for t in range(len(x)):
            state = decay[t, :, None, None] * state
            surprise = b[t].sigmoid()[:, None] * (v[t] - (k[t, :, :, None] * state).sum(1))
            state = state + k[t, :, :, None] * surprise[:, None]
            ys.append((q[t, :, :, None] * state).sum(1) / math.sqrt(8))
        return self.linear(self.norm(torch.stack(ys), f"{name}.norm").flatten(1) * F.silu(z), f"{name}.out_proj")

    def self_attn(self, x, name):
        gate = 1
        if "kv_lora_rank" in self.options:
            q = self.norm(self.linear(x, f"{name}.q_a_proj"), f"{name}.q_a_layernorm")
            q = self.linear(q, f"{name}.q_b_proj").view(-1, 4, 10)
            latent, key = self.linear(x, f"{name}.kv_a_proj_with_mqa").split([12, 4], 1)
            both = self.linear(self.norm(latent, f"{name}.kv_a_layernorm"), f"{name}.kv_b_proj").view(-1, 4, 14)
            q = torch.cat((q[..., :6], turned(q[..., 6::2], q[..., 7::2])), 2)
            key = turned(key[:, None, 0::2], key[:, None, 1::2]).expand(-1, 4, -1)
            k, v = torch.cat((both[..., :6], key), 2), both[..., 6:]
        else:
            q, k, v = (self.norm(self.linear(x, f"{name}.{each}_proj"), f"{name}.{each}_norm") for each in "qkv")
            q, k, v = (each.view(len(x), 4, -1) for each in (q, k, v))
            q, gate = (q[..., :8], q[..., 8:].sigmoid()) if q.shape[2] == 16 else (q, 1)
            q, k = (turned(*each.chunk(2, 2)) if "position_embedding_type" in self.options else each for each in (q, k))
        scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[2])
        shares = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -math.inf).softmax(2)
        return self.linear((torch.einsum("hqk,khd->qhd", shares, v) * gate).flatten(1), f"{name}.o_proj")

    def mlp(self, x, name):
        if f"{name}.gate.weight" not in self.weights:
            return self.linear(F.gelu(self.linear(x, f"{name}.up_proj")), f"{name}.down_proj")
        best, is_latent = self.linear(x, f"{name}.gate").topk(2), "moe_latent_size" in self.options
        shares = x.new_zeros(len(x), 4).scatter(1, best.indices, best.values.softmax(1))
        up, down = (self.weights[f"{name}.experts.{each}_proj"].unflatten(0, (4, -1)) for each in ("up", "down"))
        inner = F.gelu(torch.einsum("th,ewh->tew", self.linear(x, f"{name}.fc1_latent_proj") if is_latent else x, up))
        routed, shared = torch.einsum("te,tew,ehw->th", shares, inner, down), self.mlp(x, f"{name}.shared_experts")
        if is_latent:
            return self.linear(routed, f"{name}.fc2_latent_proj") + shared
        return routed + shared * self.linear(x, f"{name}.shared_expert_gate").sigmoid()

    def layer(self, x, number):
        for kind in ("mamba", "linear_attn", "self_attn", "mlp"):
            layer = f"model.layers.{number}"
            if any(name.startswith(f"{layer}.{kind}.") for name in self.weights):
                before, after = ("post_attention", "post_mlp") if kind == "mlp" else ("input", "post_self_attn")
                added = getattr(self, kind)(self.norm(x, f"{layer}.{before}_layernorm"), f"{layer}.{kind}")
                x = x + self.norm(added, f"{layer}.{after}_layernorm")
        return x

    def logits(self, ids):
        """Of the model, and then of each predictor."""
        options, table, depth = (
            self.options,
            self.weights["model.embed_tokens.weight"],
            self.options["num_hidden_layers"],
        )
        x = table[ids] * options.get("embedding_multiplier", 1)
        if "position_embedding_type" not in options:
            x = x + self.weights["model.embed_positions.weight"][: len(ids)]
        for number in range(depth):
            x = self.layer(x, number)
        normed = [self.norm(x, "model.norm")]
        for ahead in range(1, options.get("num_nextn_predict_layers", 0) + 1):
            number = depth if options.get("mtp_shares_weights") else depth + ahead - 1
            layer, states = f"model.layers.{number}", x if options.get("mtp_from_stream") else normed[-1]
            both = self.norm(table[ids[ahead:]], f"{layer}.enorm"), self.norm(states[:-1], f"{layer}.hnorm")
            x = self.layer(self.linear(torch.cat(both, 1), f"{layer}.eh_proj"), number)
            normed.append(self.norm(x, f"{layer}.shared_head.norm"))
        return [each @ table.T * options.get("logits_multiplier", 1) for each in normed]


def turned(first, second):
    angles = torch.arange(len(first))[:, None, None] * 1e4 ** -(torch.arange(first.shape[2]).double() / first.shape[2])
    return torch.view_as_real(torch.complex(first, second) * (1j * angles).exp()).flatten(2)


def built(options):
    train = {"mtp_weight": 0.4 * ("num_nextn_predict_layers" in options), "balance_loss_weight": 0}
    model, generator = load_ours("gpt", init="random", overrides=options, train=train), torch.Generator().manual_seed(1)
    for view in weights_of(model).values():
        view.add_(torch.randn(view.shape, generator=generator) * 0.1)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_a_variant_has_the_logits_and_gradients_of_its_formula(name):
    ours = built(options := SIZES | MODELS[name])
    weights = {name: view.detach().double().requires_grad_() for name, view in weights_of(ours).items()}
    total, expected = 0, []
    for ids, trained in EXAMPLES:
        ids = support.as_tensor(ids)
        expected.append((logits := Naive(weights, options).logits(ids))[0])
        for ahead, each in enumerate(logits, 1):
            losses = F.cross_entropy(each[:-1], ids[ahead:], reduction="none")[trained[ahead:]]
            total = total + losses.sum() * (1 if ahead == 1 else 0.4 / 2)
    (total / sum(trained.sum() for _, trained in EXAMPLES)).backward()
    assert_near(support.our_logits(ours, EXAMPLES), torch.cat(expected), 1e-5)
    accumulate_gradients(ours, [pack(EXAMPLES)])
    gradients = {name: each.grad.float() for name, each in weights.items()}
    torch.testing.assert_close(our_gradients(ours), gradients, rtol=1e-4, atol=1e-6)
    with torch.no_grad():
        cache, ids = KVCache(), EXAMPLES[0][0].tolist()
        ours.next_logits([ids[:-1]], cache)
        assert_near(ours.next_logits([ids[-1:]], cache), expected[0][-1:])


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("one predictor twice", 2, "shard=2 expert=2 sharding=full recompute=full"),
        thorough("one predictor twice", 4, "shard=2 tensor=2 sequence=true expert=2 sharding=full recompute=full"),
        thorough("one predictor twice", 4, "pipeline=2 ring=2 pipeline_schedule=1f1b"),
        thorough("gates", 4, "tensor=2 sequence=true pipeline=2 expert=2"),
        thorough("gates", 2, "ulysses=2 recompute=selective"),
        thorough("hybrid", 4, "tensor=2 pipeline=2 pipeline_schedule=zero_bubble"),
        thorough("norms and scales", 4, "tensor=2 sequence=true ring=2"),
        thorough("normed latent", 4, "tensor=2 ring=2"),
    ],
)
def test_a_variant_trains_alike_on_several_ranks_and_loads_again(tmp_path, name, ranks, layout):
    options, predicts = MODELS[name], "num_nextn_predict_layers" in MODELS[name]
    settings = ["train.mtp_weight=0.4"] * predicts
    alone = on_ranks(1, train_and_record, job_for(tmp_path / "one", options, *settings))
    job = job_for(tmp_path / "two", options, *settings, *(f"parallel.{each}" for each in layout.split()))
    spread = on_ranks(ranks, train_and_record, job)
    torch.testing.assert_close(*(assemble(each, 1, "gradients") for each in (spread, alone)), rtol=1e-4, atol=1e-6)
    for key in ("mtp_loss", "balance_loss", "expert_load_max") * predicts:
        ours, expected = (dict(support.series(tmp_path / run, key)) for run in ("two", "one"))
        assert len(ours) == 2 and ours == pytest.approx(expected, rel=1e-4)
    trained = last_weights(tmp_path / "two")
    loaded = weights_of(load_ours(tmp_path / "two/model", train={"mtp_weight": 0.4 * predicts}))
    torch.testing.assert_close({name: loaded[name] for name in trained}, trained, rtol=0, atol=0)
    assert not load_ours(tmp_path / "two/model").predictors


def test_latent_attention_drops_out_only_in_training():
    plain, dropping = (built(SIZES | LATENT | {"attention_dropout": rate}) for rate in (0, 0.5))
    expected = support.our_logits(plain, EXAMPLES)
    assert not torch.allclose(support.our_logits(dropping.train(), EXAMPLES), expected, atol=1e-2)
    assert_near(support.our_logits(dropping.eval(), EXAMPLES), expected, 1e-6)


def test_a_hybrids_outputs_start_smaller_by_the_root_of_its_layers():
    weights = weights_of(load_ours("gpt", init="random", overrides=SIZES | MODELS["hybrid"]))
    for name in ("0.mamba.out_proj", "1.mlp.down_proj", "2.self_attn.o_proj"):
        assert weights[f"model.layers.{name}.weight"].std().item() == pytest.approx(0.15 / 2, rel=0.1)


_MAMBA = "--mamba-head-dim 8 --mamba-num-groups 2 --mamba-state-dim 8"
_LATENT = "--multi-latent-attention --q-lora-rank 8 --qk-head-dim 8 --qk-pos-emb-head-dim 4 --v-head-dim 8"
JOBS = {
    f"{_MAMBA} --hybrid-layer-pattern 'M-|*-'": {"hybrid_layer_pattern": "M-*-", "mamba_num_heads": 12},
    f"{LLAMA} {_MAMBA} {MINDSPEED('mamba')}": {"hybrid_layer_pattern": "MMMM", "time_step_limit": (0.001, 0.1)},
    f"{LLAMA} {_MAMBA} {EXPERTS} --hybrid-layer-pattern 'ME/*E/*E' --mtp-use-repeated-layer": {
        "num_hidden_layers": 2, "num_nextn_predict_layers": 2, "mtp_layer_pattern": "*E", "mtp_shares_weights": True,
    },
    "--swiglu --experimental-attention-variant gated_delta_net --linear-attention-freq 3 --attention-output-gate": {
        "linear_attention_layers": [0, 1, 3], "attention_output_gate": True, "norm_type": "layer_norm",
    },
    f"{_LATENT} --experimental-attention-variant dsa --dsa-indexer-topk 16": {
        "kv_lora_rank": 32, "index_topk": 16, "position_embedding_type": "learned_absolute", "qk_norm": False,
    },
    f"{LLAMA.replace('--swiglu', '--squared-relu')} {_LATENT} {MINDSPEED('plm')} --rope-scaling-type plm": {
        "qk_norm": True, "rope_scaling": None, "gated_mlp": False,
    },
    f"{LLAMA} {EXPERTS} {MINDSPEED('minimax')} --qk-layernorm": {"qk_norm_all_heads": True},
    f"{LLAMA} {EXPERTS} {MINDSPEED('qwen2_moe')} --n-shared-experts 2 --shared-expert-gate --mtp-num-layers 1": {
        "shared_expert_gate": True, "shared_expert_intermediate_size": 32, "mtp_from_stream": True,
    },
    f"{LLAMA} {MINDSPEED('grok')} --post-norm --embedding-multiplier-scale 7 --output-multiplier-scale 0.5": {
        "post_norm": True, "embedding_multiplier": 7, "logits_multiplier": 0.5,
    },
}  # fmt: skip


@pytest.mark.parametrize("more", JOBS, ids=range(len(JOBS)))
def test_flags_that_are_no_published_family_become_gpt(more, tmp_path):
    job = flags(more)
    assert job.model.source == "gpt" and "ANOTHER RUN" not in changes(job)
    assert spec(job).family.model_dump(include=set(JOBS[more])) == JOBS[more]
    assert_converts(job, tmp_path)


@pytest.mark.parametrize("more", [each if index == 4 else thorough(each) for index, each in enumerate(JOBS)])
def test_such_a_job_trains(more, tmp_path):
    job = flags(f"{more} --train-iters 2 --eval-iters 0 --log-interval 1 --save {tmp_path}/run launch.device=cpu")
    anygauge.train(job, quiet=True)
    assert [math.isfinite(loss) for _, loss in support.series(tmp_path / "run")] == [True, True]


def test_dynamic_ntk_scales_the_base_once_for_the_jobs_length():
    assert spec(flags(f"{LLAMA} --dynamic-factor 2.5")).family.rope_theta == 1e4
    longer = flags(f"{LLAMA} --dynamic-factor 2.5", BASE.replace("--seq-length 16", "--seq-length 64"))
    assert spec(longer).family.rope_theta == pytest.approx(1e4 * (2.5 * 64 / 32 - 1.5) ** (12 / 10))


def test_a_bias_that_the_router_does_not_read_stays_at_zero():
    job = f"{EXPERTS} --moe-router-enable-expert-bias"
    assert flags(job).train.balance_bias_rate == 0
    assert flags(f"{job} --moe-router-load-balancing-type softmax_topk").train.balance_bias_rate == 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hybrid_layer_pattern": "M"}, "a letter for each layer"),
        ({"hybrid_layer_pattern": "*E"}, "needs num_experts"),
        ({"hybrid_layer_pattern": "MM", "mamba_num_heads": 3}, "must divide mamba_num_heads"),
        ({"index_topk": 4}, "needs kv_lora_rank"),
        (LATENT | {"attention_output_gate": True}, "keep only one"),
        (TWICE, "needs rope or none"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        load_ours("gpt", init="random", overrides=SIZES | options)


def test_lora_leaves_the_routers_biases_alone_and_says_so():
    more = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias --lora-target-modules linear_proj"
    job = flags(f"{EXPERTS} {more}")
    assert job.train.balance_bias_rate == 0 and "ANOTHER RUN: it is switched off under LoRA" in changes(job)
