"""LoRA and QLoRA as remedies for a job that does not fit."""

from dataclasses import replace
from typing import Any

from anygauge.job.schema import LoraSection
from anygauge.models.spec import ModelSpec

_RANK = 16


def adapter_remedies(spec: ModelSpec) -> list[tuple[dict[str, Any], ModelSpec]]:
    """Those that the job allows and does not use yet: the keys to set, and the model that they give."""
    objective = spec.objective
    needs_all_weights = objective.bias_rate or objective.mtp_weight or objective.indexer == "warmup"
    if needs_all_weights or not spec.pretrained:
        return []
    remedies = []
    keys: dict[str, Any] = {}
    if spec.lora is None:
        keys = {"lora.rank": _RANK}
        spec = replace(spec, lora=LoraSection(rank=_RANK), objective=replace(objective, indexer="frozen"))
        remedies.append((keys, spec))
    if "fused_linear" in spec.compared_features and spec.quantization != "nf4":
        keys = keys | {"model.quantization": "nf4"} | ({"train.precision": "auto"} if spec.fp8 else {})
        remedies.append((keys, replace(spec, quantization="nf4", fp8=False)))
    return remedies
