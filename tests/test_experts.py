"""Mixtures of experts: their kernels and their balancing against naive fp64 formulae, and their weight files."""

import json
import shutil

import pytest
import support
import torch
from ranks import assemble, on_ranks, train_and_record
from safetensors.torch import save_file
from support import accumulate_gradients, assert_near, load_ours, our_gradients, our_logits, pack, series
from test_kernels import compare, device, dtype  # noqa: F401

import anygauge
from anygauge import InputError
from anygauge.job.optimizer_keys import OptimizerSection
from anygauge.kernels import dispatch
from anygauge.kernels.activations import SWIGLU
from anygauge.kernels.linear.grouped_linear import grouped_linear
from anygauge.kernels.permutation import Permutation
from anygauge.losses.supervised import Supervised
from anygauge.models.pack import Batch
from anygauge.optim.adamw import AdamW
from anygauge.training.engine import Engine
from anygauge.training.step import train_step

EXAMPLES = support.random_examples([9, 41, 2, 17])
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


@pytest.mark.parametrize("sizes", [(16, 24), (3, 10)])
def test_routed_rows_meet_their_experts_and_come_back(device, dtype, sizes):  # noqa: F811
    if dtype == torch.bfloat16 and dispatch.allows(dispatch.Fast.TRITON_GROUPED_MM, torch.device("cpu")):
        pytest.skip("the interpreter's bf16 products are wrong")
    chosen = torch.tensor([[0, 3], [3, 2], [2, 0], [3, 0], [0, 2]] * 3)  # experts 1 and 4 are idle
    (inputs, width), ends = sizes, torch.tensor([12, 12, 21, 30, 30], dtype=torch.int32, device=device)

    def ours(x, matrices, weights):
        order = Permutation.sorting(chosen.to(device))
        gate_up = grouped_linear(order.spread(x), matrices / 4, ends)
        return order.collect(SWIGLU(gate_up, order.spread_each(weights.float())))

    def naive(x, matrices, weights):
        gate, up = torch.einsum("ti,tkoi->tko", x, matrices[chosen] / 4).chunk(2, 2)
        return (gate * gate.sigmoid() * up * weights[..., None]).sum(1)

    compare(ours, naive, [(15, inputs), (5, 2 * width, inputs), (15, 2)], device, dtype)


def naive_balance(model, examples, per_token, scoring):
    """DeepSeek-V3's equations 17 to 20 on transformers' router logits, each example weighing as its tokens."""
    logits = []
    gates = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
    hooks = [gate.register_forward_hook(lambda _, __, output: logits.append(output[0].double())) for gate in gates]
    for ids, _ in examples:
        model(input_ids=support.as_tensor(ids)[None])
    for hook in hooks:
        hook.remove()
    total = 0
    for each in logits:
        scores, (tokens, experts) = scoring(each), each.shape
        best = scores.topk(per_token).indices
        for expert in range(experts):
            share = experts / (per_token * tokens) * (best == expert).sum().double()
            total = total + tokens * share * (scores[:, expert] / scores.sum(1)).mean()
    return total / sum(len(ids) for ids, _ in examples), len(gates)


def one_step(model, packs):
    engine, batch = Engine({0: model}, Supervised()), Batch(packs, sum(len(each.targets) for each in packs), 69)
    outcome = train_step(engine, AdamW(model, OptimizerSection()), batch, 0.0, 1, 1.0)
    return dict(zip(["loss", "grad_norm", *engine.metrics.names], outcome.tolist(), strict=True))


@pytest.mark.parametrize(
    ("family", "per_token", "scoring"), [("qwen3-moe", 2, lambda x: x.softmax(1)), ("deepseek-v3", 3, torch.sigmoid)]
)
def test_the_balancing_loss_and_its_gradients_equal_the_formula(model_folder, family, per_token, scoring):
    ours, theirs = load_ours(model_folder(family), train={"balance_loss_weight": 0.5}), support.reference_model(family)
    balance, layers = naive_balance(theirs, EXAMPLES, per_token, scoring)
    (0.5 * balance + (loss := support.reference_loss(theirs, EXAMPLES))).backward()
    accumulate_gradients(ours, [pack(EXAMPLES)])
    assert_near(our_gradients(ours), support.reference_gradients(theirs))
    logged = one_step(ours, [pack(EXAMPLES)])
    assert (logged["loss"], logged["balance_loss"]) == pytest.approx((loss.item(), balance.item() / layers), rel=1e-5)


def test_the_biases_move_against_the_load_of_the_whole_step(model_folder):
    theirs, chosen = support.reference_model("deepseek-v3"), []
    gate = theirs.model.layers[1].mlp.gate
    gate.register_forward_hook(lambda _, __, output: chosen.append(output[2].flatten()))
    support.reference_logits(theirs, EXAMPLES)
    load = torch.cat(chosen).bincount(minlength=16).double()
    moves = 0.01 * (load.mean() - load).sign()
    ours = load_ours(model_folder("deepseek-v3"), train={"balance_bias_rate": 0.01})
    logged = one_step(ours, [pack(EXAMPLES[:2]), pack([]), pack(EXAMPLES[2:])])
    assert_near(ours.blocks[1].sublayers[1].router.bias - gate.e_score_correction_bias, moves - moves.mean(), 1e-5)
    extremes = (load.max().item(), load.min().item())
    assert [logged[f"expert_load_{end}"] * load.mean().item() for end in ("max", "min")] == pytest.approx(extremes)


def test_a_skipped_step_moves_no_bias(model_folder):
    model = load_ours(model_folder("deepseek-v3"), train={"balance_bias_rate": 0.01})
    before = model.blocks[1].sublayers[1].router.bias.clone()
    model.norm.weight.data[0] = torch.nan
    one_step(model, [pack(EXAMPLES)])
    assert torch.equal(model.blocks[1].sublayers[1].router.bias, before)


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
def test_balancing_is_the_same_for_1_and_4_micro_batches(model_folder, recompute):
    results = []
    for level, packs in (("none", [pack(EXAMPLES)]), (recompute, [pack([each]) for each in EXAMPLES])):
        model = load_ours(model_folder("deepseek-v32"), train={"balance_loss_weight": 0.5, "mtp_weight": 0.3})
        model.recompute = level
        accumulate_gradients(model, packs)
        results.append((our_gradients(model), one_step(model, packs)))
    assert_near(results[1][0], results[0][0])
    assert results[1][1] == pytest.approx(results[0][1], rel=1e-5) and len(results[0][1]) == 7


def test_a_step_ends_when_every_token_goes_to_one_expert(make_job, model_folder, tmp_path):
    folder = shutil.copytree(model_folder("deepseek-v3"), tmp_path / "model")
    tensors = support.saved_tensors(folder)
    tensors[BIAS][5] = 100
    save_file(tensors, folder / "model.safetensors")
    settings = [f"model.source={folder}", "model.overrides.num_experts_per_tok=1", "train.steps=1"]
    alone = on_ranks(1, train_and_record, make_job(*settings, output="alone"))
    spread = on_ranks(2, train_and_record, make_job(*settings, "parallel.expert=2"))
    support.assert_near_or_zero(assemble(spread, 0, "gradients"), assemble(alone, 0, "gradients"))
    assert series(tmp_path / "run", "expert_load_max") == [(1, 16)]


def test_softmax_routing_in_deepseek_weighs_by_the_softmax(model_folder):
    overrides = {"scoring_func": "softmax", "norm_topk_prob": False, "routed_scaling_factor": 1.0}
    router = load_ours(model_folder("deepseek-v3-direct"), overrides=overrides).blocks[1].sublayers[1].router
    x, context = torch.randn(7, 32), type("Idle", (), {"loss_context": None})
    scores = (x.double() @ router.weight.double().T).softmax(1)
    chosen, weights = router(x, slice(None), context)
    assert torch.equal(chosen, (scores + router.bias).topk(3).indices)
    assert_near(weights, scores.gather(1, chosen), 1e-5)


def test_experts_saved_as_one_tensor_load_like_separate_ones(model_folder, tmp_path):
    support.reference_model("qwen3-moe").save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in support.saved_tensors(tmp_path)
    assert "model.layers.0.mlp.experts.7.up_proj.weight" in support.saved_tensors(model_folder("qwen3-moe"))
    assert torch.equal(*(our_logits(load_ours(each), EXAMPLES) for each in (tmp_path, model_folder("qwen3-moe"))))


def test_block_scaled_fp8_weights_load_as_their_values(make_job, model_folder, tmp_path):
    plain, scaled = (shutil.copytree(model_folder("deepseek-v32"), tmp_path / name) for name in ("plain", "scaled"))
    tensors, stored, block = support.saved_tensors(plain), {}, (5, 12)  # no matrix is a whole number of these
    for name in [name for name in tensors if "proj" in name or name.endswith(("wk.weight", "wq_b.weight"))]:
        rows, columns = tensors[name].shape
        scales = (1 + torch.rand(-(-rows // block[0]), -(-columns // block[1]))) / 300
        each = torch.kron(scales, torch.ones(block))[:rows, :columns]
        stored |= {name: (tensors[name] / each).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        tensors[name] = stored[name].float() * each
    save_file(tensors, plain / "model.safetensors")
    save_file(tensors | stored, scaled / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    (scaled / "config.json").write_text(json.dumps(config | {"quantization_config": fp8}))
    assert torch.equal(*(our_logits(load_ours(each), EXAMPLES) for each in (plain, scaled)))

    job = make_job(f"model.source={scaled}", "parallel.tensor=2", "optimizer.lr=0", "train.steps=1")
    on_ranks(2, train_and_record, job)  # each rank reads boxes that start inside a block
    torch.testing.assert_close(support.saved_tensors(tmp_path / "run/model"), tensors, rtol=0, atol=0)
    assert "quantization_config" not in (tmp_path / "run/model/config.json").read_text()


def test_a_narrow_export_keeps_the_biases_in_fp32(model_folder, tmp_path):
    tensors = support.saved_tensors(anygauge.export(model_folder("deepseek-v3"), tmp_path / "out", dtype="bf16").folder)
    assert tensors.pop(BIAS).dtype == torch.float32 and {each.dtype for each in tensors.values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", ["train.balance_loss_weight=0.01"], "balance_loss_weight can't apply: this model has no experts"),
        ("qwen3-moe", ["train.balance_bias_rate=0.001"], "have no bias"),
        ("deepseek-v3", ["train.balance_bias_rate=0.001", "lora.rank=2"], "LoRA freezes"),
        ("deepseek-v3", ["train.indexer=warmup"], "has no indexer"),
        ("deepseek-v32", ["train.indexer=warmup", "train.mtp_weight=0.3"], "warm-up freezes"),
        ("qwen3-moe", ["train.mtp_weight=0.3"], "no multi-token prediction"),
        ("deepseek-v3", ["model.overrides.n_routed_experts=6"], r"n_group \(4\) must divide"),
        ("deepseek-v3", ["model.overrides.num_experts_per_tok=9"], "above the 8 experts"),
        ("llama", ["parallel.expert=2"], "(?s)needs a mixture of experts.*parallel.expert=1"),
        ("qwen3-moe", ["parallel.expert=2"], r"(?s)must divide shard .* \(1\).*launch.procs=2"),
        ("qwen3-moe", ["parallel.expert=3", "launch.procs=3"], "(?s)must divide the model's 8 experts.*expert=1"),
        ("mamba2", ["parallel.ring=3", "launch.procs=3"], "must divide the model's 8 heads"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(make_job, family, settings, message):
    with pytest.raises(InputError, match=message):
        anygauge.train(make_job(*settings, family=family))
