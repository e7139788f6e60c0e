"""MindSpeed-LLM's posttrain_gpt.py and its LoRA, and Megatron's own `--sft`."""

import json
from pathlib import PurePath
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from anygauge.data.readers.files import is_data_file
from anygauge.dialects.reading import Reading, is_there
from anygauge.dialects.rules import Table, into, no_effect, refused, table
from anygauge.job.places import user_path

_OF_RAW_ROWS: Table = {
    "handler_name": into("data.mode", str),
    "prompt_type": into("data.template", str),
    "prompt_type_path": into("data.template", str),
    "enable_thinking": into("data.thinking", bool),
    "map_keys": into("data.columns", Any),
    "pack": into("data.mode", bool, False),
}
_OF_DPO = table(
    {"dpo_beta": into("train.dpo_beta", PositiveFloat, 0.1), "ref_model": into("train.dpo_reference", str)},
    refused("this loss for DPO", "dpo_loss_type", "sigmoid"),
    refused("this loss for DPO", "dpo_label_smoothing pref_ftx"),
    no_effect("the reference is a Hugging Face model, which has one step", "refer_model_iter"),
)
_OF_LORA = table(
    {"lora_r": into("lora.rank", PositiveInt, 16), "lora_alpha": into("lora.alpha", PositiveFloat, 32)},
    refused("an adapter in Megatron's format", "lora_load"),
    refused("LU-LoRA", "lu_lora_final_layer_index"),
    no_effect("MindSpeed does not read it", "lora_modules_to_save"),
    no_effect("the kernels are ours, and only the adapter is saved", "lora_fusion lora_register_* lora_ckpt_filter"),
)

KEYS = table(
    _OF_RAW_ROWS,
    _OF_DPO,
    _OF_LORA,
    {
        "stage": into("train.method", str),
        "is_instruction_dataset": into("data.mode", bool, False),
        "is_pairwise_dataset": into("data.mode", bool, False),
        "neat_pack": into("data.mode", bool, False),
        "padded_samples": into("data.fill_last", bool, False),
        "lora_target_modules": into("lora.targets", list[str]),
        "sft": into("data.mode", bool, False),
        "sft_tokenizer_prompt_format": into("data.template", str, "nemotron-h-aligned"),
    },
    refused("rows that are longer than seq_length, or that are cut at their end,", "no_cut_token cut_max_seqlen"),
)

_HANDLERS = {
    method: {f"{style}Style{kind}Handler": True for style in ("Alpaca", "Sharegpt")}
    for method, kind in (("sft", "Instruction"), ("dpo", "Pairwise"))
}
_TEMPLATES = {
    **{name: name for name in ("qwen3", "llama2", "llama3", "deepseek3", "glm4_moe", "cpm", "empty")},
    **{name: f"{name}_mindspeed" for name in ("qwen", "gemma")},
    **{"qwen_lf": "qwen", "bailing_mini": "bailing_v2", "plm": "smollm"},
}
_KEEPING_EOS = (None, "empty", "default", "alpaca", "llama2", "mistral", "mixtral", "deepseek2", "deepseek3")
_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"} | {
    name: name for name in ("system", "history", "messages", "tools", "chosen", "rejected")
}
_TARGETS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}


def takes_rows(reading: Reading) -> bool:
    return any(reading[key] for key in ("stage", "is_instruction_dataset", "is_pairwise_dataset", "sft"))


def is_raw(source: Any) -> bool:
    """MindSpeed tokenizes a file or a folder itself. Anything else is the prefix of what it has tokenized."""
    if not isinstance(source, str):
        return False
    return is_data_file(PurePath(source)) or (is_there(source) and user_path(source).is_dir())


def lacks_padding(reading: Reading) -> bool:
    """Whether MindSpeed's micro-batch has pad tokens that ours has not. Of rows, only a padded pack has them all."""
    if not takes_rows(reading):
        return False
    is_packed = (reading["pack"] or reading["neat_pack"]) and not reading["sft"]
    is_ring = reading["context_parallel_size"] > 1 and reading["context_parallel_algo"] in (None, "megatron_cp_algo")
    pads_rows = is_ring and reading["reset_attention_mask"] and reading["attention_mask_type"] != "general"
    return bool(not is_packed or reading.settings["train.method"] != "sft" or pads_rows)


def average_micro_batches(reading: Reading) -> None:
    """Each rank's micro-batch is a run of the step's examples, and weighs as much as any other on any rank."""
    if not reading["calculate_per_token_loss"]:
        reading.settings["train.loss_group_size"] = reading["micro_batch_size"]


def translate_rows(reading: Reading) -> None:
    """After the data's paths."""
    settings = reading.settings
    if not takes_rows(reading):
        return reading.pass_over("it is for fine-tuning", *_OF_RAW_ROWS, *_OF_DPO, "neat_pack", "padded_samples")
    stages = {"sft": "sft", "dpo": "dpo", None: "dpo" if reading["is_pairwise_dataset"] else "sft"}
    method = reading.choose("stage", stages) or "sft"
    settings |= {"train.method": method, "data.mode": "pairs" if method == "dpo" else "rows"}
    settings |= {"data.attend_across_documents": None, "data.predict_across_documents": None}
    if method == "dpo":
        settings["train.dpo_beta"] = reading["dpo_beta"]
        if reading["ref_model"] not in (None, reading["load"]):
            reading.refuse("ref_model", "the reference is the model that the run starts from")
    else:
        reading.pass_over("it is for DPO", *_OF_DPO)
        average_micro_batches(reading)
    if reading["sft"]:
        if reading.choose("sft_tokenizer_prompt_format", {"default": True}):
            settings["data.train_on"] = "all"
    else:
        _mindspeed_rows(reading, method)
    if reading["padded_samples"] and (reading["rampup_batch_size"] or reading["step_batch_size_schedule"]):
        reading.differ("padded_samples", "while the batch size changes, a step runs on into the next epoch")
    if reading["padded_samples"]:
        settings |= {"data.fill_last": True, "data.weights": None}
    elif not reading.overridden("data.train"):  # with weights, a step runs on into the next epoch, as in Megatron
        sources = settings["data.train"]
        settings["data.weights"] = settings.get("data.weights") or (None if isinstance(sources, list) else [1.0])
    return None


def _mindspeed_rows(reading: Reading, method: str) -> None:
    settings = reading.settings
    if isinstance(settings["data.train"], list):
        reading.refuse("data_path", "MindSpeed fine-tunes on only its first entry. Give that alone")
    for key in filter(settings.get, ("data.val", "data.test")):
        reading.change("data_path", f"it gives every split, since MindSpeed reads no other. Set {key} for one")
        settings[key] = None
    raw = is_raw(reading.native("data.train"))
    if method == "sft":
        _packs(reading, raw)
    if raw:
        return _raw_rows(reading, method)
    reading.pass_over("the rows are already tokens", *_OF_RAW_ROWS)
    if not reading.overridden("data.train"):
        settings["data.train"] = f"{settings['data.train']}_packed_{'chosen_' * (method == 'dpo')}input_ids_document"
    return None


def _packs(reading: Reading, raw: bool) -> None:
    settings, neat, resets = reading.settings, reading["neat_pack"], reading["reset_attention_mask"]
    if neat or (resets and (reading["pack"] or not raw)):
        settings |= {"data.mode": "packs", "data.attend_across_documents": False}
        if not neat and (raw or reading["prompt_type"] not in _KEEPING_EOS):
            why = "attention starts again at each EOS only in a prepared prefix, with the tokenizer's own EOS"
            reading.refuse("reset_attention_mask", f"{why}. Use neat_pack")
        elif not resets:
            reading.differ("neat_pack", "MindSpeed stops without reset_attention_mask. Here the rows attend apart")
        elif reading["micro_batch_size"] > 1:
            reading.differ("reset_attention_mask", "in a micro-batch, MindSpeed joins the rows after several pads")
    if raw and (neat or reading["pack"]):
        settings["data.mode"], length = "packs", reading["seq_length"]
        if length and not reading.overridden("data.mode"):  # MindSpeed keeps one place for padding
            settings |= {"data.seq_len": length - 1, "data.pad_packs_to": length}


def _raw_rows(reading: Reading, method: str) -> None:
    settings = reading.settings
    if reading["handler_name"]:
        reading.choose("handler_name", _HANDLERS[method])
    settings["data.drop_long_rows"] = not reading["neat_pack"]
    try:
        names = json.loads(reading["map_keys"] or "{}")
        settings["data.columns"] = {_COLUMNS[theirs]: column or None for theirs, column in names.items()} or None
    except (ValueError, TypeError, KeyError, AttributeError):
        reading.refuse("map_keys", f"only a JSON object with keys among {', '.join(_COLUMNS)} is supported")
    if reading.overridden("data.template"):
        return reading.pass_over("data.template overrides it", "prompt_type", "prompt_type_path")
    if PurePath(reading["prompt_type_path"] or "").parts[-3:] not in ((), ("configs", "finetune", "templates.json")):
        reading.refuse("prompt_type_path", "templates of your own are not read. Set data.template to a Jinja file")
    reading.require("prompt_type")
    if reading["prompt_type"] not in _TEMPLATES:
        why = "we lack this template. Give the prefix that preprocess_data.py wrote, or set data.template"
        return reading.refuse("prompt_type", why)
    settings |= {"data.template": _TEMPLATES[reading["prompt_type"]], "data.thinking": reading["enable_thinking"]}
    if reading["prompt_type"] == "plm":
        settings["data.system"] = "You are a helpful assistant."
    elif reading["prompt_type"] in ("qwen3", "glm4_moe") and reading["enable_thinking"] is None:
        settings["data.thinking"] = "mixed"
    return None


def translate_lora(reading: Reading) -> None:
    """After the model."""
    if not (modules := reading["lora_target_modules"]):
        return reading.pass_over("lora_target_modules is not set", *_OF_LORA)
    names = dict(_TARGETS)
    if reading["multi_latent_attention"]:
        names["linear_qkv"] = ["q_a_proj" if reading["q_lora_rank"] else "q_proj", "kv_a_proj_with_mqa"]
    if not set(modules) <= set(names) or reading["linear_attention_freq"] or reading["hybrid_layer_pattern"]:
        return reading.refuse("lora_target_modules", f"only {', '.join(names)} are supported, and in no hybrid")
    is_all = set(modules) == set(names) and not reading["multi_latent_attention"]
    reading.settings |= {
        "lora.rank": reading["lora_r"],
        "lora.alpha": reading["lora_alpha"],
        "lora.shared_a": bool({"linear_qkv", "linear_fc1"} & set(modules)),
        "lora.targets": "all" if is_all else [name for module in modules for name in names[module]],
    }
    for key, native in (
        ("moe_router_enable_expert_bias", "balance_bias_rate"),
        ("mtp_loss_scaling_factor", "mtp_weight"),
    ):
        if reading.settings.get(f"train.{native}"):
            reading.settings[f"train.{native}"] = 0.0
            reading.differ(key, "it is switched off under LoRA, since an adapter has no place for what it changes")
    return None
