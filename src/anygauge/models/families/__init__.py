"""The model families that our decoder runs, by the `model_type` of their config.json."""

from anygauge.models.families import multimodal
from anygauge.models.families.baichuan import Baichuan
from anygauge.models.families.custom import Custom
from anygauge.models.families.deepseek import DeepSeekV3, DeepSeekV32
from anygauge.models.families.family import Family
from anygauge.models.families.gemma import Gemma2, Gemma3
from anygauge.models.families.gemma4 import Gemma4, Gemma4Unified
from anygauge.models.families.glm import Glm, Glm4, Glm4Moe
from anygauge.models.families.glm5 import Glm5
from anygauge.models.families.gpt_oss import GptOss
from anygauge.models.families.gpt_variants import GptVariants
from anygauge.models.families.granite import Granite, GraniteHybrid
from anygauge.models.families.llama import Llama
from anygauge.models.families.longcat import LongcatFlash
from anygauge.models.families.mamba2 import Mamba2
from anygauge.models.families.mistral import Ministral3, Mistral, Mixtral
from anygauge.models.families.nemotron_h import NemotronH
from anygauge.models.families.olmo import Olmo2, Olmo3
from anygauge.models.families.phi import Phi3
from anygauge.models.families.qwen import Qwen2, Qwen3, Qwen3Moe
from anygauge.models.families.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from anygauge.models.families.smollm3 import SmolLM3

# The first release ran every other type on transformers' code, and its runs and jobs must go on working.
FIRST_FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "baichuan": Baichuan,
    "deepseek_v3": DeepSeekV3,
    "deepseek_v32": DeepSeekV32,
    "kimi_k2": DeepSeekV3,
    "gpt": GptVariants,
    "mamba2": Mamba2,
}

FAMILIES: dict[str, type[Family]] = FIRST_FAMILIES | {
    "custom": Custom,
    "gemma2": Gemma2,
    "gemma3": multimodal.Gemma3Vision,
    "gemma3_text": Gemma3,
    "gemma4": multimodal.Gemma4Multimodal,
    "gemma4_text": Gemma4,
    "gemma4_unified": multimodal.Gemma4UnifiedMultimodal,
    "gemma4_unified_text": Gemma4Unified,
    "glm": Glm,
    "glm4": Glm4,
    "glm4_moe": Glm4Moe,
    "glm_moe_dsa": Glm5,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoehybrid": GraniteHybrid,
    "longcat_flash": LongcatFlash,
    "ministral3": Ministral3,
    "mistral3": multimodal.Mistral3,
    "mixtral": Mixtral,
    "nemotron_h": NemotronH,
    "olmo2": Olmo2,
    "olmo3": Olmo3,
    "phi3": Phi3,
    "qwen3_5": multimodal.Qwen35Vision,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe": multimodal.Qwen35MoeVision,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_vl": multimodal.Qwen3VL,
    "qwen3_vl_moe": multimodal.Qwen3VLMoe,
    "smollm3": SmolLM3,
}


def multimodal_family(model_type: str) -> type[multimodal.Multimodal] | None:
    family = FAMILIES.get(model_type)
    return family if family and issubclass(family, multimodal.Multimodal) else None
