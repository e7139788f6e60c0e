"""Megatron routes together what one rank has of one micro-batch, so its layout is part of such a job."""

import math

from anygauge.dialects.megatron.fine_tuning import lacks_padding
from anygauge.dialects.reading import Reading


def translate(reading: Reading, pool: str | None) -> None:
    """After the other keys of routing. `pool` is what the balancing loss goes over, if there is one."""
    settings, examples = reading.settings, reading["micro_batch_size"] or 1
    by_rank = [
        key
        for key, is_on in (
            ("moe_router_load_balancing_type", settings["train.sinkhorn_routing"]),
            ("moe_expert_capacity_factor", settings.get("train.expert_capacity_factor")),
            ("fix_router", reading["fix_router"]),
        )
        if is_on
    ]
    if not (by_rank or pool):
        return
    size = 1 if pool == "example" or reading.native("launch.groups") not in (None, 1) else examples
    zigzag = bool(by_rank) and _zigzags(reading)
    parts, is_same = _parts(reading) if by_rank else (1, True)
    is_needed = size > 1 or parts > 1 or settings.get("data.attend_across_documents") is False
    if is_needed and settings.get("train.method") != "dpo":
        settings |= {"train.routing_group_size": size, "train.routing_parts": parts, "train.routing_zigzag": zigzag}
    if pool == "step" or (pool == "micro-batch" and size != examples):
        reading.differ("moe_aux_loss_coeff", f"the load is balanced over {size} of the examples, not over each {pool}")
    for key in by_rank:
        is_padded = lacks_padding(reading) and (key != "fix_router" or examples > 1)
        if is_padded or size != examples or not (is_same or (key == "fix_router" and _turns_fit(reading))):
            reading.differ(key, "it takes other tokens together than each of the original's ranks did")


def _parts(reading: Reading) -> tuple[int, bool]:
    """Into how many stretches the ranks cut an example, and whether each rank has one, or a zigzag's two."""
    context, tensor = reading["context_parallel_size"], _tensor_ranks(reading)
    if context * tensor == 1:
        return 1, True
    if lacks_padding(reading) or (reading["seq_length"] or 1) % (context * tensor):
        return 1, False
    if _zigzags(reading):
        return 2 * context, True
    # A ring's rank has an early and a late chunk, of each document if those are apart. Tensor ranks cut between them.
    is_one = not _has_ring(reading) or (tensor % 2 == 0 and not reading["reset_attention_mask"])
    return (context * tensor, True) if is_one else (1, False)


def _zigzags(reading: Reading) -> bool:
    """Whether each rank has an early and a late stretch of the whole example."""
    is_whole = not (reading["reset_attention_mask"] or reading["dataloader_inter_document_masking"])
    divides = (reading["seq_length"] or 1) % (2 * reading["context_parallel_size"]) == 0
    algorithm, is_general = reading["context_parallel_algo"], reading["attention_mask_type"] == "general"
    is_ring = _has_ring(reading) and algorithm in (None, "megatron_cp_algo", "kvallgather_cp_algo") and not is_general
    return is_ring and _tensor_ranks(reading) == 1 and is_whole and divides and not lacks_padding(reading)


def _turns_fit(reading: Reading) -> bool:
    """Whether all that a rank has goes around the experts a whole number of times, so that no cut shows."""
    tokens, context = reading["seq_length"] or 1, reading["context_parallel_size"]
    period = reading["num_experts"] + reading["num_zero_experts"]
    period //= math.gcd(period, reading["moe_router_topk"] * reading["micro_batch_size"])
    if reading["no_pad_to_seq_lengths"] or tokens % (context * _tensor_ranks(reading) * period):
        return False
    span = reading.settings.get("data.attention_span") or (1 if reading["reset_attention_mask"] else tokens)
    return not _has_ring(reading) or math.gcd(span, tokens) % (2 * context * period) == 0


def _tensor_ranks(reading: Reading) -> int:
    """That divide the tokens. The dispatcher alltoall_seq gathers them first."""
    gathers = reading["moe_token_dispatcher_type"] == "alltoall_seq"
    gathers = gathers and not (reading["fix_router"] and reading["moe_tp_extend_ep"])  # the turns come after that cut
    return int(reading["tensor_model_parallel_size"]) if reading["sequence_parallel"] and not gathers else 1


def _has_ring(reading: Reading) -> bool:
    return bool(reading["context_parallel_size"] > 1 and reading["context_parallel_algo"] != "ulysses_cp_algo")
