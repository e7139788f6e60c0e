"""TRL's trainers other than SFT. Axolotl runs the same ones."""

import math
from collections.abc import Callable
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import Renamed, Table, changed, into, no_effect, plain, refused, table

_BETA: Table = {"beta": into("the method's beta, or grpo.kl_weight", NonNegativeFloat)}
_LOSS: Table = {"loss_type": into("train.method, train.loss or grpo.mean_over", list[str])}
_DROPOUT: Table = {"disable_dropout": into("lora.dropout", bool)}
_PROMPT: Table = {"max_prompt_length": into("data.max_prompt_len", PositiveInt)}
_REFERENCE = table(
    refused("a reference that follows the model", "sync_ref_model"),
    no_effect("it belongs to a moving reference", "ref_model_mixup_alpha ref_model_sync_steps"),
)
_SCORED_FIRST = no_effect("the reference's scores are the same", "precompute_ref_log_probs precompute_ref_batch_size")
_ANSWER: Table = {"max_completion_length": into("the longest sampled answer", PositiveInt)}
_PAIRS = table(_BETA, _DROPOUT, _PROMPT, _ANSWER, no_effect("nothing is generated", "generate_during_eval"))
_SMOOTHING = refused("label smoothing", "label_smoothing")
_TEMPERATURE: Table = {"temperature": into("the sampling's temperature", PositiveFloat)}
_SAMPLING = table(
    _BETA | _ANSWER | _DROPOUT | _TEMPERATURE,
    {"top_p": into("grpo.top_p", PositiveFloat, 1.0)},
    changed("the training ranks sample, unless grpo.server names a vLLM server", "use_vllm"),
    refused("sampling from the k likeliest tokens", "top_k", 0, -1),
    refused("this way of sampling", "min_p generation_kwargs vllm_structured_outputs_regex vllm_guided_decoding_regex"),
    refused("a repetition penalty", "repetition_penalty", 1),
    refused("calling tools while sampling", "max_tool_calling_iterations"),
    no_effect(
        "the sampler is ours",
        """ds3_gather_for_generation cache_implementation use_transformers_paged use_transformers_continuous_batching
        transformers_continuous_batching_config vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url
        vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization vllm_device
        vllm_dtype vllm_max_model_len vllm_max_model_length vllm_tensor_parallel_size vllm_enable_prefix_caching
        vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_importance_sampling_cap
        vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_enforce_eager""",
    ),
    no_effect(
        "the log is ours",
        """log_completions log_multimodal num_completions_to_print log_unique_prompts log_completions_hub_repo
        wandb_log_unique_prompts""",
    ),
)
_TEACHER = table(
    {
        "teacher_model_name_or_path": into("distill.teacher", str),
        "teacher_model_revision": into("distill.revision", str),
    },
    no_effect("the teacher is loaded as the student is", "teacher_model_init_kwargs"),
)

KEYS_OF: dict[str, Table] = {
    "dpo": table(
        _PAIRS | _LOSS | _REFERENCE | _SCORED_FIRST | _SMOOTHING,
        refused("a variant of DPO's loss", "loss_weights ld_alpha use_weighting rpo_alpha reference_free"),
        refused("another divergence than the reverse KL", "f_divergence_type", "reverse_kl"),
        no_effect("it belongs to a loss that this job does not use", "f_alpha_divergence_coef discopop_tau"),
    ),
    "kto": table(
        _PAIRS | _LOSS | _REFERENCE | _SCORED_FIRST,
        dict.fromkeys(("desirable_weight", "undesirable_weight"), into("train.kto_weights", NonNegativeFloat, 1.0)),
    ),
    "orpo": _PAIRS,
    "cpo": table(
        _PAIRS | _LOSS | _SMOOTHING,
        {"simpo_gamma": into("train.simpo_gamma", NonNegativeFloat, 0.5)},
        {"cpo_alpha": into("train.method", NonNegativeFloat, 1.0)},
        {"gamma_beta_ratio": into("train.simpo_gamma", NonNegativeFloat)},  # of the paper's own trainer
        refused("a variant of SimPO's loss", "alpha sft_weight"),
    ),
    "reward": _DROPOUT | {"center_rewards_coefficient": into("train.reward_center_weight", NonNegativeFloat)},
    "grpo": table(
        _SAMPLING | _LOSS | _REFERENCE | _PROMPT,
        {
            "reward_funcs": into("grpo.rewards", list[str]),
            "reward_weights": into("grpo.reward_weights", list[float]),
            "num_generations": into("grpo.samples", PositiveInt, 8),
            "generation_batch_size": into("grpo.steps_per_round", PositiveInt),
            "steps_per_generation": into("grpo.steps_per_round", PositiveInt),
            "num_iterations": into("grpo.passes", PositiveInt, 1),
            "epsilon": into("grpo.clip_low", PositiveFloat, 0.2),
            "epsilon_high": into("grpo.clip_high", PositiveFloat),
            "importance_sampling_level": into("grpo.ratio", Any, "token"),
            "scale_rewards": into("grpo.scale_advantages", Any, "group"),
            "mask_truncated_completions": into("grpo.mask_cut", bool),
            "reward_model_name_or_path": into("grpo.reward_model", str),
            "use_bias_correction_kl": into("the KL term", bool),
            "use_liger_loss": Renamed("use_liger_kernel"),
        },
        changed("held-out prompts get as many answers as the others", "num_generations_eval"),
        refused("a variant of GRPO's loss", "delta entropy_coef use_adaptive_entropy off_policy_mask_threshold"),
        refused("training only the uncertain tokens", "top_entropy_quantile", 1),
        refused("normalising each reward by itself", "multi_objective_aggregation", "sum_then_normalize"),
        no_effect("the logits are summed in fp32", "cast_lm_head_to_fp32"),
    ),
    "distillation": table(_SAMPLING, _TEACHER),
    "gkd": table(
        _BETA | _DROPOUT | _TEMPERATURE | _TEACHER,
        {
            "lmbda": into("distill.answers", NonNegativeFloat, 0.5),
            "max_new_tokens": into("distill.max_tokens", int, 128),
        },
        refused("answers that the teacher samples", "seq_kd"),
    ),
}
METHOD_KEYS: Table = {key: rule for keys in KEYS_OF.values() for key, rule in keys.items()}

_MEANS = {"dapo": "tokens", "bnpo": "tokens", "grpo": "answers", "dr_grpo": "max_tokens"}
_SCALES = {"group": "group", "batch": "batch", "none": "none", True: "group", False: "none"}
# open-r1's names for two functions. As they are, they would choose other rewards of ours.
_NOT_OURS = {"accuracy": "accuracy_reward", "length": "len_reward"}
_DIVERGENCES = {0: "forward", 1: "reverse"}


def read_method(job: Reading, trainer: str, model_ranks: int = 1) -> None:
    """After the step and LoRA have been read, since it changes both."""
    own = KEYS_OF.get(trainer, _LOSS)
    job.pass_over(f"the {trainer} trainer does not take it", *(key for key in METHOD_KEYS if key not in own))
    samples = trainer in ("grpo", "distillation")
    if trainer != "sft" and (job["disable_dropout"] if job.has("disable_dropout") else not samples):
        job.settings["lora.dropout"] = None
        job.pass_over("the trainer switches dropout off", "lora_dropout")
    if not samples and job["max_completion_length"]:
        job.differ("max_completion_length", "an answer is cut only where its row exceeds data.seq_len")
    if trainer == "grpo" or (trainer == "dpo" and job.settings.get("data.train_on") == "trl"):
        job.settings["data.max_prompt_len"] = job["max_prompt_length"]
    elif job["max_prompt_length"] and "max_prompt_length" in own:
        job.differ("max_prompt_length", "a prompt is not cut by itself, as in TRL 1.0 and later")
    if trainer == "grpo":
        _grpo_step(job, model_ranks)
    _READERS[trainer](job)


def _loss(job: Reading, usual: str, *others: str) -> str:
    """One of those that we have."""
    first, *more = job["loss_type"] or [usual]
    if more or first not in (usual, *others):
        job.refuse("loss_type", f"it is not supported. These are: {', '.join((usual, *others))}")
    return str(first)


def _beta(job: Reading, usual: float = 0.1) -> Any:
    return job["beta"] if job.has("beta") else usual


def _sft(job: Reading) -> None:
    if _loss(job, "nll", "chunked_nll", "dft") == "dft":
        job.settings["train.loss"] = "dft"


def _dpo(job: Reading) -> None:
    _loss(job, "sigmoid")
    job.settings |= {"train.method": "dpo", "train.dpo_beta": _beta(job)}


def _kto(job: Reading) -> None:
    _loss(job, "kto")
    job.differ("the baseline", "KTO's KL estimate is taken over a whole step, and not over each micro-batch")
    weights = [job["desirable_weight"], job["undesirable_weight"]]
    job.settings |= {"train.method": "kto", "train.kto_beta": _beta(job), "train.kto_weights": weights}


def _orpo(job: Reading) -> None:
    job.differ("the loss", "the paper's. TRL's cross-entropy covers the prompt too, and it adds BOS and EOS to a chat")
    job.settings |= {"train.method": "orpo", "train.orpo_beta": _beta(job)}


def _simpo(job: Reading) -> None:
    if job.has("gamma_beta_ratio"):
        _loss(job, "sigmoid")
        job.require("beta")
        job.replace("simpo_gamma", job["gamma_beta_ratio"] * job["beta"])
    elif job["loss_type"] != ["simpo"] or job["cpo_alpha"]:
        job.refuse("cpo_alpha", "of CPO's losses only SimPO is supported, which is loss_type simpo with cpo_alpha 0")
    job.differ("the tokens", "a chat has those that its template writes, with no BOS or EOS added")
    job.settings |= {"train.method": "simpo", "train.simpo_beta": _beta(job), "train.simpo_gamma": job["simpo_gamma"]}


def _reward(job: Reading) -> None:
    job.settings |= {"train.method": "reward", "train.reward_center_weight": job["center_rewards_coefficient"]}


def _grpo(job: Reading) -> None:
    rewards = [_NOT_OURS.get(name, name.rpartition(".")[2]) for name in job["reward_funcs"] or ()]
    if not (job.overridden("grpo.rewards") or rewards or job["reward_model_name_or_path"]):
        job.refuse("reward_funcs", "name the functions that --code gives, here or in grpo.rewards")
    elif rewards:
        job.change("reward_funcs", f"nothing is imported. Define or import {', '.join(rewards)} in a file for --code")
    if job["beta"] and job["use_bias_correction_kl"] is False:
        job.refuse("use_bias_correction_kl", "the KL term always has its unbiased gradient")
    if (loss := _loss(job, *_MEANS)) == "bnpo":
        job.differ("loss_type", "every token of a step weighs the same, and not of each micro-batch")
    job.settings |= {
        "train.method": "grpo",
        "grpo.rewards": ["model"] * bool(job["reward_model_name_or_path"]) + rewards,
        "grpo.reward_model": job["reward_model_name_or_path"],
        "grpo.reward_weights": job["reward_weights"],
        "grpo.samples": job["num_generations"],
        "grpo.max_tokens": job["max_completion_length"] or 512,
        "grpo.temperature": job["temperature"],
        "grpo.top_p": job["top_p"],
        "grpo.kl_weight": job["beta"],
        "grpo.mean_over": _MEANS.get(loss),
        "grpo.scale_advantages": job.choose("scale_rewards", _SCALES),
        "grpo.clip_low": job["epsilon"],
        "grpo.clip_high": job["epsilon_high"],
        "grpo.ratio": job.choose("importance_sampling_level", {"token": "token", "sequence": "sequence"}),
        "grpo.mask_cut": job["mask_truncated_completions"],
        "grpo.passes": job["num_iterations"],
    }


def _grpo_step(job: Reading, model_ranks: int) -> None:
    """TRL's batch counts answers, and ours prompts."""
    micro, group = job["per_device_train_batch_size"], job["num_generations"]
    per_rank = micro * job["gradient_accumulation_steps"]
    ranks = job.data_ranks(model_ranks, 1 if job.ranks() else group // math.gcd(group, per_rank))
    if per_rank * ranks % group and not job.overridden("train.batch_size"):
        job.refuse("num_generations", f"it must divide the {per_rank * ranks} answers of a step. Check launch.procs")
    job.batch_by_ranks(per_rank, ranks, group)
    at_once = job["generation_batch_size"] or (job["steps_per_generation"] or 0) * micro * ranks
    steps, rest = divmod(at_once, per_rank * ranks)
    if steps and rest:
        key = "generation_batch_size" if job["generation_batch_size"] else "steps_per_generation"
        job.refuse(key, "a round of sampling must be a whole number of optimizer steps")
    job.settings["grpo.steps_per_round"] = steps or None


def _distillation(job: Reading, usual_beta: float = 1) -> None:
    job.require("teacher_model_name_or_path")
    if _beta(job, usual_beta) not in _DIVERGENCES:
        job.refuse("beta", "it must be 0 for the forward KL divergence or 1 for the reverse, and nothing between")
    if job["top_p"] != 1:
        job.refuse("top_p", "a student samples from all tokens")
    job.settings |= {
        "train.method": "distill",
        "distill.teacher": job["teacher_model_name_or_path"],
        "distill.revision": job["teacher_model_revision"],
        "distill.answers": "sampled",
        "distill.kl": _DIVERGENCES.get(_beta(job, usual_beta)),
        "distill.temperature": job["temperature"],
        "distill.max_tokens": job["max_completion_length"] or 512,
    }


def _gkd(job: Reading) -> None:
    _distillation(job, usual_beta=0.5)
    if plain(job["lmbda"]) not in (0, 1):
        job.refuse("lmbda", "it must be 0 for the data's answers or 1 for the student's, and no mixture")
    elif job["lmbda"] and job["temperature"] != 1:
        job.refuse("temperature", "set it to 1. GKD applies it only to the sampling, and we to the loss too")
    answers = "sampled" if job["lmbda"] else "given"
    job.settings |= {
        "distill.answers": answers,
        "distill.temperature": None,
        "distill.max_tokens": job["max_new_tokens"],
    }


_READERS: dict[str, Callable[[Reading], None]] = {
    "sft": _sft,
    "dpo": _dpo,
    "kto": _kto,
    "orpo": _orpo,
    "cpo": _simpo,
    "reward": _reward,
    "grpo": _grpo,
    "distillation": _distillation,
    "gkd": _gkd,
}
