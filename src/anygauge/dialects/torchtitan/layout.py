"""The ranks, and the examples in a step, which follow from them."""

import itertools
import math

from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import plain
from anygauge.dialects.torchtitan.flavours import Flavour
from anygauge.dialects.torchtitan.keys import keys_in

_SCHEDULES = {  # the nearest of ours, and the stages that each rank has by default
    "1F1B": ("1f1b", 1),
    "GPipe": ("1f1b", 1),
    "PipelineScheduleSingle": ("1f1b", 1),
    "Interleaved1F1B": ("interleaved", 2),
    "LoopedBFS": ("interleaved", 2),
    "PipelineScheduleMulti": ("interleaved", 2),
    "InterleavedZeroBubble": ("zero_bubble", 2),
    "ZBVZeroBubble": ("zero_bubble", 2),
    "DualPipeV": ("zero_bubble", 2),
}
_RANK_TOKENS, _STEP_TOKENS = "training.num_tokens_per_microbatch_per_dp_rank", "training.num_tokens_per_train_step"
_PIPELINE = "parallelism.pipeline_parallel_"
_PARTS = "parallelism.module_fqns_per_model_part"
_SPLITS = ("split_points", "layers_per_stage", "first_stage_less_layers", "last_stage_less_layers")
_SPLIT_KEYS = (_PARTS, *(_PIPELINE + name for name in _SPLITS))
_OFFLOADS = ("training.enable_cpu_offload", "optimizer.swap_optimizer", "optimizer.virtual_optimizer")


def read_layout(reading: Reading, flavour: Flavour | None) -> int:
    """Returns the data-parallel ranks, of all fault-tolerant groups."""
    replicate, shard = (reading[f"parallelism.data_parallel_{kind}_degree"] for kind in ("replicate", "shard"))
    tensor, context, pipeline, expert, expert_tensor = (
        reading[f"parallelism.{kind}_parallel_degree"]
        for kind in ("tensor", "context", "pipeline", "expert", "expert_tensor")
    )
    if flavour and not flavour.has_experts:
        expert = expert_tensor = 1
        reading.pass_over("this model has no experts", *keys_in("parallelism.expert_"))
    reading.settings |= {
        "parallel.replicate": replicate if replicate > 1 else None,
        "parallel.shard": shard if shard > 0 else None,
        "parallel.tensor": tensor,
        "parallel.sequence": tensor > 1 and reading["parallelism.enable_sequence_parallel"],
        "parallel.ulysses" if reading["parallelism.enable_custom_context_parallel"] else "parallel.ring": context,
        "parallel.pipeline": pipeline,
        "parallel.expert": expert,
        "parallel.offload_optimizer": any(reading[key] for key in _OFFLOADS),
    }
    _read_pipeline(reading, pipeline, flavour)
    _read_dry_run(reading)
    fewest_shards = math.lcm(expert * expert_tensor, context * tensor) // (context * tensor)
    in_group = (
        replicate * shard if shard > 0 else reading.data_ranks(tensor * context * pipeline, replicate * fewest_shards)
    )
    data_ranks = in_group * _read_groups(reading)

    local, whole = reading["training.local_batch_size"], reading["training.global_batch_size"]
    rows = local  # of a micro-batch
    if reading[_RANK_TOKENS] or (reading["version"] == "2026-08" and not reading.has("training.local_batch_size")):
        micro_batches = reading["parallelism.num_pp_microbatches"] if pipeline > 1 else 1
        rows = _windows(reading, _RANK_TOKENS, reading[_RANK_TOKENS] or 16_384)
        local = rows * micro_batches
    if reading[_STEP_TOKENS] > 0:
        whole = _windows(reading, _STEP_TOKENS, reading[_STEP_TOKENS])
    if reading["version"] == "2026-08" and rows and not reading.overridden("train.batch_size", "data.mode"):
        if whole > 0 and whole % rows:
            reading.refuse(_STEP_TOKENS, "it must be a whole number of micro-batches")
        reading.settings["data.pack_factor"], local, whole = rows, local // rows, whole // rows  # one is an example
    if whole >= 0:
        reading.settings["train.batch_size"] = whole
        reading.pass_over("training.global_batch_size is set, and micro-batches are ours", "training.local_batch_size")
    elif shard > 0:
        reading.settings["train.batch_size"] = local * data_ranks
    else:
        reading.batch_by_ranks(local, data_ranks)
    return int(data_ranks)


def _windows(reading: Reading, key: str, tokens: int) -> int:
    count, rest = divmod(tokens, int(reading["training.seq_len"]))
    if rest and not reading.overridden("train.batch_size"):
        reading.refuse(key, "it must be a multiple of training.max_context_length")
    return count


def _read_dry_run(reading: Reading) -> None:
    if not reading.choose("comm.mode", {"default": False, "fake_backend": True}):
        return
    reading.found.dry_run = True
    if reading.ranks():
        return
    ranks = plain(reading.around.environment.get("NGPU"))
    if type(ranks) is int and ranks > 0:
        reading.settings["launch.procs"] = ranks
    else:
        reading.found.problems.append("A dry run needs the number of ranks. Set the variable NGPU, or launch.procs.")


def _read_groups(reading: Reading) -> int:
    if not reading["fault_tolerance.enable"]:
        reading.pass_over("fault tolerance is off", *keys_in("fault_tolerance."))
        return 1
    if not (groups := reading["fault_tolerance.group_size"]):
        reading.found.problems.append("fault_tolerance.group_size is missing. Set it to the number of groups.")
    if groups > 1:
        reading.settings |= {
            "launch.groups": groups,
            "launch.group": reading["fault_tolerance.replica_id"],
            "launch.min_groups": reading["fault_tolerance.min_replica_size"],
        }
        reading.change(
            "fault_tolerance.enable",
            "the live groups take over a missing group's examples, and each has its own folder, group-N",
        )
    return int(groups or 1)


def _read_pipeline(reading: Reading, ranks: int, flavour: Flavour | None) -> None:
    if ranks == 1:
        return reading.pass_over("there is no pipeline", f"{_PIPELINE}schedule", *_SPLIT_KEYS)
    schedule, per_rank = reading.choose(f"{_PIPELINE}schedule", _SCHEDULES) or ("1f1b", 1)
    depth = reading.native("model.overrides.num_hidden_layers") or (flavour and flavour.config["num_hidden_layers"])
    depth = depth if type(depth) is int else None
    if schedule == "interleaved" and depth and depth < 2 * ranks:  # torchtitan lets a stage have no layer
        schedule, per_rank = "1f1b", 1
    reading.settings["parallel.pipeline_schedule"] = schedule
    stages = _stage_layers(reading, depth, ranks * per_rank) if depth and any(map(reading.has, _SPLIT_KEYS)) else []
    fits = (
        sum(stages) == depth
        and min(stages) > 0
        and len(stages) % ranks == 0
        and (len(stages) > ranks) == (per_rank > 1)
    )
    if fits and not reading.overridden("parallel.pipeline", "parallel.pipeline_schedule"):
        reading.settings["parallel.stage_layers"] = stages
    else:
        reading.pass_over("that split does not suit this pipeline, so the layers are divided evenly", *_SPLIT_KEYS)
    return None


def _stage_layers(reading: Reading, depth: int, stages: int) -> list[int]:
    if parts := reading[_PARTS]:
        return [sum(name.startswith("layers.") for name in part) for part in parts]
    if points := reading[f"{_PIPELINE}split_points"]:
        starts = [start for point in points if type(start := plain(point.removeprefix("layers."))) is int]
        return [end - start for start, end in itertools.pairwise([0, *starts, depth])]
    # The embedding and the head count as layers.
    first, last = (reading[f"{_PIPELINE}{end}_stage_less_layers"] for end in ("first", "last"))
    if per_stage := reading[f"{_PIPELINE}layers_per_stage"]:
        stages = math.ceil((depth + first + last) / per_stage)
    if stages > depth:
        return []
    each, spare = divmod(depth + first + last, stages)
    layers = [each + (stage < spare) for stage in range(stages)]
    layers[0] -= first
    layers[-1] -= last
    return layers
