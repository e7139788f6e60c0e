"""Each later family with LoRA, in generation and through an export, against PEFT and transformers."""

import json
import os
from datetime import timedelta

import pytest
import support
import torch
from later_families import LATER_FAMILIES, MULTIMODAL
from ranks import on_ranks
from support import assert_near, load_ours, load_reference, our_logits, pack, reference_logits, saved_tensors, thorough
from test_trials import assert_the_trials_launch_every_kernel, interpreted

import anygauge
from anygauge.checkpoint.hugging_face import write_adapter
from anygauge.job.schema import LoraSection, ModelSection
from anygauge.models.decoder import Decoder
from anygauge.models.kv_cache import KVCache
from anygauge.models.spec import ModelSpec
from anygauge.models.weights.starting import StartingWeights
from anygauge.parallel.layout import Layout
from anygauge.parallel.mesh import Mesh
from anygauge.parallel.placement import placed_parameters, trained_parameters, trained_shapes
from anygauge.parallel.sharding import Sharding

EXAMPLES = support.random_examples([9, 41, 2, 17])
TEXT_ONLY = [name for name, (model_type, _) in LATER_FAMILIES.items() if model_type not in MULTIMODAL]


def save_adapter(base, folder, lora=None):
    """Of a new adapter with random values. Returns the model, and the logical pieces that train."""
    spec = ModelSpec.find(ModelSection(source=base), LoraSection(**{"rank": 3} | (lora or {})))
    start, model = StartingWeights(spec, spec.build(), 0), spec.build()
    model.allocate(torch.device("cpu"), torch.float32)
    start.load(model)
    if not spec.adapter:
        support.randomise_adapters(model)
    folder.mkdir()
    write_adapter(folder, start, spec.lora, published(start, model, lambda parameter: parameter))
    return model, start


def published(start, model, of):
    values = {piece.name: view for each, placed in trained_parameters(model) for piece, view in placed.split(of(each))}
    parts = ((name, placed.pieces[0]) for name, placed in start.published_tensors().items())
    return [(name, values[part.name][part.box].clone()) for name, part in parts if part.name in values]


def quick(*families):
    return [family if family in families else thorough(family) for family in TEXT_ONLY]


@pytest.mark.parametrize("family", LATER_FAMILIES)
def test_an_adapter_loads_in_peft_with_the_same_gradients_and_merges(model_folder, tmp_path, family):
    base, adapter = model_folder(family), tmp_path / "adapter"
    ours, start = save_adapter(base, adapter)
    assert isinstance(ours, Decoder)
    theirs, logits = load_reference(base, adapter, trainable=True), our_logits(ours, EXAMPLES)
    assert_near(logits, reference_logits(theirs, EXAMPLES))
    assert (logits - our_logits(load_ours(base), EXAMPLES)).abs().max() > 0.01
    assert any(".experts." in name for name in saved_tensors(adapter)) == bool(ours.config.experts)
    assert_near(our_logits(load_ours(base, {"adapter": adapter}), EXAMPLES), logits, 1e-6)

    anygauge.export(adapter, tmp_path / "merged", dtype="fp32")
    assert_near(reference_logits(load_reference(tmp_path / "merged"), EXAMPLES), logits)
    assert_near(our_logits(load_ours(tmp_path / "merged"), EXAMPLES), logits)

    support.accumulate_gradients(ours, [pack(EXAMPLES)])
    support.reference_loss(theirs, EXAMPLES).backward()
    (tmp_path / "gradients").mkdir()
    write_adapter(tmp_path / "gradients", start, start.spec.lora, published(start, ours, lambda each: each.grad))
    # PEFT lays our gradients out as it does weights. It joins gate and up, with zeros that have a gradient there.
    laid_out = support.trained_by_logical_name(load_reference(base, tmp_path / "gradients", trainable=True))
    weights = support.trained_by_logical_name(theirs)
    assert_near(laid_out, {name: each.grad * (each != 0) for name, each in weights.items()})


@torch.no_grad()
@pytest.mark.parametrize("family", TEXT_ONLY)
def test_the_cache_gives_the_logits_of_a_whole_pass(model_folder, family):
    """Two sequences grow at their own pace, past the windows and past LongRoPE's switch."""
    model, cache, ids = load_ours(model_folder(family)), KVCache(2), EXAMPLES[1][0]
    rows = ids, ids[::-1]
    for steps in ((3, 1), (1, 1), (12, 2), (1, 1), (1, 20), (9, 1)):
        new = [row[done : done + step].tolist() for row, done, step in zip(rows, cache.lengths, steps, strict=True)]
        logits = model.next_logits(new, cache)
        for own, row, length in zip(logits, rows, cache.lengths, strict=True):
            assert_near(own, our_logits(model, [(row[:length], ids[:length] > 0)])[-1], 2e-5)


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
@pytest.mark.parametrize(
    "family", ["gemma4-small", "gemma4-moe", "gpt-oss", "olmo2", "qwen3.5-moe", "nemotron-latent", "longcat", "glm5"]
)
def test_recomputation_changes_no_gradient(model_folder, family, lora):
    gradients = {}
    for level in ("none", "selective", "full"):
        model = support.randomise_adapters(load_ours(model_folder(family), lora))
        model.recompute = level
        support.accumulate_gradients(model, [pack(EXAMPLES)])
        gradients[level] = support.our_gradients(model)
        assert_near(gradients[level], gradients["none"], 1e-6)


@pytest.mark.parametrize("family", LATER_FAMILIES)
def test_an_export_has_the_tensors_that_transformers_saves(model_folder, tmp_path, family):
    """Towers too. Where transformers 5 saves another form than the published one, the export has the published."""
    anygauge.export(model_folder(family), tmp_path / "out", dtype="fp32")
    ours, theirs = saved_tensors(tmp_path / "out"), saved_tensors(model_folder(family))
    if family in ("qwen3.5", "qwen3.5-moe", "qwen3.5-moe-vision", "qwen3-vl-moe"):
        ours, theirs = (load_reference(each).state_dict() for each in (tmp_path / "out", model_folder(family)))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt-oss", ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]),
        ("gemma4-moe", ["experts.gate_up_proj"]),
        ("qwen3-moe", ["gate_up_proj", "down_proj"]),
        ("mixtral", ["mlp.experts.down_proj"]),
    ],
)
def test_an_adapter_that_peft_made_on_stacked_experts_goes_on(make_job, model_folder, tmp_path, family, targets):
    from peft import LoraConfig, get_peft_model

    base, adapter = model_folder(family), tmp_path / "adapter"
    options = {"target_modules": ["q_proj"], "target_parameters": targets, "rank_pattern": {"down_proj": 2}}
    theirs = support.randomise_adapters(get_peft_model(load_reference(base), LoraConfig(r=3, **options)))
    theirs.save_pretrained(adapter)
    assert_near(our_logits(load_ours(base, {"adapter": adapter}), EXAMPLES), reference_logits(theirs, EXAMPLES))
    run = anygauge.train(make_job(f"lora.adapter={adapter}", "train.steps=2", family=family), quiet=True).output
    anygauge.export(run, tmp_path / "out", dtype="fp32")
    went_on = reference_logits(load_reference(base, run / "model"), EXAMPLES)
    assert_near(our_logits(load_ours(tmp_path / "out"), EXAMPLES), went_on)
    assert (went_on - reference_logits(theirs, EXAMPLES)).abs().max() > 0.01


@pytest.mark.parametrize("family", ["gpt-oss", "mixtral", "granite4", "qwen3.5-moe"])
def test_the_usual_names_of_an_mlp_choose_the_experts(model_folder, family):
    ours = load_ours(model_folder(family), {"targets": ["gate_proj", "up_proj", "down_proj"]})
    everything = load_ours(model_folder(family), {})
    adapted = [{name for name in trained_shapes(each) if ".experts." in name} for each in (ours, everything)]
    assert adapted[0] == adapted[1] != set()


@pytest.mark.parametrize("family", ["gemma4-small", "gemma4-moe", "gpt-oss", "qwen3.5-moe", "qwen3-next", "granite4"])
def test_qlora_trains_over_the_values_that_its_export_has(make_job, model_folder, tmp_path, family):
    settings = ["model.init=random", "model.overrides.hidden_size=64", "model.quantization=nf4", "lora.rank=2"]
    run = anygauge.train(make_job(*settings, "train.steps=2", family=family), quiet=True).output
    anygauge.export(run, tmp_path / "out", dtype="fp32")
    options = {"init": "random", "overrides": {"hidden_size": 64}, "quantization": "nf4", "seed": 0}
    ours = load_ours(model_folder(family), {"adapter": run}, **options)
    assert any(each.dtype == torch.uint8 for each in ours.parameters())
    assert_near(our_logits(ours, EXAMPLES), reference_logits(load_reference(tmp_path / "out"), EXAMPLES))


def test_gemma_3_keeps_its_stream_in_fp32_when_it_computes_in_fp16(model_folder):
    """In the published models, the norms after the sublayers give values past fp16's largest."""
    logits = []
    for dtype in (torch.float32, torch.float16):
        model = load_ours(model_folder("gemma3"), {}, dtype=dtype)
        model.blocks[0].post_norms[0].weight.fill_(6e4)
        logits.append(our_logits(model, EXAMPLES))
    assert_near(logits[1], logits[0], 0.015)


@pytest.mark.parametrize(("precision", "warns"), [("fp16", True), ("fp32", False)])
def test_gpt_oss_in_fp16_gets_a_warning(make_job, native_half_types, capsys, precision, warns):
    anygauge.train(make_job("lora.rank=2", "train.steps=1", f"train.precision={precision}", family="gpt-oss"))
    assert ("set train.precision=fp32" in " ".join("".join(capsys.readouterr()).split())) == warns


def is_per_head(name):
    return name.endswith((".A_log", ".dt_bias", ".D"))


def frozen_in_bf16(folder, ranks):
    """The values that one rank's layers compute with, if the frozen weights are sharded."""
    spec = ModelSpec.find(ModelSection(source=folder), LoraSection(rank=2))
    mesh = Mesh.of(Layout(shard=ranks, stage_layers=(spec.config.depth,)), int(os.environ["LOCAL_RANK"]))
    mesh.connect(torch.device("cpu"), timedelta(minutes=1), offloads=False)
    model = spec.build(mesh)
    model.allocate(torch.device("cpu"), torch.bfloat16, Sharding(full=True))
    StartingWeights(spec, spec.build(), 0).load(model)
    support.accumulate_gradients(model, [pack(EXAMPLES)])
    pieces = (each for parameter, placed in placed_parameters(model) for each in placed.split(parameter))
    return {piece.name: values for piece, values in pieces if is_per_head(piece.name)}


@pytest.mark.parametrize(("family", "ranks"), [("granite4-dense", 2), ("qwen3-next", 1)])
def test_the_decay_rates_of_a_recurrent_layer_are_never_rounded(model_folder, tmp_path, family, ranks):
    stored = {name: each for name, each in saved_tensors(model_folder(family)).items() if is_per_head(name)}
    for held in on_ranks(ranks, frozen_in_bf16, model_folder(family), ranks):
        torch.testing.assert_close(held, stored, rtol=0, atol=0)
    anygauge.export(model_folder(family), tmp_path / "out", dtype="bf16")
    wide = {name: each for name, each in saved_tensors(tmp_path / "out").items() if each.dtype != torch.bfloat16}
    torch.testing.assert_close(wide, stored, rtol=0, atol=0)
    assert stored and load_reference(tmp_path / "out")


@pytest.mark.parametrize("family", ["granite", "granite4"])
def test_granite_drops_attention_weights_in_training_only(model_folder, family):
    model = load_ours(model_folder(family), overrides={"attention_dropout": 0.5})
    expected = reference_logits(load_reference(model_folder(family)), EXAMPLES)
    assert isinstance(model, Decoder) and (our_logits(model, EXAMPLES) - expected).abs().max() > 0.01
    assert_near(our_logits(model.eval(), EXAMPLES), expected)


def test_a_new_norm_with_an_offset_starts_at_zero(model_folder):
    norms = [each for each in load_ours(model_folder("gemma3"), init="random").parameters() if each.ndim == 1]
    assert len(norms) == 2 * 6 + 1 and not any(each.any() for each in norms)


@interpreted[0]
@interpreted[1]
@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize("family", quick("gemma3", "gemma4-moe"))
def test_the_trials_launch_every_kernel(model_folder, family, lora, monkeypatch):
    assert_the_trials_launch_every_kernel(load_ours(model_folder(family), lora, dtype=torch.bfloat16), monkeypatch)


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize("family", quick("gemma4-small", "gpt-oss"))
def test_the_predicted_peak_covers_the_real_one(model_folder, family, lora):
    packs = [pack([(ids, ids >= 0) for ids, _ in support.random_examples([128] * 8)])]
    wider = {"hidden_size": 128, "vocab_size": 100, "pad_token_id": 0}
    wider |= {"sliding_window": 128} if "sliding_window" in LATER_FAMILIES[family][1] else {}
    wider |= {"head_dim": 8} if family == "phi4-mini" else {}
    with support.PeakBytes() as counted:
        model = load_ours(model_folder(family), lora, init="random", overrides=wider)
        step = support.stepper(model, packs)
        step(1), step(2)
    assert 0.95 < support.predicted_peak(model, packs) / counted.peak < 1.25


@pytest.mark.parametrize(("family", "table"), [("qwen3.5", "embedding"), ("gemma4-small", "layer_inputs.table")])
def test_a_table_in_host_memory_changes_no_gradient(model_folder, monkeypatch, family, table):
    monkeypatch.setattr("anygauge.models.layers.embeddings.FEWEST_PARKED_VALUES", 1)
    spec = ModelSpec.find(ModelSection(source=model_folder(family)), LoraSection(rank=2))
    (elsewhere := spec.build()).allocate(torch.device("meta"), torch.float32, Sharding(parks_tables=True))
    assert [name for name, each in elsewhere.named_parameters() if each.is_cpu] == [f"{table}.weight"]
    gradients = []
    for parks in (False, True):
        (model := spec.build()).allocate(torch.device("cpu"), torch.float32, Sharding(parks_tables=parks))
        StartingWeights(spec, spec.build(), 0).load(model)
        support.accumulate_gradients(support.randomise_adapters(model), [pack(EXAMPLES)])
        with torch.no_grad():
            gradients.append(support.our_gradients(model) | {"logits": model.next_logits([[5, 6]], KVCache())})
    assert_near(*gradients, 0)


def test_qlora_of_qwen35_27b_fits_a_24_gb_card(tmp_path):
    sizes = {"vocab_size": 248320, "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64}
    sizes |= {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": sizes}))
    settings = [f"model.source={tmp_path}", "model.init=random", "model.quantization=nf4", "lora.rank=16"]
    settings += ["data.train=mock", "data.seq_len=2048", "train.steps=1", "launch.procs=1"]
    plan = anygauge.plan(anygauge.load_job(None, settings), hardware="4090", quiet=True)
    assert plan.parameters == 26_895_998_464 and plan.fits and plan.offloaded_bytes_per_rank == 2 * 248320 * 5120
