"""What an unknown job key was likely meant to be. A wrong guess costs more than none, so in doubt we list the keys."""

import re
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from typing import Any

from anygauge.job.errors import did_you_mean
from anygauge.job.schema import KEYS, SECTIONS, Job

_WHOLE_STEP = "train.batch_size, which counts the whole step"
_SECTION_NAMES = {
    "data": "dataset datasets",
    "lora": "peft adapter lora_config peft_config",
    "optimizer": "optim opt",
    "schedule": "scheduler lr_scheduler lr_schedule",
    "train": "training trainer training_args",
    "checkpoint": "ckpt checkpointing",
    "parallel": "parallelism distributed",
    "grpo": "rl rollout",
    "distill": "distillation kd gkd",
}
# Other trainers' names. One without a section means the same wherever it is written, and `.name` is top-level.
_KEY_NAMES = {
    "output": "output_dir out out_dir outdir output_path save_dir run_dir checkpoint.dir checkpoint.path",
    "model.source": "model_name model_name_or_path model_path model_id base_model pretrained_model_name_or_path "
    "model.name model.path model.id model.name_or_path model.base",
    "model.tokenizer": "tokenizer_name tokenizer_path",
    "model.quantization": "load_in_4bit load_in_8bit quantization_bit quantize qlora",
    "data.train": "dataset datasets dataset_name dataset_path train_file train_data data_files "
    "data.path data.file data.files data.name data.source",
    "data.val": "validation_file val_file eval_file eval_dataset data.validation data.valid data.eval data.dev",
    "data.val_size": "val_set_size validation_split val_split val_ratio validation_size eval_size",
    "data.test": "test_file",
    "data.seq_len": "max_length max_len max_seq_length max_seq_len seq_length sequence_len sequence_length cutoff_len "
    "block_size context_length",
    "data.max_rows": "max_samples max_train_samples",
    "data.columns": "text_field text_column dataset_text_field data.text data.fields",
    "data.template": "chat_template",
    "data.system": "system_prompt system_message",
    "data.train_on": "train_on_inputs train_on_prompt",
    "data.eos_token": "end_token eot_token stop_token",
    "data.drop_long_rows": "excess_length_strategy drop_long filter_overlong_prompts",
    "data.phases": "curriculum",
    "lora.experts": "target_parameters",
    "lora.rank": "r .rank lora.dim",
    "lora.dropout": ".dropout",
    "lora.targets": "target_modules lora.modules",
    "lora.extra_modules": "modules_to_save",
    "optimizer.kind": "optim optimizer optimizer.type optimizer.name",
    "optimizer.lr": "learning_rate max_lr peak_lr",
    "optimizer.betas": "beta1 beta2 adam_beta1 adam_beta2 optimizer.beta",
    "optimizer.betas or train.dpo_beta": "beta",
    "optimizer.eps": "epsilon adam_epsilon",
    "optimizer.weight_decay": "wd",
    "optimizer.clip_norm": "max_grad_norm grad_clip clip_grad gradient_clipping max_norm",
    "optimizer.param_groups": "parameter_groups lr_groups freeze frozen freeze_layers unfrozen_parameters "
    "loraplus_lr_ratio embedding_lr decoupled_lr optimizer.groups",
    "optimizer.muon_steps": "ns_steps newton_schulz_steps",
    "optimizer.muon_nesterov": "nesterov",
    "schedule.shape": "scheduler lr_scheduler lr_scheduler_type schedule.kind schedule.type schedule.name",
    "schedule.warmup_steps or schedule.warmup_ratio": "warmup",
    "schedule.warmup_steps": "num_warmup_steps warmup_iters",
    "train.batch_size": "batch bs global_batch_size train_batch_size",
    _WHOLE_STEP: "gradient_accumulation_steps gradient_accumulation grad_accum per_device_train_batch_size "
    "micro_batch_size",
    "train.steps": "max_steps num_steps total_steps iters max_iters train_iters",
    "train.epochs": "num_epochs num_train_epochs max_epochs n_epochs",
    "train.precision": "bf16 fp16 dtype torch_dtype mixed_precision",
    "train.log_every": "logging_steps log_interval log_steps",
    "train.eval_every": "eval_steps eval_interval eval_strategy evaluation_strategy",
    "train.keep_best": "load_best_model_at_end save_best",
    "train.metrics": "metric compute_metrics eval_metrics eval.metrics",
    "train.best_metric": "metric_for_best_model monitor",
    "train.patience": "early_stopping early_stopping_patience early_stop",
    "train.max_answer_tokens": "max_new_tokens generation_max_length",
    "train.dpo_beta": "pref_beta dpo.beta train.beta",
    "train.method": "algorithm trainer_type pref_loss train.objective",
    "train.tokens": "total_tokens train_tokens token_budget",
    "train.skip_steps": "skip_batches iterations_to_skip",
    "train.kto_weights": "desirable_weight undesirable_weight kto_chosen_weight kto_rejected_weight",
    "train.orpo_beta": "orpo_alpha orpo_lambda",
    "train.simpo_gamma": "gamma_beta_ratio",
    "train.reward_center_weight": "center_rewards_coefficient",
    "train.loss": "loss_fn compute_loss_func",
    "train.z_loss_weight": "z_loss z_loss_coef z_loss_multiplier",
    "train.router_z_loss_weight": "moe_z_loss_coeff router_z_loss_coef",
    "train.sinkhorn_routing": "sinkhorn",
    "train.forced_routing": "fix_router moe_force_load_balance moe_router_force_load_balancing",
    "train.expert_capacity_factor": "capacity_factor moe_expert_capacity_factor",
    "grpo.rewards": "reward reward_funcs reward_functions reward_fn",
    "grpo.pattern": "grpo.regex",
    "grpo.reward_model": "reward_model_name_or_path",
    "grpo.samples": "num_generations group_size grpo.n grpo.num_samples",
    "grpo.max_tokens": "max_completion_length max_response_length grpo.max_new_tokens",
    "grpo.kl_weight": "kl_coef kl_loss_coef grpo.beta grpo.kl",
    "grpo.mean_over": "loss_agg_mode grpo.loss_type",
    "grpo.scale_advantages": "scale_rewards",
    "grpo.clip_low": "clip_ratio clip_range grpo.epsilon",
    "grpo.clip_high": "epsilon_high clip_ratio_high",
    "grpo.ratio": "importance_sampling_level",
    "grpo.mask_cut": "mask_truncated_completions",
    "grpo.steps_per_round": "steps_per_generation generation_batch_size",
    "grpo.passes": "ppo_epochs grpo.num_iterations",
    "grpo.server": "use_vllm vllm vllm_server_base_url vllm_server_host",
    "grpo.server_wait": "vllm_server_timeout",
    "distill.teacher": "teacher_model teacher_model_name_or_path distill.model",
    "distill.answers": "lmbda on_policy",
    "distill.kl": "distill.beta distill.divergence",
    "distill.max_tokens": "distill.max_new_tokens distill.max_completion_length",
    "train.wandb_project": "wandb report_to wandb.project",
    "checkpoint.every": "save_steps save_every save_interval save_strategy checkpoint.steps checkpoint.epochs "
    "checkpoint.interval",
    "checkpoint.keep": "save_total_limit",
    "checkpoint.milestone_every": "keep_every save_retain_interval permanent_save_interval",
    "parallel.answers_at_once": "max_num_seqs",
    "parallel.recompute": "gradient_checkpointing activation_checkpointing",
    "parallel.tensor": "tp tensor_parallel tensor_parallel_size",
    "parallel.pipeline": "pp pipeline_parallel pipeline_parallel_size",
    "parallel.expert": "ep expert_parallel",
    "parallel.shard": "fsdp",
    "launch.procs": "gpus num_gpus devices nproc nproc_per_node num_processes",
    "launch.nodes": "nnodes num_nodes",
}
# These mean one thing in their own section, and likely another elsewhere.
_VAGUE = {
    "kind", "name", "source", "revision", "init", "mode", "shape", "every", "keep", "weights", "train", "val", "test",
    "group", "groups", "image", "version", "date", "timeout", "sequence", "resources", "rank", "dropout",
    "loss", "pattern", "ratio", "kl", "answers",
}  # fmt: skip

_SECTIONS = {name: name for name in SECTIONS} | {
    name: section for section, names in _SECTION_NAMES.items() for name in names.split()
}
_MEANINGS = {name: key for key, names in _KEY_NAMES.items() for name in names.split()} | {key: key for key in KEYS}


def unknown_key(key: str, value: Any) -> str:
    """The message for a key that no section has."""
    if isinstance(value, dict) and value and ("." not in key or key.partition(".")[2] in _SECTIONS):
        key = f"{key}.{next(iter(value))}"  # a section that is mistyped, or inside another
    written, name = ["", *re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key).lower().split(".")][-2:]
    section = _SECTIONS.get(written) or _mistyped(written, _SECTIONS)
    if meant := _meant(section or written, name):
        return f"Unknown key {key}. Did you mean {meant}?"
    if section := section if written else _SECTIONS.get(name) or _mistyped(name, _SECTIONS):
        return f"Unknown key {key}. The keys of {section} are {', '.join(SECTIONS[section].model_fields)}."
    return f"Unknown key {key}. The keys of a job are {', '.join(Job.model_fields)}."


def likely_key(key: str, keys: Iterable[str]) -> str:
    """`did_you_mean` for another trainer's keys. A shared section alone does not make two of them alike."""
    name = key.rpartition(".")[2]
    return did_you_mean(key, (each for each in keys if _are_alike(name, each.rpartition(".")[2])))


def _are_alike(a: str, b: str) -> bool:
    return SequenceMatcher(None, a, b).ratio() >= 0.7


def _meant(section: str, name: str) -> str | None:
    here, anywhere = _names_in(section), _names_anywhere()
    exact = here.get(name) or anywhere.get(f"{section}_{name}") or anywhere.get(name)
    head, _, rest = name.partition("_")  # as in lora_rank
    joined = _meant(_SECTIONS[head], rest) if head in _SECTIONS and rest else None
    joined = joined if joined and joined.startswith(f"{_SECTIONS[head]}.") else None
    return exact or _mistyped(name, here) or joined or _mistyped(name, anywhere)


def _names_in(section: str) -> dict[str, str]:
    return {name.rpartition(".")[2]: key for name, key in _MEANINGS.items() if name.rpartition(".")[0] == section}


def _names_anywhere() -> dict[str, str]:
    ours: dict[str, list[str]] = {}
    for key in KEYS:
        ours.setdefault(key.rpartition(".")[2], []).append(key)
    telling = {name: " or ".join(keys) for name, keys in ours.items() if name not in _VAGUE}
    return {name: key for name, key in _MEANINGS.items() if "." not in name and name not in _VAGUE} | telling


def _mistyped(word: str, meanings: Mapping[str, str]) -> str | None:
    """One slip is a typo. A short word is one slip from too many others, and a long one may have two."""
    slips = {name: _slips(word, name) for name in meanings if len(name) > 3 and abs(len(name) - len(word)) <= 2}
    close = [name for name in slips if slips[name] <= (2 if len(name) > 11 else 1) and _starts_alike(word, name)]
    return meanings[min(close, key=slips.__getitem__)] if close else None


def _starts_alike(word: str, name: str) -> bool:
    """Words that differ in their first letter, or min and max, are more often two words than a typo."""
    return bool(set(word[:2]) & set(name[:1])) and {word[:3], name[:3]} != {"min", "max"}


def _slips(a: str, b: str) -> int:
    """Letters added, dropped, changed or swapped with the next: the optimal string alignment distance."""
    rows = [list(range(len(b) + 1))]
    for i in range(1, len(a) + 1):
        rows.append(row := [i])
        for j in range(1, len(b) + 1):
            row.append(min(rows[i - 1][j] + 1, row[j - 1] + 1, rows[i - 1][j - 1] + (a[i - 1] != b[j - 1])))
            if i > 1 and j > 1 and a[i - 2 : i] == b[j - 2 : j][::-1]:
                row[j] = min(row[j], rows[i - 2][j - 2] + 1)
    return rows[-1][-1]
