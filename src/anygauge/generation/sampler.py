"""Writes a completion for each prompt. A batch goes through the model together, and waiting prompts take the places
of those that end. This is continuous batching (Yu and others, Orca, 2022).

The model must be in evaluation mode. On several ranks all call this together: data-parallel ranks each with their own
prompts, and tensor-parallel ranks with the same ones.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anygauge.devices.device import free_memory
from anygauge.models.kv_cache import KVCache
from anygauge.models.language_model import LanguageModel
from anygauge.models.pack import upload
from anygauge.parallel.collectives import all_reduce

_PROMPT_TOKENS_PER_PASS = 2048
_LARGEST_CPU_BATCH, _LARGEST_BATCH = 64, 256
_MEMORY_SHARE = 1 / 3  # new prompts have a cache of their own until they join, and a cache is copied as it grows
_LOGIT_BYTES = 16  # a few copies in fp32


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0  # 0 takes the likeliest token
    stop_ids: Collection[int] = ()
    top_p: float = 1.0


class SampledToken(NamedTuple):
    prompt: int  # its number
    id: int
    log_probability: float  # by the model itself, at temperature 1
    is_last: bool
    entropy: float = 0.0  # of what it was drawn from, before top_p


@dataclass
class Completion:
    """It ends with a stop token, unless a limit cut it off."""

    ids: list[int] = field(default_factory=list)
    log_probabilities: list[float] = field(default_factory=list)
    entropy: float = 0.0  # summed over its tokens


def in_order(tokens: Iterator[SampledToken]) -> Iterator[Completion]:
    """Each as soon as it and all before it have ended."""
    completions, ended, due = defaultdict[int, Completion](Completion), set[int](), 0
    for token in tokens:
        completions[token.prompt].ids.append(token.id)
        completions[token.prompt].log_probabilities.append(token.log_probability)
        completions[token.prompt].entropy += token.entropy
        if token.is_last:
            ended.add(token.prompt)
        while due in ended:
            ended.remove(due)
            yield completions.pop(due)
            due += 1


@torch.no_grad()
def batch_that_fits(model: LanguageModel, tokens: int, sharers: int = 1) -> int:
    """How many sequences of that length to write at once. `sharers` is the ranks that use the same memory."""
    if "batched_generation" not in model.supports:
        return 1
    model.next_logits([[0]], cache := KVCache())
    each, free = sequence_bytes(cache.bytes_for(tokens), model.config.vocabulary), free_memory(model.device) / sharers
    return sequences_within(free, each, model.device.type == "cpu")


def sequence_bytes(cached: float, vocabulary: int) -> float:
    return cached + _LOGIT_BYTES * vocabulary


def sequences_within(free: float, each: float, on_cpu: bool) -> int:
    return max(1, min(int(_MEMORY_SHARE * free / each), _LARGEST_CPU_BATCH if on_cpu else _LARGEST_BATCH))


@torch.no_grad()
def stream(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    seeds: Sequence[int],
    cache: KVCache | None = None,
    batch_size: int | None = None,
    stop: Callable[[], bool] = lambda: False,
) -> Iterator[SampledToken]:
    """The tokens as they are written. The `cache` of a lone prompt may already hold its start.

    Each prompt has its own seed, so its completion does not depend on the others in the batch.
    Equal prompts that follow each other are read once, as far as they join the batch together.

    Each turn of the loop is one pass through the model, which keeps the ranks in step. All ask `stop` before it.
    """
    layout = model.mesh.layout
    if layout.pipeline > 1 or layout.context_ranks > 1 or layout.sequence:
        raise ValueError("Generation has no pipeline, context or sequence parallelism.")
    room = [min(sampling.max_tokens, (model.config.max_positions or math.inf) - len(prompt)) for prompt in prompts]
    if not all(map(len, prompts)) or min(room, default=1) < 1:
        raise ValueError("Each prompt needs a token, and room for one more.")
    size = (batch_size or len(prompts)) if "batched_generation" in model.supports else 1
    most_tokens = max(map(len, prompts), default=0) + sampling.max_tokens
    waiting, generators = deque(range(len(prompts))), dict[int, np.random.Generator]()
    running, latest = KVCache(), list[SampledToken]()  # the batch, and the last token of each of its sequences
    while _any_rank_has(len(latest) + len(waiting), model) and not stop():
        if joining := _admit(waiting, prompts, len(latest), size):
            generators |= {prompt: np.random.default_rng(seeds[prompt]) for prompt in joining}
            distinct = [prompt for prompt in joining if prompt == joining[0] or not _repeats(prompt, prompts)]
            own, batch = cache or KVCache(len(distinct), most_tokens), joining
            new = [prompts[prompt][known:] for prompt, known in zip(distinct, own.lengths, strict=True)]
        elif latest:
            own, batch, new = running, [each.prompt for each in latest], [[each.id] for each in latest]
        else:  # the other ranks still need this one's weights and experts
            model.next_logits([[0]], KVCache())
            continue
        logits = model.next_logits(new, own)
        if len(logits) < len(batch):
            own.select(copies := (np.searchsorted(distinct, batch, "right") - 1).tolist())
            logits = logits[copies]
        ids, entropies = _draw(logits, sampling, [generators[prompt].random() for prompt in batch])
        scores, tokens = logits.gather(1, ids[:, None]).flatten() - logits.logsumexp(1), []
        for prompt, token, score, entropy in zip(batch, ids.tolist(), scores.tolist(), entropies, strict=True):
            room[prompt] -= 1
            tokens.append(SampledToken(prompt, token, score, not room[prompt] or token in sampling.stop_ids, entropy))
            if tokens[-1].is_last:
                del generators[prompt]
        yield from tokens
        going_on = _compacted(tokens)
        if 0 < len(going_on) < len(tokens):
            own.select(going_on)
        if not (joining and latest):
            running, latest = own, []
        elif going_on:
            running.join(own)
        latest += [tokens[row] for row in going_on]


def _admit(waiting: deque[int], prompts: Sequence[Sequence[int]], running: int, size: int) -> list[int]:
    """Reading prompts takes a pass of its own, so it waits until an eighth of the places are free."""
    joining, tokens, free = list[int](), 0, size - running
    while waiting and free >= size / 8 and len(joining) < free:
        first, copies = waiting[0], 1
        while copies < min(size, len(waiting)) and _repeats(first + copies, prompts):
            copies += 1
        tokens += len(prompts[first])
        if (joining and tokens > _PROMPT_TOKENS_PER_PASS) or len(joining) + copies > free:
            break
        joining += [waiting.popleft() for _ in range(copies)]
    return joining


def _repeats(prompt: int, prompts: Sequence[Sequence[int]]) -> bool:
    return np.array_equal(prompts[prompt], prompts[prompt - 1])


def _compacted(tokens: list[SampledToken]) -> list[int]:
    """The rows that go on. The last ones fill the gaps, so that the rest of the cache stays where it is."""
    rows = [row for row, each in enumerate(tokens) if not each.is_last]
    return [rows.pop() if tokens[row].is_last else row for row in range(len(rows))]


def _draw(logits: Tensor, sampling: Sampling, uniform: list[float]) -> tuple[Tensor, list[float]]:
    """The tokens and the entropies. By inverse transform sampling, so the random numbers are the same on any device."""
    if not sampling.temperature:
        return logits.argmax(1), [0.0] * len(logits)
    scores = (logits - logits.amax(1, keepdim=True)) / sampling.temperature
    total = (weights := scores.exp()).sum(1, keepdim=True)
    entropies = total.log() - scores.mul_(weights).nansum(1, keepdim=True) / total
    if sampling.top_p < 1:
        ranked = weights.sort(1, descending=True).values
        last = (ranked.cumsum(1) < sampling.top_p * total).sum(1, keepdim=True).clamp(max=ranked.shape[1] - 1)
        weights *= weights >= ranked.gather(1, last)
    cumulative = weights.cumsum(1)
    wanted = upload(1 - np.array(uniform, np.float32).clip(max=1 - 2**-24), logits.device)  # above 0, and up to 1
    ids = torch.searchsorted(cumulative, wanted[:, None] * cumulative[:, -1:]).flatten()
    return ids.clamp_(max=logits.shape[1] - 1), entropies.flatten().tolist()  # logits that are NaN find no place


def _any_rank_has(work: int, model: LanguageModel) -> bool:
    world = model.mesh.world
    return bool(work if world.size == 1 else all_reduce(torch.tensor(work, device=model.device), world))
