"""How well a step used the hardware, and a trace of where its time went."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from anygauge.data.order import Indices
from anygauge.models.decoder import Decoder
from anygauge.models.layers import projections_of


class Work:
    """The operations that a step needs. Padding and recomputation are not needed, and so lower the MFU."""

    def __init__(self, whole: Decoder) -> None:
        def passes(weight: torch.Tensor) -> int:  # forward, the input's gradient, and the weight's if it trains
            return 2 * weight.numel() * (3 if weight.requires_grad else 2)

        self._shape = whole.shape
        matrices = [weight for each in projections_of(whole) for weight in each.parameters() if weight.ndim == 2]
        self._per_token, self._per_trained_token = sum(map(passes, matrices)), passes(whole.head.weight)

    def flops(self, lengths: Indices, trained_tokens: int) -> float:
        pairs = 0.0  # of a query and a key that it sees
        for window in set(self._shape.windows):
            seen = np.minimum(lengths, window or lengths).astype(float)
            pairs += self._shape.windows.count(window) * float((seen * (lengths - seen / 2)).sum())
        attention = 12 * self._shape.qkv_widths[0] * pairs
        return self._per_token * float(lengths.sum()) + self._per_trained_token * trained_tokens + attention


@contextmanager
def tracing(path: Path) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    path.parent.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(path))
