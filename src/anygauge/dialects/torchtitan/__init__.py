"""torchtitan and torchtitan-npu: a TOML file, or `--module` and `--config`; and dotted flags that win over either."""

from anygauge.dialects.dialect import Dialect
from anygauge.dialects.reading import Reading
from anygauge.dialects.torchtitan.data import read_data
from anygauge.dialects.torchtitan.groups import read_groups
from anygauge.dialects.torchtitan.keys import KEYS
from anygauge.dialects.torchtitan.layout import read_layout
from anygauge.dialects.torchtitan.lora import read_lora
from anygauge.dialects.torchtitan.model import read_model
from anygauge.dialects.torchtitan.python_config import with_named_config
from anygauge.dialects.torchtitan.training import read_training


def _translate(reading: Reading) -> None:
    flavour = read_model(reading)
    read_lora(reading, flavour)
    data_ranks = read_layout(reading, flavour)
    read_data(reading, flavour, data_ranks)
    read_training(reading)
    read_groups(reading, flavour)


DIALECT = Dialect("torchtitan", KEYS, _translate, file_flag="job.config_file", with_named=with_named_config)
