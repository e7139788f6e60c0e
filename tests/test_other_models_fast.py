"""The fast paths of models on transformers' code, against that code."""

import json

import pytest
import support
import torch
from bitsandbytes import functional as bitsandbytes
from other_models import EXAMPLES, assert_same_loss_and_gradients, loaded, own_loss, save_tiny, spec_of, tiny_config
from peft import LoraConfig, PeftModel, get_peft_model
from support import assert_near, load_ours, load_reference, pack
from transformers import AttentionInterface
from transformers.models.cohere2 import modeling_cohere2

import anygauge
from anygauge.job.train_keys import TrainSection
from anygauge.kernels.cases.attention import PackedAttentionCase
from anygauge.models.hf import attention, comparison
from anygauge.models.kv_cache import KVCache
from anygauge.models.language_model import COMPARED
from anygauge.models.low_precision import fp8_products
from anygauge.training.trials.selection import cases_of

pytestmark = pytest.mark.usefixtures("fp32_cpu")

CAPS = {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.5}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64, "factor": 8.0}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
UNPACKED = COMPARED - {"packing"}
TYPES_THAT_PACK = """
apertus arcee aria_text axk1 beam biogpt bitnet codegen cohere cohere2 cohere2_moe ctrl cwm deepseek_v2 diffllama
ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon flex_olmo flint gemma glm gpt2 gpt_bigcode gpt_neox gptj helium
hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax internlm3 jais2 jetmoe laguna mellum mimo_v2_flash minicpm3
minimax_m2 ministral modernbert-decoder moshi nanochat nemotron olmo olmoe opt persimmon phi qwen2_moe sarvam_mla
seed_oss solar_open stablelm starcoder2 vaultgemma
"""
TYPES_THAT_PAD = """
bloom deepseek_v4 doge falcon_mamba gpt_neox_japanese jamba lfm3 llama4_text mamba minimax mpt olmo_hybrid
openai-gpt recurrent_gemma rwkv trocr xglm xlstm
"""


@pytest.fixture(scope="module")
def cohere(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("cohere2"), "cohere2", logit_scale=0.6)


@pytest.fixture
def fresh_comparison(monkeypatch):
    monkeypatch.setattr(comparison, "_known", {})


@pytest.mark.parametrize(
    ("kind", "changes", "recompute", "on"),
    [
        ("cohere2", {}, "full", COMPARED),  # windows, and a scale on the logits
        ("vaultgemma", CAPS, "none", COMPARED),
        ("flint", {}, "full", COMPARED),  # sinks
        ("phi", {}, "none", COMPARED),  # a bias in the head
        ("phimoe", {"router_jitter_noise": 0.0}, "none", COMPARED),  # a window that only the mask has
        ("gpt2", {}, "none", COMPARED - {"fused_linear"}),
        ("falcon", {"alibi": True}, "none", UNPACKED),
        ("llama4_text", {"layer_types": ["full_attention"] * 4}, "none", UNPACKED),  # a temperature by place in the row
        ("arcee", {"rope_parameters": LONGROPE}, "none", None),
        ("lfm2", {"full_attn_idxs": [1]}, "full", UNPACKED),
    ],
)
def test_what_is_on_gives_the_models_own_loss_and_gradients(tmp_path, kind, changes, recompute, on):
    ours = load_ours(save_tiny(tmp_path, kind, **changes))
    ours.recompute = recompute
    assert ours.supports & COMPARED == (on or UNPACKED)
    # Padded rows share the RoPE of the longest, as they do in transformers.
    assert_same_loss_and_gradients(ours, load_reference(tmp_path), EXAMPLES if on else EXAMPLES[::3])


@pytest.mark.thorough
@pytest.mark.parametrize("kind", (TYPES_THAT_PACK + TYPES_THAT_PAD).split())
def test_every_type_gives_its_own_loss_and_gradients_and_is_exported_as_it_was(tmp_path, kind):
    # With its own epsilon, a tiny xLSTM's norms magnify rounding so far that transformers in fp32 misses the limit too.
    folder = save_tiny(tmp_path / "source", kind, **({"norm_eps": 1e-2} if kind == "xlstm" else {}))
    ours = load_ours(folder)
    assert "fused_head" in ours.supports
    assert ("packing" in ours.supports) == (kind in TYPES_THAT_PACK.split())
    assert_same_loss_and_gradients(ours, load_reference(folder))
    exported = anygauge.export(folder, tmp_path / "exported").folder
    torch.testing.assert_close(support.saved_tensors(exported), support.saved_tensors(folder), rtol=0, atol=0)


def peft_adapter(folder, out, **options):
    torch.manual_seed(0)
    model = get_peft_model(load_reference(folder), LoraConfig(r=3, lora_alpha=5, **options))
    for name, each in model.named_parameters():
        if "lora_" in name:
            each.data.normal_(0, 0.1)
    model.save_pretrained(out, save_embedding_layers=False)
    return model


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("kind", "targets"),
    [("phi", ["q_proj", "fc2", "lm_head"]), ("cohere2", "all-linear"), ("cohere2", ["v_proj", "lm_head"])],
)
def test_lora_gives_pefts_gradients_also_on_the_head(tmp_path, kind, targets):
    folder = save_tiny(tmp_path / "base", kind)
    theirs = peft_adapter(folder, tmp_path / "adapter", target_modules=targets)
    ours = load_ours(folder, {"adapter": str(tmp_path / "adapter")})
    assert ours.supports >= COMPARED
    assert_same_loss_and_gradients(ours, theirs)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_one_pair_on_a_tied_embedding_serves_the_fused_head_too(cohere, tmp_path):
    theirs = peft_adapter(cohere, tmp_path, target_modules=["q_proj", "embed_tokens"], ensure_weight_tying=True)
    fast, plain = (loaded(spec_of(cohere, {"adapter": str(tmp_path)}).with_kernels(x)) for x in ("auto", "plain"))
    assert fast.config.tied and "fused_head" in fast.supports
    for each in (fast, plain):
        assert_near(support.accumulate_gradients(each, [pack(EXAMPLES)]), own_loss(theirs, EXAMPLES), 1e-5)
    assert_near(support.our_gradients(fast), support.our_gradients(plain))


def sequence_log_probabilities(head, pack, context):
    return head.sequence_log_probabilities()


def test_each_examples_log_probability_is_its_own(cohere):
    ours, theirs, packed = load_ours(cohere), load_reference(cohere), pack(EXAMPLES)
    expected = torch.stack([-own_loss(theirs, [each]) * int(each[1].sum()) for each in EXAMPLES])
    scores, factors = ours(packed.tokens, packed, sequence_log_probabilities), torch.tensor([1.0, -2.0, 0.5, -1.0])
    assert_near(scores, expected, 1e-5)
    for each in (scores, expected):
        (each @ factors).backward()
    assert_near(support.our_gradients(ours), support.reference_gradients(theirs))


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_bf16_is_as_near_to_fp32_as_on_the_plain_path(cohere, lora):
    def gradients(kernels, dtype):
        model = loaded(spec_of(cohere, lora).with_kernels(kernels), dtype)
        model.recompute = "full" if lora is None else "none"
        support.accumulate_gradients(model, [pack(EXAMPLES)])
        return torch.cat([each.flatten() for _, each in sorted(support.our_gradients(model).items())])

    exact = gradients("plain", torch.float32)
    fast, plain = (torch.dist(gradients(kernels, torch.bfloat16), exact) for kernels in ("auto", "plain"))
    assert 0 < fast < 1.5 * plain < 0.1 * exact.norm()


def test_attention_dropout_reaches_our_kernel_in_training_only(tmp_path):
    ours, packed = load_ours(save_tiny(tmp_path, "cohere2", attention_dropout=0.5)), pack(EXAMPLES)
    assert "packing" in ours.supports
    with torch.no_grad():
        first, second, quiet = (
            ours.train(on)(packed.tokens, packed, sequence_log_probabilities) for on in (True, True, False)
        )
        assert not torch.allclose(first, second, rtol=1e-4)
        assert_near(-quiet.sum() / len(packed.targets), own_loss(load_reference(tmp_path), EXAMPLES), 1e-5)


def with_leak_in_the_gradient(self, x):
    leak = x.roll(1, 1)
    return self.down_proj(self.up_proj(x)) + 0.1 * (leak - leak.detach())


def reading_the_weight(self, x):
    return self.down_proj(self.gate_proj(x) * self.up_proj(x.to(self.up_proj.weight.dtype)))


@pytest.mark.usefixtures("fresh_comparison")
def test_a_fault_that_only_the_gradients_show_switches_packing_off(cohere, monkeypatch):
    monkeypatch.setattr(modeling_cohere2.Cohere2MLP, "forward", with_leak_in_the_gradient)
    model = spec_of(cohere).build()
    assert model.supports & COMPARED == UNPACKED
    assert model.notes[1] == "Each example is a padded row, as the results differ from the model's own."


@pytest.mark.usefixtures("fresh_comparison")
def test_a_module_whose_weight_is_read_from_outside_stays(cohere, monkeypatch):
    monkeypatch.setattr(modeling_cohere2.Cohere2MLP, "forward", reading_the_weight)
    mlp = spec_of(cohere, {"rank": 2}, quantization="nf4").build().inner.model.layers[2].mlp
    assert type(mlp.up_proj) is torch.nn.Linear and mlp.gate_proj.method.packed_bytes


@pytest.mark.usefixtures("fresh_comparison")
@pytest.mark.parametrize("change", [lambda logits, config: logits.clamp(max=100), lambda x, c: x / c.hidden_size])
def test_logits_that_are_clipped_or_scaled_by_a_width_keep_their_own_head(cohere, monkeypatch, change):
    def forward(self, **arguments):
        output = original(self, **arguments)
        output.logits = change(output.logits, self.config)
        return output

    original = modeling_cohere2.Cohere2ForCausalLM.forward
    monkeypatch.setattr(modeling_cohere2.Cohere2ForCausalLM, "forward", forward)
    ours = load_ours(cohere)
    assert ours.supports & COMPARED == COMPARED - {"fused_head"}
    assert_same_loss_and_gradients(ours, load_reference(cohere))


@pytest.mark.usefixtures("fresh_comparison")
def test_the_comparison_leaves_no_trace_and_the_trials_get_the_real_sizes(tmp_path):
    tiny_config("cohere2", hidden_size=1024, num_attention_heads=16, head_dim=64).save_pretrained(tmp_path)
    state, others = torch.get_rng_state(), dict(AttentionInterface())
    with torch.no_grad():
        model = spec_of(tmp_path, init="random").build()
    assert torch.equal(state, torch.get_rng_state()) and model.supports >= COMPARED
    assert dict(AttentionInterface()) == others | {attention.PACKED: attention._attend}
    cases = [each for each in cases_of([model]) if isinstance(each, PackedAttentionCase)]
    assert {(x.heads, x.kv_heads, x.key_size, x.options.window) for x in cases} == {(16, 2, 64, 40), (16, 2, 64, None)}


def dequantised(folder):
    model = load_reference(folder)
    for module in model.model.modules():
        if isinstance(module, torch.nn.Linear):
            codes, state = bitsandbytes.quantize_4bit(module.weight.data, compress_statistics=True, quant_type="nf4")
            state.shape = (1, module.weight.numel())  # its CPU kernel needs rows of whole blocks
            module.weight.data = bitsandbytes.dequantize_4bit(codes, state).view_as(module.weight)
    return model


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_qlora_equals_lora_on_bitsandbytes_values(cohere, tmp_path, kernels):
    peft_adapter(cohere, tmp_path, target_modules="all-linear")
    ours = loaded(spec_of(cohere, {"adapter": str(tmp_path)}, quantization="nf4").with_kernels(kernels))
    theirs = PeftModel.from_pretrained(dequantised(cohere), tmp_path, is_trainable=True)
    assert ours.inner.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    assert_same_loss_and_gradients(ours, theirs)
    cache, ids = KVCache(), support.as_tensor(EXAMPLES[0][0])
    with torch.no_grad():  # after a packed pass, generation takes the model's own attention again
        logits = [ours.eval().next_logits([part.tolist()], cache)[0] for part in ids.split([69, 1, 1])]
    assert_near(torch.stack(logits), support.reference_logits(theirs, EXAMPLES[:1])[-3:])


def test_a_dry_run_goes_through_a_packed_model(cohere, capsys):
    job = anygauge.load_job(None, [f"model.source={cohere}", "data.train=mock", "data.seq_len=64", "launch.procs=2"])
    anygauge.plan(job, hardware="4090", dry_run=True)
    shown = " ".join(capsys.readouterr().out.split())
    assert "of ours: packing" in shown and "dry run" in shown.lower()


def test_fp8_reaches_the_projections(tmp_path):
    folder = save_tiny(tmp_path, "cohere2", hidden_size=128, intermediate_size=128, num_hidden_layers=1)
    ours = loaded(spec_of(folder).trained_as(TrainSection(precision="fp8")))
    (expected := own_loss(theirs := load_reference(folder), EXAMPLES)).backward()
    assert len(fp8_products(ours)) >= 3
    assert_near(support.accumulate_gradients(ours, [pack(EXAMPLES)]), expected, 0.01)
    pairs = ((each, support.reference_gradients(theirs)[name]) for name, each in support.our_gradients(ours).items())
    assert all(0.9 < torch.cosine_similarity(one.flatten(), other.flatten(), 0) < 1 for one, other in pairs)


def test_a_qlora_run_says_what_is_on_and_is_evaluated_exported_and_asked(make_job, cohere, rows, tmp_path, capsys):
    result = anygauge.train(
        make_job(f"model.source={cohere}", f"data.val={rows}", "lora.rank=4", "model.quantization=nf4")
    )
    assert "of ours: packing, the fused head and loss, fused projections" in " ".join(capsys.readouterr().out.split())
    assert result.eval_loss < support.series(result.output, "eval_loss")[0][1] - 0.001
    merged = anygauge.export(result.output, tmp_path / "merged").folder
    for folder, kernels in ((result.output, "auto"), (result.output, "plain"), (merged, "auto")):
        scores = anygauge.evaluate(folder, [f"data.val={rows}", f"parallel.kernels={kernels}"])
        assert scores["rows.jsonl"].loss == pytest.approx(result.eval_loss, rel=1e-5)
    assert anygauge.chat(result.output, "red", max_tokens=5) == anygauge.chat(merged, "red", max_tokens=5)


@pytest.mark.parametrize("pairs", [False, True])
def test_a_plain_run_has_the_same_losses(make_job, cohere, rows, capsys, pairs):
    if pairs:
        support.write_rows(rows, support.pair_rows(10))
    settings = [f"model.source={cohere}", "lora.rank=4", "train.steps=3"]
    fast, plain = (anygauge.train(make_job(*settings, f"parallel.kernels={x}", output=x)) for x in ("auto", "plain"))
    assert "transformers' own, as parallel.kernels is plain" in " ".join(capsys.readouterr().out.split())
    for key in ("loss", "grad_norm"):
        assert dict(support.series(fast.output, key)) == pytest.approx(
            dict(support.series(plain.output, key)), rel=1e-4
        )


def test_a_run_that_began_without_these_paths_keeps_its_dropout_masks(make_job, tmp_path):
    folder = save_tiny(tmp_path / "base", "cohere2", attention_dropout=0.3)
    settings = [f"model.source={folder}", "schedule.shape=constant"]
    whole = anygauge.train(make_job(*settings, "train.steps=3", "parallel.kernels=plain", output="whole"))
    begun = anygauge.train(make_job(*settings, "train.steps=1", "parallel.kernels=plain"))
    record = json.loads((file := begun.output / "run.json").read_text())
    record["job"]["parallel"]["kernels"] = "auto"
    del record["choices"]["features"]  # as an earlier release wrote it
    file.write_text(json.dumps(record))
    for steps in (2, 3):
        anygauge.train(make_job(*settings, f"train.steps={steps}"))
    assert dict(support.series(begun.output)) == pytest.approx(dict(support.series(whole.output)), rel=1e-5)
