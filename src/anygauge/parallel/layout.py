"""How a job's ranks are divided among the kinds of parallelism, and which divisions a model allows."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from anygauge.job.errors import InputError
from anygauge.job.schema import ParallelSection

# From the ranks that talk least to those that talk most, so that neighbours on one machine share the last.
DIMENSIONS = ("pipeline", "replicate", "shard", "ring", "ulysses", "tensor")
_SPLITS = ("tensor", "ulysses", "ring", "pipeline")
_SUGGESTIONS = 3


class Sizes(Protocol):
    @property
    def depth(self) -> int: ...
    @property
    def experts(self) -> int: ...
    @property
    def layer_costs(self) -> tuple[int, ...]: ...
    @property
    def head_cost(self) -> int: ...
    @property
    def stage_starts(self) -> tuple[int, ...]: ...
    def broken_rule(self, layout: "Layout") -> str | None: ...


@dataclass(frozen=True)
class Layout:
    replicate: int = 1
    shard: int = 1
    ulysses: int = 1
    ring: int = 1
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1  # adds no ranks
    has_experts: bool = False
    sequence: bool = False
    schedule: str = "1f1b"
    stage_layers: tuple[int, ...] = ()  # stage i runs on pipeline rank i % pipeline

    @property
    def ranks(self) -> int:
        return math.prod(getattr(self, name) for name in DIMENSIONS)

    @property
    def data_ranks(self) -> int:
        return self.replicate * self.shard

    @property
    def context_ranks(self) -> int:
        return self.ulysses * self.ring

    @property
    def weight_shards(self) -> int:
        return self.shard * self.context_ranks

    @property
    def expert_shards(self) -> int:
        """The ranks of one replica that hold the same experts, and divide them through FSDP2."""
        return self.weight_shards * self.tensor // self.expert if self.has_experts else 1

    @property
    def uses_fsdp(self) -> bool:
        return self.replicate * self.weight_shards * self.expert_shards > 1

    @property
    def postpones_gradients(self) -> bool:
        return self.pipeline > 1 and self.schedule == "zero_bubble"

    @property
    def example_multiple(self) -> int:
        """The ring gives each rank one chunk from each end of an example."""
        return 2 * self.ring if self.ring > 1 else 1

    @property
    def pack_multiple(self) -> int:
        return self.example_multiple * self.ulysses * (self.tensor if self.sequence else 1)

    def stages_of(self, pipeline_rank: int) -> dict[int, range]:
        """The layers of each stage that a rank runs, by the stage's number."""
        bounds = [0, *itertools.accumulate(self.stage_layers)]
        numbers = range(pipeline_rank, len(self.stage_layers), self.pipeline)
        return {number: range(bounds[number], bounds[number + 1]) for number in numbers}

    def __str__(self) -> str:
        parts = [f"{name} {getattr(self, name)}" for name in DIMENSIONS if getattr(self, name) > 1]
        sequence = " with sequence parallelism" if self.sequence else ""
        return " x ".join(parts) + sequence + (f", experts over {self.expert}" if self.expert > 1 else "")


def choose_layout(asked: ParallelSection, ranks: int, model: Sizes, seq_len: int) -> Layout:
    """Ranks that the job leaves open go to `shard`, or to `replicate` if only that is `auto`."""
    fixed = {name: getattr(asked, name) for name in DIMENSIONS if getattr(asked, name) != "auto"}
    layout = Layout(**fixed, sequence=asked.sequence and asked.tensor > 1, schedule=asked.pipeline_schedule)
    layout = replace(layout, expert=asked.expert, has_experts=model.experts > 0)
    if open_name := next((name for name in ("shard", "replicate") if name not in fixed), None):
        layout = replace(layout, **{open_name: max(1, ranks // layout.ranks)})  # type: ignore[arg-type]
    if layout.ranks != ranks:
        needed = math.prod(fixed.values())
        named = " x ".join(f"{name} {size}" for name, size in fixed.items() if size > 1) or "shard 1 x replicate 1"
        multiple = "a multiple of " if open_name else ""
        rule = f"{named} needs {multiple}{needed} ranks, and the job has {ranks}"
        works = not _broken_rule(layout, model, seq_len)
        raise _refusal(rule, layout, ranks, model, seq_len, f"launch.procs={needed}" if works else "")
    if broken := _broken_rule(layout, model, seq_len):
        more = math.lcm(layout.weight_shards * layout.tensor, layout.expert) // (layout.weight_shards * layout.tensor)
        larger = replace(layout, shard=layout.shard * more) if open_name == "shard" else layout
        works = not _broken_rule(larger, model, seq_len)
        raise _refusal(broken, layout, ranks, model, seq_len, f"launch.procs={larger.ranks}" if works else "")
    return replace(layout, stage_layers=_stage_layers(asked.stage_layers, layout, model))


def fewest_ranks(asked: ParallelSection) -> int:
    fixed = {name: size for name in DIMENSIONS if (size := getattr(asked, name)) != "auto"}
    among = math.prod(size for name, size in fixed.items() if name not in ("pipeline", "replicate"))
    return math.prod(fixed.values()) * (math.lcm(among, asked.expert) // among if asked.shard == "auto" else 1)


def working_layouts(ranks: int, model: Sizes, seq_len: int, schedules: Sequence[str]) -> Iterator[Layout]:
    """Every division of the ranks but into replicas. Tensor parallelism comes with sequence parallelism."""
    for split in _splits(Layout(has_experts=model.experts > 0), ranks, model):
        split = replace(split, sequence=split.tensor > 1)
        for schedule in schedules if split.pipeline > 1 else ["1f1b"]:
            if _broken_rule(layout := replace(split, schedule=schedule), model, seq_len):
                continue
            stages = _stage_layers(None, layout, model)
            for expert in _divisors(math.gcd(model.experts or 1, layout.weight_shards * layout.tensor)):
                yield replace(layout, expert=expert, stage_layers=stages)


def with_replicas(layout: Layout) -> Iterator[Layout]:
    """Each way to divide its data-parallel ranks."""
    for replicate in _divisors(layout.data_ranks):
        divided = replace(layout, replicate=replicate, shard=layout.data_ranks // replicate)
        if divided.weight_shards * layout.tensor % layout.expert == 0:
            yield divided


def _broken_rule(layout: Layout, model: Sizes, seq_len: int) -> str | None:
    if broken := model.broken_rule(layout):
        return broken
    if layout.expert > 1 and not model.experts:
        return f"expert ({layout.expert}) needs a mixture of experts, which this model is not"
    if model.experts % layout.expert:
        return f"expert ({layout.expert}) must divide the model's {model.experts} experts"
    if (among := layout.weight_shards * layout.tensor) % layout.expert:
        return f"expert ({layout.expert}) must divide shard x ulysses x ring x tensor ({among})"
    stages = layout.pipeline * (2 if layout.schedule == "interleaved" and layout.pipeline > 1 else 1)
    if stages > model.depth:
        return f"the pipeline's {stages} stages each need one of the model's {model.depth} layers"
    if stages > (groups := len(model.stage_starts)):
        return f"the pipeline's {stages} stages each need one of the model's {groups} groups of layers that share keys"
    if seq_len < layout.pack_multiple:
        return f"data.seq_len ({seq_len}) must be at least the {layout.pack_multiple} parts that a sequence is cut into"
    return None


def _stage_layers(asked: list[int] | None, layout: Layout, model: Sizes) -> tuple[int, ...]:
    if layout.pipeline == 1:  # a job written for a pipeline also runs without one
        return (model.depth,)
    if asked is None:
        bounds = (*model.stage_starts, model.depth)
        costs = tuple(sum(model.layer_costs[start:stop]) for start, stop in itertools.pairwise(bounds))
        twice = layout.schedule != "1f1b" and 2 * layout.pipeline <= len(costs)
        ends = itertools.accumulate(_balanced(layout.pipeline * (2 if twice else 1), costs, model.head_cost), initial=0)
        return tuple(bounds[stop] - bounds[start] for start, stop in itertools.pairwise(ends))
    per_rank, rest = divmod(len(asked), layout.pipeline)
    fits = {"1f1b": per_rank == 1, "interleaved": per_rank > 1, "zero_bubble": per_rank > 0}[layout.schedule]
    if sum(asked) != model.depth or rest or not fits:
        count = {"1f1b": "one stage", "interleaved": "two or more stages", "zero_bubble": "as many stages"}
        rule = f"must add up to the model's {model.depth} layers, with {count[layout.schedule]} "
        rule += f"for each of the {layout.pipeline} pipeline ranks"
    elif tied := set(itertools.accumulate(asked[:-1])).difference(model.stage_starts):
        rule = f"starts a stage with layer {min(tied)}, which takes its keys from the layer before"
    else:
        return tuple(asked)
    example = ",".join(map(str, _stage_layers(None, layout, model)))
    raise InputError(f"parallel.stage_layers {rule}.\nLeave it out, or try parallel.stage_layers={example}.")


@functools.cache
def _balanced(stages: int, layer_costs: tuple[int, ...], head_cost: int) -> tuple[int, ...]:
    """Each stage's number of layers. The last stage also runs the head, so it may get fewer.

    They are dealt as if all cost the same. Then the slowest stage gives up a layer for as long as that helps.
    """
    depth, mean = len(layer_costs), sum(layer_costs) / len(layer_costs)
    # In sixteenths of a mean layer: a smaller gain is not worth loading the early stages, which hold most activations.
    before = [0, *itertools.accumulate(round(16 * cost / mean) for cost in layer_costs)]
    before[-1] += round(16 * head_cost / mean)

    def costs(layers: list[int]) -> list[int]:
        return [before[stop] - before[stop - n] for n, stop in zip(layers, itertools.accumulate(layers), strict=True)]

    layers = [1] * stages
    for _ in range(depth - stages):
        loads = [*layers[:-1], layers[-1] + head_cost / mean]
        layers[min(reversed(range(stages)), key=loads.__getitem__)] += 1
    while True:
        now = costs(layers)
        slowest = max(range(stages), key=lambda stage: now[stage] * (layers[stage] > 1))
        moves = ([n - (i == slowest) + (i == taker) for i, n in enumerate(layers)] for taker in range(stages))
        best = min([layers, *filter(all, moves)], key=lambda each: sorted(costs(each), reverse=True))
        if best == layers:
            return tuple(layers)
        layers = best


def _refusal(rule: str, asked: Layout, ranks: int, model: Sizes, seq_len: int, more_ranks: str) -> InputError:
    def distance(layout: Layout) -> tuple[float, int]:
        steps = sum(abs(math.log(getattr(layout, name) / getattr(asked, name))) for name in (*_SPLITS, "expert"))
        return round(steps, 6), -layout.data_ranks

    options = [more_ranks] if more_ranks else []
    working = (layout for layout in _layouts(asked, ranks, model) if not _broken_rule(layout, model, seq_len))
    for layout in sorted(working, key=distance)[:_SUGGESTIONS]:
        changed = [name for name in (*DIMENSIONS, "expert") if getattr(layout, name) != getattr(asked, name)]
        options.append(" ".join(f"parallel.{name}={getattr(layout, name)}" for name in changed))
    listed = "".join(f"\n  {option}" for option in options[:_SUGGESTIONS])
    return InputError(f"This layout is impossible: {rule}. The nearest that work:{listed}")


def _layouts(asked: Layout, ranks: int, model: Sizes) -> Iterator[Layout]:
    for split in _splits(asked, ranks, model):
        replicate = asked.replicate if split.shard % asked.replicate == 0 else 1
        for expert in (size for size in _divisors(ranks) if size <= asked.expert):
            yield replace(split, replicate=replicate, shard=split.shard // replicate, expert=expert)


def _splits(base: Layout, ranks: int, model: Sizes) -> Iterator[Layout]:
    """Those whose cut of the heads the model allows. `shard` takes the ranks that are left."""
    for tensor in _divisors(ranks):
        for ulysses in _divisors(ranks // tensor):
            if model.broken_rule(Layout(tensor=tensor, ulysses=ulysses)):
                continue
            for ring in _divisors(ranks // (tensor * ulysses)):
                cut, rest = replace(base, tensor=tensor, ulysses=ulysses, ring=ring), ranks // (tensor * ulysses * ring)
                for pipeline in (size for size in _divisors(rest) if size <= model.depth):
                    yield replace(cut, pipeline=pipeline, replicate=1, shard=rest // pipeline)


@functools.cache
def _divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})
