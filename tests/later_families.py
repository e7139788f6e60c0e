"""Tiny shapes of the families that came after the first release. Between them they use every feature of each."""

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

GEMMA2 = {"head_dim": 16, "query_pre_attn_scalar": 5, "sliding_window": 6}
GEMMA3 = GEMMA2 | {
    "layer_types": [SLIDING, FULL],
    "rope_parameters": {
        FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
    },
}
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 6, "final_logit_softcapping": 2.0}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 20,
    "vocab_size_per_layer_input": 333,
}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 2}
GEMMA4_MOE = GEMMA4_LARGE | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
GEMMA4_MOE |= {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 16}

MIXTURE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
QWEN_HYBRID = {"head_dim": 16, "layer_types": [LINEAR, FULL], "partial_rotary_factor": 0.5}
QWEN_HYBRID |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
QWEN_HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
QWEN35 = QWEN_HYBRID | {"rope_parameters": MROPE}
SHARED_EXPERT = MIXTURE | {"shared_expert_intermediate_size": 24}

NEMOTRON = {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 6, "n_groups": 2, "ssm_state_size": 12}
NEMOTRON |= {"n_routed_experts": 8, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 24}
NEMOTRON |= {"chunk_size": 16, "routed_scaling_factor": 1.5}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.6, "residual_multiplier": 0.4, "logits_scaling": 2.5}
GRANITE4 = GRANITE | {"layer_types": [LINEAR, FULL], "shared_intermediate_size": 24, "intermediate_size": 16}
GRANITE4 |= {"mamba_n_heads": 8, "mamba_d_state": 12, "mamba_chunk_size": 16}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 9.0]}
MINISTRAL3 = {"head_dim": 16, "sliding_window": 30}
MINISTRAL3["rope_parameters"] = YARN | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5}

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP = _VISION | {"image_size": 8, "patch_size": 4}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_GEMMA4_VISION = _VISION | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 8}
_TIED = {"tie_word_embeddings": True}
_QWEN3_VL = {"head_dim": 8, "rope_parameters": MROPE}

LATER_FAMILIES = {
    "gemma2": ("gemma2", GEMMA2 | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4-small": ("gemma4_text", GEMMA4_SMALL),
    "gemma4-moe": ("gemma4_text", GEMMA4_MOE),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4_LARGE),
    "gpt-oss": (
        "gpt_oss",
        {"head_dim": 16, "sliding_window": 6, "intermediate_size": 24, "swiglu_limit": 0.9}
        | {"num_local_experts": 8, "num_experts_per_tok": 2, "rope_parameters": YARN | {"truncate": False}},
    ),
    "qwen3.5": ("qwen3_5_text", QWEN35),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN35 | SHARED_EXPERT),
    "qwen3-next": ("qwen3_next", QWEN_HYBRID | SHARED_EXPERT | {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "nemotron-h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M*-E", "num_hidden_layers": 4}),
    "nemotron-latent": (
        "nemotron_h",
        NEMOTRON | {"hybrid_override_pattern": "ME*", "moe_latent_size": 12, "mlp_bias": True, "n_group": 2},
    ),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "granite4": ("granitemoehybrid", GRANITE4 | {"mamba_n_groups": 2}),
    "granite4-dense": ("granitemoehybrid", GRANITE4 | {"num_local_experts": 0, "position_embedding_type": "rope"}),
    "phi3": ("phi3", {"sliding_window": 5}),
    "phi4-mini": (
        "phi3",
        {"partial_rotary_factor": 0.75, "rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
    ),
    "olmo2": ("olmo2", {"attention_bias": True}),
    "olmo3": ("olmo3", {"layer_types": [SLIDING, FULL], "sliding_window": 6, "rope_scaling": YARN}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6}),
    "ministral3": ("ministral3", MINISTRAL3),
    "mixtral": ("mixtral", {"intermediate_size": 16, "sliding_window": 7}),
    "glm": ("glm", {"head_dim": 16}),
    "glm4": ("glm4", {"head_dim": 16}),
    "glm4-moe": (
        "glm4_moe",
        {"head_dim": 16, "use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5}
        | {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 2},
    ),
    "glm5": (
        "glm_moe_dsa",
        {"num_hidden_layers": 4, "num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16, "v_head_dim": 12}
        | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "first_k_dense_replace": 2, "index_topk_pattern": "FSFS"}
        | {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        | {"index_n_heads": 24, "index_head_dim": 12, "index_topk": 6},
    ),
    "longcat": (
        "longcat_flash",
        {"num_hidden_layers": 4, "num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16, "v_head_dim": 12}
        | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "head_dim": 8, "routed_scaling_factor": 2.5}
        | {"n_routed_experts": 8, "zero_expert_num": 4, "moe_topk": 3, "expert_ffn_hidden_size": 16},
    ),
    "gemma3-vision": ("gemma3", {"text_config": GEMMA3, "vision_config": _SIGLIP, "mm_tokens_per_image": 4}),
    "gemma4-vision": ("gemma4", {"text_config": GEMMA4_SMALL, "vision_config": _GEMMA4_VISION}),
    "gemma4-unified-vision": ("gemma4_unified", {"text_config": GEMMA4_LARGE}),
    "mistral3": (
        "mistral3",
        {"text_config": MINISTRAL3 | {"model_type": "ministral3"}, "tie_word_embeddings": False}
        | {"vision_config": _SIGLIP | {"model_type": "pixtral", "head_dim": 8}, "image_token_index": 330},
    ),
    "qwen3.5-vision": ("qwen3_5", {"text_config": QWEN35 | _TIED, "vision_config": _QWEN_VISION} | _TIED),
    "qwen3.5-moe-vision": ("qwen3_5_moe", {"text_config": QWEN35 | SHARED_EXPERT, "vision_config": _QWEN_VISION}),
    "qwen3-vl": ("qwen3_vl", {"text_config": _QWEN3_VL, "vision_config": _QWEN_VISION}),
    "qwen3-vl-moe": (
        "qwen3_vl_moe",
        {"text_config": _QWEN3_VL | MIXTURE | {"moe_intermediate_size": 12}, "vision_config": _QWEN_VISION},
    ),
}
MULTIMODAL = {model_type for model_type, keys in LATER_FAMILIES.values() if "text_config" in keys}
