"""A LLaMA-Factory job: its model, its method and its tokens."""

import math
import re
from pathlib import PurePath
from typing import Any

from anygauge.dialects.hf_trainer.lora import read_8_bits, read_lora_plus
from anygauge.dialects.hf_trainer.trainer import read_launch_variables, read_trainer
from anygauge.dialects.llamafactory.datasets import read_datasets
from anygauge.dialects.llamafactory.keys import DPO_VARIANTS, FREEZE_KEYS, MODEL_RANKS, OF_BRIDGE
from anygauge.dialects.llamafactory.methods import read_freezing, read_pair_loss
from anygauge.dialects.reading import ExportRequest, Reading
from anygauge.dialects.rules import OUR_FP8, plain
from anygauge.job.data_keys import TEMPLATES
from anygauge.job.errors import did_you_mean

_STAGES = ("sft", "pt", "dpo", "orpo", "kto", "rm")
_PAIR_KEYS = ("pref_beta", "pref_loss", "simpo_gamma", "ref_model", "kto_chosen_weight", "kto_rejected_weight")
# These differ from another template only in their images or their tools.
_BNB = {"bnb": True, "bitsandbytes": True}
_SAME_TEXT = {
    "gemma3": "gemma",
    "gemma3n": "gemma",
    "gemma4n": "gemma4",
    "glmz1": "glm4_moe",
    "ministral3": "ministral",
    "qwen3_6": "qwen3_5",
    "qwen3_vl": "qwen3",
    "qwen3_vl_nothink": "qwen3_nothink",
}
_MULTIMODAL = re.compile(r"(_vl|_v|_o|4v|_omni|_audio|_ocr)(_|$)|llava|paligemma|pixtral|mllama|video")
_REASONING_TEMPLATES = ("qwen3", "qwen3_5", "deepseekr1", "gemma4", "glm4_7", "glm4_moe", "gpt_oss")
_LORA_KEYS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_target", "additional_target", "use_rslora")
_TOKEN_KEYS = ("add_tokens", "add_special_tokens")
_FEWEST_POSITIONS = 2048  # of any model that it trains, so no shorter job has its positions scaled
_DTYPES = {"auto": "fp32", "float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}

_DEFAULTS_OF_2023 = {
    "lora_alpha": "absent, so twice the rank. Before v0.3.0 it was 32",
    "lora_dropout": "before v0.5.0 it was 0.1",
    "cutoff_len": "in 2023 it was 1,024: first 512 for each side, and from v0.2.0 for both together",
}
_TEMPLATES_OF_2023 = {
    "default": "today's wording. In 2023 it began with BOS and a system sentence, and a question had no end token",
    "alpaca": "today's wording. In 2023 it began with BOS, and no blank line followed an answer",
}
_OLD_SPELLINGS = ("evaluation_strategy", "prompt_template", "dev_ratio", "checkpoint_dir", "max_source_length")


def translate(job: Reading) -> None:
    job.require("model_name_or_path")
    if job["export_dir"]:
        return _export(job)
    if job["template"] == "qwen25":
        job.replace("template", "qwen")
        job.differ("template", "it is a fork's. Its answers end with <|endoftext|>, and here as in qwen")
    job.replace("template", _SAME_TEXT.get(job["template"], job["template"]))
    if job["do_train"] is False or (not job["do_train"] and (job["do_eval"] or job["do_predict"])):
        job.refuse("do_train", "this job trains nothing. Use anygauge eval or anygauge chat")
    elif job["do_predict"]:
        job.change("do_predict", "no answers are generated. Use anygauge chat")
    stage = plain(job["stage"])
    if stage == "ppo":
        job.refuse("stage", f"PPO is not supported. These are: {', '.join(_STAGES)}")
    else:
        job.choose("stage", {each: each for each in _STAGES})
    _tokens(job, stage == "pt")
    _model(job)
    _method(job)
    _added_tokens(job)
    _losses(job, stage)
    read_datasets(job, stage)
    _trainer(job)
    _defaults_that_differed(job)
    return None


def _trainer(job: Reading) -> None:
    tensor, pipeline, context = (job[key] for key in MODEL_RANKS)
    job.replace("bf16", job["bf16"] or job["pure_bf16"])
    read_launch_variables(job)
    read_trainer(
        job, "llamafactory", tensor * pipeline * context, job["expert_model_parallel_size"] // (tensor * context) or 1
    )
    if any(map(job.has, MODEL_RANKS)):
        job.differ(
            "the loss", "every trained token of a step weighs the same, and not each of Megatron's micro-batches"
        )
    if any(map(job.has, OF_BRIDGE.split())) and job.settings.get("lora.alpha"):
        job.refuse("finetuning_type", "Megatron Bridge's LoRA, with one pair for q, k and v together, is not supported")
    if job["pure_bf16"]:
        job.change("pure_bf16", "trained weights and AdamW's moments stay in fp32, so that small updates count")
    if job["fp8"]:
        job.settings["train.precision"] = "fp8"
        job.change("fp8", OUR_FP8)
    if job["fp8"] and job["fp16"]:
        job.change("fp16", "beside FP8, all else is in bf16")
    if job["use_muon"]:
        job.settings |= {"optimizer.kind": "muon", "optimizer.decay_norms": True}
    if job["disable_shuffling"]:
        job.settings["data.shuffle"] = False
    job.settings["train.patience"] = job["early_stopping_steps"]


def _model(job: Reading) -> None:
    job.settings["model.init"] = "random" if job["train_from_scratch"] else None
    if job["model_revision"] == "main":
        job.settings["model.revision"] = None
    if job["moe_aux_loss_coef"]:
        job.settings["train.balance_loss_weight"] = job["moe_aux_loss_coef"]
        job.differ("moe_aux_loss_coef", "the balancing loss is taken over each example, and not over a micro-batch")
    if not plain(job["rope_scaling"]) or job.overridden("model.overrides.rope_scaling"):
        job.pass_over("it is switched off, or overridden", "rope_scaling")
    elif job["cutoff_len"] <= _FEWEST_POSITIONS:
        job.pass_over("it acts only where cutoff_len exceeds the model's positions", "rope_scaling")
    else:
        job.refuse(
            "rope_scaling",
            "its factor depends on the model. Remove it if the model has cutoff_len positions, or add "
            "'model.overrides.rope_scaling={rope_type: linear, factor: 2}' with your values",
        )
    if not plain(job["quantization_bit"]):
        job.pass_over("nothing is quantised", "quantization_bit", "quantization_method", "quantization_type")
    elif (bits := job.choose("quantization_bit", {"4": 4, "8": 8})) and job.choose("quantization_method", _BNB):
        if bits == 8:
            job.pass_over("it is for 4 bits", "quantization_type")
            read_8_bits(job, "quantization_bit")
        else:
            job.settings["model.quantization"] = job.choose("quantization_type", {"nf4": "nf4"})


def _method(job: Reading) -> None:
    kind, adapter = job.choose("finetuning_type", {each: each for each in ("lora", "full", "freeze")}), _adapter(job)
    uses_lora = kind == "lora"
    if kind == "freeze":
        read_freezing(job)
    else:
        job.pass_over("it is for finetuning_type freeze", *FREEZE_KEYS)
    if not uses_lora or adapter:
        job.settings["lora.rank"] = None
        job.pass_over("the adapter has its own" if uses_lora else "no adapter trains", *_LORA_KEYS)
    if not uses_lora:
        if adapter and job.spelling("adapter_name_or_path") == "checkpoint_dir":  # in 2023, a whole model too
            job.settings["model.source"] = adapter
        elif adapter:
            job.refuse("adapter_name_or_path", "an adapter needs finetuning_type lora")
    elif adapter and job["create_new_adapter"]:
        job.refuse("create_new_adapter", "merge the old adapter with anygauge export, and give the result as the model")
    elif adapter:
        job.settings["lora.adapter"] = adapter
    else:
        rank = job["lora_rank"]
        job.settings |= {
            "lora.alpha": (job["lora_alpha"] or 2 * rank) * (math.sqrt(rank) if job["use_rslora"] else 1),
            "lora.dropout": job["lora_dropout"],
            "lora.targets": job["lora_target"],
            "lora.experts": None if job["use_kt"] else "peft",
            "lora.extra_modules": job["additional_target"],
        }
    read_lora_plus(job)


def _added_tokens(job: Reading) -> None:
    """It splits a text at its commas, and brackets are a part of the tokens."""
    given = {key: job[key] for key in _TOKEN_KEYS if plain(job[key]) is not None}
    job.pass_over("it names no token", *(key for key in _TOKEN_KEYS if key not in given))
    lists = (each if isinstance(each, list) else str(each).split(",") for each in given.values())
    if tokens := list(dict.fromkeys(filter(None, (str(token).strip() for each in lists for token in each)))):
        job.settings["model.added_tokens"] = tokens
    elif job["resize_vocab"]:
        job.change("resize_vocab", "the vocabulary grows only for the tokens in model.added_tokens")
    how = "new rows start from the mean of old ones, with no noise, and the tables grow only as far as they must"
    if only_rows := plain(job["finetuning_type"]) == "lora" and not job["additional_target"]:
        how += ". Only those rows train, not both whole tables"
    for key in given:
        job.judge(
            key, "changed", how + ". They are ordinary tokens, which answers show" * ("special" in key), only_rows
        )


def _losses(job: Reading, stage: Any) -> None:
    if stage != "sft":
        job.pass_over("it is for the stage sft", "use_dft_loss")
    elif job["use_dft_loss"]:
        job.settings["train.loss"] = "dft"
    if stage not in ("dpo", "orpo", "kto"):
        job.pass_over("it is for the stages dpo and kto", *_PAIR_KEYS, *DPO_VARIANTS)
    if stage in ("sft", "pt"):
        return
    job.settings |= {"data.mode": None, "data.train_on": None, "data.attend_across_documents": None}
    job.pass_over("a pair's last answers are compared", "train_on_prompt", "mask_history", "packing", "neat_packing")
    if stage == "rm":
        job.settings["train.method"] = "reward"
        return
    if stage == "kto":
        job.differ("the baseline", "KTO's KL estimate is taken over a whole step, and not over each micro-batch")
        weights = [job["kto_chosen_weight"], job["kto_rejected_weight"]]
        job.settings |= {"train.method": "kto", "train.kto_beta": job["pref_beta"], "train.kto_weights": weights}
    else:
        read_pair_loss(job, "orpo" if stage == "orpo" else None)
    if job.settings.get("lora.adapter"):
        job.settings["train.dpo_reference"] = "base"
    if job["ref_model"] not in (None, job["model_name_or_path"]):
        job.refuse("ref_model", "the reference is the model that is trained, as it starts or without its adapter")
    if job["lora_dropout"] and job.settings.get("lora.dropout"):
        job.settings["lora.dropout"] = None
        job.pass_over("the original switches dropout off in this stage", "lora_dropout")


def _adapter(job: Reading) -> str | None:
    first, *others = job["adapter_name_or_path"] or [None]
    if others:
        job.refuse("adapter_name_or_path", "only one adapter at a time. Merge each with anygauge export")
    return str(PurePath(first, job["adapter_folder"])) if first and job["adapter_folder"] else first


def _tokens(job: Reading, pretrains: bool) -> None:
    settings, template = job.settings, job["template"]
    if template is not None and template not in ("auto", *TEMPLATES):
        other = f"we lack it.{did_you_mean(template, TEMPLATES)} data.template=auto takes the model's own"
        job.refuse(
            "template", "training on images, video or audio is not supported" if _MULTIMODAL.search(template) else other
        )
    if template not in (None, *_REASONING_TEMPLATES):
        settings["data.thinking"] = None
        job.pass_over("the template has no reasoning", "enable_thinking")
    elif "enable_thinking" in job.found.verdicts and not job.has("enable_thinking"):  # null is a mode of its own
        if template and not job.overridden("data.template"):
            settings["data.thinking"] = "mixed"
            job.judge("enable_thinking", "mapped", "data.thinking")
        else:
            job.differ("enable_thinking", "as with true, an answer with no reasoning trains an empty one")
    if job.has("max_source_length") or job.has("max_target_length"):
        settings["data.seq_len"] = job["max_source_length"] + job["max_target_length"]
        for key in filter(job.has, ("max_source_length", "max_target_length")):
            job.differ(key, f"question and answer share one limit of {settings['data.seq_len']:,} tokens, as today")
    packs = job["packing"] or job["neat_packing"]
    settings["data.seq_len"] -= bool(packs)  # as the original does, though not for its own default of packing
    if pretrains:
        settings["data.mode"] = "rows" if job["packing"] is False and not packs else "blocks"
        job.pass_over("all of a text trains", "train_on_prompt", "mask_history")
        return
    if packs:
        settings |= {"data.mode": "packs", "data.attend_across_documents": not job["neat_packing"]}
    elif not job.overridden("data.train"):
        settings["data.mode"] = "rows"  # even where they also have a chosen and a rejected answer
    if job["train_on_prompt"] and job["mask_history"]:
        job.refuse("mask_history", "train_on_prompt is set too. Keep one")
    settings["data.train_on"] = "all" if job["train_on_prompt"] else "last_answer" if job["mask_history"] else None


def _defaults_that_differed(job: Reading) -> None:
    """They count as changes only in a job that shows its age."""
    is_old = any(key in job.found.verdicts for key in _OLD_SPELLINGS)
    applies = {"cutoff_len": not job.has("max_source_length")}
    for key, difference in _DEFAULTS_OF_2023.items():
        if not job.has(key) and applies.get(key, job.settings.get("lora.alpha")):
            job.judge(key, "changed" if is_old else "mapped", difference, is_old)
    if job["template"] in _TEMPLATES_OF_2023 and not job.overridden("data.template"):
        job.judge("template", "changed" if is_old else "mapped", _TEMPLATES_OF_2023[job["template"]], is_old)


def _export(job: Reading) -> None:
    model, adapter, template = job["model_name_or_path"], _adapter(job), job["template"] or "auto"
    if plain(job["quantization_bit"]):
        job.refuse("quantization_bit", "an adapter is merged into the unquantised model. Remove it")
    job.pass_over("the tokens are those that were saved with the model or the adapter", *_TOKEN_KEYS, "resize_vocab")
    if template not in ("auto", *TEMPLATES):
        job.change("template", "we lack it, so the one saved with the model or the adapter stays")
        template = "auto"
    if plain(job["infer_dtype"]) == "auto":
        job.change(
            "infer_dtype", "fp32 is written, as half types round away part of an update. bfloat16 halves the size"
        )
    job.found.export = ExportRequest(
        adapter or model, job["export_dir"], str(job.choose("infer_dtype", _DTYPES)), adapter and model, template
    )
    for key, argument in (
        ("model_name_or_path", "--base" if adapter else "RUN"),
        ("adapter_name_or_path", "RUN"),
        ("template", "--template"),
    ):
        if (verdict := job.found.verdicts.get(job.spelling(key))) and verdict.kind == "mapped":
            job.judge(key, "mapped", argument)
