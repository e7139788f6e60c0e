"""Reward functions as TRL's users write them."""

import asyncio
import os


def uneven(completion_ids, number, **kwargs):
    """The answers to every fourth row are all alike."""
    return [float(sum(ids) % 5) if row % 4 != 1 else 0.1 for ids, row in zip(completion_ids, number, strict=True)]


def sometimes(prompts, completions, number, **kwargs):
    lengths = [
        len(each[0]["content"]) + len(asked[-1]["content"]) for each, asked in zip(completions, prompts, strict=True)
    ]
    return [length / 10 if row % 2 == 0 else None for length, row in zip(lengths, number, strict=True)]


async def later(completions, answer, number, trainer_state, **kwargs):
    await asyncio.sleep(0)
    return [
        float("e" in each[0]["content"] and row != 1) * trainer_state.global_step
        for each, row in zip(completions, number, strict=True)
    ]


def broken(completion_ids, number):
    if 5 in number and os.environ.get("REWARD_FAULT") == "raises":
        raise KeyError("no such thing")
    is_nan = os.environ.get("REWARD_FAULT") == "nan"
    return [
        float("nan") if row == 5 and is_nan else sum(ids) % 3 for ids, row in zip(completion_ids, number, strict=True)
    ]
