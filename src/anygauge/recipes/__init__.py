"""Ready jobs, to edit and run. Each module has `model`, `trainer`, `pretrain_recipe` and `finetune_recipe`."""

from anygauge.recipes import (
    baichuan_7b,
    deepseek_v3,
    deepseek_v32,
    llama3_8b,
    llama3_70b,
    mamba2_370m,
    qwen3_600m,
    tiny_deepseek_v3,
    tiny_deepseek_v32,
    tiny_llama,
    tiny_mamba2,
    tiny_qwen3_moe,
)

__all__ = [
    "baichuan_7b",
    "deepseek_v3",
    "deepseek_v32",
    "llama3_8b",
    "llama3_70b",
    "mamba2_370m",
    "qwen3_600m",
    "tiny_deepseek_v3",
    "tiny_deepseek_v32",
    "tiny_llama",
    "tiny_mamba2",
    "tiny_qwen3_moe",
]
