"""Counts S1's FLOPs and bytes without a GPU, and what they would take on an H100: python sparse_count.py

The real layer runs on tensors without values, as in launches.py. A launch takes as long as its FLOPs or its bytes
need, whichever is more. Gathered keys cost nothing while all of them fit the cache, and else are fetched each time.
The rates below are assumptions, so the times only show where to look.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from launches import ON_AN_H100, Launches, bytes_of, counting
from sparse_attention import DENSE, FROZEN, LAYERS, OURS, prepare

PEAK_FLOPS, BYTES_A_SECOND, LAUNCH_SECONDS, CACHE_BYTES = 989e12, 0.85 * 3350e9, 3e-6, 50e6
LIBRARY_SHARE = 0.6  # of the peak, for cuBLAS and cuDNN
TRITON_SHARES = (0.6, 0.4)


def whole(size, tile):
    return -(-size // tile) * tile


# A kernel's products for one head and one pair of a query and a key, as a length. Masked columns cost as much as any.
LENGTHS = {
    "sparse_attention.forward_kernel": lambda at: 3 * at["FRONT"] + 2 * at["BACK"],  # both warp groups score
    "sparse_attention.score_gradient_kernel": lambda at: 4 * whole(at["SIZE"], at["COLUMNS"]),
    "selected_keys.mix_kernel": lambda at: whole(at["SIZE"], at["KEYS"]),
    "indexer.head_sum_kernel": lambda at: whole(at["SIZE"], at["COLUMNS"]),
    "indexer.match_gradient_kernel": lambda at: 2 * whole(at["SIZE"], at["COLUMNS"]),
}


class DenseAttention(torch.autograd.Function):
    """Stands for cuDNN's, which takes narrower values as they are."""

    @staticmethod
    def forward(ctx, q, k, v, work):
        ctx.work, ctx.qkv, out = work, (q, k, v), torch.empty_like(v)
        work.note("attention", (ctx.qkv, out))
        return out

    @staticmethod
    def backward(ctx, dout):
        gradients = [torch.empty_like(each) for each in ctx.qkv]
        ctx.work.note("attention_backward", (ctx.qkv, dout, gradients))
        return *gradients, None


def operator_flops(name, given):
    if name in ("mm", "bmm"):
        return 2 * given[0].numel() * given[1].shape[-1]
    if not name.startswith("attention"):
        return 0
    (tokens, heads, size), value_size = given[0].shape, given[2].shape[2]
    return tokens * (tokens + 1) * heads * (3 * size + 2 * value_size if "backward" in name else size + value_size)


def passes(name, touched):
    """Over a launch's tensors. Sorting and topk go through their numbers once for each byte, and a few times more."""
    return touched[0][0].itemsize + {"sort": 3, "topk": 2}[name] if name in ("sort", "topk") else 1


def kernel_work(name, at):
    """The FLOPs, and the bytes that move more than once. Every query counts as if its selection were full."""
    if name == "indexer.rank_kernel":
        return 2 * at["q_at"].numel() * (at["width"] - at["queries"] / 2), 0
    if name == "selected_keys.add_shares_kernel":  # the sums are both read and written
        return 2 * at["KEYS"] * at["shares_at"].numel(), at["sums_at"].nbytes
    if name not in LENGTHS:
        return 0, 0
    pairs, keys = at["selected_at"].numel(), at.get("keys_at")
    again = pairs * keys[0].nbytes if keys is not None and keys.nbytes > CACHE_BYTES else 0
    return 2 * pairs * whole(at["HEADS"], at["HEAD_BLOCK"]) * LENGTHS[name](at), again


class Work(Launches):
    def __init__(self):
        super().__init__()
        self.rows = defaultdict(lambda: np.zeros(3 + len(TRITON_SHARES)))  # launches, FLOPs, bytes and the seconds

    def note(self, name, touched):
        is_kernel = isinstance(touched, dict)
        flops, again = kernel_work(name, touched) if is_kernel else (operator_flops(name, touched[0]), 0)
        moved = bytes_of(touched) * passes(name, touched) + again
        shares = np.array([share if is_kernel else LIBRARY_SHARE for share in TRITON_SHARES])
        seconds = np.maximum(flops / PEAK_FLOPS / shares, moved / BYTES_A_SECOND) + LAUNCH_SECONDS
        self.rows[name] += 1, flops, moved, *seconds


def count(contender, tokens):
    step, work = prepare(contender, replace(LAYERS["S1"], device="meta"), tokens)[0], Work()
    dense = mock.patch(
        "anygauge.models.layers.mla.context_attention", lambda *qkv: DenseAttention.apply(*qkv[:3], work)
    )
    with counting(work, ON_AN_H100), dense:
        step()
    return work.rows


def cells(row):
    launches, flops, moved, *seconds = row
    return f"{launches:,.0f} | {flops / 1e12:,.1f} | {moved / 1e9:,.0f} | " + " or ".join(
        f"{1e3 * x:,.0f}" for x in seconds
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=LAYERS["S1"].lengths)
    parser.add_argument("--names", action="store_true", help="also list the launches that take over 1%% of the time")
    options = parser.parse_args()
    shares = " or ".join(f"{share:.0%}" for share in TRITON_SHARES)
    print(f"Triton's products at {shares} of the peak, the libraries' at {LIBRARY_SHARE:.0%}.")
    for tokens in options.tokens:
        print(f"\n| {tokens:,} tokens | Launches | TFLOP | GB | ms | Against dense |\n|---|---|---|---|---|---|")
        counts = {contender: count(contender, tokens) for contender in (DENSE, OURS, FROZEN)}
        for contender, rows in counts.items():
            total = sum(rows.values())
            ratios = (sum(counts[DENSE].values()) / total.clip(min=1e-9))[3:]
            print(f"| {contender} | {cells(total)} | {' or '.join(f'{ratio:.2f}x' for ratio in ratios)} |")
            for name, row in sorted(rows.items(), key=lambda item: -item[1][3]):
                if options.names and row[3] > total[3] / 100:
                    print(f"| - {name} | {cells(row)} | |")


if __name__ == "__main__":
    main()
