"""Calls the rewards, and checks what they return. A failure names the row."""

import asyncio
import functools
import inspect
import math
import reprlib
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygauge.job.errors import RunError
from anygauge.job.user_code import described
from anygauge.rewards.answers import Reward, SampledAnswer, Scoring


def score_answers(
    rewards: Mapping[str, Reward], answers: Sequence[SampledAnswer], scoring: Scoring
) -> NDArray[np.float64]:
    """[answers, rewards], with NaN where one does not apply. Asynchronous rewards run side by side."""
    scores = np.empty((len(answers), len(rewards)))
    started = [(name, _start(reward, answers, scoring)) for name, reward in rewards.items() if answers]
    for column, (name, result) in enumerate(started):
        try:
            values = result()
        except (Exception, SystemExit) as error:  # the user's code raises any type
            where = _culprit(rewards[name], answers, scoring)
            raise RunError(f"The reward {name} failed {where}: {described(_from_the_call(error))}.") from None
        scores[:, column] = _numbers(name, values, answers)
    return scores


def weighted_sums(scores: NDArray[np.float64], weights: Sequence[float]) -> NDArray[np.float64]:
    """NaN for an answer to which no reward applies."""
    return np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * (weights or 1), 1))


def _start(reward: Reward, answers: Sequence[SampledAnswer], scoring: Scoring) -> Callable[[], Any]:
    """The result waits for the reward, and raises what that raised."""
    try:
        values = reward(answers, scoring)
    except (Exception, SystemExit) as error:
        return functools.partial(_raise, error)
    if inspect.isawaitable(values):
        return asyncio.run_coroutine_threadsafe(_awaited(values), _event_loop()).result
    return lambda: values


def _raise(error: BaseException) -> None:
    raise error


async def _awaited(values: Awaitable[Any]) -> Any:
    try:
        return await values
    except SystemExit as error:  # it would end the loop, and leave the run waiting
        raise RuntimeError("it called exit") from error


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since a client's connections belong to their loop. A notebook's own is busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _from_the_call(error: BaseException) -> BaseException:
    """With its traceback cut to start at our last frame, so that the next one is the user's."""
    place = last = error.__traceback__
    while place is not None:
        last = place if place.tb_frame.f_globals.get("__package__") == __package__ else last
        place = place.tb_next
    return error.with_traceback(last)


def _culprit(reward: Reward, answers: Sequence[SampledAnswer], scoring: Scoring) -> str:
    """It was given all the answers at once, so now it gets them one by one."""
    for answer in answers:
        try:
            _start(reward, [answer], replace(scoring, metrics={}, extras={}))()
        except (Exception, SystemExit):
            return _where(answer)
    return f"for the answers to {answers[0].row.place} and the rows sampled with it, though for none of them alone"


def _where(answer: SampledAnswer) -> str:
    return f"for the answer {reprlib.repr(answer.text)} to {answer.row.place}"


def _numbers(name: str, values: Any, answers: Sequence[SampledAnswer]) -> list[float]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != len(answers):
        raise RunError(
            f"The reward {name} returned {reprlib.repr(values)} for {len(answers)} answers. "
            "Return a list with one number for each."
        )
    return [_number(name, *each) for each in zip(values, answers, strict=True)]


def _number(name: str, value: Any, answer: SampledAnswer) -> float:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if value is None or math.isfinite(value):
            return math.nan if value is None else float(value)
    raise RunError(
        f"The reward {name} returned {reprlib.repr(value)} {_where(answer)}. "
        "Return a finite number, or None where the reward does not apply."
    )
