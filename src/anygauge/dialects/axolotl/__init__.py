"""Axolotl's YAML."""

from anygauge.dialects.axolotl.keys import KEYS
from anygauge.dialects.axolotl.translation import translate
from anygauge.dialects.dialect import Dialect

DIALECT = Dialect("Axolotl", KEYS, translate)
