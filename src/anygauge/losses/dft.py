"""Dynamic fine-tuning (Wu et al., 2025, arXiv:2508.05629): each token's cross-entropy times its probability."""

from torch import Tensor


def dft(log_probs: Tensor, targets: Tensor) -> Tensor:
    return -log_probs * log_probs.detach().exp()
