"""DeepSeek-V3.2's indexer. A key's score is the sum over heads of `weight * relu(query . key)`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anygauge.kernels import dispatch
from anygauge.kernels.attention.key_blocks import QueryBlock, Reach, blocks, kernel_spans
from anygauge.kernels.dispatch import Fast
from anygauge.kernels.operands import Index

_UNSEEN = torch.iinfo(torch.int64).min


class Teacher(NamedTuple):
    """The attention that the indexer learns to imitate."""

    q: Tensor
    keys: Tensor
    scale: float
    sum_over_ranks: Callable[[Tensor], Tensor]  # those that hold its other heads
    log_sums: Tensor | None = None  # from `sparse_attention`


@torch.no_grad()
def select_keys(index: Index, reach: Reach, count: int) -> Tensor:
    """[queries, count], int32: each query's best keys in no set order, and then -1 where it sees fewer."""
    selected = torch.full((len(index.q), min(count, reach.longest)), -1, dtype=torch.int32, device=index.q.device)
    if dispatch.takes(Fast.INDEXER, index.q.device):
        from anygauge.kernels.triton.indexer import choose, ranking_tiling, ranks_of

        tiling = ranking_tiling(index.q.device, index.q.dtype, index.q.shape[1:])
        for rows in kernel_spans(len(index.q), ranking_values(reach.longest, selected.shape[1]), index.q.device):
            own = reach.cut(rows)
            choose(ranks_of(index.cut(rows), own, tiling), own, selected[rows])
        return selected
    for rows, ranks in _ranks(index, reach):
        best = ranks.topk(min(selected.shape[1], ranks.shape[1])).values
        selected[rows, : best.shape[1]] = (best & (2**32 - 1)).masked_fill_(best == _UNSEEN, -1)
        del ranks  # before the next block's are made
    return selected


def ranking_values(longest: int, count: int) -> int:
    """Of 32 bits, that the Triton path holds for a query: its ranks, and the best of them with their 64-bit places."""
    return longest + 3 * count


def indexer_loss(index: Index, teacher: Teacher, reach: Reach, selected: Tensor | None, counted: Tensor) -> Tensor:
    """KL(the teacher's mean over heads || softmax of the scores), summed over the `counted` queries.

    Each block's gradient is computed while its scores are at hand, so no score is kept.
    """
    return _IndexerLoss.apply(*index, teacher, reach, selected, counted)


def _scores(index: Index, block: QueryBlock, own_keys: Tensor) -> tuple[Tensor, Tensor]:
    matches = (index.q[block.rows] @ own_keys.mT).float().relu_()
    return matches, (index.weights[block.rows, None] @ matches)[:, 0]


def _ranks(index: Index, reach: Reach) -> Iterator[tuple[slice, Tensor]]:
    """For blocks of queries, int64 numbers with a score's order in the high half and its key in the low one.

    ReLU makes exact ties at 0 common, and how topk breaks them depends on the block. This way the later key wins.
    """
    for block in blocks(reach, None, *index.q.shape[1:]):
        assert isinstance(block.columns, slice)
        bits = (_scores(index, block, index.keys[block.columns])[1] + 0.0).view(torch.int32)
        ranks = torch.where(bits < 0, bits ^ (2**31 - 1), bits).long().bitwise_left_shift_(32)
        ranks += torch.arange(block.columns.start, block.columns.stop, device=ranks.device)
        yield block.rows, ranks.masked_fill_(block.hidden, _UNSEEN)


def _divergence(target: Tensor, scores: Tensor, hidden: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """A block's loss and the scores' gradient. Overwrites the teacher's sums over heads, `target`, and the scores."""
    target *= counted[:, None] / target.sum(1, keepdim=True)
    log_odds = scores.masked_fill_(hidden, -torch.inf).log_softmax(1)
    loss = (torch.xlogy(target, target) - target * log_odds.masked_fill(hidden, 0)).sum()
    return loss, log_odds.exp_().mul_(counted[:, None]).sub_(target)


def _plain_loss(
    index: Index, teacher: Teacher, reach: Reach, selected: Tensor | None, counted: Tensor, gradients: Index
) -> Tensor:
    (q, keys, weights), loss = index, counted.new_zeros(())
    for block in blocks(reach, selected, *map(max, q.shape[1:], teacher.q.shape[1:])):
        rows, own = block.rows, keys[block.columns]
        target = teacher.sum_over_ranks(block.softmax(teacher.q, teacher.keys[block.columns], teacher.scale).sum(1))
        matches, scores = _scores(index, block, own)
        part, dscores = _divergence(target, scores, block.hidden, counted[rows])
        loss += part
        gradients.weights[rows] = (matches @ dscores[..., None])[..., 0]
        dmatches = matches.sign_().mul_(weights[rows, :, None]).mul_(dscores[:, None]).to(q.dtype)
        gradients.q[rows] = dmatches @ own
        block.add_to_keys(gradients.keys, dmatches, q[rows])
    return loss


def _gathered_loss(
    index: Index, teacher: Teacher, selected: Tensor | None, counted: Tensor, gradients: Index
) -> Tensor | None:
    """None where the Triton kernels do not apply."""
    if selected is None or teacher.log_sums is None or not dispatch.takes(Fast.INDEXER_LOSS, selected.device):
        return None
    from anygauge.kernels.triton.indexer import Selection, backward, head_sums, loss_tiling

    q, loss = index.q, counted.new_zeros(())
    tiling = loss_tiling(q.device, q.dtype, q.shape[1:], teacher.q.shape[1:])
    whole, teacher_q, teacher_keys = Selection.of(selected, tiling), teacher.q.contiguous(), teacher.keys.contiguous()
    for rows in whole.gradient_spans(q):
        own, part_index = whole.cut(rows), index.cut(rows)
        target = head_sums(own, teacher_q[rows], teacher_keys, teacher.log_sums[rows], teacher.scale)
        scores = head_sums(own, *part_index)
        part, dscores = _divergence(teacher.sum_over_ranks(target), scores, own.selected < 0, counted[rows])
        loss += part
        gradients.weights[rows] = backward(dscores, own, part_index, gradients.q[rows], gradients.keys)
    return loss


class _IndexerLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        keys: Tensor,
        weights: Tensor,
        teacher: Teacher,
        reach: Reach,
        selected: Tensor | None,
        counted: Tensor,
    ) -> Tensor:
        index = Index(q, keys, weights)
        gradients = Index(q.new_empty(q.shape), weights.new_zeros(keys.shape), weights.new_empty(weights.shape))
        loss = _gathered_loss(index, teacher, selected, counted, gradients)
        if loss is None:
            loss = _plain_loss(index, teacher, reach, selected, counted, gradients)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * dloss for gradient in ctx.saved_tensors), None, None, None, None
