"""DeepSeek-V3.2's indexer. A key's score is the sum over heads of `weight * relu(query . key)`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anygauge.kernels.key_blocks import Block, Reach, blocks


class Index(NamedTuple):
    q: Tensor  # [queries, heads, size]
    keys: Tensor  # [keys, size]
    weights: Tensor  # [queries, heads], fp32


class Teacher(NamedTuple):
    """The attention that the indexer learns to imitate."""

    q: Tensor
    keys: Tensor
    scale: float
    sum_over_ranks: Callable[[Tensor], Tensor]  # those that hold its other heads


@torch.no_grad()
def select_keys(index: Index, reach: Reach, count: int) -> Tensor:
    """[queries, count], int32: each query's best keys, and then -1 where it sees fewer."""
    selected = torch.full((len(index.q), min(count, reach.longest)), -1, dtype=torch.int32, device=index.q.device)
    for block in blocks(reach, None, *index.q.shape[1:]):
        assert isinstance(block.columns, slice)
        # ReLU makes exact ties at 0 common, and how topk breaks them depends on the block. Here the later key wins.
        bits = (_scores(index, block, index.keys[block.columns])[1] + 0.0).view(torch.int32)
        ranks = torch.where(bits < 0, bits ^ (2**31 - 1), bits).long().bitwise_left_shift_(32)
        ranks += torch.arange(ranks.shape[1], device=ranks.device)
        ranks.masked_fill_(block.hidden, torch.iinfo(torch.int64).min)
        best = ranks.topk(min(selected.shape[1], ranks.shape[1])).indices
        selected[block.rows, : best.shape[1]] = (best + block.columns.start).masked_fill_(
            block.hidden.gather(1, best), -1
        )
    return selected


def indexer_loss(index: Index, teacher: Teacher, reach: Reach, selected: Tensor | None, counted: Tensor) -> Tensor:
    """KL(the teacher's mean over heads || softmax of the scores), summed over the `counted` queries.

    Each block's gradient is computed while its scores are at hand, so no score is kept.
    """
    return _IndexerLoss.apply(*index, teacher, reach, selected, counted)


def _scores(index: Index, block: Block, own_keys: Tensor) -> tuple[Tensor, Tensor]:
    matches = (index.q[block.rows] @ own_keys.mT).float().relu_()
    return matches, (index.weights[block.rows, None] @ matches)[:, 0]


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
        index, loss = Index(q, keys, weights), weights.new_zeros(())
        dq, dkeys, dweights = (
            torch.empty_like(q),
            torch.zeros_like(keys, dtype=torch.float32),
            torch.empty_like(weights),
        )
        for block in blocks(reach, selected, *map(max, q.shape[1:], teacher.q.shape[1:])):
            rows, own = block.rows, keys[block.columns]
            target = teacher.sum_over_ranks(block.softmax(teacher.q, teacher.keys[block.columns], teacher.scale).sum(1))
            target *= counted[rows, None] / target.sum(1, keepdim=True)
            matches, scores = _scores(index, block, own)
            log_odds = scores.masked_fill_(block.hidden, -torch.inf).log_softmax(1)
            loss += (torch.xlogy(target, target) - target * log_odds.masked_fill(block.hidden, 0)).sum()
            dscores = log_odds.exp_().mul_(counted[rows, None]).sub_(target)
            dweights[rows] = (matches @ dscores[..., None])[..., 0]
            dmatches = matches.sign_().mul_(weights[rows, :, None]).mul_(dscores[:, None]).to(q.dtype)
            dq[rows] = dmatches @ own
            block.add_to_keys(dkeys, dmatches, q[rows])
        ctx.save_for_backward(dq, dkeys, dweights)
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * dloss for gradient in ctx.saved_tensors), None, None, None, None
