"""LoRA over a base in 8 bits: against bitsandbytes' weights under PEFT, and several ranks against one."""

import sys

import pytest
import support
import torch
import yaml
from bitsandbytes.nn import Int8Params
from ranks import on_ranks
from support import assert_near, load_ours, load_reference, series, thorough
from test_lora import EXAMPLES, peft_adapter

import anygauge
from anygauge.kernels.linear import int8
from anygauge.kernels.linear.cuts import MatrixCut

INT8 = ["lora.rank=3", "model.quantization=int8", "optimizer.eps=1e-3", "optimizer.lr=1e-2"]


def as_bitsandbytes_holds(weight):
    held = Int8Params(weight.detach().clone(), requires_grad=False, has_fp16_weights=False).to("cpu")
    assert held.dtype == torch.int8
    return held.data * (held.SCB[:, None] / 127)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_boxes_have_the_values_of_bitsandbytes(monkeypatch, device, dtype):
    monkeypatch.setattr(int8, "_MOST_CPU_WEIGHTS", 20)
    first, second = torch.randn(2, 9, 21, generator=torch.Generator().manual_seed(0))
    second[4] = 0
    boxes = [(slice(1, 3), slice(7, 14)), (slice(6, 9), slice(7, 14))], [(slice(0, 9), slice(0, 7))]
    method = int8.Int8([MatrixCut((9, 21), tuple(each)) for each in boxes])
    packed = method.pack([first.to(device), second.to(device)])
    expected = [
        as_bitsandbytes_holds(each)[box] for each, own in zip((first, second), boxes, strict=True) for box in own
    ]
    assert len(packed) == method.packed_bytes == 14 * (7 + 4)
    assert method.matrix(packed, dtype).cpu().equal(torch.cat(expected).to(dtype))


def test_loss_and_gradients_are_those_of_peft_on_those_weights(model_folder, tmp_path):
    theirs = peft_adapter(model_folder(), tmp_path)
    for name, weight in theirs.named_parameters():
        if name.endswith("_proj.base_layer.weight"):
            weight.data = as_bitsandbytes_holds(weight)
    (expected := support.reference_loss(theirs, EXAMPLES)).backward()
    ours = load_ours(model_folder(), {"adapter": tmp_path}, quantization="int8")
    assert ours.blocks[0].sublayers[1].down.weight.dtype == torch.uint8
    assert_near(support.accumulate_gradients(ours, [support.pack(EXAMPLES)]), expected, 1e-5)
    assert_near(support.our_gradients(ours), support.reference_gradients(theirs))


def test_eval_and_export_give_the_model_that_trained_without_bitsandbytes(make_job, monkeypatch, tmp_path, fp32_cpu):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    monkeypatch.setattr("anygauge.kernels.linear.nf4.library", None)
    job = make_job(*INT8, "data.val_size=2", family="qwen3-moe")
    run = anygauge.train(job, quiet=True).output
    (score,) = anygauge.evaluate(run, quiet=True).values()
    assert score.loss == pytest.approx(series(run, "eval_loss")[-1][1], rel=1e-5)
    anygauge.export(run, tmp_path / "merged", dtype="fp32", quiet=True)
    monkeypatch.undo()
    ours = load_ours(job.model.source, {"adapter": run / "model"}, quantization="int8")
    exported = support.reference_logits(load_reference(tmp_path / "merged"), EXAMPLES)
    assert_near(support.our_logits(ours, EXAMPLES), exported, 1e-5)


def train(job):
    return anygauge.train(job, quiet=True).output


@pytest.mark.parametrize(
    "layout", ["parallel.tensor=2", thorough("parallel.expert=2"), thorough("parallel.sharding=full")]
)
def test_it_is_the_same_run_on_other_layouts(make_job, layout):
    alone = train(make_job(*INT8, family="qwen3-moe", output="alone"))
    run, _ = on_ranks(2, train, make_job(*INT8, layout, family="qwen3-moe"))
    for key in ("loss", "grad_norm"):
        assert dict(series(run, key)) == pytest.approx(dict(series(alone, key)), rel=1e-5)
    support.assert_near_or_zero(*(support.saved_tensors(each / "model") for each in (run, alone)))


@pytest.mark.parametrize(
    "job",
    [
        {"base_model": "a/b", "datasets": [{"path": "c/d", "type": "alpaca"}], "learning_rate": 1e-4}
        | {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True, "load_in_8bit": True},
        {"model_name_or_path": "a/b", "dataset_name": "c/d", "use_peft": True, "load_in_8bit": True},
        {"model_name_or_path": "a/b", "stage": "sft", "dataset": "identity", "do_train": True, "quantization_bit": 8},
    ],
    ids=["axolotl", "trl", "llamafactory"],
)
def test_other_trainers_jobs_get_it(tmp_path, job):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"output_dir": "out"}))
    assert anygauge.load_job(tmp_path / "job.yaml").model.quantization == "int8"
