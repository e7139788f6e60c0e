"""A suggestion for an unknown key is a likely one, or there is none."""

import re

import pytest

from anygauge import InputError, load_job
from anygauge.job import key_hints
from anygauge.job.schema import KEYS

TYPED = {
    "optimizer.kind": "optimizer.type optimizer.name optim train.optimizer optimiser.kind",
    "optimizer.lr": "lr train.lr learning_rate train.learning_rate optimizer.learning-rate learningRate optim.lr "
    "lerning_rate schedule.lr lora.lr optimiser.lr",
    "optimizer.weight_decay": "weight_decay optimizer.wd optimizer.weightdecay",
    "optimizer.clip_norm": "max_grad_norm train.grad_clip",
    "lora.rank": "lora.r lora_r lora_rank lora.rnak peft.r rank lora.lora_rank",
    "lora.alpha": "lora_alpha lora.lora_alpha lora.aplha",
    "lora.targets": "lora.target lora.target_modules lora_target",
    "train.steps": "train.max_steps max_steps train.step steps",
    "train.epochs": "train.epoch epochs epoch num_train_epochs training.epochs trian.epochs",
    "train.batch_size": "batch_size data.batch_size train.batch train.batchsize per_device_train_batch_size",
    "train.precision": "bf16 model.dtype train.percision",
    "train.eval_every": "train.eval_steps eval_interval eval.steps eval.every",
    "train.seed": "seed data.seed",
    "data.train": "data.path dataset data.file dataset.path data.trian data.source train_file",
    "data.val": "data.validation data.eval data.valid",
    "data.val_size": "data.val_split val_size",
    "data.seq_len": "data.max_length max_seq_length model.max_length data.seqlen train.seq_len",
    "data.columns": "data.text data.column",
    "data.template": "template model.chat_template",
    "model.source": "model.name model.path model_name_or_path base_model model.sorce",
    "model.quantization": "model.quantisation load_in_4bit",
    "schedule.shape": "schedule.kind schedule.type lr_scheduler_type scheduler.type optimizer.scheduler",
    "schedule.warmup_steps": "warmup_steps train.warmup_steps optimizer.warmup",
    "checkpoint.every": "save_steps train.save_every checkpoints.every",
    "parallel.recompute": "gradient_checkpointing",
    "launch.procs": "gpus train.num_gpus",
    "launch.device": "device train.device",
    "grpo.samples": "num_generations grpo.n rollout.n grpo.sample",
    "grpo.rewards": "reward_funcs grpo.reward",
    "grpo.kl_weight": "grpo.beta kl_coef",
    "distill.teacher": "teacher teacher_model_name_or_path distillation.teacher",
    "optimizer.param_groups": "loraplus_lr_ratio train.freeze",
    "train.z_loss_weight": "z_loss",
    "output": "output_dir train.output ouput out",
}


def message(key):
    with pytest.raises(InputError) as caught:
        load_job(None, ["model.source=m", "data.train=d", f"{key}=1"])
    return str(caught.value)


@pytest.mark.parametrize(("meant", "typed"), TYPED.items())
def test_a_typo_or_another_trainers_name_finds_our_key(meant, typed):
    assert [message(key) for key in typed.split() if not re.search(rf"mean {meant}[?, ]", message(key))] == []


def test_any_other_key_gets_the_keys_of_its_section():
    typed = (
        "model.kind model.type data.kind train.kind train.name lora.name lora.bias lora.init optimizer.momentum "
        "train.mode data.format train.resume checkpoint.best model.version schedule.min_steps train.every "
        "model.weights data.workers parallel.zero launch.rank model.dropout train.stage"
    )
    for key in typed.split():
        assert message(key).startswith(f"Unknown key {key}. The keys of {key.partition('.')[0]} are ")
    assert "The keys of a job are version, output, model" in message("name")
    assert "The keys of optimizer are" in message("optimiser.momentum")


def test_a_section_inside_another_is_found():
    assert "train.optimizer.lr. Did you mean optimizer.lr?" in message("train.optimizer.lr")
    assert "Did you mean lora.rank?" in message("model.lora.r")


def test_two_swapped_letters_in_any_key_find_it():
    for key in (key for key in KEYS if len(key.rpartition(".")[2]) > 3 and key[-1] != key[-2]):
        assert message(key[:-2] + key[-1] + key[-2]).endswith(f"Did you mean {key}?")


def test_another_trainers_key_needs_more_than_its_section_in_common():
    keys = ["optimizer.eps", "optimizer.lr", "training.seed"]
    hints = [key_hints.likely_key(key, keys) for key in ("optimizer.type", "optimizer.lrr", "training.lr")]
    assert hints == ["", " Did you mean optimizer.lr?", ""]


def test_every_suggestion_is_a_key():
    named = {key for meant in key_hints._KEY_NAMES for key in meant.partition(",")[0].split(" or ")}
    assert named <= set(KEYS)
