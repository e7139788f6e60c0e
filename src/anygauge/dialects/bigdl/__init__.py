"""BigDL's lora_finetune.py, and alpaca-lora's finetune.py that it grew from. Their flags are nearly the same."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from anygauge.dialects.dialect import Dialect
from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import differs, into, no_effect, refused, table, to
from anygauge.job.origin import RankBatch

_KEYS = table(
    {
        "base_model": to("model.source", str),
        "data_path": to("data.train", str),
        "output_dir": to("output", str, "./lora-alpaca"),
        "batch_size": into("train.batch_size", PositiveInt, 128),
        "micro_batch_size": into("train.batch_size, which it rounds down", PositiveInt, 4),
        "num_epochs": to("train.epochs", PositiveFloat, 3),
        "learning_rate": to("optimizer.lr", NonNegativeFloat, 3e-4),
        "cutoff_len": to("data.seq_len", PositiveInt, 256),
        "val_set_size": to("data.val_size", NonNegativeInt, 2000),
        "lora_r": to("lora.rank", PositiveInt, 8),
        "lora_alpha": to("lora.alpha", PositiveFloat, 16),
        "lora_dropout": to("lora.dropout", NonNegativeFloat, 0.05),
        "lora_target_modules": to("lora.targets", list[str], ["q_proj", "v_proj"]),
        "train_on_inputs": into("data.train_on", bool, True),
        "resume_from_checkpoint": into("lora.adapter", str),
        "wandb_project": into("train.wandb_project", str),
        "wandb_run_name": into("train.wandb_name", str),
        "bf16": into("train.precision", bool),
        "no_cuda": into("launch.device", bool, True),
    },
    differs("a step's rows are drawn at random, as nothing is padded", "group_by_length"),
    refused("another prompt than Alpaca's (see data.template)", "prompt_template_name", "alpaca"),
    no_effect("an answer ends with the end token either way", "add_eos_token"),
    no_effect("kernels and collectives are ours", "use_ipex xpu_backend local_rank"),
    no_effect("the log is ours", "wandb_watch wandb_log_model"),
)
# What neither program has a flag for.
_FIXED = {
    "data.template": "alpaca_lora",
    "data.columns": dict.fromkeys(("system", "history", "tools", "reasoning_content")),
    "schedule.shape": "linear",
    "schedule.warmup_steps": 100,
    "train.seed": 42,
    "train.log_every": 10,
    "checkpoint.keep": 3,
}
_BIGDL = {"train.eval_every": "epoch", "checkpoint.every": 500, "submit.kind": "mpi_job"}
_ALPACA_LORA = {"train.eval_every": 200, "checkpoint.every": 200, "train.keep_best": True}
_ONLY_BIGDL = ("bf16", "no_cuda", "use_ipex", "xpu_backend")
_ONLY_ALPACA_LORA = ("prompt_template_name", "add_eos_token")


def _translate(job: Reading) -> None:
    job.require("base_model")
    is_bigdl, is_alpaca_lora = any(map(job.has, _ONLY_BIGDL)), any(map(job.has, _ONLY_ALPACA_LORA))
    job.settings |= _FIXED | (_ALPACA_LORA if is_alpaca_lora else _BIGDL)
    job.settings["data.train"] = job["data_path"] or (
        "./alpaca_data_cleaned.json" if is_bigdl else "yahma/alpaca-cleaned"
    )
    job.settings["data.train_on"] = "all" if job["train_on_inputs"] else None
    how = "Alpaca's own. BigDL's has a stray `  # noqa: E501` after its first sentences, and trains on it"
    job.judge("the prompt", "changed", how, another_run=not is_alpaca_lora)
    if is_bigdl:
        job.settings |= {
            "launch.device": "cpu" if job["no_cuda"] else None,
            "train.precision": "bf16" if job["bf16"] else "fp32",
        }
    else:
        job.change(
            "the device", "any accelerator, where BigDL keeps to the CPU and alpaca-lora holds the base in 8 bits"
        )
    if not (is_bigdl or is_alpaca_lora):
        job.change(
            "the result", "the last step, as in BigDL. For alpaca-lora's best step, add --prompt_template_name alpaca"
        )
    if project := job["wandb_project"] or job.around.environment.get("WANDB_PROJECT"):
        job.settings |= {"train.wandb_project": project, "train.wandb_name": job["wandb_run_name"] or None}
    if adapter := job["resume_from_checkpoint"]:
        job.settings["lora.adapter"] = adapter
        job.differ("resume_from_checkpoint", "its adapter is trained further, with a new optimizer and schedule")
    _batch(job)


def _batch(job: Reading) -> None:
    """Each rank takes as many whole micro-batches as fit into its share."""
    asked, at_once = job["batch_size"], job["micro_batch_size"] * job.data_ranks()
    total = job.settings["train.batch_size"] = asked // at_once * at_once or asked
    if not job.overridden("train.batch_size"):
        job.found.rank_batch = RankBatch(asked, total)
        if total != asked:
            job.change(
                "examples a step", f"{total}, as the original rounds it down to whole micro-batches on each rank"
            )


DIALECT = Dialect("BigDL or alpaca-lora", _KEYS, _translate)
