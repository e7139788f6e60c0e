"""Megatron-LM's `pretrain_gpt.py` and MindSpeed's additions to it, as flags or as YAML."""

from anygauge.dialects.dialect import Dialect
from anygauge.dialects.megatron import (
    data,
    experts,
    fine_tuning,
    layout,
    model,
    optimizer,
    other_models,
    rates,
    rotary,
    run,
    special_layers,
    vocabulary,
)
from anygauge.dialects.megatron.inert_keys import INERT
from anygauge.dialects.megatron.lacking_keys import LACKING
from anygauge.dialects.megatron.yaml_file import with_variables, without_sections
from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import table

_PARTS = (
    model,
    rotary,
    experts,
    special_layers,
    vocabulary,
    data,
    fine_tuning,
    layout,
    optimizer,
    rates,
    run,
    other_models,
)


def _translate(reading: Reading) -> None:
    other_models.refuse_them(reading)
    data.translate(reading)
    vocabulary.translate_tokenizer(reading)
    if run.translate(reading):
        model.leave_to_source(reading)
    else:
        model.translate(reading)
    experts.translate_balancing(reading)
    special_layers.translate_indexer_loss(reading)
    fine_tuning.translate_lora(reading)
    layout.translate(reading)
    optimizer.translate(reading)
    rates.translate(reading)


DIALECT = Dialect(
    "Megatron-LM",
    table(*(part.KEYS for part in _PARTS), special_layers.INDEXER_LOSS, LACKING, INERT),
    _translate,
    file_flag="yaml_cfg",
    file_replaces_flags=True,
    rearrange=without_sections,
    expand=with_variables,
)
