"""Dense attention's paths against a naive fp64 formula, forward and backward."""

import itertools
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import support
import torch
from attention_stand_ins import flash_stand_in, install_efficient, install_flash  # noqa: F401
from support import assert_near
from test_kernels import compare, dtype  # noqa: F401
from torch.nn import attention as registry
from torch.nn.attention import SDPBackend, sdpa_kernel

from anygauge.kernels import dispatch
from anygauge.kernels.attention import cpu, dense, efficient, flash, partial_attention
from anygauge.kernels.attention.options import AttentionOptions
from anygauge.kernels.dispatch import Fast
from anygauge.losses.supervised import Supervised
from anygauge.models.layers.attention_costs import DenseAttention
from anygauge.models.layers.costs import Kernels, Setting
from anygauge.parallel import ring
from anygauge.parallel.layout import Layout
from anygauge.parallel.mesh import Group
from anygauge.training import graphs
from anygauge.training.engine import Engine

CPU = torch.device("cpu")


def naive_attention(q, k, v, lengths, behind, scale=None, softcap=None, sinks=None):
    example = torch.repeat_interleave(torch.tensor(lengths))
    age = torch.arange(len(q))[:, None] - torch.arange(len(q))
    visible = (example[:, None] == example) & (age >= 0) & (age <= behind)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~visible, -torch.inf)
    if sinks is None:
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
    return torch.einsum("hqk,khd->qhd", scores.exp() / (scores.exp().sum(-1, True) + sinks.exp()[:, None, None]), v)


@pytest.mark.parametrize(("softcap", "has_sinks", "window"), [(1.5, False, None), (None, True, 5), (0.7, True, None)])
def test_soft_caps_and_sinks_equal_their_formulas(softcap, has_sinks, window):
    lengths = (530, 0, 1, 19)

    def ours(q, k, v, sinks=None):
        options = AttentionOptions(window, None, softcap, sinks)
        return dense.packed_attention(q, k, v, offsets_of(lengths), lengths, options)

    def naive(q, k, v, sinks=None):
        return naive_attention(q, k, v, lengths, (window or 550) - 1, None, softcap, sinks)

    compare(ours, naive, [(550, 4, 8), (550, 2, 8), (550, 2, 8), *[(4,)] * has_sinks], CPU, torch.float32)


def offsets_of(lengths, device=CPU):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


@dataclass
class Path:
    """One kernel, switched on alone."""

    fast: Fast | None
    device: torch.device
    taken: set[Fast]

    def check(self, lengths, dtype, window=None, heads=(4, 2), sizes=(16, 16), told=None, scale=None):
        """`told` are the lengths that the host is given, if they are not the true ones."""
        tokens, offsets = sum(lengths), offsets_of(lengths, self.device)
        compare(
            lambda q, k, v: dense.packed_attention(q, k, v, offsets, told or lengths, AttentionOptions(window, scale)),
            lambda q, k, v: naive_attention(q, k, v, lengths, (window or tokens) - 1, scale),
            [(tokens, heads[0], sizes[0]), (tokens, heads[1], sizes[0]), (tokens, heads[1], sizes[1])],
            self.device,
            dtype,
            frozen=(0, 1) if window == 1 else (),  # one visible key leaves them no gradient
        )

    def ran(self, *expected):
        """Whether it was taken if, and only if, it is one of these."""
        return self.taken & {self.fast} == {self.fast} & set(expected)


def card_has(fast, card, dtype):
    ampere, rocm = torch.cuda.get_device_capability(card) >= (8, 0), bool(torch.version.hip)
    if dtype == torch.bfloat16 and not ampere:
        return False
    if fast in (None, Fast.EFFICIENT):
        return fast is None or not rocm
    has_flash = ampere and dtype != torch.float32 and torch.backends.cuda.is_flash_attention_available()
    return has_flash and {Fast.CUDNN: not rocm, Fast.LATER_FLASH: flash.later_version(card)}.get(fast, True)


def paths(*fast):
    """The plain path and these: on stand-ins where there are any, and on a card."""
    places = {None: ["cpu"], Fast.FLASH: ["cpu", "rocm"], Fast.RING_FLASH: ["cpu", "rocm"], Fast.EFFICIENT: ["cpu"]}
    cases = [
        pytest.param((each, place), id=f"{each or 'plain'}-{place}", marks=[pytest.mark.gpu] * (place == "cuda"))
        for each in (None, *fast)
        for place in (*places.get(each, ()), "cuda")
    ]
    return pytest.mark.parametrize("path", cases, indirect=True)


packed_paths = paths(Fast.FLASH, Fast.LATER_FLASH, Fast.EFFICIENT)
ONE_CALL = (Fast.FLASH, Fast.LATER_FLASH, Fast.EFFICIENT)


@pytest.fixture
def path(request, monkeypatch, switch_on, dtype):
    fast, place = request.param
    device = torch.device("cuda", 0) if place == "cuda" else CPU
    if place != "cuda":
        install_flash(monkeypatch.setattr, fp32=True, rocm=place == "rocm")
        install_efficient(monkeypatch.setattr)
        monkeypatch.setattr(torch.version, "hip", "7.1" if place == "rocm" else None)
    elif not card_has(fast, device, dtype):
        pytest.skip("this card lacks the path in this type")
    with ExitStack() as stack:
        if fast == Fast.LATER_FLASH:
            stack.enter_context(flash.using_later_version(device))
        on = {None: [], Fast.LATER_FLASH: [Fast.FLASH, fast]}.get(fast, [fast])
        yield Path(fast, device, switch_on(on, device))


@packed_paths
@pytest.mark.parametrize("window", [None, 1, 6, 30])
def test_packed_attention(path, dtype, window, monkeypatch):
    monkeypatch.setattr(dense, "_QUERY_BLOCK", 8)
    monkeypatch.setattr(cpu, "queries_per_call", lambda window: 8)
    path.check((5, 1, 0, 21, 6, 0), dtype, window)
    assert path.ran(*ONE_CALL)


@packed_paths
@pytest.mark.parametrize(
    ("lengths", "window", "sizes"), [((5, 21), 6, (16, 16)), ((5, 21), None, (16, 24)), ((8, 8), None, (16, 16))]
)
def test_a_scale_of_the_layers_own(path, dtype, lengths, window, sizes, monkeypatch):
    monkeypatch.setattr(dense, "_BATCHED_MULTIPLE", 8)
    path.check(lengths, dtype, window, sizes=sizes, scale=0.15)


@packed_paths
def test_a_window_across_the_kernels_tiles(path, dtype):
    path.check((300, 33, 129), dtype, window=70, heads=(2, 1), sizes=(64, 64))
    assert path.ran(*ONE_CALL)


@packed_paths
@pytest.mark.parametrize("sizes", [(24, 16), (16, 24), (12, 12), (20, 6), (264, 264)])
def test_head_sizes(path, dtype, sizes):
    path.check((5, 21, 6), dtype, sizes=sizes)
    assert path.ran(*ONE_CALL) if max(sizes) == 24 else path.ran(Fast.EFFICIENT)


@packed_paths
@pytest.mark.parametrize("window", [None, 6])
def test_one_call_finds_the_examples_in_the_offsets_alone(path, dtype, window):
    """As in a CUDA graph, where the host knows only their sum."""
    assert dense.in_one_call(path.device, 16) == (path.fast is not None) and not path.taken
    if path.fast:
        path.check((5, 21, 14, 0), dtype, window, told=(40, 0, 0, 0))


@paths(Fast.CUDNN, *ONE_CALL)
@pytest.mark.parametrize("sizes", [(64, 64), (96, 64)])
def test_attention_over_examples_of_one_round_length(path, dtype, sizes, monkeypatch):
    monkeypatch.setattr(dense, "_BATCHED_MULTIPLE", 128)
    path.check((128, 128), dtype, sizes=sizes)
    assert path.ran(Fast.CUDNN, *ONE_CALL)


@paths(Fast.CUDNN, *ONE_CALL)
@pytest.mark.parametrize("lengths", [(128, 128), (100, 156)])
def test_dropout(path, dtype, lengths, monkeypatch):
    """With equal scores and values of one, a result is the share of the keys that stayed, times two."""
    monkeypatch.setattr(dense, "_BATCHED_MULTIPLE", 128)
    if path.device == CPU:  # whose flash back end has no dropout
        monkeypatch.setattr(dense, "sdpa_kernel", lambda _: sdpa_kernel(SDPBackend.MATH))
    torch.manual_seed(0)
    ones = torch.ones(256, 4, 64, dtype=dtype, device=path.device)
    out = dense.packed_attention(
        0 * ones, ones, ones, offsets_of(lengths, path.device), lengths, AttentionOptions(), 0.5
    ).float()
    assert abs(out.mean() - 1) < 0.05 and set(out[[0, lengths[0]]].unique().tolist()) <= {0, 2}
    assert path.ran(Fast.FLASH) if lengths == (128, 128) else path.ran()


@paths(Fast.EFFICIENT)
@pytest.mark.parametrize("heads", [(6, 6), (6, 2), (6, 1)])
def test_a_backward_pass_that_takes_some_heads_at_a_time(path, dtype, heads, monkeypatch):
    monkeypatch.setattr(efficient, "_heads_per_call", lambda *_: 4)
    path.check((5, 21, 6), dtype, window=6, heads=heads, sizes=(20, 16))
    assert path.ran(Fast.EFFICIENT)


def test_one_long_example_among_many_short_ones_takes_no_more_than_the_workspace(switch_on, monkeypatch):
    lengths, meta, sizes = (2048, *[20] * 250), torch.device("meta"), []

    def measured(dout, q, k, v, *given, **options):
        sizes.append(4 * len(lengths) * max(lengths) * q.shape[2] * q.shape[3])
        return q, k, v, None

    monkeypatch.setattr(torch.ops.aten, "_efficient_attention_backward", measured)
    switch_on([Fast.EFFICIENT], meta)
    x = torch.empty(sum(lengths), 32, 64, device=meta, requires_grad=True)
    dense.packed_attention(x, x, x, offsets_of(lengths, meta), lengths, AttentionOptions()).sum().backward()
    assert max(sizes) <= efficient.WORKSPACE_BYTES < sum(sizes) / 10


@pytest.mark.parametrize(("kv_heads", "value_size"), [(8, 64), (2, 64), (8, 32)])
@pytest.mark.parametrize("lengths", [(512,), (256, 128, 128)])
def test_the_memory_model_knows_what_efficient_attention_keeps(switch_on, monkeypatch, kv_heads, value_size, lengths):
    install_efficient(monkeypatch.setattr)
    switch_on([Fast.EFFICIENT])
    kernels, shapes = (
        Kernels("cuda", 4, False, False, efficient=True),
        [(8, 64), (kv_heads, 64), (kv_heads, value_size)],
    )
    setting = Setting(512, Layout(stage_layers=(1,)), kernels, False, 512, max(lengths), "frozen", {"output": 0}, False)
    offsets = offsets_of(lengths)
    with support.PeakBytes() as counted:
        q, k, v = (torch.randn(512, *shape).requires_grad_() for shape in shapes)
        out = dense.packed_attention(q, k, v, offsets, lengths, AttentionOptions()).flatten(1)
    assert out.requires_grad
    kept = DenseAttention(setting, 8, kv_heads, 64, value_size).footprint().kept
    assert kept * 512 == pytest.approx(sum(counted.live.values()), rel=0.01)


@pytest.mark.parametrize("fast", [Fast.FLASH, Fast.EFFICIENT])
@pytest.mark.parametrize("family", ["mistral", "deepseek-v3"])
def test_a_model_gets_the_gradients_of_the_plain_path(model_folder, monkeypatch, family, fast):
    def gradients(*on):
        model = support.load_ours(model_folder(family))
        with dispatch.only(on, CPU) as taken:
            support.accumulate_gradients(model, [support.pack(support.random_examples([3, 25, 9]))])
        assert taken == set(on)
        return support.our_gradients(model)

    install_flash(monkeypatch.setattr, fp32=True)
    install_efficient(monkeypatch.setattr)
    assert_near(gradients(fast), gradients())


def test_only_small_steps_are_padded_for_graphs_without_flash(model_folder):
    def most_tokens(*on):
        with dispatch.only([*on, Fast.CUDA_GRAPHS], CPU):
            return graphs.most_tokens(Engine({0: support.load_ours(model_folder())}, Supervised()))

    assert most_tokens(Fast.EFFICIENT) == 2048 < most_tokens(Fast.FLASH)
    for path in (Fast.CUDNN, Fast.EFFICIENT, Fast.FLASH):
        with dispatch.only([path], CPU):
            attention = support.load_ours(model_folder()).config.sublayer_configs[0]
            assert attention.needs_host(CPU) == (path == Fast.CUDNN)


@pytest.fixture
def later_flash(flash_stand_in, monkeypatch):
    """Installs a FlashAttention 3 that is the stand-in again. Returns the list that counts its calls."""
    built_in, calls = torch.ops.aten._flash_attention_forward, []

    class Installed:
        def __init__(self):
            torch.ops.aten._flash_attention_forward = lambda *given, **named: (
                calls.append(1) or built_in(*given, **named)
            )

        def remove(self):
            torch.ops.aten._flash_attention_forward = built_in

    monkeypatch.setitem(registry._registry._FLASH_ATTENTION_IMPLS, "FA3", Installed)
    monkeypatch.setattr(flash, "later_version", lambda _: "FA3")
    return calls


@pytest.fixture
def cudnn_stand_in(monkeypatch):
    """It takes head sizes up to 32. Returns the list of the back ends that each batched call was held to."""
    held_to = []

    def accepts(call):
        assert call.enable_gqa == (call.query.shape[1] != call.key.shape[1])
        return torch.backends.cuda.cudnn_sdp_enabled() and call.query.shape[-1] <= 32

    def attend(q, *given, **options):
        if len(q) > 1:
            held_to.append(registry._cur_sdpa_kernel_backends())
        with sdpa_kernel(SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(q, *given, **options)

    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", accepts)
    monkeypatch.setattr(dense, "scaled_dot_product_attention", attend)
    monkeypatch.setattr(dense, "_BATCHED_MULTIPLE", 8)
    return held_to


ALL = {Fast.CUDNN, Fast.FLASH, Fast.EFFICIENT}


@pytest.mark.parametrize(
    ("on", "case", "expected"),
    [
        (ALL, {}, {Fast.CUDNN}),
        (ALL, {"sizes": (24, 16)}, {Fast.CUDNN}),
        (ALL, {"lengths": (8, 16)}, {Fast.FLASH}),
        (ALL, {"window": 4}, {Fast.FLASH}),
        (ALL, {"sizes": (40, 40)}, {Fast.FLASH}),
        (ALL, {"sizes": (44, 44)}, {Fast.EFFICIENT}),
        (ALL - {Fast.CUDNN}, {}, {Fast.FLASH}),
        ({Fast.CUDNN}, {}, {Fast.CUDNN}),
        ({Fast.CUDNN}, {"sizes": (40, 40)}, set()),
        ({Fast.CUDNN, Fast.EFFICIENT}, {"lengths": (8, 16)}, {Fast.EFFICIENT}),
        ({Fast.RING_FLASH, Fast.LATER_FLASH}, {}, set()),
    ],
)
def test_the_best_kernel_that_is_on_serves(cudnn_stand_in, switch_on, monkeypatch, on, case, expected):
    install_flash(monkeypatch.setattr)
    install_efficient(monkeypatch.setattr)
    taken = switch_on(on)
    with sdpa_kernel(SDPBackend.MATH):  # whatever the process prefers elsewhere
        Path(None, CPU, taken).check(**{"lengths": (8, 8), "dtype": torch.float16} | case)
    assert taken == expected and cudnn_stand_in == [[SDPBackend.CUDNN_ATTENTION]] * (Fast.CUDNN in expected)


def test_dropout_never_goes_to_cudnn(cudnn_stand_in, switch_on):
    x, taken = torch.randn(16, 2, 8), switch_on(ALL)
    dense.packed_attention(x, x, x, offsets_of((8, 8)), (8, 8), AttentionOptions(), 0.1)
    assert taken == {Fast.FLASH} and cudnn_stand_in == [[SDPBackend.FLASH_ATTENTION]]


def test_a_later_flash_attention_serves_only_while_it_is_in_use(later_flash):
    def taken():
        with dispatch.only({Fast.FLASH, Fast.LATER_FLASH}, CPU) as paths:
            Path(None, CPU, paths).check((8, 8), torch.float16)
        return paths

    with pytest.raises(KeyError), flash.using_later_version(CPU):
        assert taken() == {Fast.FLASH, Fast.LATER_FLASH}
        with flash.using_later_version(CPU):
            pass
        assert flash.is_replaced()
        raise KeyError
    assert taken() == {Fast.FLASH} and len(later_flash) == 1 and not flash.is_replaced()


@pytest.mark.parametrize(
    ("major", "hip", "package", "expected"),
    [
        (9, None, "flash_attn_interface", "FA3"),
        (10, None, "flash_attn", "FA4"),
        (9, None, "flash_attn", None),
        (8, None, "flash_attn_interface", None),
        (9, "7.1", "flash_attn_interface", None),
    ],
)
def test_the_later_version_is_the_cards_own(monkeypatch, major, hip, package, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(flash.importlib.util, "find_spec", lambda name: name == package)
    assert flash.later_version(torch.device("cuda")) == expected and flash.later_version(CPU) is None


def test_the_stand_ins_refuse_what_the_operators_do(monkeypatch):
    install_flash(monkeypatch.setattr)
    install_efficient(monkeypatch.setattr)
    x, offsets = torch.randn(8, 2, 16).half(), offsets_of((3, 5))

    def flash_call(q=x, offsets=offsets, longest=5, surplus=(), **options):
        arguments = offsets, offsets, longest, longest, 0.0, True, False, *surplus
        return torch.ops.aten._flash_attention_forward(q, q, q, *arguments, **options)[0]

    def efficient_call(q=x, offsets=offsets, longest=5, surplus=(), k=None, **options):
        k, arguments = q if k is None else k, (offsets, offsets, longest, longest, 0.0, 1, True, *surplus)
        return torch.ops.aten._efficient_attention_forward(q[None], k[None], k[None], None, *arguments, **options)[0][0]

    for call in (flash_call, efficient_call):
        assert_near(call(), naive_attention(*[x.double()] * 3, (3, 5), 8), 4e-3)
        for wrong in ({"window": 3}, {"surplus": [1.0]}, {"longest": 5.0}, {"scale": "1"}, {"offsets": [0, 3, 8]}):
            with pytest.raises(TypeError):
                call(**wrong)
        for wrong in ({"longest": 4}, {"offsets": offsets.long()}, *({"q": q} for q in (x[..., ::2], x[..., 4:12]))):
            with pytest.raises(AssertionError):
                call(**wrong)
    with pytest.raises(AssertionError):
        flash_call(x.float())
    with pytest.raises(AssertionError):
        efficient_call(k=x[:, :1])


@paths(Fast.RING_FLASH, Fast.FLASH, Fast.EFFICIENT)
@pytest.mark.parametrize(
    ("window", "scale", "softcap", "has_sinks"),
    [(None, None, None, False), (None, 0.15, None, True), (7, 0.15, None, False), (7, None, 1.5, True)],
)
def test_a_ring_of_three_gives_the_attention_of_the_whole(path, dtype, window, scale, softcap, has_sinks, monkeypatch):
    """One rank at a time, with the transfers played by hand, so that a single GPU can run it."""
    monkeypatch.setattr(partial_attention, "QUERY_BLOCK", 4)
    lengths, device = (12, 6, 30), path.device
    chunk = torch.cat([torch.arange(length) * 6 // length for length in lengths])
    rows = [(torch.minimum(chunk, 5 - chunk) == rank).nonzero()[:, 0].to(device) for rank in range(3)]
    offsets = torch.tensor([0, 4, 6, 16], dtype=torch.int32, device=device)

    class WholeRing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *qkv):
            ctx.inputs, ctx.outputs, out = [x.detach().requires_grad_() for x in qkv], [], torch.empty_like(qkv[0])
            for rank in range(3):
                WholeRing.play(rank, ctx.inputs)
                with torch.enable_grad():
                    parts = (x[rows[rank]] for x in ctx.inputs[:3])
                    options = AttentionOptions(window, scale, softcap, *ctx.inputs[3:])
                    ctx.outputs.append(ring.ring_attention(*parts, offsets, (4, 2, 10), options, Group(3, rank)))
                out[rows[rank]] = ctx.outputs[-1]
            return out

        @staticmethod
        def backward(ctx, dout):
            dkv = torch.zeros(2, *ctx.inputs[1].shape, device=device)
            for rank in range(3):
                sent = WholeRing.play(rank, ctx.inputs)
                ctx.outputs[rank].backward(dout[rows[rank]], inputs=[ctx.inputs[0], *ctx.inputs[3:]])
                for turn, gradient in enumerate(sent):
                    dkv[:, rows[(rank - turn) % 3]] += gradient
            return ctx.inputs[0].grad, *dkv.to(dout.dtype), *(sinks.grad for sinks in ctx.inputs[3:])

        @staticmethod
        def play(rank, inputs):
            """Returns the list that will hold the key gradients which this rank sends."""
            visitors, sent = (torch.stack(inputs[1:3]).detach()[:, rows[(rank - turn) % 3]] for turn in (1, 2)), []

            def pass_on(x, group, tag):
                sent.extend([x] * tag)
                return (lambda: torch.zeros_like(x)) if tag else (lambda: next(visitors))

            monkeypatch.setattr(ring, "pass_on", pass_on)
            return sent

    def naive(q, k, v, sinks=None):
        return naive_attention(q, k, v, lengths, (window or 30) - 1, scale, softcap, sinks)

    compare(WholeRing.apply, naive, [(48, 4, 16), (48, 2, 16), (48, 2, 16), *[(4,)] * has_sinks], device, dtype)
    assert path.ran() if window else path.ran(Fast.RING_FLASH)


@paths(Fast.RING_FLASH)
@pytest.mark.parametrize("key_numbers", [(1, 2), (0,)])
def test_a_part_of_the_ring_with_an_empty_example(path, dtype, key_numbers):
    sizes, device = (3, 0, 9, 1), path.device
    queries, keys = (
        partial_attention.Chunks(numbers, sizes, offsets_of(sizes, device) * len(numbers))
        for numbers in ((1, 2), key_numbers)
    )
    q_example, k_example = (torch.repeat_interleave(each.offsets.diff().cpu()) for each in (queries, keys))
    q_place, k_place = (torch.cat([each.places(size, CPU) for size in sizes]) for each in (queries, keys))
    hidden = (q_example[:, None] != k_example) | (q_place[:, None] < k_place)

    class Part(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *qkv):
            out, lse = partial_attention.attend(*qkv, queries, keys, AttentionOptions())
            ctx.save_for_backward(*qkv, out, lse)
            return out

        @staticmethod
        def backward(ctx, dout):
            return partial_attention.attend_backward(dout, *ctx.saved_tensors, queries, keys, AttentionOptions())

    def naive(q, k, v):
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)).masked_fill(hidden, -torch.inf) / 4
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.repeat_interleave(2, 1))

    compare(Part.apply, naive, [(len(q_place), 4, 16), *[(len(k_place), 2, 16)] * 2], device, dtype)
    assert path.ran(Fast.RING_FLASH)
