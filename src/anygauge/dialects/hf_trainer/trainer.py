"""What transformers' Trainer makes of its arguments: the step, the optimizer, and when to log, evaluate and save."""

import math
from typing import Any

from anygauge.dialects.hf_trainer.deepspeed import open_deepspeed, read_deepspeed
from anygauge.dialects.hf_trainer.schedule import read_schedule
from anygauge.dialects.reading import Reading, is_there
from anygauge.dialects.rules import plain
from anygauge.job.places import user_path

_PLAIN_ADAMW = (
    "adamw_torch",
    "adamw_torch_fused",
    "adamw_hf",
    "adamw_apex_fused",
    "adamw_torch_npu_fused",
    "adamw_torch_xla",
    "paged_adamw_32bit",
)
_NARROW_ADAMW = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "adamw_torch_4bit")
_OPTIMIZERS = dict.fromkeys(_PLAIN_ADAMW, "") | dict.fromkeys(_NARROW_ADAMW, "AdamW's moments stay in fp32")
_STRATEGIES = {"steps": "steps", "epoch": "epoch", "no": "no"}
_SAMPLING = {"random": True, "sequential": False, "group_by_length": True}
_OWN_LOGS = (None, False, "tensorboard", "wandb")
# llamafactory-cli starts torchrun itself, by these variables.
_LAUNCH_VARIABLES = {"NNODES": "launch.nodes", "NPROC_PER_NODE": "launch.procs"}
_SHARING_AN_EXAMPLE = [f"PARALLELISM_CONFIG_{kind}_SIZE" for kind in ("TP", "CP", "SP")]  # accelerate sets them


def read_trainer(job: Reading, wandb_project: str, model_ranks: int = 1, fewest: int = 1) -> None:
    """`model_ranks` share one example, and the job needs at least `fewest` data-parallel ranks."""
    data_ranks = job.data_ranks(max(model_ranks, launched_model_ranks(job)), fewest)
    _step(job, data_ranks)
    _intervals(job)
    _earlier_checkpoints(job)
    job.settings["optimizer.betas"] = [job["adam_beta1"], job["adam_beta2"]]
    if difference := job.choose("optim", _OPTIMIZERS):
        job.change("optim", difference)
    _precision(job)
    job.settings["launch.device"] = "cpu" if job["use_cpu"] else None
    _logs(job, wandb_project)
    deepspeed = open_deepspeed(job)
    read_schedule(job, only_warmup=bool(deepspeed and deepspeed["scheduler.type"]))
    if deepspeed:
        read_deepspeed(job, deepspeed, data_ranks)


def launched_model_ranks(job: Reading) -> int:
    sizes = (plain(job.around.environment.get(variable)) for variable in _SHARING_AN_EXAMPLE)
    return math.prod(size for size in sizes if type(size) is int and size > 0)


def read_launch_variables(job: Reading) -> None:
    for variable, key in () if job.around.launched_ranks else _LAUNCH_VARIABLES.items():
        if type(count := plain(job.around.environment.get(variable))) is int:
            job.settings[key] = count
            job.judge(f"${variable}", "mapped", f"{key}={count}")


def _precision(job: Reading) -> None:
    """With no type named, the original trains whole weights in fp32, and holds LoRA's base in its own type."""
    launched = job.around.environment.get("ACCELERATE_MIXED_PRECISION")
    if job["bf16"] and job["fp16"]:
        job.refuse("fp16", "bf16 is set too. Keep one")
    named = [each for each in ("bf16", "fp16") if job[each]]
    named += [each for each in ("fp8", "bf16", "fp16") if each == launched]
    has_lora = job.settings.get("lora.alpha") or job.settings.get("lora.adapter")
    usual = job.settings.get("train.precision") or (None if has_lora else "fp32")
    job.settings["train.precision"] = next(iter(named), usual)


def _logs(job: Reading, wandb_project: str) -> None:
    logs = [plain(each) for each in (job["report_to"] if isinstance(job["report_to"], list) else [job["report_to"]])]
    if "wandb" in logs:
        job.settings["train.wandb_project"] = job.around.environment.get("WANDB_PROJECT") or wandb_project
        job.settings["train.wandb_name"] = str(job["run_name"] or "") or None
    if any(each not in _OWN_LOGS for each in logs):
        job.change("report_to", "of these, only tensorboard and wandb are written, and wandb only by name")


def _step(job: Reading, data_ranks: int) -> None:
    job.batch_by_ranks(job["per_device_train_batch_size"] * job["gradient_accumulation_steps"], data_ranks)
    if job["max_steps"] > 0 and job.native("train.steps") and not job.overridden("train.epochs"):
        job.settings["train.epochs"] = None
        job.pass_over("max_steps wins", "num_train_epochs")
    else:
        job.settings["train.steps"] = None
    job.settings["data.shuffle"] = job.choose("train_sampling_strategy", _SAMPLING)
    if plain(job["train_sampling_strategy"]) == "group_by_length":
        job.differ("train_sampling_strategy", "a step's rows are drawn at random, as nothing is padded")
    if job["dataloader_drop_last"] and job["gradient_accumulation_steps"] == 1:
        job.settings["data.drop_last"] = True
    elif job["dataloader_drop_last"]:
        job.differ("dataloader_drop_last", "an epoch's last step keeps the rows of its last, short micro-batch")
    if not job["average_tokens_across_devices"] and data_ranks > 1:
        job.differ("average_tokens_across_devices", "every token weighs the same. Set train.loss_group_size")


def _intervals(job: Reading) -> None:
    def every(strategy: str, steps: float, choices: dict[str, str]) -> Any:
        by_steps = int(steps) if steps >= 1 else steps or None
        return {"steps": by_steps, "epoch": "epoch"}.get(str(job.choose(strategy, choices)))

    evaluations = every("eval_strategy", job["eval_steps"] or job["logging_steps"], _STRATEGIES)
    keeps_best = job["load_best_model_at_end"] or plain(job["save_strategy"]) == "best"
    limit = job["save_total_limit"] or 0
    job.settings |= {
        "train.log_every": every("logging_strategy", job["logging_steps"], _STRATEGIES),
        "train.eval_every": evaluations,
        "train.keep_best": keeps_best,
        "checkpoint.every": every("save_strategy", job["save_steps"], _STRATEGIES | {"best": "no"}),
        "checkpoint.keep": limit if limit > 0 else "all",
    }
    if keeps_best and (plain(job["metric_for_best_model"]) not in ("loss", "eval_loss") or job["greater_is_better"]):
        job.refuse("metric_for_best_model", "the best step is the one with the lowest loss on all held-out data")
    if evaluations is None:
        job.pass_over("eval_strategy does not count steps", "eval_steps")


def _earlier_checkpoints(job: Reading) -> None:
    remedy = "To start from its weights, give it as lora.adapter, or as model.source for a whole model"
    folder = user_path(job["output_dir"])
    if not isinstance(plain(job["resume_from_checkpoint"]), bool | None):
        job.refuse("resume_from_checkpoint", f"only our own runs resume, and they do so by themselves. {remedy}")
    elif not job["overwrite_output_dir"] and is_there(folder) and any(folder.glob("checkpoint-*")):
        job.change("output_dir", f"the Trainer's checkpoint in it is not resumed. {remedy}")
