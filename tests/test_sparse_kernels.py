"""The Triton kernels of sparse attention, the indexer and expert dispatch, against naive fp64 formulae."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import support
import test_kernels
import torch
from support import assert_near, thorough
from test_kernels import compare, interpreted
from test_sparse_attention import divergence, index_scores

from anygauge.kernels.attention import indexer, key_blocks
from anygauge.kernels.attention.indexer import Teacher, indexer_loss, select_keys
from anygauge.kernels.attention.sparse import sparse_attention
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.operands import Index
from anygauge.kernels.permutation import Permutation

device = test_kernels.device
on_triton = pytest.mark.parametrize(
    "device",
    [pytest.param("interpreter", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)

SPARSE = {Fast.INDEXER, Fast.SPARSE_ATTENTION, Fast.INDEXER_LOSS}

# Some queries of two examples, as a ring's rank has them. They see from 1 key to over two tiles of 32.
FEW = np.array([[0, 0, 5, 5, 5], [0, 4, 5, 37, 79]])


def reach_of(bounds, device):
    return key_blocks.Reach(bounds, torch.tensor(bounds, device=device))


def random_selection(bounds, count, device):
    """Also as a mask, [queries, keys]."""
    rng, selected = np.random.default_rng(0), torch.full((bounds.shape[1], count), -1)
    for row, first, last in zip(selected, *bounds, strict=True):
        keys = torch.tensor(first + rng.permutation(last + 1 - first)[:count])
        row[: len(keys)] = keys
    mask = torch.zeros(len(selected), bounds.max() + 2, dtype=torch.bool).scatter_(1, selected + 1, True)
    return selected.int().to(device), mask[:, 1:]


def naive_weights(q, keys, mask):
    return (q.double() @ keys.double().T / q.shape[2] ** 0.5).masked_fill(~mask[:, None], -torch.inf).softmax(2)


def check_attention(bounds, count, heads, size, value_size, device, dtype):
    (selected, mask), reach = random_selection(bounds, count, device), reach_of(bounds, device)

    def ours(q, keys):
        out, log_sums = sparse_attention(q, keys, value_size, size**-0.5, reach, selected)
        assert log_sums is not None, "it took the plain path"
        return out

    shapes = [(len(mask), heads, size), (mask.shape[1], size)]
    compare(ours, lambda q, keys: naive_weights(q, keys, mask) @ keys[:, :value_size], shapes, device, dtype)


def check_loss(bounds, count, teacher_shape, shape, device, dtype):
    (selected, mask), reach = random_selection(bounds, count, device), reach_of(bounds, device)
    (queries, tokens), (heads, size), scale = mask.shape, shape, teacher_shape[1] ** -0.5
    torch.manual_seed(1)
    q, keys = torch.randn(queries, *teacher_shape).to(dtype), torch.randn(tokens, teacher_shape[1]).to(dtype)
    counted, other_ranks = (torch.arange(queries) != 3).float(), torch.rand(selected.shape) * (selected.cpu() >= 0)
    attention = naive_weights(q, keys, mask).sum(1).scatter_add(1, selected.cpu().long().relu(), other_ranks.double())
    q, keys, blocks_done = q.to(device), keys.to(device), []

    def sum_over_ranks(own):
        blocks_done.append(len(own))
        return own + other_ranks[sum(blocks_done[:-1]) : sum(blocks_done)].to(device)

    teacher = Teacher(q, keys, scale, sum_over_ranks, sparse_attention(q, keys, 16, scale, reach, selected)[1])

    def ours(q, keys, weights):
        index = Index(q, keys, weights.float() / (heads * size) ** 0.5)
        return indexer_loss(index, teacher, reach, selected, counted.to(device))

    def naive(*index):
        return (divergence(attention[None], index_scores(*index) / (heads * size) ** 0.5, mask) * counted).sum()

    compare(ours, naive, [(queries, heads, size), (tokens, size), (queries, heads)], device, dtype)


def check_selection(bounds, count, heads, size, device, dtype):
    """Small whole numbers make every score exact, and ties common."""
    torch.manual_seed(0)
    shapes = ((bounds.shape[1], heads, size), (bounds.max() + 1, size), (bounds.shape[1], heads))
    q, keys, weights = (torch.randint(-1, 2, shape).float() for shape in shapes)
    index = Index(q.to(device, dtype), keys.to(device, dtype), weights.to(device))
    selected = select_keys(index, reach_of(bounds, device), count).tolist()
    for row, scores, first, last in zip(selected, index_scores(q, keys, weights).tolist(), *bounds, strict=True):
        ranked = sorted(range(first, last + 1), key=lambda key: (scores[key], key), reverse=True)
        best = ranked[:count]
        assert sorted(row[: len(best)]) == sorted(best) and row[len(best) :] == [-1] * (count - len(best))


@pytest.fixture
def no_plain_path(monkeypatch):
    monkeypatch.setattr(indexer, "blocks", None)


@on_triton
@pytest.mark.usefixtures("no_plain_path")
class TestAtSmallSizes:
    def test_attention_over_several_tiles_of_every_kind(self, device):
        check_attention(FEW, 35, 17, 40, 24, device, torch.float32)

    @pytest.mark.thorough
    def test_attention_in_fp16_over_two_blocks_of_queries(self, device, monkeypatch):
        monkeypatch.setattr(key_blocks, "block_values", lambda _: 1)
        check_attention(np.array([[0] * 17, range(17)]), 5, 2, 24, 16, device, torch.float16)

    def test_attention_where_all_queries_select_the_same_keys(self, device):
        """Their shares take several steps to sum. Of the other keys' tiles, some have no share."""
        check_attention(np.array([[40] * 9, [47] * 9]), 8, 2, 24, 16, device, torch.float32)

    @pytest.mark.thorough
    def test_the_published_shape_in_a_16_bit_type_s_tiles(self, device):
        bounds = np.array([[0, 0, 3], [0, 139, 199]])
        check_attention(bounds, 150, 128, 576, 512, device, torch.float16)
        check_loss(bounds, 150, (128, 576), (64, 128), device, torch.float16)

    def test_the_loss_over_several_tiles_of_every_kind(self, device):
        check_loss(FEW, 35, (17, 40), (18, 36), device, torch.float32)

    @pytest.mark.thorough
    def test_the_loss_in_fp16_over_two_blocks_of_queries(self, device, monkeypatch):
        monkeypatch.setattr(key_blocks, "block_values", lambda _: 1)
        check_loss(np.array([[0] * 17, range(17)]), 5, (2, 24), (3, 8), device, torch.float16)

    def test_selection_over_several_examples_and_blocks(self, device, monkeypatch):
        monkeypatch.setattr(key_blocks, "block_values", lambda _: 1)
        monkeypatch.setattr("anygauge.kernels.triton.indexer._QUERIES_PER_PROGRAM", 8)
        monkeypatch.setattr("anygauge.kernels.triton.indexer._SWEEP", 16)
        last = np.array([*range(9), *range(60, 150, 9)])
        check_selection(np.stack((np.where(last < 69, 0, 69), last)), 20, 3, 6, device, torch.float32)


@on_triton
@pytest.mark.thorough
def test_a_model_gets_the_gradients_of_the_plain_path(model_folder, device, monkeypatch, switch_on):
    def gradients(device):
        model = support.load_ours(model_folder("deepseek-v32"), device=device, train={"indexer": "sparse"})
        support.accumulate_gradients(model, [support.pack(support.random_examples([3, 15])).to(device)])
        return support.our_gradients(model)

    monkeypatch.setattr(key_blocks, "STRETCH", 16)
    fast = gradients(device)
    switch_on([])
    assert_near(fast, gradients(torch.device("cpu")))


@interpreted[0]
@interpreted[1]
@pytest.mark.parametrize("stage", ["sparse", "frozen"])
def test_the_plan_counts_a_block_s_shares(monkeypatch, switch_on, stage):
    """No kernel runs, as only the tensors' sizes matter. A block of 256 queries has most of the step's bytes."""
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
    monkeypatch.setattr(key_blocks, "block_values", lambda _: 2**22)
    switch_on(test_kernels.TRITON)
    sizes = {"index_topk": 512, "kv_lora_rank": 96, "num_hidden_layers": 1}
    packs = [support.pack([(ids, np.ones(len(ids), bool)) for ids, _ in support.random_examples([600])])]
    with support.PeakBytes() as counted:
        model = support.load_ours("tiny_deepseek_v32", init="random", overrides=sizes, train={"indexer": stage})
        support.stepper(model, packs)()
    assert 0.95 <= support.predicted_peak(model, packs, triton=True) / counted.peak <= 1.1


@pytest.mark.gpu
def test_the_keys_gradient_repeats_bit_for_bit(switch_on):
    taken, bounds = switch_on([Fast.SPARSE_ATTENTION], "cuda"), np.array([[0] * 1000, range(3000, 4000)])
    q, keys = (torch.randn(shape, device="cuda").bfloat16() for shape in ((1000, 128, 576), (4000, 576)))
    selected, reach = random_selection(bounds, 2048, "cuda")[0], reach_of(bounds, "cuda")
    out, _ = sparse_attention(q, keys.requires_grad_(), 512, 0.04, reach, selected)
    first, *others = (torch.autograd.grad(out, keys, out, retain_graph=True)[0] for _ in range(3))
    assert taken and first.any() and all(torch.equal(first, each) for each in others)


@pytest.mark.gpu
@pytest.mark.usefixtures("no_plain_path")
@pytest.mark.parametrize("heads", [128, 16, 8])
def test_the_published_shape_at_128k_tokens(heads, switch_on):
    taken = switch_on(SPARSE, "cuda")
    last = np.array([0, 1, 127, 128, 2047, 2048, 2999, 3000, 3001, 70_000, 131_071])
    bounds, where = np.stack((np.where(last < 3000, 0, 3000), last)), (torch.device("cuda"), torch.bfloat16)
    check_selection(bounds, 2048, 64, 128, *where)
    check_attention(bounds, 2048, heads, 576, 512, *where)
    check_loss(bounds, 2048, (heads, 576), (64, 128), *where)
    assert taken == SPARSE


@pytest.mark.gpu
def test_queries_past_32_bit_offsets_equal_the_first_ones(switch_on):
    taken = switch_on([Fast.SPARSE_ATTENTION], "cuda")
    queries = 2**31 // (128 * 512) + 16
    q, keys = (torch.randn(shape, device="cuda").bfloat16() for shape in ((1, 128, 576), (80, 576)))
    q, bounds = q.repeat(queries, 1, 1).requires_grad_(), FEW[:, -1:].repeat(queries, 1)
    selected = random_selection(bounds[:, :1], 64, "cuda")[0].repeat(queries, 1)
    out, _ = sparse_attention(q, keys, 512, 0.04, reach_of(bounds, "cuda"), selected)
    out.backward(out.detach())
    assert taken and out[0].any() and torch.equal(out[0], out[-1]) and torch.equal(q.grad[0], q.grad[-1])


def check_dispatch(tokens, copies, width, device, dtype):
    chosen = torch.randint(7, (tokens, copies), generator=torch.Generator().manual_seed(0))
    by_expert, sources = Permutation.sorting(chosen.to(device)), chosen.flatten().argsort(stable=True) // copies
    compare(
        lambda x, factors: by_expert.collect(by_expert.spread(x[:, 1:]) * factors),
        lambda x, factors: torch.zeros_like(x[:, 1:]).index_add(0, sources, x[sources, 1:] * factors),
        [(tokens, width + 1), (tokens * copies, width)],
        device,
        dtype,
    )


@pytest.mark.parametrize("dtype", [torch.float32, thorough(torch.bfloat16)], ids=str)
def test_rows_go_to_their_experts_and_are_summed_back(device, dtype):
    check_dispatch(4, 3, 1030, device, dtype)


@pytest.mark.gpu
def test_dispatch_at_deepseeks_width(switch_on):
    taken = switch_on([Fast.PERMUTATION], "cuda")
    check_dispatch(1000, 8, 7168, torch.device("cuda"), torch.bfloat16)
    assert taken


def test_the_benchmark_runs_at_toy_size(capsys):
    benchmark = runpy.run_path(str(support.ROOT / "benchmarks/sparse_attention.py"))
    assert benchmark["compare"]("toy-sparse", repeats=1)
    assert re.search(r"toy-sparse, 256 tokens: [\d.]+x dense", capsys.readouterr().out)


@pytest.mark.thorough
@test_kernels.needs_triton
def test_the_count_finds_the_flops_of_dense_attention_and_every_sparse_product():
    command = [sys.executable, support.ROOT / "benchmarks/sparse_count.py", "--tokens", "32768", "--names"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    flops = {name: float(value) for name, value in re.findall(r"\| - (\S+) \| [\d,]+ \| ([\d.]+) ", table)}
    assert flops["attention"] == round(32768**2 * 128 * (192 + 128) / 1e12, 1)
    assert all(value > 0 for name, value in flops.items() if re.search("forward|gradient|mix|shares|rank|sum_", name))
