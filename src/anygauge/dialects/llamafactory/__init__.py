"""LLaMA-Factory, from 2023 to today, and the files that its jobs name."""

from anygauge.dialects.dialect import Dialect
from anygauge.dialects.llamafactory import v1
from anygauge.dialects.llamafactory.keys import KEYS
from anygauge.dialects.llamafactory.translation import translate

DIALECT = Dialect(
    "LLaMA-Factory", KEYS, translate, variant=lambda keys: v1.DIALECT if "train_dataset" in keys else None
)
