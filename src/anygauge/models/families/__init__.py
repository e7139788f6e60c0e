"""The model families, by the `model_type` of their config.json."""

from anygauge.models.families.baichuan import Baichuan
from anygauge.models.families.llama import Family, Llama
from anygauge.models.families.mistral import Mistral
from anygauge.models.families.qwen import Qwen2, Qwen3

FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "baichuan": Baichuan,
}
