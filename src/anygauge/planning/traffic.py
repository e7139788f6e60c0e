"""The bytes that a rank sends in a step, by the group that they go to.

An all-gather or a reduce-scatter over n ranks sends (n - 1) / n of the whole tensor, and an all-reduce twice that.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from anygauge.job.schema import OF_WHOLE_LAYERS
from anygauge.memory.inventory import Stage, Unit
from anygauge.memory.muon_costs import muon_costs
from anygauge.memory.workload import SettledWorkload, Stored
from anygauge.models.layers.costs import Exchange, others, tensor_entry, tensor_exit


@dataclass
class Traffic:
    sent: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    calls: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, group: str, size: float, calls: float) -> None:
        if size and calls:
            self.sent[group] += size * calls
            self.calls[group] += calls


def rank_traffic(run: SettledWorkload, stages: tuple[Stage, ...]) -> Traffic:
    traffic = Traffic()
    for stage in stages:
        _ends(traffic, run, stage)
        for unit, times in stage.runs:
            dense, experts = run.stored(unit)
            _weights(traffic, run, dense, "weight_shards", times, lets_go=run.full)
            _weights(traffic, run, experts, "expert_shards", times, lets_go=run.full)
            traffic.add("tensor", 2 * others(run.layout.tensor) * 4 * unit.partial / dense.shards * times, 1)
            traffic.add("parked", run.offloaded(unit), 2 * times * run.rounds)
            for exchange in _exchanges(run, unit):
                _activations(traffic, run, exchange, times)
    traffic.add("optimizer", muon_costs(run, stages).sent / 2, 2)
    return traffic


def _activations(traffic: Traffic, run: SettledWorkload, exchange: Exchange, times: int) -> None:
    traffic.add(exchange.group, exchange.forward * run.mean_tokens, times * run.rounds)
    traffic.add(exchange.group, exchange.backward * run.mean_tokens, times * run.rounds)


def _exchanges(run: SettledWorkload, unit: Unit) -> list[Exchange]:
    exchanges, again = [], []
    for weights in unit.sublayers:
        setting = run.setting(weights)
        entry = tensor_entry(setting)
        exchanges += [entry, *weights.sublayer.config.exchanges(setting)]
        if setting.selective and weights.sublayer.config.rebuilt_for in setting.learning:
            again.append(entry)
    if run.recompute in OF_WHOLE_LAYERS:
        again = exchanges[:]
        while again[-1].closes and not (run.config.hidden_dropout or unit.sublayers[-1].sublayer.post_norm):
            again.pop()
    if run.inventory.indexer == "warmup":
        exchanges = [each._replace(backward=0) if each.group != "context" else each for each in exchanges]
    if unit.predicts:  # the embedding, the two inputs, their product and the head
        exchanges += [tensor_exit(setting), entry, entry, tensor_exit(setting), entry]
    return exchanges + [each._replace(backward=0) for each in again]


def _ends(traffic: Traffic, run: SettledWorkload, stage: Stage) -> None:
    inventory, layout, setting = run.inventory, run.layout, run.setting()
    _weights(
        traffic, run, run.storage(inventory.outside_layers(stage), layout.weight_shards), "weight_shards", 1, False
    )
    traffic.add("pipeline", run.mean_tokens * run.stream, (2 - stage.is_first - stage.is_last) * run.rounds)
    if stage.is_first:
        lookup = tensor_exit(setting)
        if not inventory.embedding.trains and inventory.indexer != "warmup":  # no gradient leaves the first projection
            lookup = lookup._replace(backward=-tensor_entry(setting).backward)
        _activations(traffic, run, lookup, 1)
    if stage.is_last:
        entry = tensor_entry(setting)
        _activations(traffic, run, entry._replace(forward=entry.forward + 8 * (layout.tensor - 1)), 1)
    if stage.is_first != stage.is_last and (run.config.tied or run.config.predictors):
        table = run.storage((inventory.embedding,), layout.weight_shards)
        traffic.add("pipeline", table.gradient / table.shards, 1)


def _weights(traffic: Traffic, run: SettledWorkload, stored: Stored, group: str, times: int, lets_go: bool) -> None:
    layout = run.layout
    if layout.pipeline > 1:  # its schedules keep the weights after a backward pass, and reduce once
        gathers, reductions = 1 + run.rounds * lets_go, 1
    else:
        reductions = run.rounds if run.full else 1
        gathers = reductions * (1 + lets_go)
    traffic.add(group, stored.gathered * others(stored.shards), times * gathers)
    traffic.add(group, stored.gradient * others(stored.shards), times * reductions)
    traffic.add("replicate", stored.gradient / stored.shards * 2 * others(layout.replicate), times)
    if run.offloads_optimizer:
        frozen = stored.gathered - stored.fresh_gradient
        traffic.add("offload", (stored.gradient + frozen) / stored.shards, times * gathers)
        traffic.add("offload", stored.gradient / stored.shards, times * reductions)
