"""Signs that GRPO can't learn, each told once and with the key to change."""

from collections import deque
from collections.abc import Callable
from statistics import fmean

from anygauge.training.reporting.metrics import Line

_LINES = 5
# By metric: the mean over that many lines which is too high, and what it means.
_SIGNS = {
    "equal_group_share": (
        0.97,
        "The answers to each prompt all get the same reward, so there is nothing to learn from. Read samples.jsonl. "
        "If all are wrong, fine-tune on a few right answers first, or add a reward for a part of the task. If all are "
        "right, the prompts are too easy.",
    ),
    "cut_share": (0.95, "Nearly every answer is cut before its end. If they need more room, raise grpo.max_tokens."),
    "server_gap": (
        0.2,
        "The server's log-probabilities are far from ours. Check that it serves model.source, and that it was started "
        "with --logprobs-mode processed_logprobs.",
    ),
}


def reward_health(warn: Callable[[str], None]) -> Callable[[Line], None]:
    """A listener for the metrics."""
    recent = {key: deque[float](maxlen=_LINES) for key in _SIGNS}

    def see(line: Line) -> None:
        for key in [each for each in recent if line.get(each) is not None]:
            recent[key].append(line[key])
            if len(recent[key]) == _LINES and fmean(recent[key]) > _SIGNS[key][0]:
                warn(_SIGNS[key][1])
                del recent[key]

    return see
