"""What follows a step whose loss or gradient was not finite: a lower fp16 loss scale, and in the end a stop."""

import math

from anygauge.checkpoint.store import Progress

FIRST_LOSS_SCALE = 2.0**16
MOST_SKIPPED_IN_A_ROW = 5

_LOWEST_LOSS_SCALE = 1.0
_STEPS_BEFORE_DOUBLING = 2000


def count_step(progress: Progress, loss: float, norm: float, scaled: bool) -> bool:
    """Records the step's outcome, and returns whether its update was applied."""
    applied = math.isfinite(loss) and math.isfinite(norm)
    progress.step += 1
    progress.updates += applied
    scale = progress.loss_scale if scaled else None
    if applied:
        progress.skipped_in_a_row = 0
        progress.steps_at_this_scale += 1
        if scale is not None and progress.steps_at_this_scale >= _STEPS_BEFORE_DOUBLING:
            progress.loss_scale, progress.steps_at_this_scale = scale * 2, 0
    elif scale is not None and scale > _LOWEST_LOSS_SCALE and math.isfinite(loss):
        # An overflow in the backward pass is how the scale finds its level. It is no sign of trouble.
        progress.loss_scale, progress.steps_at_this_scale = scale / 2, 0
    else:
        progress.skipped_in_a_row += 1
    return applied


def remedy(scaled: bool) -> str:
    if scaled:
        return "fp16's range may be too small for this model: set train.precision=bf16 or fp32, or lower optimizer.lr"
    return "Lower optimizer.lr, or lengthen the warm-up"
