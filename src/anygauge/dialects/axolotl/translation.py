"""An Axolotl job: its model, its method, and the defaults that it works out for the Trainer."""

import re
from typing import Any

from anygauge.dialects.axolotl.datasets import read_datasets
from anygauge.dialects.axolotl.keys import ATTENTION_SWITCHES, OWN_NAMES
from anygauge.dialects.hf_trainer.lora import read_8_bits, read_lora, read_lora_plus, without_lora
from anygauge.dialects.hf_trainer.trainer import read_trainer
from anygauge.dialects.reading import Reading, raise_problems
from anygauge.dialects.rules import OUR_FP8, plain
from anygauge.dialects.trl.methods import read_method

_TRAINERS = {None: "sft", "dpo": "dpo", "kto": "kto", "orpo": "orpo", "simpo": "cpo", "grpo": "grpo"}
_PLUGINS_OF_SPEED = re.compile(r"axolotl\.integrations\.(cut_cross_entropy|liger|kernels|expert_parallel|swanlab)\.\w+")
_PLAIN_PATTERN = re.compile(r"\^?(?P<start>([\w.]|\[[\d-]+\](?!$))+?)(\.\*)?(?P<whole>\$)?")
_USUAL_WARMUP, _LONGEST_WARMUP = 0.03, 100
_PACKS_AT_ONCE = 10_000
_PACKING_KERNELS = re.compile("flash|flex|xformers|sage")


def translate(job: Reading) -> None:
    job.require("base_model", "learning_rate")
    for own, other in OWN_NAMES.items():
        if job.has(other) and job.spelling(other) == other:
            job.refuse(other, f"Axolotl does not read it. Write {own}, or remove it")
    if not (trainer := "reward" if job["reward_model"] else job.choose("rl", _TRAINERS)):
        return raise_problems(job.found)
    _model(job)
    _adapter(job)
    _rates_by_name(job)
    _tokens(job, trainer)
    read_datasets(job, trainer)
    _trainer_defaults(job)
    model_ranks = job["tensor_parallel_size"] * job["context_parallel_size"]
    fewest = job["dp_shard_size"] * job["dp_replicate_size"]
    read_trainer(job, job["wandb_project"], model_ranks, fewest)
    _after_the_trainer(job)
    _step(job, trainer, job.data_ranks(model_ranks, fewest))
    return read_method(job, trainer, model_ranks)


def _model(job: Reading) -> None:
    overrides = dict(job["overrides_of_model_config"] or {})
    if overrides.pop("output_router_logits", None):
        job.refuse("overrides_of_model_config", "for a balancing loss, set train.balance_loss_weight in its place")
    job.settings |= {"model.overrides": overrides or None, "model.init": "random" if job["reinit_weights"] else None}
    if job["base_model_config"] not in (None, job["base_model"]):
        job.refuse("base_model_config", "the config is the model's own. Change it with overrides_of_model_config")
    if others := [each for each in job["plugins"] or () if not _PLUGINS_OF_SPEED.fullmatch(each)]:
        job.refuse("plugins", f"{others[0]} is not supported")
    else:
        job.pass_over("kernels and the log are ours", "plugins")
    tokens: list[str] = []
    for key in ("tokens", "special_tokens.additional_special_tokens"):
        if job[key] and not isinstance(job[key], list):
            job.refuse(key, "it should be a list of tokens")
        elif job[key]:
            tokens += map(str, job[key])
            job.change(key, "new rows start from the mean of old ones")
            if job["adapter"] and not job["lora_modules_to_save"]:
                job.differ(key, "the rows of these tokens train beside the adapter")
    job.settings["model.added_tokens"] = list(dict.fromkeys(tokens)) or None


def _adapter(job: Reading) -> None:
    job.settings["model.quantization"] = "nf4" if job["load_in_4bit"] else None
    if job["load_in_8bit"]:
        read_8_bits(job)
    if not job.choose("adapter", {None: False, "lora": True, "qlora": True}):
        without_lora(job, "there is no adapter, so every weight trains")
    elif job["lora_model_dir"]:
        without_lora(job, "the adapter has its own")
        job.settings["lora.adapter"] = job["lora_model_dir"]
    else:
        read_lora(job, every_linear=bool(job["lora_target_linear"]))
        if job["lora_target_linear"] and re.search("embed|lm_head", str(job["lora_target_modules"])):
            job.refuse("lora_target_linear", "beside LoRA on the tables, list all projections in lora_target_modules")
    read_lora_plus(job)


def _rates_by_name(job: Reading) -> None:
    groups: list[dict[str, Any]] = job.settings.get("optimizer.param_groups") or []
    if job["embedding_lr"] or job["embedding_lr_scale"]:
        rate = {"lr_scale": job["embedding_lr_scale"]} if job["embedding_lr_scale"] else {"lr": job["embedding_lr"]}
        groups.append({"match": ["*embed_tokens.weight", "lm_head.weight"]} | rate)
    if patterns := [_PLAIN_PATTERN.fullmatch(each) for each in job["unfrozen_parameters"] or ()]:
        if groups or job["adapter"] or not all(patterns):
            job.refuse(
                "unfrozen_parameters", "only starts of names are read, by themselves. Use optimizer.param_groups"
            )
        starts = [
            (each["start"].replace("language_model.", "").removesuffix(".language_model"), each["whole"])
            for each in patterns
            if each
        ]
        groups = [{"match": [start + "*" * (not whole) for start, whole in starts]}, {"match": ["*"], "frozen": True}]
    job.settings["optimizer.param_groups"] = groups or None


def _tokens(job: Reading, trainer: str) -> None:
    settings = job.settings
    settings["data.drop_long_rows"] = job.choose("excess_length_strategy", {"drop": True, "truncate": False})
    if trainer != "sft":
        return job.pass_over("it is for supervised fine-tuning", "sample_packing", "train_on_inputs")
    settings |= {"data.mode": "rows", "data.train_on": "all" if job["train_on_inputs"] else None}
    if job["sample_packing"]:
        settings |= {"data.mode": "packs", "data.attend_across_documents": False}
        settings["data.pack_bins"] = 1 if job["sample_packing_sequentially"] else _PACKS_AT_ONCE
        job.change("sample_packing", "a pack holds rows of one data set, and the same ones in every epoch")
    return None


def _trainer_defaults(job: Reading) -> None:
    if job["batch_size"] and job.has("gradient_accumulation_steps"):
        job.refuse("batch_size", "gradient_accumulation_steps is set too. Keep one")
    elif job["batch_size"]:
        job.default("gradient_accumulation_steps", max(1, job["batch_size"] // job["per_device_train_batch_size"]))
    for kind, count in (("eval", job["evals_per_epoch"]), ("save", job["saves_per_epoch"])):
        if count and count * job["num_train_epochs"] > 1:
            job.default(f"{kind}_steps", 1 / (count * job["num_train_epochs"]))
        usual = "epoch" if kind == "save" else "no"
        job.default(f"{kind}_strategy", "steps" if job.has(f"{kind}_steps") else usual)
    job.default("report_to", "wandb" if job["wandb_project"] else None)
    job.default("load_best_model_at_end", bool(job["early_stopping_patience"]))
    if job["warmup_steps"] == 1:
        job.replace("warmup_steps", 2)
    counts_steps = plain(job["rl"]) != "grpo"  # or it leaves that to transformers
    job.settings["schedule.rounding"] = "axolotl" if counts_steps else None
    if job.has("warmup_steps"):  # even 0 wins
        job.replace("warmup_ratio", 0)
    elif not job.has("warmup_ratio"):
        job.default("warmup_ratio", _USUAL_WARMUP)
        job.settings["schedule.max_warmup_steps"] = _LONGEST_WARMUP if counts_steps else None
    if counts_steps and job["warmup_ratio"] * job["max_steps"] >= 1:
        job.differ("warmup_ratio", "it is of max_steps, even where num_epochs are fewer steps. Set warmup_steps")
    is_auto = plain(job["bf16"]) == "auto"
    job.replace("bf16", bool(job["bfloat16"] or (plain(job["bf16"]) and not is_auto)))
    job.replace("fp16", (job["fp16"] or job["float16"]) and not job["bf16"])
    job.settings["train.precision"] = "auto" if is_auto else "fp32"


def _after_the_trainer(job: Reading) -> None:
    settings = job.settings
    if job["fp8"]:
        settings["train.precision"] = "fp8"
        job.change("fp8", OUR_FP8)
    if job["cosine_min_lr_ratio"] and plain(job["lr_scheduler_type"]) == "cosine":
        settings["schedule.min_lr"] = job["cosine_min_lr_ratio"] * job["learning_rate"]
    if job["curriculum_sampling"]:
        settings["data.shuffle"] = False
    if settings["train.eval_every"]:
        settings["train.patience"] = int(job["early_stopping_patience"] or 0) or None


def _step(job: Reading, trainer: str, data_ranks: int) -> None:
    micro, accumulation = job["per_device_train_batch_size"], job["gradient_accumulation_steps"]
    has_kernel = _PACKING_KERNELS.search(str(job["attn_implementation"])) or any(job[key] for key in ATTENTION_SWITCHES)
    is_one_pack = not job["multipack_real_batches"] if job.has("multipack_real_batches") else has_kernel
    if is_one_pack and job.settings.get("data.mode") == "packs" and not job.overridden("train.batch_size"):
        job.settings["data.pack_factor"], micro = micro, 1
        job.batch_by_ranks(accumulation, data_ranks)
    if data_ranks > 1 and trainer == "sft":
        job.settings["train.loss_group_size"] = micro * accumulation  # it averages the ranks' means
