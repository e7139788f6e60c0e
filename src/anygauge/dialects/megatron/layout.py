"""How the ranks divide the work, and what is recomputed or kept on the host."""

import math

from pydantic import NonNegativeInt, PositiveInt

from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import Renamed, into, table
from anygauge.job.section import Ranks

# A later line wins over an earlier one.
_SWITCHES = (
    ("parallel.sequence", True, "sequence_parallel"),
    ("parallel.sharding", "optimizer", "use_distributed_optimizer"),
    ("parallel.sharding", "full", "use_torch_fsdp2 use_custom_fsdp use_megatron_fsdp enable_zero3 layerzero"),
    ("parallel.recompute", "selective", "recompute_activations recompute_activation_function recompute_norm"),
    ("parallel.recompute", "full", "checkpoint_activations"),
    (
        "parallel.offload_activations",
        True,
        "swap_attention smart_swap cpu_offloading fine_grained_activation_offloading",
    ),
    ("parallel.offload_optimizer", True, "optimizer_cpu_offload swap_optimizer"),
)

# None of these is copied, because the vocabulary and the batch follow the job's own layout whatever overrides it.
KEYS = table(
    {name: into(native, bool, False) for native, _, names in _SWITCHES for name in names.split()},
    {
        "tensor_model_parallel_size": into("parallel.tensor", Ranks, 1),
        "model_parallel_size": Renamed("tensor_model_parallel_size"),
        "pipeline_model_parallel_size": into("parallel.pipeline", Ranks, 1),
        "expert_model_parallel_size": into("parallel.expert", Ranks, 1),
        "expert_tensor_parallel_size": into("the fewest ranks; experts are never cut", Ranks),
        "context_parallel_size": into("parallel.ulysses, parallel.ring", Ranks, 1),
        "context_parallel_algo": into("parallel.ulysses, parallel.ring", str),
        "ulysses_degree_in_cp": into("parallel.ulysses", Ranks),
        "cp_comm_type": into("parallel.ulysses, parallel.ring", list[str], ["p2p"]),
        "hierarchical_context_parallel_sizes": into("parallel.ulysses, parallel.ring", list[Ranks]),
        "num_distributed_optimizer_instances": into("parallel.replicate", Ranks, 1),
        "virtual_pipeline_model_parallel_size": into("parallel.pipeline_schedule, stage_layers", Ranks),
        "num_virtual_stages_per_pipeline_rank": Renamed("virtual_pipeline_model_parallel_size"),
        "num_layers_per_virtual_pipeline_stage": into("parallel.pipeline_schedule, stage_layers", PositiveInt),
        "decoder_first_pipeline_num_layers": into("parallel.stage_layers", NonNegativeInt),
        "decoder_last_pipeline_num_layers": into("parallel.stage_layers", NonNegativeInt),
        "num_layers_in_first_pipeline_stage": Renamed("decoder_first_pipeline_num_layers"),
        "num_layers_in_last_pipeline_stage": Renamed("decoder_last_pipeline_num_layers"),
        "num_layer_list": into("parallel.stage_layers", list[NonNegativeInt]),
        "recompute_granularity": into("parallel.recompute", str),
        "activations_checkpoint_method": Renamed("checkpoint_activations", bool),
    },
)

_ALGORITHMS = {
    "ulysses_cp_algo": "ulysses",
    "mamba_cp_algo": "ulysses",
    "megatron_cp_algo": "ring",
    "adaptive_cp_algo": "ring",
    "kvallgather_cp_algo": "ring",
    "hybrid_cp_algo": "both",
    "hybrid_adaptive_cp_algo": "both",
}
_EXCHANGES = {"a2a": "ulysses", "a2a+p2p": "both"}


def translate(reading: Reading) -> None:
    settings = reading.settings
    settings |= {native: value for native, value, names in _SWITCHES if any(reading[name] for name in names.split())}
    if reading["recompute_granularity"]:
        kinds = {"selective": "selective", "full": "full"}
        settings["parallel.recompute"] = reading.choose("recompute_granularity", kinds)
    for ours in ("tensor", "pipeline", "expert"):
        settings[f"parallel.{ours}"] = reading[f"{ours}_model_parallel_size"]
    if (copies := reading["num_distributed_optimizer_instances"]) > 1:
        settings["parallel.replicate"] = copies
    if reading["context_parallel_size"] > 1:
        _context(reading, reading["context_parallel_size"])
    if reading["pipeline_model_parallel_size"] > 1:
        _stages(reading, reading["pipeline_model_parallel_size"])


def data_ranks(reading: Reading) -> int:
    tensor = reading["tensor_model_parallel_size"]
    per_stage = tensor * reading["context_parallel_size"]
    experts = reading["expert_model_parallel_size"] * (reading["expert_tensor_parallel_size"] or tensor)
    return reading.data_ranks(
        per_stage * reading["pipeline_model_parallel_size"], math.lcm(experts, per_stage) // per_stage
    )


def _context(reading: Reading, ranks: int) -> None:
    if reading["context_parallel_algo"]:
        kind, degree = reading.choose("context_parallel_algo", _ALGORITHMS), reading["ulysses_degree_in_cp"]
    else:
        kind = _EXCHANGES.get(next(iter(reading["cp_comm_type"]), ""))
        degree = next(iter(reading["hierarchical_context_parallel_sizes"] or ()), None)
    ulysses = degree if kind == "both" else ranks if kind == "ulysses" else 1
    if not ulysses or ranks % ulysses:
        return reading.found.problems.append(
            f"ulysses_degree_in_cp, or the first of hierarchical_context_parallel_sizes, must divide "
            f"context_parallel_size ({ranks}). Set it."
        )
    if ulysses < ranks and reading.native("model.overrides.attention_dropout"):
        ulysses = ranks
        reading.change("context_parallel_size", "these ranks trade heads, because our ring has no attention dropout")
    reading.settings |= {"parallel.ulysses": ulysses, "parallel.ring": ranks // ulysses}
    return None


def _stages(reading: Reading, ranks: int) -> None:
    """Stages that the job does not settle, or that no longer fit its overrides, are left to our own balancing."""
    depth = reading.native("model.overrides.num_layers") or reading.settings.get("model.overrides.num_hidden_layers")
    layers = depth if type(depth) is int and depth else reading["num_layers"] or 0
    per_rank = reading["virtual_pipeline_model_parallel_size"] or 1
    if each := reading["num_layers_per_virtual_pipeline_stage"]:
        per_rank = max(1, math.ceil(layers / (ranks * each)))
    if layers and ranks * per_rank > layers:
        return
    if per_rank > 1:
        reading.settings["parallel.pipeline_schedule"] = "interleaved"
    if not layers or reading.overridden("parallel.pipeline", "parallel.pipeline_schedule"):
        return
    first, last = ([n] if (n := reading[f"decoder_{end}_pipeline_num_layers"]) else [] for end in ("first", "last"))
    between = ranks * per_rank - len(first + last)
    stages = reading["num_layer_list"] or first + [(layers - sum(first + last)) // (between or 1)] * between + last
    if sum(stages) == layers and len(stages) == ranks * per_rank and min(stages) > 0:
        reading.settings["parallel.stage_layers"] = stages
