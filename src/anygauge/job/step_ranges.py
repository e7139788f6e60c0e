"""Sets of steps, written as `7,120-125`."""

import re
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator

from anygauge.job.errors import InputError
from anygauge.job.section import split_commas

Steps = int | str | Iterable[int | str]

_RANGE = re.compile(r"([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?")


def ranges_of(steps: Iterable[int | str]) -> list[range]:
    found = []
    for each in steps:
        bounds = _RANGE.fullmatch(str(each))
        if bounds is None or not 0 < int(bounds[1]) <= int(bounds[2] or bounds[1]):
            raise ValueError(f"{each!r} is neither a step, counted from 1, nor a range such as 120-125")
        found.append(range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1))
    return found


def asked_ranges(steps: Steps, option: str) -> list[range]:
    """Of a command's option."""
    try:
        return ranges_of(split_commas(steps))
    except (ValueError, TypeError) as error:
        raise InputError(f"{option}: {error}.") from None


def written(ranges: Iterable[range]) -> list[int | str]:
    """In order, and joined where they touch, so that equal sets are written alike."""
    joined: list[range] = []
    for each in sorted(filter(None, ranges), key=lambda each: each.start):
        if joined and each.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, each.stop))
        else:
            joined.append(each)
    return [each.start if len(each) == 1 else f"{each.start}-{each[-1]}" for each in joined]


def listed(ranges: Iterable[range]) -> str:
    return ",".join(map(str, written(ranges)))


def has_step(steps: Iterable[int | str], step: int) -> bool:
    return any(step in each for each in ranges_of(steps))


def up_to(steps: Iterable[int | str], last: int) -> list[int | str]:
    return written(range(each.start, min(each.stop, last + 1)) for each in ranges_of(steps))


def _tidied(value: Any) -> Any:
    listed = split_commas(value)
    return written(ranges_of(listed)) if isinstance(listed, list | tuple | range) else value


StepRanges = Annotated[list[int | str], BeforeValidator(_tidied)]
