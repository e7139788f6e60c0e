"""TRL's command line and its YAML, with the keys that alignment-handbook and open-r1 add."""

from anygauge.dialects.dialect import Dialect
from anygauge.dialects.trl.keys import KEYS
from anygauge.dialects.trl.translation import translate

DIALECT = Dialect("TRL", KEYS, translate, file_flag="config")
