"""The options that Megatron-LM's GPT needs, the blank presets, and the styles of initial weights."""

import json
import math

import numpy as np
import pytest
import support
import torch
from ranks import assemble, on_ranks, train_and_record
from support import accumulate_gradients, assert_near, load_ours, our_gradients, our_logits, pack, thorough
from torch.nn import functional

import anygauge
from anygauge import InputError
from anygauge.checkpoint.hugging_face import write_model
from anygauge.job.schema import ModelSection, ParallelSection
from anygauge.kernels.attention import dense
from anygauge.kernels.attention.options import AttentionOptions
from anygauge.kernels.dropout import keyed_dropout
from anygauge.models.kv_cache import KVCache
from anygauge.models.spec import ModelSpec
from anygauge.models.weights.starting import StartingWeights
from anygauge.parallel.layout import Layout, choose_layout
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import placed_parameters

EXAMPLES = support.random_examples([9, 41, 2, 17])
SIZES = {"vocab_size": support.VOCABULARY, "hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 45, "initializer_range": 0.15}
ROPE = {"position_embedding_type": "rope", "num_key_value_heads": 2}
SWIGLU = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
LLAMA = ROPE | SWIGLU | {"norm_type": "rms_norm", "tie_word_embeddings": False}
DROPOUT = {"hidden_dropout": 0.2, "attention_dropout": 0.3}
EQUIVALENTS = [
    ("gpt2", {}),
    ("gpt2", {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": False, "norm_eps": 1e-2, "rope_theta": 5.0}),
    ("starcoder2", ROPE | {"hidden_act": "relu2", "rope_theta": 100.0}),
    ("llama", LLAMA | {"hidden_act": "gelu", "gated_mlp": True}),
    ("qwen2", LLAMA | {"qkv_bias": True}),
    ("qwen3", LLAMA | {"qk_norm": True, "head_dim": 12}),
]
PARTIAL = ROPE | {"partial_rotary_factor": 0.5, "rope_interleave": True, "qk_norm": True, "sliding_window": 7}
MIXTURE = SWIGLU | {"num_experts": 4, "moe_layer_freq": 2, "shared_expert_intermediate_size": 12}


def weights_of(model):
    return {piece.name: view for each, placement in placed_parameters(model) for piece, view in placement.split(each)}


def gpt(options):
    """Every weight is distinct, norms and biases too."""
    model, generator = load_ours("gpt", init="random", overrides=SIZES | options), torch.Generator().manual_seed(1)
    for view in weights_of(model).values():
        view.add_(torch.randn(view.shape, generator=generator) * 0.1)
    return model


def saved(options, tensors, folder):
    spec = ModelSpec.find(ModelSection(source="gpt", init="random", overrides=SIZES | options), None)
    folder.mkdir()
    write_model(folder, StartingWeights(spec, spec.build(), 0), tensors.items(), torch.float32, 2)
    return folder


def job_for(folder, options, *settings):
    overrides = [f"model.overrides.{key}={json.dumps(value)}" for key, value in (SIZES | options).items()]
    corpus = folder.parent / "corpus"
    if not corpus.with_suffix(".idx").exists():
        support.write_documents(corpus, np.random.default_rng(0).integers(0, 300, (40, 23)))
    common = ["model.source=gpt", "model.init=random", f"data.train={corpus}", "data.seq_len=45", f"output={folder}"]
    common += ["train.batch_size=3", "train.steps=2", "train.precision=fp32", "launch.device=cpu", "optimizer.eps=1e-3"]
    return anygauge.load_job(None, [*common, "optimizer.lr=1e-2", *overrides, *settings])


@pytest.mark.parametrize(("kind", "options"), EQUIVALENTS, ids=[kind for kind, _ in EQUIVALENTS])
def test_it_is_saved_as_the_architecture_whose_logits_and_gradients_it_has(kind, options, tmp_path):
    ours = gpt(options)
    folder = saved(options, {name: view.clone() for name, view in weights_of(ours).items()}, tmp_path / "model")
    theirs = support.load_reference(folder)
    assert theirs.config.model_type == kind
    assert_near(our_logits(ours, EXAMPLES), support.reference_logits(theirs, EXAMPLES), 1e-5)
    loss, expected = accumulate_gradients(ours, [pack(EXAMPLES)]), support.reference_loss(theirs, EXAMPLES)
    expected.backward()
    assert_near(loss, expected, 1e-6)
    gradients = support.saved_tensors(saved(options, our_gradients(ours), tmp_path / "gradients"))
    torch.testing.assert_close(gradients, support.reference_gradients(theirs), rtol=1e-4, atol=1e-6)
    again = load_ours(folder)
    assert again.config == ours.config
    torch.testing.assert_close(weights_of(again), weights_of(ours), rtol=0, atol=0)


def naive_logits(weights, ids, options):
    """LayerNorm, GELU or experts, and no positions or half of each head turned as complex numbers."""

    def linear(x, name):
        return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(x, name):
        x = x - x.mean(-1, keepdim=True)
        return (
            x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weights[f"{name}.weight"] + weights[f"{name}.bias"]
        )

    def turn(x):
        angles = torch.arange(len(x))[:, None, None] * torch.tensor([1, 0.01], dtype=torch.float64)
        turned = torch.complex(x[..., 0:4:2], x[..., 1:4:2]) * (1j * angles).exp()
        return torch.cat((torch.view_as_real(turned).flatten(2), x[..., 4:]), 2)

    def mlp(x, name):
        up, gated = linear(x, f"{name}.up_proj"), f"{name}.gate_proj.weight" in weights
        y = functional.silu(linear(x, f"{name}.gate_proj")) * up if gated else up * torch.special.ndtr(up)
        return linear(y, f"{name}.down_proj")

    def mixture(x, name):
        best = linear(x, f"{name}.gate").topk(2)
        gate, up = (x @ weights[f"{name}.experts.gate_up_proj"].T).unflatten(1, (4, 2, -1)).unbind(2)
        down = weights[f"{name}.experts.down_proj"].unflatten(0, (4, -1))
        shares = x.new_zeros(len(x), 4).scatter(1, best.indices, best.values.softmax(1))
        return torch.einsum("te,tew,ehw->th", shares, functional.silu(gate) * up, down) + mlp(
            x, f"{name}.shared_experts"
        )

    x, age = weights["model.embed_tokens.weight"][ids], torch.arange(len(ids))[:, None] - torch.arange(len(ids))
    for number in range(2):
        layer = f"model.layers.{number}"
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(normed, f"{layer}.self_attn.{each}_proj").unflatten(1, (-1, 8)) for each in "qkv")
        if options is PARTIAL:
            q, k = turn(norm(q, f"{layer}.self_attn.q_norm")), turn(norm(k, f"{layer}.self_attn.k_norm"))
            k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        hidden = (age < 0) | (age >= options.get("sliding_window", len(ids)))
        shares = (torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(8)).masked_fill(hidden, -math.inf).softmax(2)
        x = x + linear(torch.einsum("hqk,khd->qhd", shares, v).flatten(1), f"{layer}.self_attn.o_proj")
        feed_forward = mixture if "num_experts" in options and number == 0 else mlp
        x = x + feed_forward(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
    return norm(x, "model.norm") @ weights["model.embed_tokens.weight"].T


@pytest.mark.parametrize("options", [PARTIAL, MIXTURE | {"position_embedding_type": "none"}], ids=["rope", "experts"])
def test_other_options_equal_a_naive_formula(options):
    ours = gpt(options)
    weights = {name: view.double().requires_grad_() for name, view in weights_of(ours).items()}
    logits = torch.cat([naive_logits(weights, support.as_tensor(ids), options) for ids, _ in EXAMPLES])
    assert_near(our_logits(ours, EXAMPLES), logits, 1e-5)
    ids, trained = (np.concatenate(each) for each in zip(*EXAMPLES, strict=True))
    functional.cross_entropy(logits[:-1][trained[1:]], support.as_tensor(ids[1:][trained[1:]])).backward()
    accumulate_gradients(ours, [pack(EXAMPLES)])
    expected = {name: each.grad.float() for name, each in weights.items()}
    torch.testing.assert_close(our_gradients(ours), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("options", [{}, PARTIAL], ids=["learned", "rope"])
def test_evaluation_and_the_cache_have_no_dropout(options):
    model, expected = gpt(options | DROPOUT), our_logits(gpt(options), EXAMPLES[1:2])
    assert not torch.allclose(our_logits(model, EXAMPLES[1:2]), expected, atol=0.1)
    assert torch.equal(our_logits(model.eval(), EXAMPLES[1:2]), expected)
    cache, ids = KVCache(), support.as_tensor(EXAMPLES[1][0])
    with torch.no_grad():
        assert_near(
            torch.cat([model.next_logits([part.tolist()], cache) for part in ids.split(40)]), expected[-2:], 1e-5
        )


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_recomputation_draws_the_same_masks(recompute):
    gradients = []
    for level in ("none", recompute):
        model = gpt(DROPOUT)
        model.recompute = level
        torch.manual_seed(0)
        accumulate_gradients(model, [pack(EXAMPLES), pack(EXAMPLES[:2])])
        gradients.append(our_gradients(model))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_dropout_keeps_the_mean():
    dropped = keyed_dropout(torch.ones(100_000), 0.2, "a")
    assert dropped.unique().tolist() == [0, 1.25] and dropped.mean() == pytest.approx(1, abs=0.01)
    assert not torch.equal(dropped, keyed_dropout(torch.ones(100_000), 0.2, "b"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_attention_drops_single_weights_and_the_same_ones_backward(device, monkeypatch):
    monkeypatch.setattr(dense, "_QUERY_BLOCK", 24)
    torch.manual_seed(0)
    q, k, dy = torch.randn(3, 64, 2, 64, device=device)
    v = torch.eye(64, device=device)[:, None].repeat(1, 2, 1).requires_grad_()  # the output is then the weights
    plain, dropped = (dense.causal_attention(q, k, v, AttentionOptions(), rate) for rate in (0.0, 0.25))
    torch.testing.assert_close(dropped, plain * (dropped > 0) / 0.75)
    assert float((dropped > 0).sum() / (plain > 0).sum()) == pytest.approx(0.75, abs=0.03)
    dropped.backward(dy)
    assert_near(v.grad, torch.einsum("qhk,qhd->khd", dropped, dy))


@pytest.mark.parametrize(("sequence", "different"), [(False, 4), (True, 8)])
def test_only_ranks_with_copies_of_the_stream_share_a_mask(sequence, different):
    spec, keys = ModelSpec.find(ModelSection(source="gpt", overrides=SIZES | DROPOUT), None), []
    for rank in range(4):
        model = spec.build(Mesh.of(Layout(tensor=2, shard=2, sequence=sequence), rank))
        model.seed_dropout("step")
        keys += [model._next_dropout_key(), model._next_dropout_key()]
    assert len(set(keys)) == different and (keys[:2] == keys[2:4]) != sequence


def test_dropout_under_tensor_parallelism_equals_that_of_one_process(tmp_path):
    """Rank 0 draws the masks of one process, so this holds only if rank 1 draws them too."""
    options = {"hidden_dropout": 0.2}
    alone = on_ranks(1, train_and_record, job_for(tmp_path / "one", options))
    cut = on_ranks(
        2, train_and_record, job_for(tmp_path / "two", options, "parallel.tensor=2", "parallel.recompute=full")
    )
    torch.testing.assert_close(*(assemble(each, 1, "gradients") for each in (cut, alone)), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "ranks", "layout"),
    [
        ({"qk_norm": True}, 4, "tensor=2 sequence=true ring=2 recompute=selective"),
        thorough({}, 4, "pipeline=2 ulysses=2"),
        thorough({}, 4, "pipeline=2 shard=2 pipeline_schedule=zero_bubble sharding=full"),
        thorough(PARTIAL, 4, "tensor=2 shard=2 sharding=full recompute=selective"),
        thorough(MIXTURE, 4, "tensor=2 sequence=true shard=2 expert=2"),
    ],
    ids=str,
)
def test_every_gradient_equals_that_of_one_process(tmp_path, options, ranks, layout):
    alone = on_ranks(1, train_and_record, job_for(tmp_path / "one", options))
    settings = [f"parallel.{each}" for each in layout.split()]
    cut = on_ranks(ranks, train_and_record, job_for(tmp_path / "more", options, *settings))
    torch.testing.assert_close(assemble(cut, 0, "weights"), assemble(alone, 0, "weights"), rtol=0, atol=0)
    for step in range(2):
        torch.testing.assert_close(*(assemble(each, step, "gradients") for each in (cut, alone)), rtol=1e-4, atol=1e-6)


@pytest.mark.thorough
def test_both_dropouts_train_on_a_layout_that_cuts_everything(tmp_path):
    layout = [f"parallel.{each}" for each in ("tensor=2", "ulysses=2", "pipeline=2", "recompute=full")]
    recorded = on_ranks(8, train_and_record, job_for(tmp_path / "run", DROPOUT, *layout))
    assert all(each.any() for each in assemble(recorded, 1, "weights").values())  # which also compares the copies


def test_the_ring_refuses_attention_dropout():
    with pytest.raises(InputError, match=r"attention_dropout=0(.|\n)*parallel.ulysses=2"):
        choose_layout(ParallelSection(ring=2), 2, gpt(DROPOUT).config, 32)


@pytest.mark.parametrize("options", [DROPOUT, thorough(MIXTURE)], ids=["gpt2", "gpt"])
def test_a_saved_model_takes_lora_exports_and_chats(tmp_path, rows, options):
    tokenizer = support.save_tokenizer(tmp_path)
    options = options | {"max_position_embeddings": 512}
    anygauge.train(job_for(tmp_path / "base", options, f"model.tokenizer={tokenizer}"), quiet=True)
    settings = [f"model.source={tmp_path / 'base'}", f"data.train={rows}", f"output={tmp_path / 'tuned'}"]
    settings += ["lora.rank=2", "lora.extra_modules=norm", "train.steps=2", "optimizer.lr=1e-2", "launch.device=cpu"]
    anygauge.train(anygauge.load_job(None, [*settings, "train.precision=fp32", "data.template=alpaca"]), quiet=True)
    anygauge.export(tmp_path / "tuned", tmp_path / "merged", quiet=True)
    adapted = load_ours(tmp_path / "base", {"adapter": str(tmp_path / "tuned")}).eval()
    assert_near(our_logits(load_ours(tmp_path / "merged").eval(), EXAMPLES), our_logits(adapted, EXAMPLES), 1e-5)
    assert isinstance(anygauge.chat(tmp_path / "merged", "red", max_tokens=2), str)


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, DROPOUT, {"gated_mlp": True}, {"hidden_act": "relu2"}], ids=str)
@pytest.mark.parametrize("recompute", ["none", "selective"])
def test_the_memory_prediction_meets_the_real_peak(options, recompute):
    wider = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6, "max_position_embeddings": 512}
    packs = [pack([(ids, np.ones(len(ids), bool)) for ids, _ in support.random_examples([512])])] * 2
    with support.PeakBytes() as counted:
        model = load_ours("gpt", init="random", overrides=SIZES | wider | options)
        model.recompute = recompute
        support.stepper(model, packs)()
    assert 0.95 <= support.predicted_peak(model, packs) / counted.peak <= 1.1


@pytest.mark.parametrize("preset", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gpt"])
def test_a_blank_preset_names_the_sizes_that_it_lacks(preset):
    with pytest.raises(InputError, match=r"Set model.overrides.vocab_size, .*model.overrides.num_attention_heads"):
        ModelSpec.find(ModelSection(source=preset, overrides={"hidden_size": 32}), None)
    section = ModelSection(source=preset, overrides=SIZES | {"num_key_value_heads": 2})
    assert ModelSpec.find(section, None).build().config.hidden == 32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (MIXTURE | {"moe_layer_freq": [1]}, "a 0 or a 1 for each layer"),
        (ROPE | {"partial_rotary_factor": 0.01}, "nothing of a head to rotate"),
        ({"hidden_dropout": 1}, "model.overrides.hidden_dropout"),
        ({"position_embedding_type": "alibi"}, "model.overrides.position_embedding_type"),
    ],
)
def test_impossible_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        gpt(options)


@pytest.mark.parametrize(
    ("style", "tied", "deviations"),
    [
        ("transformers", False, {"embed_tokens": 0.02, "lm_head": 0.02, "o_proj": 0.02, "down_proj": 0.02}),
        ("megatron", False, {"lm_head": 0.02, "up_proj": 0.02, "mlp.gate": 0.02, "o_proj": 0.01, "down_proj": 0.01}),
        ("torchtitan", True, {"embed_tokens": 0.9866 / 8, "1.self_attn.o_proj": 0.01, "1.mlp.gate": 0.01}),
        (
            "torchtitan",
            False,
            {"embed_tokens": 1, "lm_head": 0.9866 / 8, "q_proj": 0.02, "gate_proj": 0.02, "3.up_proj": 0.01}
            | {"0.self_attn.o_proj": 0.02 / math.sqrt(2), "0.mlp.up_proj": 0.02 / math.sqrt(2), "3.down_proj": 0.01},
        ),
    ],
)
def test_initial_weights_have_the_deviations_of_their_style(style, tied, deviations):
    overrides = SIZES | {"hidden_size": 64, "initializer_range": 0.02, "init_style": style, "tie_word_embeddings": tied}
    overrides |= {"num_experts": 12, "moe_intermediate_size": 16, "mlp_only_layers": [0]}
    spec = ModelSpec.find(ModelSection(source="qwen3_moe", init="random", overrides=overrides), None)
    start = StartingWeights(spec, spec.build(), 0)
    drawn = {name: start.read(placement) for name, placement in start.published_tensors().items()}
    for ending, deviation in deviations.items():
        found = [tensor.std().item() for name, tensor in drawn.items() if name.endswith(f"{ending}.weight")]
        assert found and found == pytest.approx([deviation] * len(found), rel=0.1), ending
    assert drawn["model.embed_tokens.weight" if tied else "lm_head.weight"].abs().max() <= 3 / 8
    assert drawn["model.norm.weight"].eq(1).all()
