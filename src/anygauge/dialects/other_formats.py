"""The job files of trainers that we don't read, so that none is taken for a dialect that shares some of its keys."""

from collections.abc import Collection

# Any one of these keys, or a key below it, is found only in that format.
_SIGNS = {
    "NeMo Automodel": "step_scheduler model._target_",
    "NeMo RL": "policy.model_name",
    "NeMo 1": "exp_manager",
    "torchtune": "model._component_",
    "ms-swift": "train_type tuner_type sft_type rlhf_type",
    "verl": "actor_rollout_ref worker.actor model.partial_pretrain",
    "LitGPT": "train.lr_warmup_steps",
    "Nanotron": "tokens.train_steps",
    "LLM Foundry": "train_loader",
    "GPT-NeoX": "pipe_parallel_size pipe-parallel-size",
    "mlx-lm": "fine_tune_type lora_parameters",
    "Oumi": "training.trainer_type",
    "open-instruct": "dataset_mixer_list reduce_loss checkpointing_steps",
}


def other_format(keys: Collection[str]) -> str | None:
    """`keys` are a file's, with dotted names."""
    starts = {".".join(key.split(".")[:depth]) for key in keys for depth in (1, 2)}
    return next((name for name, signs in _SIGNS.items() if not starts.isdisjoint(signs.split())), None)
