"""The configs that torchtitan ships for the models that we train, as of August 2026."""

from typing import Any

from anygauge.dialects.torchtitan.python_file import Imported

_Settings = dict[str, Any]


def _job(flavour: str, assets: str, lr: float, rows: int, length: int, steps: int, **sections: _Settings) -> _Settings:
    """The debug models have the assets of torchtitan's tests."""
    training = {"num_tokens_per_microbatch_per_dp_rank": rows * length, "max_context_length": length, "steps": steps}
    return _with(
        {
            "hf_assets_path": f"./assets/hf/{assets}" if assets else "./tests/assets/tokenizer",
            "lr": lr,
            "data": "c4" if assets else "c4_test",
            "model_spec": {"flavor": flavour},
            "training": training,
            "metrics": {} if assets else {"log_freq": 1},
            "checkpoint": {} if assets else {"interval": 10},
        },
        **sections,
    )


def _with(job: _Settings, **sections: _Settings) -> _Settings:
    return job | {name: job.get(name, {}) | keys for name, keys in sections.items()}


def _debug(flavour: str = "debugmodel", **sections: _Settings) -> _Settings:
    return _job(flavour, "", 8e-4, 8, 2048, 10, lr_scheduler={"warmup_steps": 2, "decay_ratio": 0.8}, **sections)


def _llama(size: str, lr: float, rows: int, steps: int, **sections: _Settings) -> _Settings:
    usual = {"profiler": {"enable_profiling": True, "profile_freq": 100}, "validator": {"freq": 500, "steps": 1200}}
    return _job(size, f"Llama-3.1-{size}", lr, rows, 8192, steps, **usual, **sections)


def _qwen(size: str, lr: float, rows: int, steps: int, warmup: int, every: int = 500) -> _Settings:
    saving = {"interval": every, "export_dtype": "float16"}
    return _job(size, f"Qwen3-{size}", lr, rows, 4096, steps, lr_scheduler={"warmup_steps": warmup}, checkpoint=saving)


def _float8(job: _Settings) -> _Settings:
    return _with(job, model_spec={"converters": [Imported("torchtitan.Float8LinearConverter.Config")]})


_IN_ORDER = {"shuffle": False}
_INTERLEAVED = {"pipeline_parallel_schedule": "Interleaved1F1B"}
_COSINE = {"decay_ratio": 0.8, "decay_type": "cosine", "min_lr_factor": 0.1}
_LONG_COSINE = _COSINE | {"warmup_steps": 2000}
_EIGHT_WAYS = {"tensor_parallel_degree": 8}
_ONE_SHARD = {"data_parallel_shard_degree": 1, "enable_sequence_parallel": False}

_LLAMA_DEBUG = _debug(dataloader=_IN_ORDER, parallelism=_INTERLEAVED, validator={"freq": 5, "steps": 10})
_LLAMA_DEBUG["validation_data"] = "c4_test"
_QWEN_DEBUG = _debug(dataloader=_IN_ORDER)
_QWEN_MOE: _Settings = {"lr_scheduler": {"warmup_steps": 2}, "checkpoint": {"export_dtype": "float16"}}
_DEEPSEEK_16B = _job(
    *("16B", "deepseek-moe-16b-base", 2.2e-4, 4, 4096, 1000), lr_scheduler=_COSINE, checkpoint={"interval": 10}
)
_SPLIT_16B = _with(_DEEPSEEK_16B, parallelism=_INTERLEAVED | {"expert_parallel_degree": 8})
_DEEPSEEK_671B = _with(
    _job("671B", "DeepSeek-V3.1-Base", 2.2e-4, 4, 4096, 10_000, lr_scheduler=_LONG_COSINE),
    parallelism=_INTERLEAVED | {"expert_parallel_degree": 2},
)

# By module, and by the names that follow the module's. Several differ only in their kernels.
_CONFIGS: dict[str, dict[str, _Settings]] = {
    "llama3": {
        "debugmodel debugmodel_varlen_attn debugmodel_dist_gemm debugmodel_ce_loss": _LLAMA_DEBUG,
        "debugmodel_float8": _float8(_LLAMA_DEBUG),
        "8b": _llama("8B", 3e-4, 1, 1000),
        "70b": _llama("70B", 1.5e-4, 8, 1000, parallelism=_EIGHT_WAYS),
        "405b": _float8(_llama("405B", 8e-5, 2, 3000, parallelism=_EIGHT_WAYS, lr_scheduler={"warmup_steps": 600})),
    },
    "qwen3": {
        "debugmodel debugmodel_flex_flash debugmodel_non_fused_qkv": _QWEN_DEBUG,
        "0_6b": _with(_qwen("0.6B", 3e-4, 4, 10, 2), metrics={"log_freq": 1}),
        "1_7b": _qwen("1.7B", 8e-4, 4, 100, 20, every=50),
        "14b": _qwen("14B", 8e-4, 4, 3000, 600),
        "32b": _qwen("32B", 8e-4, 2, 3000, 600),
        "30b_a3b": _qwen("30B-A3B", 8e-4, 2, 3000, 600),
        "moe_debug": _job("debugmodel_moe", "", 3e-4, 4, 4096, 10, dataloader=_IN_ORDER, **_QWEN_MOE),
        "moe_deepep": _with(
            _job("debugmodel_moe", "", 3e-4, 2, 512, 10, parallelism={"expert_parallel_degree": 4}, **_QWEN_MOE),
            checkpoint={"interval": 1000},
        ),
    },
    "deepseek_v3": {
        "debugmodel debugmodel_hybridep": _debug(),
        "debugmodel_mtp": _debug(model_spec={"num_mtp_layers": 1}),
        "debugmodel_minimal_async_ep": _debug(parallelism=_ONE_SHARD),
        "16b 16b_hybridep": _SPLIT_16B,
        "16b_minimal_async_ep": _with(_DEEPSEEK_16B, parallelism=_ONE_SHARD),
        "671b": _DEEPSEEK_671B,
        "671b_float8": _float8(_DEEPSEEK_671B),
    },
    "gpt_oss": {
        "debugmodel debugmodel_flex": _debug(validator={"freq": 5, "steps": 10}),
        "20b": _job("20b", "gpt-oss-20b", 8e-4, 1, 8192, 10_000, lr_scheduler=_LONG_COSINE),
        "120b": _job("120b", "gpt-oss-120b", 8e-4, 1, 8192, 10_000, lr_scheduler=_LONG_COSINE),
    },
}
NAMED = {
    module: {f"{module}_{name}": job for names, job in configs.items() for name in names.split()}
    for module, configs in _CONFIGS.items()
}


def adamw(**settings: Any) -> Imported:
    """What `default_adamw` gives."""
    group = Imported("torchtitan.ParamGroupConfig", {"pattern": ".*", "optimizer_name": "AdamW"})
    group.fields["optimizer_kwargs"] = {"lr": 8e-4, "betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.1} | settings
    return Imported("torchtitan.OptimizersContainer.Config", {"param_groups": [group]})


def named_config(module: str, name: str) -> Imported:
    """In the form that reading torchtitan's own file gives."""
    job = dict(NAMED[module][name])
    lr, data, validation_data = job.pop("lr"), job.pop("data"), job.pop("validation_data", None)
    sections = {key: Imported("torchtitan.Config", dict(keys)) for key, keys in job.items() if isinstance(keys, dict)}
    sections["model_spec"].name = f"torchtitan.models.{module}.model_registry"
    sections["dataloader"] = _loader(data, job.get("dataloader", {}))
    if validation_data:
        sections["validator"].fields["dataloader"] = _loader(validation_data, _IN_ORDER)
    return Imported("torchtitan.trainer.Trainer.Config", job | sections | {"optimizer": adamw(lr=lr)})


def _loader(data: str, keys: _Settings) -> Imported:
    packed = Imported(
        "torchtitan.ConcatThenSplitPackingConfig", {"dataset": Imported("torchtitan.DATASETS", {"[]": data})}
    )
    return Imported("torchtitan.GrainDataLoader.Config", {"dataset": packed} | keys)
