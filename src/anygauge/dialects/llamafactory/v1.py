"""The YAML of LLaMA-Factory's v1 trainer, which shares little with its usual one."""

from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from anygauge.dialects.dialect import Dialect, flattened
from anygauge.dialects.hf_trainer.lora import LORA_KEYS, read_8_bits, read_lora, without_lora
from anygauge.dialects.hf_trainer.sources import Entry, set_sources, source
from anygauge.dialects.hf_trainer.trainer import read_launch_variables
from anygauge.dialects.llamafactory.keys import DPO_VARIANTS, FREEZE_KEYS
from anygauge.dialects.llamafactory.methods import read_freezing, read_pair_loss
from anygauge.dialects.reading import Reading, is_there
from anygauge.dialects.rules import (
    Renamed,
    Rule,
    changed,
    into,
    no_effect,
    plain,
    refused,
    table,
    to,
    with_defaults,
    within,
)
from anygauge.job.load import read_document

_OF_PEFT = {"r": "lora_r", "target_modules": "lora_target_modules", "modules_to_save": "lora_modules_to_save"}
_OF_PEFT |= {key: key for key in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora", *FREEZE_KEYS)}
_MUON: dict[str, Rule] = {
    "momentum": into("optimizer.muon_momentum", NonNegativeFloat),
    "nesterov": into("optimizer.muon_nesterov", bool),
    "ns_steps": into("optimizer.muon_steps", PositiveInt),
    "wd": into("optimizer.weight_decay", NonNegativeFloat, 0.1),
    "adamw_betas": into("optimizer.betas", list[float], [0.9, 0.95]),
    "adamw_eps": into("optimizer.eps", PositiveFloat),
}
_KEYS = table(
    {
        "model": to("model.source", str),
        "model_class": into("train.method", Any, "llm"),
        "custom_chat_template": to("data.template", str),
        "train_dataset": into("data.train", str),
        "output_dir": to("output", str, "outputs/v1"),
        "micro_batch_size": into("train.batch_size", PositiveInt, 1),
        "global_batch_size": into("train.batch_size", PositiveInt),
        "batching_strategy": into("data.mode", Any, "normal"),
        "cp_size": into("train.batch_size", PositiveInt, 1),
        "cutoff_len": to("data.seq_len", PositiveInt, 2048),
        "learning_rate": to("optimizer.lr", NonNegativeFloat, 1e-4),
        "num_train_epochs": to("train.epochs", PositiveFloat, 3),
        "max_steps": to("train.steps", PositiveInt),
        "max_grad_norm": to("optimizer.clip_norm", NonNegativeFloat, 1.0),
        "seed": to("train.seed", NonNegativeInt, 42),
        "bf16": into("train.precision", bool, True),
        "logging_steps": to("train.log_every", PositiveInt, 1),
        "save_steps": to("checkpoint.every", PositiveInt),
        "save_total_limit": to("checkpoint.keep", PositiveInt, "all"),
        "pref_beta": into("the method's beta", PositiveFloat, 0.1),
        "pref_loss": into("train.method", Any, "sigmoid"),
        "simpo_gamma": into("train.simpo_gamma", NonNegativeFloat, 0.5),
        "peft_config.name": into("lora, or optimizer.param_groups", Any),
        "peft_config.adapter_name_or_path": into("lora.adapter", str),
        "quant_config.name": into("model.quantization", Any),
        "quant_config.quantization_bit": into("model.quantization", Any, 4),
        "optim_config.name": into("optimizer.kind", Any),
    },
    {f"peft_config.{own}": Renamed(key) for own, key in _OF_PEFT.items()},
    with_defaults(LORA_KEYS, lora_r=8, lora_alpha=16, lora_target_modules="all"),
    FREEZE_KEYS,
    within("optim_config", {**_MUON}),
    DPO_VARIANTS,
    changed("checkpoints follow save_steps", "save_epochs"),
    refused("another 4-bit type than NF4", "quant_config.quantization_type", "nf4"),
    refused("exporting (use anygauge export)", "peft_config.export_dir"),
    refused("a schedule from a plugin", "lr_scheduler_config"),
    refused("resuming another trainer's run", "resume_from_checkpoint"),
    no_effect("no code from a model is ever run", "trust_remote_code"),
    no_effect("the v1 trainer evaluates nothing, and does not sample", "eval_dataset sample_backend max_new_tokens"),
    no_effect(
        "kernels, sharding and loading are ours",
        """flash_attn init_config kernel_config dist_config dist_timeout dp_size cp_mode mp_replicate_size mp_shard_size
        batching_workers enable_activation_checkpointing full_determinism save_ckpt_as_hf quant_config.compute_dtype
        quant_config.double_quantization peft_config.export_size peft_config.infer_dtype""",
    ),
)
_DATASET_KEYS = table(
    {"path": into("data.train", str), "split": into("data.train", str), "converter": into("data.columns", Any)},
    {"size": into("its sample", PositiveInt)},
    no_effect("the path says where it is", "source"),
    refused("a stream, or rows that are drawn again", "streaming weight"),
)


def _translate(job: Reading) -> None:
    job.require("model", "train_dataset")
    job.settings |= {"schedule.shape": "constant", "train.precision": "bf16" if job["bf16"] else "fp32"}
    job.settings |= {"optimizer.weight_decay": 0.01, "optimizer.decay_norms": True}  # as torch's AdamW has them
    if job.choose("optim_config.name", {None: False, "muon": True}):
        job.settings |= {rule.detail: job[f"optim_config.{key}"] for key, rule in _MUON.items()}
        job.settings["optimizer.kind"] = "muon"
    if job["quant_config.name"] and job.choose("quant_config.quantization_bit", {"4": False, "8": True}):
        read_8_bits(job, "quant_config.quantization_bit")
    elif job["quant_config.name"]:
        job.settings["model.quantization"] = "nf4"
    _what_trains(job)
    has_pairs = _datasets(job)
    if job.choose("model_class", {"llm": False, "cls": True}):
        job.settings["train.method"] = "reward"
    elif has_pairs or any(map(job.has, ("pref_loss", "pref_beta"))):
        read_pair_loss(job)
    else:
        job.settings["data.mode"] = "rows"
    read_launch_variables(job)
    job.settings |= {"data.train_on": "llamafactory_v1", "data.drop_last": True}
    _step(job)


def _step(job: Reading) -> None:
    micro, whole = job["micro_batch_size"], job["global_batch_size"]
    if job.choose("batching_strategy", {"normal": False, "padding_free": False, "dynamic_padding_free": True}):
        if job.settings.get("data.mode") != "rows":
            job.refuse("batching_strategy", "pairs can't be packed")
        job.settings |= {"data.mode": "packs", "data.attend_across_documents": False}
        job.settings |= {"data.pack_factor": micro, "data.pack_bins": 1}
        job.change("batching_strategy", "a pack holds rows of one data set, and the same ones in every epoch")
        micro, whole = 1, whole and max(1, whole // micro)
    if whole:
        job.settings["train.batch_size"] = whole
    else:
        job.batch_by_ranks(micro, job.data_ranks(job["cp_size"]))


def _what_trains(job: Reading) -> None:
    kind = job.choose("peft_config.name", {None: "full", "lora": "lora", "freeze": "freeze"})
    if kind == "lora" and not job["peft_config.adapter_name_or_path"]:
        return read_lora(job, every_linear=plain(job["lora_target_modules"]) == "all")
    without_lora(job, "no new adapter trains")
    job.settings["lora.adapter"] = job["peft_config.adapter_name_or_path"]
    return read_freezing(job) if kind == "freeze" else None


def _datasets(job: Reading) -> bool:
    """Returns whether they are pairs."""
    name, listed = job["train_dataset"], {"rows": {"path": job["train_dataset"]}}
    if name.endswith(".yaml") and not job.overridden("data.train"):
        if is_there(name):
            listed = read_document(name)
        else:
            job.change("train_dataset", "the file is absent, so its data sets are unknown")
            job.found.lacks.append(f"train_dataset: there is no file {name}. Correct the path, or set data.train.")
    sources: list[Entry] = []
    kinds = set()
    for label, entry in listed.items():
        given = flattened(entry if isinstance(entry, dict) else {}, _DATASET_KEYS)
        dataset = job.side_file(_DATASET_KEYS, given, f"data set {label}")
        dataset.require("path")
        kinds.add(kind := dataset.choose("converter", {each: each for each in (None, "alpaca", "sharegpt", "pair")}))
        sources.append(source(dataset, dataset["path"], None, "split"))
        if dataset["size"]:
            sources[-1]["sample"] = dataset["size"]
            dataset.change("size", "no row is drawn again before all have been")
            if kind not in ("alpaca", "pair"):
                dataset.differ("size", "it counts conversations, and not their answers")
    set_sources(job, "data.train", sources)
    return "pair" in kinds


DIALECT = Dialect("LLaMA-Factory v1", _KEYS, _translate)
