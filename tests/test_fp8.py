"""FP8 against a naive formula, on the emulation, in Triton's interpreter and, where there is one, on a GPU."""

import shutil

import pytest
import support
import torch
from ranks import assemble, on_ranks, train_and_record
from support import assert_near, load_ours, our_gradients, series, thorough
from test_kernels import interpreted

import anygauge
from anygauge import InputError
from anygauge.devices import device as devices
from anygauge.job.schema import LaunchSection
from anygauge.kernels import dispatch
from anygauge.kernels.activations import SWIGLU, Activation
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.linear import fp8
from anygauge.kernels.linear.fp8 import GRADIENTS, VALUES, Fp8
from anygauge.kernels.linear.fp8_linear import fp8_linear
from anygauge.kernels.linear.lora_products import LoraLayout
from anygauge.kernels.linear.projection import Rebuild, lora_linear
from anygauge.kernels.maxima import left_with
from anygauge.kernels.rms_norm import rms_norm, stream_norm
from anygauge.models.layers import projection

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
FP8 = ["train.precision=fp8", "model.init=random", *(f"model.overrides.{key}={size}" for key, size in WIDE.items())]
PACKS = [support.pack(support.random_examples([9, 30, 17], seed)) for seed in (0, 1)]
on_hopper = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="needs Ada or Hopper"
    ),
]
DEVICES = [("cpu", torch.float32, 1e-5), pytest.param("cuda", torch.bfloat16, 2e-2, marks=on_hopper)]


@pytest.fixture(autouse=True)
def real_fp8_on_a_gpu(request, card_paths):
    card_paths("cuda" if request.node.get_closest_marker("gpu") else "cpu", torch.bfloat16)


def rounded(x, kind):
    """To the nearest value of the format, from its definition, in fp64."""
    bits, lowest, limit = (3, -6, 448) if kind == VALUES else (2, -14, 57344)
    x = x.detach().double().cpu()
    scale = x.abs().max() / limit
    step = 2 ** ((x / scale).abs().log2().floor().clamp(min=lowest) - bits)
    return (x / scale / step).round() * step * scale


def draw(*shapes, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("kind", [VALUES, GRADIENTS], ids=str)
@pytest.mark.parametrize(
    "path", ["cpu", pytest.param("interpreter", marks=interpreted), pytest.param("cuda", marks=on_hopper)]
)
def test_a_cast_scales_rounds_transposes_and_pads(monkeypatch, switch_on, path, kind):
    (x,) = draw((150, 144), device="cuda" if path == "cuda" else "cpu")
    x = x.detach()
    x[-1, -1] = -7  # the largest, where only the last turn of a program finds it
    switch_on([Fast.FP8_CAST] * (path != "cpu"), x.device)
    if path == "interpreter":  # it rounds in its own way, so it gets values that need no rounding
        monkeypatch.setattr("anygauge.kernels.triton.fp8._MAXIMA", 4)
        x = rounded(x + 0.1 * x.sign() * (x > -7), kind).float()
    plain, transposed = fp8.cast(x, kind, transposed=True)
    assert_near(plain.values.float() * plain.scale, rounded(x, kind), 1e-6)
    assert transposed.values.is_contiguous()
    assert torch.equal(transposed.values.float(), torch.nn.functional.pad(plain.values.float().T, (0, 10)))
    assert torch.equal(fp8.cast(x, kind, False, True)[0].values.float(), transposed.values.float())
    (zeros,) = fp8.cast(torch.zeros_like(x), kind)
    assert not (zeros.values.float() * zeros.scale).any()


WITH_MAXIMA = {Fast.RMS_NORM, Fast.SWIGLU, Fast.FP8_CAST, Fast.FP8_MAXIMA}
on_triton = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted, id="interpreter"), pytest.param("cuda", marks=on_hopper)]
)
MAKERS = {
    "norm": lambda x, weight: rms_norm(x, weight.detach(), 0.1),
    "stream norm": lambda x, weight: stream_norm(x, -2 * x.detach(), weight, 0.1, x.dtype)[1],
    "swiglu": lambda x, _: SWIGLU(x),
    "ungated": lambda x, _: Activation("relu2", gated=False)(x),
    "clamped": lambda x, _: Activation(interleaved=True, alpha=1.7, up_offset=1.0, limit=2.0)(x),
}


@on_triton
@pytest.mark.parametrize("maker", MAKERS)
def test_a_kernel_leaves_the_maxima_of_its_result_and_gradient(monkeypatch, switch_on, device, maker):
    """A program takes several rows, and the last one fewer. The largest is in the first row, and then in the last."""
    monkeypatch.setattr("anygauge.kernels.maxima.MOST", 4)
    switch_on(WITH_MAXIMA, device)
    for row in (0, -1):
        x, weight = draw((5, 2100), (2100,), device=device, dtype=torch.float16)
        x.data[row, -1] = x.data[row, 1049] = 9
        y = MAKERS[maker](x, weight)
        (dx,) = torch.autograd.grad(y, x, y.detach())
        for each in (y, dx):
            assert left_with(each).max() == each.abs().max() and len(left_with(each)) <= 4
        with dispatch.only([], x.device):
            plain = MAKERS[maker](x, weight)
            assert_near({"y": y, "x": dx}, {"y": plain, "x": torch.autograd.grad(plain, x, y.detach())[0]}, 4e-3)


@on_triton
def test_maxima_stand_only_for_the_whole_matrix_as_it_was_made(switch_on, device):
    switch_on(WITH_MAXIMA, device)
    (x,) = draw((4, 32), device=device)
    y = SWIGLU(x).detach()
    assert left_with(y.view(2, 32)) is not None
    assert left_with(y[:2]) is left_with(y[:1].expand(4, -1)) is left_with(y.clone()) is None
    y[0].mul_(100)
    assert left_with(y) is None
    with torch.inference_mode():
        assert left_with(SWIGLU(x)) is None


@on_triton
@pytest.mark.parametrize(("lora", "recompute", "spared"), [thorough(None, "selective", 9), ({"rank": 4}, "none", 6)])
def test_maxima_spare_a_model_passes_and_change_no_bit(model_folder, monkeypatch, device, lora, recompute, spared):
    """In each layer, only attention's result and the gradient of its input are still searched."""
    searches, real = [], left_with
    monkeypatch.setattr("anygauge.kernels.triton.fp8.left_with", lambda x: searches.append(real(x)) or real(x))

    def gradients(paths):
        sizes, train = WIDE | {"num_hidden_layers": 1}, {"precision": "fp8"}
        model = load_ours(model_folder(), lora, init="random", overrides=sizes, train=train, device=device)
        model.recompute = recompute
        with dispatch.only(paths, torch.device(device)):
            support.accumulate_gradients(
                support.randomise_adapters(model), [support.pack(support.random_examples([5]))]
            )
        return our_gradients(model)

    found, expected = gradients(WITH_MAXIMA), gradients(WITH_MAXIMA - {Fast.FP8_MAXIMA})
    assert sum(each is not None for each in searches) == spared
    assert all(each.any() and torch.equal(each, expected[name]) for name, each in found.items())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_hopper)])
def test_a_value_that_is_not_finite_shows_in_the_product(device, value):
    x, weight = (each.detach() for each in draw((5, 32), (48, 32), device=device))
    x[2, 3] = value
    assert not Fp8(48, 32).forward(x, weight).isfinite().all()


@pytest.mark.parametrize(("device", "dtype", "tolerance"), DEVICES)
@pytest.mark.parametrize("way", ["plain", "rebuilt", "postponed", "cast at each use"])
def test_a_trained_projection(device, dtype, tolerance, way):
    x, weight, bias, dy = draw((21, 32), (48, 32), (48,), (21, 48), device=device, dtype=dtype)
    products, postponed = Fp8(48, 32), [] if way == "postponed" else None
    products.settle(frozen=False, gathered_by_layer=way == "cast at each use")
    y = fp8_linear(x, weight, bias, Rebuild(torch.neg, -x) if way == "rebuilt" else None, postponed, products)
    y.backward(dy)
    for work in postponed or ():
        work()
    x8, weight8, dy8 = rounded(x, VALUES), rounded(weight, VALUES), rounded(dy, GRADIENTS)
    expected = {"y": x8 @ weight8.T + bias.cpu(), "x": dy8 @ weight8, "weight": dy8.T @ x8, "bias": dy.sum(0)}
    assert_near({"y": y, "x": x.grad, "weight": weight.grad, "bias": bias.grad}, expected, tolerance)


@pytest.mark.parametrize(("device", "dtype", "tolerance"), DEVICES)
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_lora_over_a_frozen_projection(device, dtype, tolerance, dropout):
    x, weight, a, b, dy = draw((21, 32), (48, 32), (3, 32), (16, 3), (21, 48), device=device, dtype=dtype)
    products = Fp8(48, 32)
    products.settle(frozen=True, gathered_by_layer=False)
    packed = products.pack(weight.detach().split(16))
    assert len(packed) == products.packed_bytes
    torch.manual_seed(0)
    mask = torch.nn.functional.dropout(torch.ones_like(x), dropout).double().cpu()
    torch.manual_seed(0)
    y = lora_linear(x, packed, None, a, b, LoraLayout(((16, 32),), 3, 0.5, 48), dropout, None, products)
    y.backward(dy)
    exact = [each.detach().double().cpu().requires_grad_() for each in (x, a, b)]
    update = torch.nn.functional.pad(0.5 * (exact[0] * mask) @ exact[1].T @ exact[2].T, (16, 16))
    update.backward(dy.double().cpu())
    weight8 = rounded(weight, VALUES)
    expected = {"y": rounded(x, VALUES) @ weight8.T + update, "x": rounded(dy, GRADIENTS) @ weight8 + exact[0].grad}
    expected |= {"a": exact[1].grad, "b": exact[2].grad, "matrix": weight8}
    found = {"y": y, "x": x.grad, "a": a.grad, "b": b.grad, "matrix": products.matrix(packed, dtype)}
    assert_near(found, expected, tolerance)


def test_the_tensor_cores_do_not_round_the_gradient_of_an_fp32_weight(switch_on):
    switch_on([Fast.FP8_MATMUL])
    (x, dy), (weight,) = draw((21, 32), (21, 48), dtype=torch.bfloat16), draw((48, 32))
    fp8_linear(x, weight, None, None, None, Fp8(48, 32)).backward(dy)
    by_output, by_input = (fp8.cast(each.detach(), kind)[0] for each, kind in ((dy, GRADIENTS), (x, VALUES)))
    assert_near(
        weight.grad, by_output.values.double().T @ by_input.values.double() * by_output.scale * by_input.scale, 1e-5
    )


def test_pytorch_s_scaled_product_means_what_the_emulation_computes():
    a, b = (fp8.cast(each.detach(), VALUES)[0] for each in draw((21, 32), (48, 32)))
    assert_near(fp8.scaled_product(a, b, torch.float32), fp8.multiply(a, b, torch.float32), 1e-5)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_operands_keep_cuda_s_rules_and_no_value_is_read(frozen, switch_on):
    """On the meta device PyTorch checks CUDA's layouts and multiples, and has no value to give the host."""
    x, weight, a, b = draw((21, 32), (48, 32), (3, 32), (48, 3), device="meta", dtype=torch.bfloat16)
    switch_on([Fast.FP8_MATMUL], x.device)
    products = Fp8(48, 32)
    products.settle(frozen, gathered_by_layer=False)
    if frozen:
        packed = products.pack([weight.detach()])
        y = lora_linear(x, packed, None, a, b, LoraLayout(((0, 48),), 3, 1.0, 48), method=products)
    else:
        y = fp8_linear(x, weight, None, None, None, products)
    y.sum().backward()
    assert y.dtype == x.grad.dtype == torch.bfloat16 and (b if frozen else weight).grad is not None
    with pytest.raises(RuntimeError, match="divisible by 16"):
        Fp8(48, 24).forward(x[:, :24], weight[:, :24])


def wide_model(folder, lora=None, precision="fp8", **options):
    model = load_ours(folder, lora, init="random", overrides=WIDE, train={"precision": precision}, **options)
    return support.randomise_adapters(model)


class NaiveFp8(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = rounded(x, VALUES), rounded(weight, VALUES)
        return (ctx.x @ ctx.weight.T).float()

    @staticmethod
    def backward(ctx, dy):
        dy = rounded(dy, GRADIENTS)
        return (dy @ ctx.weight).float(), (dy.T @ ctx.x).float()


@pytest.mark.parametrize(("device", "dtype", "_"), DEVICES)
@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["trained", "frozen"])
def test_a_model_s_gradients_err_as_those_of_naive_fp8_do(model_folder, monkeypatch, lora, device, dtype, _):
    """They can't be compared directly: a last bit that turns one rounding changes all that follow."""

    def gradients(precision, **options):
        model = wide_model(model_folder(), lora, precision, **options)
        support.accumulate_gradients(model, PACKS[:1])
        return our_gradients(model)

    found, exact = gradients("fp8", device=device, dtype=dtype), gradients("fp32")
    monkeypatch.setattr(projection, "linear", lambda x, weight, *_: NaiveFp8.apply(x, weight))
    monkeypatch.setattr(
        projection, "lora_linear", lambda x, w, *rest: NaiveFp8.apply(x, w) + lora_linear(x, 0 * w, *rest)
    )
    for name, naive in gradients("fp32").items():
        assert 0.6 < (found[name] - exact[name]).norm() / (naive - exact[name]).norm() < 1.5, name


@pytest.mark.parametrize(("lora", "casts"), [(None, 2), ({"rank": 4}, 0)], ids=["trained", "frozen"])
def test_a_weight_is_cast_once_a_step_or_once_for_all(model_folder, monkeypatch, lora, casts):
    model, shapes, real = wide_model(model_folder(), lora), [], fp8.cast
    monkeypatch.setattr(fp8, "cast", lambda x, *rest, **named: shapes.append(x.shape) or real(x, *rest, **named))
    model.recompute, step = "full", support.stepper(model, PACKS)
    step(1), step(2)
    assert shapes.count((512, 128)) == 2 * casts  # gate and up, in each of two layers


def test_a_run_learns_resumes_and_is_scored_alike(make_job, tmp_path, capsys):
    settings = [*FP8, "train.steps=4", "checkpoint.every=2", "data.val_size=2", "train.eval_every=2"]
    run = anygauge.train(make_job(*settings))
    told = " ".join(capsys.readouterr().out.split())
    assert "fp8 in 8 of 8 projections" in told and "checking only" in told
    assert run.eval_loss < series(run.output, "eval_loss")[0][1] - 0.5
    shutil.copytree(run.output, tmp_path / "resumed")
    for later in ("model", "checkpoints/step-000004"):
        shutil.rmtree(tmp_path / "resumed" / later)
    support.assert_same_run(anygauge.train(make_job(*settings, output="resumed")).output, run.output)
    (narrow,), (wide,) = (anygauge.evaluate(run.output, keys).values() for keys in ((), ["train.precision=fp32"]))
    assert narrow.loss == pytest.approx(run.eval_loss, rel=1e-6) and wide.loss != pytest.approx(narrow.loss, rel=1e-6)


@pytest.mark.parametrize(
    "layout",
    [
        thorough(["parallel.shard=2", "parallel.sharding=full", "parallel.recompute=full"]),
        thorough(["parallel.shard=2", "parallel.sharding=full", "lora.rank=4"]),
        thorough(["parallel.replicate=2", "lora.rank=4", "parallel.offload_activations=true"]),
        thorough(["parallel.pipeline=2", "parallel.pipeline_schedule=zero_bubble", "parallel.recompute=selective"]),
        thorough(["parallel.tensor=2", "parallel.sequence=true", "parallel.recompute=selective"]),
    ],
    ids=" ".join,
)
def test_two_ranks_differ_from_one_only_by_their_scales(make_job, layout):
    """With one row a step, a data-parallel rank has an empty micro-batch, and the other has one process's scales."""
    common = [*FP8, "train.steps=2", "train.batch_size=1", "optimizer.eps=1e-3", "optimizer.lr=1e-4"]
    alone = make_job(*common, *(each for each in layout if each.startswith("lora")), output="alone")
    runs = on_ranks(2, train_and_record, make_job(*common, *layout)), on_ranks(1, train_and_record, alone)
    found, expected = (assemble(each, 1, "gradients") for each in runs)
    bound = 1e-3 if "shard" in layout[0] or "replicate" in layout[0] else 0.25
    for name in expected:
        assert (found[name] - expected[name]).norm() < bound * expected[name].norm(), name


def test_small_matrices_stay_out_and_the_user_is_told(make_job, capsys):
    anygauge.train(make_job("train.precision=fp8", "train.steps=1"))
    assert "changes nothing" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(("kind", "capability"), [("cuda", (8, 0)), ("xpu", None), ("cuda", (8, 9)), ("cuda", (9, 0))])
def test_an_accelerator_before_ada_is_refused(monkeypatch, kind, capability):
    monkeypatch.setattr(devices, "take_device", lambda _: torch.device(kind, 0))
    monkeypatch.setattr(devices, "_properties", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    if capability in ((8, 9), (9, 0)):
        compute = devices.choose_compute(LaunchSection(), "fp8")
        assert compute.fp8 and compute.dtype == torch.bfloat16 and not compute.notes
    else:
        with pytest.raises(InputError, match="from Ada or Hopper on"):
            devices.choose_compute(LaunchSection(), "fp8")


def test_a_plan_for_a_device_without_fp8_is_refused(make_job):
    with pytest.raises(InputError, match="Hopper on, and not A100"):
        anygauge.plan(make_job(*FP8), hardware="A100")


@pytest.mark.parametrize("keys", [FP8, thorough(["lora.rank=4", "model.quantization=nf4"])], ids=["fp8", "nf4"])
def test_a_dry_run_takes_weights_in_fewer_bits(make_job, keys):
    job = make_job(
        *keys,
        "model.overrides.num_hidden_layers=1",
        "train.batch_size=2",
        "launch.procs=2",
        "parallel.sharding=full",
        "data.seq_len=40",
    )
    assert anygauge.plan(job, hardware="H100", dry_run=True, quiet=True).dry_run_ranks == [0, 1]
