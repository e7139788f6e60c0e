"""Predicts the bytes of tensors on the fullest rank, over all the backward passes of a step."""

from collections.abc import Iterator
from typing import NamedTuple

from anygauge.memory.backward_pass import BackwardPass, Memory
from anygauge.memory.inventory import Stage
from anygauge.memory.muon_costs import muon_costs
from anygauge.memory.workload import SettledWorkload
from anygauge.parallel.in_flight import Held, in_flight


def fullest_rank(run: SettledWorkload) -> Memory:
    ranks = run.inventory.distinct_ranks(run.layout)
    return max((peak for rank, stages in ranks.items() for peak in _peaks(run, rank, stages)), key=sum)


def on_host(run: SettledWorkload) -> float:
    """What the fullest rank offloads."""
    most, copies = 0.0, 2 + run.optimizer_states  # with the weights and their gradients
    for rank, stages in run.inventory.distinct_ranks(run.layout).items():
        state, activations = muon_costs(run, stages).other_states * run.offloads_optimizer, 0.0
        for stage in stages if run.offloads_optimizer else ():
            for each, times in run.units_of(stage):
                state += times * (copies * each.gradient + each.gathered - each.fresh_gradient) / each.shards
        if run.offloads_activations:
            kept = [sum(times * run.offloaded(unit) for unit, times in stage.runs) for stage in stages]
            activations = max(_most_kept(counts, kept) for counts in _backward_passes(run, rank, stages).values())
        most = max(most, state + activations + run.parked * stages[0].is_first)
    return most


class _Totals(NamedTuple):
    own: float
    gathered: float
    gradient: float
    shard: float
    kept: float  # of one micro-batch
    postponed: float  # of one micro-batch, for a zero-bubble schedule's weight gradients


def _peaks(run: SettledWorkload, rank: int, stages: tuple[Stage, ...]) -> Iterator[Memory]:
    layout, totals = run.layout, [_totals(run, stage) for stage in stages]
    whole = _Totals(*map(sum, zip(*totals, strict=True)))
    muon = muon_costs(run, stages)
    states = run.optimizer_states * whole.shard + muon.other_states * (not run.offloads_optimizer)
    yield Memory(whole.own, whole.shard, states, 0, muon.buffers)
    links = sum(2 - stage.is_first - stage.is_last for stage in stages)
    # There is a buffer for all that a step receives. The looped schedules also hold what they send, to the step's end.
    buffers = links * run.rounds * run.tokens * run.stream * (1 if layout.schedule == "1f1b" else 2)
    weights = whole.own + whole.gathered + sum(map(run.step_casts, stages))
    for (index, accumulated), counts in _backward_passes(run, rank, stages).items():
        kept = _most_kept(counts, [each.kept for each in totals])
        kept += rank * max(each.postponed for each in totals)
        own = totals[index]
        if run.fsdp and layout.pipeline == 1:
            gradients = accumulated * (whole.shard if run.full else whole.gradient)
        else:  # a pipeline reduces at the step's end
            gradients = whole.gradient - own.gradient * (not accumulated)
        start = Memory(weights, gradients, states, kept, buffers)
        yield BackwardPass(run, stages[index], start, accumulated).peak
    if run.fsdp and layout.pipeline > 1:
        units = [each for stage in stages for each, _ in run.units_of(stage)]
        reducing = max(each.gradient + max(0, each.shard - each.gathered) for each in units)
        yield Memory(whole.own + whole.gathered, whole.gradient, states, 0, buffers + reducing)


def _backward_passes(run: SettledWorkload, rank: int, stages: tuple[Stage, ...]) -> Held:
    ranks = run.layout.pipeline
    return in_flight(run.layout.schedule, ranks, len(stages), rank, min(run.rounds, 4 * ranks))  # the order repeats


def _most_kept(counts: set[tuple[int, ...]], kept: list[float]) -> float:
    return max(sum(number * each for number, each in zip(one, kept, strict=True)) for one in counts)


def _totals(run: SettledWorkload, stage: Stage) -> _Totals:
    own = gathered = gradient = shard = 0.0
    for stored, times in run.units_of(stage):
        own, gathered = own + times * stored.own, gathered + times * stored.gathered
        gradient, shard = gradient + times * stored.gradient, shard + times * stored.shard
    kept = sum(times * run.kept(unit) for unit, times in stage.runs)
    postponed = sum(times * sum(run.postponed(unit)) for unit, times in stage.runs)
    return _Totals(own, gathered, gradient, shard, kept, postponed)
