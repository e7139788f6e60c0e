"""The rewards that need no code: a task metric, a pattern and a length."""

import re

from anygauge.job.method_keys import GrpoSection
from anygauge.metrics.answer import Metric, Response
from anygauge.rewards.answers import Reward


def by_metric(metric: Metric) -> Reward:
    def one(final: str, expected: str | None) -> float:
        return metric([Response("", final, (expected or "").strip())])[""]

    return lambda answers, _: [one(each.final, each.row.expected) for each in answers]


def by_pattern(settings: GrpoSection) -> Reward:
    pattern = re.compile(settings.pattern or "", re.DOTALL)
    return lambda answers, _: [bool(pattern.search(each.text)) for each in answers]


def by_length(settings: GrpoSection) -> Reward:
    """DAPO's soft overlong punishment (Yu et al., 2025, arXiv:2503.14476)."""
    free, most = settings.free_tokens, settings.max_tokens
    return lambda answers, _: [min(0, free - len(each.ids)) / (most - free) for each in answers]
