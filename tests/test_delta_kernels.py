"""Gated DeltaNet's kernels against a token-by-token recurrence in fp64, forward and backward."""

import importlib.util

import pytest
import test_kernels
import test_scan_kernels
import torch
import torch.nn.functional as F
from support import assert_near
from test_kernels import TOLERANCE, compare
from test_scan_kernels import ON_TRITON, positions_of, shifted, slow_decay

from anygauge.kernels.dispatch import Fast
from anygauge.kernels.recurrent import delta_rule
from anygauge.kernels.recurrent.delta_net import DeltaPast, DeltaShape, DeltaWeights, continued_delta_net, delta_net
from anygauge.kernels.recurrent.gated_norm import gated_norm

device, dtype = test_kernels.device, test_scan_kernels.dtype

SMALL = DeltaShape(key_heads=1, value_heads=1, key_size=12, value_size=8)
GROUPED = DeltaShape(key_heads=2, value_heads=4, key_size=8, value_size=6)


@pytest.fixture(autouse=True)
def short_chunks_and_spans(monkeypatch):
    """Lets a few tokens cross every kind of boundary."""
    monkeypatch.setattr(delta_rule, "SPAN", 48)
    monkeypatch.setattr(delta_rule, "CHUNK", 16)
    monkeypatch.setattr("anygauge.kernels.recurrent.convolution._SPAN", 32)
    if importlib.util.find_spec("triton"):
        monkeypatch.setattr("anygauge.kernels.triton.delta_states.STRETCH_TOKENS", 64)


def naive_delta_net(inputs, weights, lengths, shape):
    heads, taps, ys = shape.value_heads, weights.convolution.shape[1], []
    key_of = torch.arange(heads) // (heads // shape.key_heads)
    for example in inputs.split(lengths):
        wide, b, a = example.split([sum(shape.convolved), heads, heads], 1)
        mixed = F.conv1d(F.pad(wide.T, (taps - 1, 0)), weights.convolution[:, None], groups=wide.shape[1])
        qs, ks, vs = F.silu(mixed).T.split(shape.convolved, 1)
        qs, ks = (part.unflatten(1, (shape.key_heads, -1))[:, key_of] for part in (qs, ks))
        qs, ks = (part / (part.square().sum(2, keepdim=True) + 1e-6).sqrt() for part in (qs, ks))
        decays = (-weights.log_decay.exp() * F.softplus(a + weights.step_bias)).exp()
        state = inputs.new_zeros(heads, shape.key_size, shape.value_size)
        for q, k, v, beta, decay in zip(qs, ks, vs.unflatten(1, (heads, -1)), b.sigmoid(), decays, strict=True):
            state = decay[:, None, None] * state
            error = v - torch.einsum("hk,hkv->hv", k, state)
            state = state + torch.einsum("h,hk,hv->hkv", beta, k, error)
            ys.append(torch.einsum("hk,hkv->hv", q, state).flatten() / shape.key_size**0.5)
    return torch.stack(ys)


def sizes_of(tokens, shape, taps=4):
    return [(tokens, sum(shape.sections) + 5), (sum(shape.convolved), taps), *2 * [(shape.value_heads,)]]


def compare_rule(lengths, shape, device, dtype, adjust=slow_decay, taps=4, frozen=()):
    def arguments(wide, *weights):
        strided = (torch.stack((weight, weight), -1)[..., 0] for weight in weights)
        return adjust(wide[:, 3:-2], DeltaWeights(*strided))

    compare(
        lambda *values: delta_net(*arguments(*values), positions_of(lengths, device), shape),
        lambda *values: naive_delta_net(*arguments(*values), lengths, shape),
        sizes_of(sum(lengths), shape, taps),
        device,
        dtype,
        frozen,
    )


# The decay's gradient is one long sum. Lengths at which it happens to cancel would test only the CPU's rounding.
@pytest.mark.parametrize("lengths", [[5, 126], [70, 3, 55, 40, 30], [64, 64, 1, 2]], ids=str)
def test_the_state_is_carried_across_chunks_and_spans(device, lengths):
    compare_rule(lengths, SMALL, device, torch.float32)


def test_shared_keys_and_resets_inside_and_at_the_edges_of_chunks(device, dtype):
    compare_rule([7, 1, 2, 21, 1, 6] if dtype == torch.float32 else [7, 1, 2, 22, 41], GROUPED, device, dtype)


def test_weak_decays_stay_accurate_among_strong_ones(device):
    def extreme(inputs, weights):
        steps = torch.where(inputs[:, -1:] > 0.5, 30 * inputs[:, -1:], inputs[:, -1:] - 9)
        return torch.cat((inputs[:, :-1], steps), 1), weights._replace(log_decay=shifted(weights.log_decay, 6))

    compare_rule([40], SMALL, device, torch.float32, extreme)


def test_a_key_that_is_repeated_and_written_in_full(device, dtype):
    """The system is then a triangle of ones, whose powers are huge although its inverse is not."""

    def repeated(inputs, weights):
        q, k, v, b, a = inputs.split(SMALL.sections, 1)
        return slow_decay(torch.cat((q, k / 64 + 1, v, b + 3, a), 1), weights)

    compare_rule([70], SMALL, device, dtype, repeated, taps=2)


def test_one_token_and_frozen_weights(device):
    compare_rule([1], SMALL, device, torch.float32, frozen=(1, 2, 3))


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # the interpreter's sigmoid
def test_a_huge_example_leaves_its_neighbours_alone(device):
    torch.manual_seed(0)
    inputs, *weights = (torch.randn(size).to(device) for size in sizes_of(20, SMALL))
    inputs, weights = slow_decay(inputs[:, 5:], DeltaWeights(*weights))
    positions, others = positions_of([6, 5, 9], device), [*range(6), *range(11, 20)]
    before = delta_net(inputs, weights, positions, SMALL)
    inputs[6:11] *= 1e6
    assert_near(delta_net(inputs, weights, positions, SMALL)[others], before[others], 1e-6)


@pytest.mark.parametrize("path", [Fast.CONVOLUTION, Fast.DELTA_RULE])
@pytest.mark.parametrize("device", ON_TRITON, indirect=True)
def test_the_convolution_and_the_rule_each_work_without_the_other(device, path, switch_on):
    taken = switch_on([path], device)
    compare_rule([7, 12], SMALL, device, torch.float16)
    assert taken == {path}


@pytest.mark.parametrize("device", ON_TRITON, indirect=True)
@pytest.mark.parametrize("size", [128, 130])
def test_real_tiles_and_a_head_too_large_for_them(device, size, switch_on):
    taken = switch_on([Fast.DELTA_RULE], device)
    compare_rule([70, 140, 1, 17], DeltaShape(1, 2, size, size), device, torch.float16)
    assert bool(taken) == (size == 128)


@pytest.mark.gpu
def test_the_rule_repeats_itself_on_a_grid_large_enough_for_a_race(switch_on):
    taken, shape, lengths = switch_on([Fast.DELTA_RULE], "cuda"), DeltaShape(16, 32, 128, 128), [3000, *[137] * 8]
    torch.manual_seed(0)
    inputs, *weights = (torch.randn(size, device="cuda").half() for size in sizes_of(sum(lengths), shape))
    inputs, weights = slow_decay(inputs[:, 5:].requires_grad_(), DeltaWeights(*weights))

    def both_passes():
        y = delta_net(inputs, weights, positions_of(lengths, "cuda"), shape)
        return {"y": y, "dinputs": torch.autograd.grad(y, inputs, y)[0]}

    first, *others = (both_passes() for _ in range(5))
    assert taken and all(torch.equal(first[name], other[name]) for other in others for name in first)
    switch_on([])
    assert_near(first, both_passes(), TOLERANCE[torch.float16])


@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
def test_two_sequences_go_on_in_uneven_parts(dtype):
    torch.manual_seed(0)
    inputs, *weights = (torch.randn(size).to(dtype) for size in sizes_of(2 * 70, GROUPED))
    inputs, weights = slow_decay(inputs[:, 5:], DeltaWeights(*weights))
    counts = [1, 2, 1, 1, 63, 1, 1], [1, 55, 1, 9, 2, 1, 1]
    past, parts = DeltaPast.empty(2, 4, GROUPED, inputs), []
    for one, other in zip(inputs[:70].split(counts[0]), inputs[70:].split(counts[1]), strict=True):
        rows = [slice(0, len(one)), slice(len(one), len(one) + len(other))]
        y = continued_delta_net(torch.cat((one, other)), weights, past, rows, GROUPED)
        parts.append([y[each] for each in rows])
    expected = naive_delta_net(inputs.double(), DeltaWeights(*(each.double() for each in weights)), [70, 70], GROUPED)
    assert y.dtype == dtype
    assert_near(torch.cat([part[index] for index in (0, 1) for part in parts]), expected, TOLERANCE[dtype])


@pytest.mark.parametrize("frozen", [(), (2,)])
def test_the_norm_before_the_gate(device, dtype, frozen):
    compare(
        lambda y, wide, weight: gated_norm(y, wide[:, 1:-2], weight, 3, 0.1, gate_last=True),
        lambda y, wide, weight: F.rms_norm(y.view(9, 3, 12), [12], eps=0.1).flatten(1) * weight * F.silu(wide[:, 1:-2]),
        [(9, 36), (9, 39), (36,)],
        device,
        dtype,
        frozen,
    )
