"""A TRL job: its model, its tokens and its trainer."""

from anygauge.dialects.hf_trainer.lora import read_8_bits, read_lora, without_lora
from anygauge.dialects.hf_trainer.trainer import launched_model_ranks, read_trainer
from anygauge.dialects.reading import Reading
from anygauge.dialects.trl.datasets import is_open_r1, read_datasets
from anygauge.dialects.trl.keys import SFT_KEYS
from anygauge.dialects.trl.methods import read_method
from anygauge.dialects.trl.trainers import trainer_of
from anygauge.job.data_keys import MAX_SEQ_LEN

_RATES = {"sft": 2e-5, "gkd": 2e-5, "reward": 1e-4}  # the others' is 1e-6
_HALF_TYPES = {"bfloat16": "bf16", "float16": "fp16", "auto": "auto"}


def translate(job: Reading) -> None:
    job.require("model_name_or_path")
    trainer = trainer_of(job)
    job.default("learning_rate", _RATES.get(trainer, 1e-6))
    job.default("bf16", not job["fp16"])
    _model(job)
    _tokens(job, trainer)
    read_datasets(job, trainer)
    read_trainer(job, job["wandb_project"] or "huggingface")
    if trainer == "kto" or job["shuffle_dataset"]:  # they are shuffled once, whatever the sampler
        job.settings["data.shuffle"] = True
    elif trainer in ("grpo", "distillation") and job["shuffle_dataset"] is False:
        job.settings["data.shuffle"] = False
    read_method(job, trainer, launched_model_ranks(job))


def _model(job: Reading) -> None:
    job.settings["model.revision"] = None if job["model_revision"] == "main" else job["model_revision"]
    if job["load_in_4bit"]:
        job.settings["model.quantization"] = job.choose("bnb_4bit_quant_type", {"nf4": "nf4"})
    else:
        job.pass_over("nothing is quantised", "bnb_4bit_quant_type", "use_bnb_nested_quant")
    if job["load_in_8bit"]:
        read_8_bits(job)
    if job["use_peft"]:
        read_lora(job)
    else:
        without_lora(job, "use_peft is not set, so every weight trains")
    job.settings["train.precision"] = _HALF_TYPES.get(str(job["dtype"]), "fp32")  # unless bf16 or fp16 is on
    if str(job["dtype"]) in _HALF_TYPES and not job["use_peft"]:
        job.change("dtype", "trained weights and AdamW's moments stay in fp32, so that small updates count")
    if job["router_aux_loss_coef"]:
        job.settings["train.balance_loss_weight"] = job["router_aux_loss_coef"]
        job.differ("router_aux_loss_coef", "the balancing loss is taken over each example, and not over a micro-batch")
    elif not job.has("router_aux_loss_coef"):
        how = "a mixture gets no balancing loss, where TRL takes its config's. Set train.balance_loss_weight"
        job.judge("router_aux_loss_coef", "mapped", how)


def _tokens(job: Reading, trainer: str) -> None:
    settings, samples = job.settings, trainer in ("grpo", "distillation")
    unlimited = samples or (job.is_null("max_length") or job.is_null("max_seq_length"))
    settings |= {
        "data.seq_len": MAX_SEQ_LEN if unlimited else job["max_length"],
        "data.template": job["chat_template"] or job["chat_template_path"],
        "data.thinking": job["chat_template_kwargs.enable_thinking"],
        "data.train_on": None if samples and is_open_r1(job) else "trl",
    }
    if job["chat_template_path"] and not job["chat_template_path"].endswith((".jinja", ".j2")):
        job.refuse("chat_template_path", "save that tokenizer's template as a .jinja file, and name the file")
    if samples:
        settings["data.system"] = job["system_prompt"]
    else:
        job.pass_over("only GRPO's prompts get it", "system_prompt")
    usual_cut = "keep_end" if trainer == "dpo" and job["max_prompt_length"] else "keep_start"
    if job["truncation_mode"] == "keep_start" != usual_cut:
        job.differ("truncation_mode", "beside max_prompt_length, a long pair keeps its end")
    elif job["truncation_mode"] not in (None, usual_cut):
        job.refuse("truncation_mode", "cutting a row at its start is not supported")
    if trainer == "gkd":
        settings["data.train_on"] = "last_answer"
    if trainer != "sft":
        return job.pass_over(f"the {trainer} trainer does not take it", *SFT_KEYS)
    settings["data.mode"] = "rows"
    if job["assistant_only_loss"]:
        settings["data.train_on"] = "answers"
        job.differ("assistant_only_loss", "each answer trains up to its end token, whatever `{% generation %}` marks")
    elif job["completion_only_loss"] is False:
        settings["data.train_on"] = "all"
        job.differ(
            "completion_only_loss", "every prompt goes through the template, and trains up to the last end token"
        )
    if job["dataset_mixer"] and not job.has("packing"):
        job.refuse("packing", "that release of the handbook cuts rows across packs. Add packing=true for whole rows")
    if job["packing"] and job.choose("packing_strategy", {"bfd": True, "ffd": True}):
        settings |= {"data.mode": "packs", "data.attend_across_documents": False}
        job.change("packing", "packs are as full, but hold other rows together")
    return None
