"""The named models, each as one of our presets and the keys of config.json that make it torchtitan's."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Flavour:
    preset: str
    config: dict[str, Any]
    masks_documents: bool = False
    mscale: float | None = None  # DeepSeek's, for YaRN
    init_style: str = "torchtitan"

    @property
    def has_experts(self) -> bool:
        return not self.config.keys().isdisjoint(("moe_intermediate_size", "num_local_experts"))

    @property
    def is_deepseek(self) -> bool:
        return self.mscale is not None


_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_LLAMA = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "max_position_embeddings": 131_072,
}
_SOFTMAX = {"q_lora_rank": None, "scoring_func": "softmax", "norm_topk_prob": False, "n_shared_experts": 2}


def _grouped(preset: str, *sizes: int, **more: Any) -> Flavour:
    return Flavour(preset, dict(zip((*_SIZES, "num_key_value_heads"), sizes, strict=True)) | more)


def _qwen(preset: str, *sizes: int, tied: bool = False, **more: Any) -> Flavour:
    return _grouped(preset, *sizes, head_dim=128, tie_word_embeddings=tied, **{"rope_theta": 1e6} | more)


def _qwen_moe(*sizes: int, experts: int, width: int, **more: Any) -> Flavour:
    return _qwen("qwen3_moe", *sizes, num_experts=experts, moe_intermediate_size=width, norm_topk_prob=True, **more)


def _deepseek(*sizes: float, mscale: float = 1.0, **more: Any) -> Flavour:
    mixture = ("first_k_dense_replace", "moe_intermediate_size", "n_routed_experts", "num_experts_per_tok")
    config = dict(zip((*_SIZES, *mixture, "routed_scaling_factor"), sizes, strict=True))
    config |= {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5} | more
    return Flavour("deepseek_v3", config | {"latent_norm_eps": config["rms_norm_eps"]}, mscale=mscale)


def _sparse(*sizes: float, **more: Any) -> Flavour:
    return replace(_deepseek(*sizes, rms_norm_eps=1e-6, **more), preset="deepseek_v32")


def _gpt_oss(*sizes: int, experts: int) -> Flavour:
    return _grouped("gpt_oss", *sizes, 64, 8, num_local_experts=experts)


def _masked(flavour: Flavour) -> Flavour:
    return replace(flavour, masks_documents=True)


# Vocabulary, width, feed-forward, layers, heads, key-value heads.
_LLAMA_DEBUG = _grouped("llama", 2048, 256, 768, 6, 16, 16, **_LLAMA)
_LLAMA_8B = _grouped("llama3_8b", 128_256, 4096, 14_336, 32, 32, 8, **_LLAMA)
_LLAMA3 = {
    "debugmodel": _LLAMA_DEBUG,
    "debugmodel_flex_attn": _masked(_LLAMA_DEBUG),
    "debugmodel_varlen_attn": _masked(_LLAMA_DEBUG),
    "8B": _LLAMA_8B,
    "8B_flex": _masked(_LLAMA_8B),
    "8B_varlen": _masked(_LLAMA_8B),
    "8b_debug_16die": _grouped("llama3_8b", 128_256, 4096, 14_336, 16, 32, 8, **_LLAMA),
    "70B": _grouped("llama3_70b", 128_256, 8192, 28_672, 80, 64, 8, **_LLAMA),
    "405B": _grouped("llama3_70b", 128_256, 16_384, 53_248, 126, 128, 8, **_LLAMA),
}
_QWEN3 = {
    "debugmodel": _qwen("qwen3", 2048, 256, 3072, 8, 16, 8, tied=True),
    "0.6B": _qwen("qwen3_600m", 151_936, 1024, 3072, 28, 16, 8, tied=True),
    "1.7B": _qwen("qwen3_600m", 151_936, 2048, 6144, 28, 16, 8, tied=True),
    "4B": _qwen("qwen3_600m", 151_936, 2560, 9728, 36, 32, 8, tied=True),
    "8B": _qwen("qwen3_600m", 151_936, 4096, 12_288, 36, 32, 8),
    "14B": _qwen("qwen3_600m", 151_936, 5120, 17_408, 40, 40, 8),
    "32B": _qwen("qwen3_600m", 151_936, 5120, 25_600, 64, 64, 8),
    "debugmodel_moe": _qwen_moe(2048, 256, 3072, 8, 16, 8, experts=64, width=768),
    "30B-A3B": _qwen_moe(151_936, 2048, 6144, 48, 32, 4, experts=128, width=768),
    "235B-A22B": _qwen_moe(151_936, 4096, 12_288, 94, 64, 4, experts=128, width=1536, rope_theta=5e6),
}

# Vocabulary, width, feed-forward, layers, heads; dense layers, an expert's width, experts, those chosen, their scale.
_DEEPSEEK_DEBUG = _deepseek(2048, 256, 1024, 6, 16, 1, 256, 8, 3, 1.0, mscale=0.7, **_SOFTMAX)
_DEEPSEEK_236B: dict[str, Any] = _SOFTMAX | {"q_lora_rank": 1536, "n_group": 8, "topk_group": 3}
_DEEPSEEK_V3 = {
    "debugmodel": _DEEPSEEK_DEBUG,
    "debugmodel_flex_attn": _masked(_DEEPSEEK_DEBUG),
    "16B": _masked(_deepseek(102_400, 2048, 10_944, 27, 16, 1, 1408, 64, 6, 1.0, mscale=0.7, **_SOFTMAX)),
    "236B": _masked(_deepseek(102_400, 5120, 12_288, 60, 128, 1, 1536, 160, 6, 16.0, **_DEEPSEEK_236B)),
    "671B": _masked(_deepseek(129_280, 7168, 18_432, 61, 128, 3, 2048, 256, 8, 2.5, n_group=8, topk_group=4)),
    "671B_debug": _deepseek(129_280, 128, 512, 4, 128, 3, 128, 8, 8, 2.5),
    "671B_debug_16die": _deepseek(129_280, 7168, 18_432, 61, 128, 3, 2048, 32, 8, 2.5),
    "671B_debug_128die": _deepseek(129_280, 7168, 18_432, 61, 128, 3, 2048, 256, 8, 2.5),
}
_DEEPSEEK_V32 = {
    "debugmodel": _sparse(129_280, 128, 1024, 4, 128, 3, 128, 8, 8, 1.0),
    "tinymodel": _sparse(129_280, 256, 512, 1, 4, 1, 256, 4, 2, 1.0),
    # It asks for a mask between documents, which its kind of attention never builds.
    "671B_debug_4_layers": _sparse(129_280, 7168, 18_432, 4, 128, 3, 2048, 256, 8, 2.5),
    "671B_debug_128die": _sparse(129_280, 7168, 18_432, 61, 128, 3, 2048, 256, 8, 2.5),
}
_GPT_OSS = {
    "debugmodel": _gpt_oss(201_088, 256, 2880, 4, experts=8),
    "20b": _gpt_oss(201_088, 2880, 2880, 24, experts=32),
    "120b": _gpt_oss(201_088, 2880, 2880, 36, experts=128),
}

# They replace these keys of whichever model hf_transformers.model names.
TRANSFORMERS_FLAVOURS = {
    name: dict(zip((*_SIZES[1:], "head_dim", "num_key_value_heads"), sizes, strict=False))
    | {"rms_norm_eps": 1e-5, "rope_theta": 10_000.0, "attention_bias": False, "initializer_range": 0.02}
    for name, sizes in (("debugmodel", (256, 768, 2, 16, 16, 16)), ("full", (4096, 11_008, 32, 32, 128)))
}
# As of August 2026, any other size is the model's own: the code that would derive some from the width never runs.
_DENSE_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_SOME_SIZES = (*_DENSE_SIZES, "num_experts", "num_experts_per_tok", "moe_intermediate_size")
LATER_TRANSFORMERS_FLAVOURS = {
    name: dict(zip(_SOME_SIZES, sizes, strict=False)) | more | {"initializer_range": 0.02}
    for name, sizes, more in (
        ("debugmodel", (256, 2, 16, 16), {}),
        ("full", (), {}),
        ("debugmodel_moe", (2048, 4, 16, 8, 8, 2, 128), {"expert_bias": True, "intermediate_size": 512}),
        (
            "full_moe",
            (2048, 48, 32, 4, 128, 8, 768),
            {"expert_bias": True, "norm_topk_prob": True, "rms_norm_eps": 1e-6},
        ),
    )
}

FLAVOURS = {
    "llama3": _LLAMA3,
    "llama3_ft": _LLAMA3,
    "qwen3": _QWEN3,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V32,
    "gpt_oss": _GPT_OSS,
    "simple_fsdp.llama3": _LLAMA3,
    "simple_fsdp.deepseek_v3": _DEEPSEEK_V3,
}

# torchtitan-npu's Python configs of June 2026 name other sizes than its TOML did. V3.2's 671B_debug_4_layers is left
# out: its positions go by each document, even across windows, and its attention does not.
_SMALL_HEADS = {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
NPU_FLAVOURS = {
    "deepseek_v3": {
        "671B_debug": _DEEPSEEK_V3["671B_debug"],
        "671B_debug_4layers_256experts": _deepseek(129_280, 7168, 18_432, 4, 128, 3, 2048, 256, 8, 2.5),
        "671B_debug_16die": _deepseek(129_280, 7168, 18_432, 4, 128, 3, 2048, 8, 8, 2.5),
        "671B_debug_128die": _DEEPSEEK_V3["671B_debug_128die"],
    },
    "deepseek_v32": {
        "smoketest": _sparse(129_280, 128, 256, 2, 4, 1, 64, 8, 8, 1.0, **_SMALL_HEADS),
        "671B_debug_128die": _DEEPSEEK_V32["671B_debug_128die"],
    },
}


# From June 2026 on. No token then sees another document, and some new weights are drawn otherwise.
_LATER = {
    "llama3": _LLAMA3
    | {
        "1B": _grouped("llama", 128_256, 2048, 8192, 16, 32, 8, tie_word_embeddings=True, **_LLAMA),
        "3B": _grouped("llama", 128_256, 3072, 8192, 28, 24, 8, tie_word_embeddings=True, **_LLAMA),
    },
    "qwen3": {
        name: replace(each, init_style="megatron" if each.has_experts else "transformers")
        for name, each in (_QWEN3 | {"debugmodel_non_fused_qkv": _QWEN3["debugmodel"]}).items()
    },
    "deepseek_v3": _DEEPSEEK_V3,
    "gpt_oss": {
        name: replace(each, init_style="torchtitan_gpt_oss")
        for name, each in (_GPT_OSS | {"debugmodel": _gpt_oss(2048, 256, 2880, 4, experts=8)}).items()
    },
}
LATER_FLAVOURS = {model: {name: _masked(each) for name, each in own.items()} for model, own in _LATER.items()}
