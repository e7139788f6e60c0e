"""Checkpoints that come quantised: against the dequantisation of bitsandbytes and of transformers."""

import json
import math
import shutil
from functools import partial

import pytest
import support
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from quantised_models import (
    GPT_OSS,
    MXFP4,
    as_fp8,
    as_linear4bit,
    converted,
    load_in_4_bits,
    rewritten,
    save_in_4_bits,
    save_wide,
)
from ranks import assemble, on_ranks, train_and_record
from support import assert_near, load_ours, our_logits, thorough
from transformers import AutoModelForCausalLM, Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import anygauge
from anygauge import InputError
from anygauge.devices.device import Compute
from anygauge.job.schema import LoraSection, ModelSection
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.linear import mxfp4, nf4
from anygauge.kernels.linear.cuts import MatrixCut
from anygauge.kernels.linear.grouped_linear import grouped_linear
from anygauge.kernels.linear.method import Codes
from anygauge.models.low_precision import matrices_of, packed_pieces
from anygauge.models.source import Source
from anygauge.models.spec import ModelSpec
from anygauge.models.weights.files import WeightFiles
from anygauge.models.weights.quantised import scheme_of
from anygauge.models.weights.starting import StartingWeights
from anygauge.parallel.layout import Layout
from anygauge.parallel.mesh import Mesh
from anygauge.serving.saved_model import SavedModel

EXAMPLES = support.random_examples([9, 30, 17])
WIDE = {"hidden_size": 128, "intermediate_size": 384}  # so that two ranks can cut between blocks
SKIPPED = ["lm_head", "model.layers.0.self_attn.k_proj", "model.layers.1.mlp"]  # as Unsloth's dynamic models have
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [4, 8]}
OTHER_CODE = {"implementation": "transformers"}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_wide(tmp_path_factory.mktemp("wide"), "llama", **WIDE, attention_bias=True)


@pytest.fixture(scope="module")
def in_nf4(wide, tmp_path_factory):
    return save_in_4_bits(wide, tmp_path_factory.mktemp("nf4"), llm_int8_skip_modules=SKIPPED)


@pytest.fixture(scope="module")
def in_mxfp4(model_folder):
    return model_folder("gpt-oss-mxfp4")


@pytest.fixture(scope="module")
def from_mxfp4(in_mxfp4, tmp_path_factory):
    """As transformers dequantises it."""
    options = support.PLAIN | {"quantization_config": Mxfp4Config(dequantize=True)}
    state = AutoModelForCausalLM.from_pretrained(in_mxfp4, **options).float().state_dict()
    return rewritten(in_mxfp4, tmp_path_factory.mktemp("oss") / "values", state, quantization_config=None)


@pytest.fixture(scope="module")
def in_fp8(wide, tmp_path_factory):
    return converted(wide, tmp_path_factory.mktemp("fp8"), is_projection, in_blocks(), quantization_config=FP8)[0]


def is_projection(name, tensor):
    return tensor.ndim > 1 and "proj" in name and "bias" not in name and "patch" not in name


def files_of(folder):
    config = json.loads((folder / "config.json").read_text())
    return WeightFiles([folder / "model.safetensors"], scheme_of(config, Source("", folder)))


def kept(model):
    return {piece.name for piece, packing in packed_pieces(model).items() if packing.as_stored}


def gradients(model):
    support.accumulate_gradients(support.randomise_adapters(model), [support.pack(EXAMPLES)])
    return support.our_gradients(model)


def assert_trains_as(stored, values, **section):
    ours, plain = (load_ours(each, {"rank": 3}, **section) for each in (stored, values))
    assert_near(gradients(ours), gradients(plain), 1e-5)
    return ours


def assert_exports_as(stored, values, tmp_path):
    ours, plain = (
        anygauge.export(each, tmp_path / f"from-{each.name}", dtype="fp32").folder for each in (stored, values)
    )
    torch.testing.assert_close(support.saved_tensors(ours), support.saved_tensors(plain), rtol=0, atol=0)
    assert "quantization_config" not in (ours / "config.json").read_text()


@pytest.mark.parametrize(
    ("settings", "section"),
    [
        ({"llm_int8_skip_modules": SKIPPED}, {}),
        ({"llm_int8_skip_modules": SKIPPED}, {"quantization": "nf4"}),
        ({"kind": "fp4", "nested": False, "bnb_4bit_quant_storage": "bfloat16"}, {}),
        ({"llm_int8_skip_modules": SKIPPED}, OTHER_CODE),
    ],
    ids=str,
)
def test_qlora_on_a_saved_4_bit_model_is_that_of_transformers_with_peft(wide, tmp_path, settings, section):
    base = save_in_4_bits(wide, tmp_path / "base", **settings)
    config = LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", task_type="CAUSAL_LM")
    theirs = support.randomise_adapters(get_peft_model(load_in_4_bits(base), config))
    theirs.save_pretrained(tmp_path / "adapter")
    (expected := support.reference_loss(theirs, EXAMPLES)).backward()
    ours = load_ours(base, {"adapter": tmp_path / "adapter"}, **section)
    assert_near(support.accumulate_gradients(ours, [support.pack(EXAMPLES)]), expected, 1e-5)
    assert_near(support.our_gradients(ours), support.reference_gradients(theirs))
    assert kept(ours) == {name.removesuffix(".absmax") for name in support.saved_tensors(base) if ".absmax" in name}


@pytest.mark.parametrize("paths", [[Fast.NF4], []], ids=["library", "plain"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"compress_statistics": True}),
        (torch.float16, {"quant_type": "fp4", "blocksize": 128, "quant_storage": torch.float32}),
        (torch.float32, {"quant_type": "fp4", "blocksize": 32, "compress_statistics": True}),
        (torch.float32, {"blocksize": 4096, "compress_statistics": True}),
    ],
    ids=str,
)
def test_4_bit_weights_stay_on_the_device_with_the_values_of_bitsandbytes(
    wide, tmp_path, switch_on, paths, dtype, options
):
    def convert(name, tensor):
        return as_linear4bit(name, tensor.to(dtype), **options)

    stored, values = converted(wide, tmp_path, is_projection, convert, quantization_config=BNB)
    ours, plain = (load_ours(each, {}) for each in (stored, values))
    switch_on(paths)
    for packed, module in zip(matrices_of(ours), matrices_of(plain), strict=True):
        assert packed.weight.nbytes < 0.62 * module.weight.numel()
        for each in {dtype, torch.float32}:
            assert torch.equal(packed.method.matrix(packed.weight, each), module.weight.to(each))


def test_any_box_of_a_4_bit_tensor_is_read_from_its_own_blocks(wide, tmp_path):
    weight = torch.randn(1001, 67, generator=torch.Generator().manual_seed(0))  # it ends inside a block, and a byte
    stored, values = as_linear4bit("odd", weight, compress_statistics=True)
    files = files_of(rewritten(wide, tmp_path / "odd", stored, quantization_config=BNB))
    assert files.shapes == {"odd": (1001, 67)} and torch.equal(files.read("odd", ()), values)
    for box in ((slice(243, 247), slice(5, 60)), (slice(999, 1001), slice(0, 67))):
        with support.PeakBytes() as counter:
            assert torch.equal(files.read("odd", box), values[box])
        assert counter.peak < weight.nbytes / 5


@pytest.mark.parametrize("family", ["qwen3-moe", "gemma3-vision", thorough("qwen3.5-vision"), thorough("deepseek-v3")])
def test_experts_routers_and_towers_in_4_bits(model_folder, tmp_path, family):
    def chosen(name, tensor):
        return tensor.ndim == 2 and "embed" not in name

    convert = partial(as_linear4bit, compress_statistics=True)
    stored, values = converted(model_folder(family), tmp_path, chosen, convert, quantization_config=BNB)
    assert all(each.weight.dtype == torch.uint8 for each in matrices_of(assert_trains_as(stored, values)))
    assert_exports_as(stored, values, tmp_path)


def test_unsloth_s_gpt_oss_has_a_linear_module_for_each_expert(tmp_path):
    source = save_wide(tmp_path / "wide", "gpt-oss", **GPT_OSS)

    def convert(name, tensor):
        if ".router." in name:
            return {name.replace(".router.", ".router.linear."): tensor}, tensor
        if name.endswith("_bias"):
            return {f"{name.removesuffix('_bias')}s.{i}.bias": each for i, each in enumerate(tensor)}, tensor
        stored, values = zip(*(as_linear4bit(f"{name}s.{i}.weight", x.T) for i, x in enumerate(tensor)), strict=True)
        return {key: each for parts in stored for key, each in parts.items()}, torch.stack(values).mT

    stored, values = converted(source, tmp_path, lambda name, _: ".mlp." in name, convert, quantization_config=BNB)
    assert len(kept(assert_trains_as(stored, values))) == 2 * 2 * GPT_OSS["num_local_experts"]
    assert_exports_as(stored, values, tmp_path)


def test_a_conv1d_is_turned_back(tmp_path):
    wide = save_wide(tmp_path / "wide", "gpt2", hidden_size=64)
    stored = save_in_4_bits(wide, tmp_path / "stored")
    theirs = load_in_4_bits(stored)
    for module in theirs.modules():
        module.training = not isinstance(module, torch.nn.Dropout) and "Attention" not in type(module).__name__
    exported = support.load_reference(anygauge.export(stored, tmp_path / "out", dtype="fp32").folder)
    assert_near(support.reference_logits(exported, EXAMPLES), support.reference_logits(theirs, EXAMPLES))


def test_transformers_own_loader_gets_the_dequantised_values(wide, tmp_path, monkeypatch):
    stored, values = converted(wide, tmp_path, is_projection, as_linear4bit, quantization_config=BNB)
    monkeypatch.setattr("anygauge.models.hf.stored.StoredModel._match_names", lambda self: 1 / 0)
    assert not kept(assert_trains_as(stored, values, **OTHER_CODE))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("paths", [[Fast.MXFP4], []], ids=["triton", "plain"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_mxfp4_is_widened_as_in_transformers(switch_on, monkeypatch, device, paths, dtype):
    if paths and device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off")
    switch_on(paths, device)
    monkeypatch.setattr(mxfp4, "_SLICE_BLOCKS", 37)
    scales = torch.arange(2, 253, dtype=torch.uint8)
    codes = (torch.arange(16 * len(scales)) * 7).byte()
    expected = convert_moe_packed_tensors(codes.view(1, -1, 1, 16), scales.view(1, -1, 1), dtype=dtype)[0].T
    assert torch.equal(mxfp4.dequantise(codes.to(device), scales.to(device), dtype).cpu(), expected)


def test_gpt_oss_trains_with_its_experts_in_mxfp4(in_mxfp4, from_mxfp4, tmp_path):
    config = LoraConfig(r=4, target_modules=["q_proj", "o_proj"], task_type="CAUSAL_LM")
    theirs = support.randomise_adapters(get_peft_model(support.load_reference(from_mxfp4), config))
    theirs.save_pretrained(tmp_path / "adapter")
    support.reference_loss(theirs, EXAMPLES).backward()
    ours = load_ours(in_mxfp4, {"adapter": tmp_path / "adapter"})
    assert_near(our_logits(ours, EXAMPLES), support.reference_logits(theirs, EXAMPLES))
    support.accumulate_gradients(ours, [support.pack(EXAMPLES)])
    assert_near(support.our_gradients(ours), support.reference_gradients(theirs))

    packed = [each for each in matrices_of(assert_trains_as(in_mxfp4, from_mxfp4)) if each.method.packed_bytes]
    assert [8 * each.weight.nbytes / each.method.packed_weights for each in packed] == [4.25] * 4
    assert_exports_as(in_mxfp4, from_mxfp4, tmp_path)
    name, box = "model.layers.1.mlp.experts.gate_up_proj", (slice(1, 3), slice(29, 41), slice(5, 100))
    assert torch.equal(files_of(in_mxfp4).read(name, box).float(), support.saved_tensors(from_mxfp4)[name][box])


@pytest.mark.parametrize("paths", [[Fast.GROUPED_MM], [Fast.MXFP4]], ids=str)
def test_a_large_stack_is_never_wide_as_a_whole(switch_on, monkeypatch, paths):
    switch_on(paths)
    monkeypatch.setattr(mxfp4, "_MOST_AT_ONCE", 1)
    monkeypatch.setattr(mxfp4, "_SLICE_BLOCKS", 1)
    experts, outputs, inputs, generator = 3, 500, 480, torch.Generator().manual_seed(0)
    method = mxfp4.Mxfp4([MatrixCut.whole(experts * outputs, inputs)])
    codes = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(120, 124, codes.shape[:3], generator=generator, dtype=torch.uint8)
    weight, wide = method.pack([Codes(codes.flatten(), scales.flatten())]), convert_moe_packed_tensors(codes, scales)
    x, dy = torch.randn(5, inputs, generator=generator).requires_grad_(), torch.randn(5, outputs, generator=generator)
    expected = torch.cat([x[:2] @ wide[0].float(), x[2:] @ wide[2].float()])
    with support.PeakBytes() as counter:
        y = grouped_linear(x, weight, torch.tensor([2, 2, 5], dtype=torch.int32), method=method)
        (dx,) = torch.autograd.grad(y, x, dy)
    assert_near(y, expected, 1e-5)
    assert_near(dx, torch.autograd.grad(expected, x, dy)[0], 1e-5)
    if Fast.MXFP4 not in paths:  # Triton's interpreter copies every argument
        assert counter.peak < method.wide_copies * 4 * wide.numel()
    with torch.no_grad():  # as in generation
        few = grouped_linear(x[1:3], weight, torch.tensor([1, 1, 2], dtype=torch.int32), method=method)
    assert_near(few, expected[1:3], 1e-5)


def test_nf4_quantises_only_what_is_not_in_mxfp4(in_mxfp4, from_mxfp4):
    spec = ModelSpec.find(ModelSection(source=in_mxfp4, quantization="nf4"), LoraSection())
    weights, values = StartingWeights(spec, spec.build(), 0), support.saved_tensors(from_mxfp4)
    ours, published = load_ours(in_mxfp4, {}, quantization="nf4"), weights.published_tensors()
    assert {type(each.method) for each in matrices_of(ours)} == {nf4.Nf4, mxfp4.Mxfp4}
    query, down = "model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.experts.down_proj"
    assert torch.equal(weights.read(published[query]), nf4.OUR_NF4.rounded(values[query]))
    assert torch.equal(weights.read(published[down.replace("down_proj", "2.down_proj.weight")]), values[down][2].T)


def in_blocks(scale_fmt="float", as_bytes=False):
    def convert(name, tensor):
        stored, values = as_fp8(name, tensor, FP8["weight_block_size"], scale_fmt)
        scales = f"{name}_scale_inv"
        return stored | ({scales: stored[scales].view(torch.uint8)} if as_bytes else {}), values

    return convert


def per_tensor(name, tensor):
    """As Ministral 3 is published."""
    stored, values = as_fp8(name, tensor, None)
    activation = {name.replace(".weight", ".activation_scale"): torch.tensor(0.3)}
    return stored | activation | {f"{name}_scale_inv": stored[f"{name}_scale_inv"].squeeze()}, values


def per_channel(name, tensor):
    stored, values = as_fp8(name, tensor, (1, tensor.shape[1]))
    return {name: stored[name], f"{name}_scale": stored[f"{name}_scale_inv"]}, values


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("family", "convert", "settings", "section"),
    [
        ("qwen3-vl-moe", in_blocks(), FP8, {}),
        ("qwen3-moe", in_blocks("ue8m0"), FP8 | {"scale_fmt": "ue8m0"}, OTHER_CODE),
        ("qwen3", in_blocks("ue8m0", as_bytes=True), FP8, {}),
        ("mistral3", per_tensor, FP8 | {"weight_block_size": None, "activation_scheme": "static"}, {}),
        ("glm4-moe", per_channel, compressed(strategy="channel"), {}),
    ],
    ids=["stacked", "ue8m0", "ue8m0-bytes", "per-tensor", "compressed-tensors"],
)
def test_fp8_is_dequantised_as_in_transformers(model_folder, tmp_path, family, convert, settings, section):
    def chosen(name, tensor):
        return is_projection(name, tensor) and not (tensor.shape[-2] % 4 or tensor.shape[-1] % 8)

    stored, values = converted(model_folder(family), tmp_path, chosen, convert, quantization_config=settings)
    assert any(len(each.shape) == 3 for each in files_of(stored).quantised.values()) == (family == "qwen3-vl-moe")
    assert_trains_as(stored, values, **section)
    assert_exports_as(stored, values, tmp_path)


def test_transformers_loads_the_same_model_from_block_fp8(model_folder, tmp_path):
    stored, _ = converted(model_folder("qwen3-moe"), tmp_path, is_projection, in_blocks(), quantization_config=FP8)
    theirs = AutoModelForCausalLM.from_pretrained(stored, **support.PLAIN)  # without a GPU it dequantises
    assert_near(our_logits(load_ours(stored), EXAMPLES), support.reference_logits(theirs, EXAMPLES))


@pytest.mark.parametrize(
    ("base", "layout"),
    [
        ("in_mxfp4", {"shard": 2, "expert": 2, "sharding": "full"}),
        thorough("in_mxfp4", {"shard": 3, "sharding": "full", "recompute": "full"}),
        thorough("in_nf4", {"shard": 2, "tensor": 2, "sharding": "full"}),
        thorough("in_nf4", {"pipeline": 2}),
    ],
    ids=str,
)
def test_several_ranks_train_as_one(request, make_job, base, layout):
    settings = [f"model.source={request.getfixturevalue(base)}", "lora.rank=3", "train.steps=2", "optimizer.eps=1e-3"]
    several = make_job(*settings, *(f"parallel.{key}={value}" for key, value in layout.items()))
    ranks = math.prod(layout.get(kind, 1) for kind in ("shard", "tensor", "pipeline"))
    expected = on_ranks(1, train_and_record, make_job(*settings, output="alone"))
    recorded = on_ranks(ranks, train_and_record, several)
    for step in range(2):
        support.assert_near_or_zero(assemble(recorded, step, "gradients"), assemble(expected, step, "gradients"))


@pytest.mark.parametrize("section", [[], thorough(["model.implementation=transformers"])], ids=str)
def test_a_run_on_a_4_bit_model_resumes_and_is_served(in_nf4, make_job, tmp_path, capsys, section):
    settings = [f"model.source={in_nf4}", "lora.rank=3", "data.val_size=2", "train.steps=2", "checkpoint.every=1"]
    run = anygauge.train(make_job(*settings, *section))
    assert "frozen weights stay in bitsandbytes' 4 bits" in " ".join(capsys.readouterr().out.split())
    shutil.copytree(run.output, tmp_path / "resumed")
    for later in ("model", "checkpoints/step-000002"):
        shutil.rmtree(tmp_path / "resumed" / later)
    support.assert_same_run(anygauge.train(make_job(*settings, *section, output="resumed")).output, run.output)

    (score,) = anygauge.evaluate(run.output).values()
    assert score.loss == pytest.approx(run.eval_loss, rel=1e-6)
    merged = anygauge.export(run.output, tmp_path / "merged", dtype="fp32").folder
    assert "quantization_config" not in (merged / "config.json").read_text()
    in_peft = PeftModel.from_pretrained(load_in_4_bits(in_nf4), run.model).train()
    assert_near(*(support.reference_logits(each, EXAMPLES) for each in (support.load_reference(merged), in_peft)))


def test_an_adapter_of_the_experts_loads_in_peft_on_the_mxfp4_base(in_mxfp4, make_job, tmp_path):
    run = anygauge.train(make_job(f"model.source={in_mxfp4}", "lora.rank=2", "train.steps=2"), quiet=True)
    options = support.PLAIN | {"quantization_config": Mxfp4Config(dequantize=True)}
    in_peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(in_mxfp4, **options).float(), run.model)
    merged = support.load_reference(anygauge.export(run.output, tmp_path / "merged", dtype="fp32").folder)
    expected = support.reference_logits(in_peft, EXAMPLES)
    assert_near(support.reference_logits(merged, EXAMPLES), expected)
    assert_near(our_logits(load_ours(in_mxfp4, {"adapter": run.model}), EXAMPLES), expected)
    assert support.command("chat", run.output, "--prompt", "red", "--max-tokens", 3).exit_code == 0


def test_gguf_is_that_of_the_dequantised_model(in_mxfp4, from_mxfp4, tmp_path):
    import gguf

    exports = (anygauge.export(x, tmp_path / x.name, format="gguf", dtype="fp32") for x in (in_mxfp4, from_mxfp4))
    ours, plain = ({x.name: x.data.tobytes() for x in gguf.GGUFReader(each.file).tensors} for each in exports)
    assert ours == plain


def test_full_training_widens_and_serving_does_not(in_mxfp4, from_mxfp4, make_job, capsys):
    run = anygauge.train(make_job(f"model.source={in_mxfp4}", "train.steps=1", "optimizer.lr=0"))
    assert "dequantised from MXFP4" in " ".join(capsys.readouterr().out.split())
    torch.testing.assert_close(support.saved_tensors(run.model), support.saved_tensors(from_mxfp4), rtol=0, atol=0)
    served = SavedModel.find(str(in_mxfp4)).load(Compute(torch.device("cpu"), "fp32"))
    assert len(kept(served)) == 4
    assert_near(our_logits(served, EXAMPLES), our_logits(load_ours(from_mxfp4), EXAMPLES), 1e-6)


@pytest.mark.parametrize("base", ["in_nf4", "in_mxfp4"])
def test_the_config_alone_tells_what_stays_packed(request, base):
    folder = request.getfixturevalue(base)
    guessed = ModelSpec.find(ModelSection(source=folder), LoraSection()).build()
    for planned, loaded in zip(matrices_of(guessed), matrices_of(load_ours(folder, {})), strict=True):
        in_fp32 = 2 * 64 * 128 * (base == "in_nf4" and SKIPPED[1] in planned.maps)  # a plan takes it to have 16 bits
        assert planned.method.packed_bytes + in_fp32 == loaded.weight.nbytes * (loaded.weight.dtype == torch.uint8)


@pytest.mark.parametrize("base", ["in_mxfp4", thorough("in_nf4")])
def test_a_dry_run_needs_no_values(request, make_job, base):
    job = make_job(f"model.source={request.getfixturevalue(base)}", "lora.rank=2")
    plan = anygauge.plan(job, dry_run=True, quiet=True)
    assert plan.dry_run_ranks == [0] and any("frozen weights stay in" in note for note in plan.notes)


def test_a_converted_copy_may_keep_the_config(from_mxfp4, tmp_path):
    copy = rewritten(from_mxfp4, tmp_path / "copy", support.saved_tensors(from_mxfp4), quantization_config=MXFP4)
    assert not kept(assert_trains_as(copy, from_mxfp4))


def test_tensor_parallelism_may_not_cut_a_stored_block(in_nf4):
    section = ModelSection(source=in_nf4, overrides={"num_key_value_heads": 4})
    with pytest.raises(InputError, match=r"blocks of 64.*o_proj.*Lower parallel.tensor"):
        ModelSpec.find(section, LoraSection()).build(Mesh.of(Layout(tensor=4), 0))


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}, "model_type": "cohere"}, "awq"),
        ({"quantization_config": BNB | {"load_in_4bit": False, "load_in_8bit": True}}, "bitsandbytes in 8 bits"),
        ({"quantization_config": FP8 | {"quant_algo": "NVFP4"}}, r"ModelOpt \(NVFP4\)"),
        ({"text_config": {"quantization_config": compressed(type="int", strategy="channel")}}, "compressed-tensors"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "MLX"),
    ],
)
def test_other_methods_are_refused_by_name(tmp_path, config, name):
    (tmp_path / "config.json").write_text(json.dumps(support.SHAPE | {"model_type": "llama"} | config))
    with pytest.raises(InputError, match=f"quantised with {name}"):
        ModelSpec.find(ModelSection(source=tmp_path), LoraSection())


def test_modelopt_may_name_its_method_in_a_file_of_its_own(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(support.SHAPE | {"model_type": "llama"}))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(InputError, match=r"quantised with ModelOpt \(NVFP4\)"):
        ModelSpec.find(ModelSection(source=tmp_path), None)


UP, DOWN = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.experts.down_proj"
STATE = f"{UP}.quant_state.bitsandbytes__nf4"


@pytest.mark.parametrize(
    ("base", "name", "change", "message"),
    [
        ("in_nf4", UP, lambda x: x[1:], "does not have 4 bits for each"),
        ("in_nf4", f"{UP}.absmax", lambda x: x[1:], r"\[767\], where torch.uint8 \[768\] is needed"),
        ("in_nf4", f"{UP}.nested_absmax", None, "nested_absmax is missing"),
        ("in_nf4", f"{UP}.nested_absmax", lambda x: x * math.inf, "not finite"),
        ("in_nf4", f"{UP}.quant_map", lambda x: -x, "does not have the values of nf4"),
        ("in_nf4", STATE, lambda x: x[:-9], "is no state of a 4-bit weight"),
        ("in_nf4", STATE, None, "has no quant_state"),
        ("in_mxfp4", f"{DOWN}_scales", lambda x: x[:, 1:], "is needed"),
        ("in_mxfp4", f"{DOWN}_scales", lambda x: x | 255, "not finite"),
        ("in_mxfp4", f"{DOWN}_blocks", None, "blocks is missing"),
        ("in_fp8", f"{UP}_scale_inv", lambda x: x.T, "the blocks in config.json need"),
        ("in_fp8", f"{UP}_scale_inv", lambda x: x * math.nan, "not finite"),
        ("in_fp8", f"{UP}_scale_inv", None, "has no scales"),
        ("in_fp8", UP, lambda x: x.float(), "has no FP8 weight"),
    ],
)
def test_damaged_scales_are_refused_when_the_files_are_opened(request, tmp_path, base, name, change, message):
    tensors = support.saved_tensors(folder := request.getfixturevalue(base))
    old = tensors.pop(name)
    with pytest.raises(InputError, match=message):
        files_of(rewritten(folder, tmp_path / "damaged", tensors | ({name: change(old)} if change else {})))


@pytest.mark.parametrize("base", ["in_nf4", "in_fp8"])
def test_quantised_weights_need_their_config(request, base):
    with pytest.raises(InputError, match=r"config\.json does not describe"):
        WeightFiles([request.getfixturevalue(base) / "model.safetensors"], None)
