"""Sinkhorn's balancing of a router's scores (Clark et al., 2022, arXiv:2202.01169), as in Megatron-LM.

Megatron balances the tokens that one rank has in one micro-batch. Here the job says which go together, so that a
token's experts don't depend on the layout.
"""

import torch
from torch import Tensor

_ITERATIONS = 16  # a test for convergence would make the host wait
# An example of one token, or of equal ones, comes out even. The logits then decide, and not the rounding.
_TIE_BREAK = 1e-4


def balanced_scores(logits: Tensor, examples: Tensor, real: Tensor, count: int) -> Tensor:
    """Logits [tokens, experts], shifted so that each of the `count` examples spreads its probability evenly."""
    # A product with ones and zeros sums in a fixed order, where an accelerator's index_add would not.
    members = (torch.arange(count, device=logits.device)[:, None] == examples) * real
    shares = logits.softmax(1)
    for _ in range(_ITERATIONS):
        shares /= (members @ shares).clamp_(min=1e-30)[examples]
        shares /= shares.sum(1, keepdim=True)
    return shares.log_().add_(logits, alpha=_TIE_BREAK)
