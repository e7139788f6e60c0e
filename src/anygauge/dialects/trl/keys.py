"""The keys of TRL 0.9 to 1.20 that are not its methods', and those of the recipes that are built on it."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from anygauge.dialects.hf_trainer.keys import TRAINER_KEYS
from anygauge.dialects.hf_trainer.lora import LORA_KEYS
from anygauge.dialects.rules import Renamed, changed, differs, into, no_effect, refused, table, to, with_defaults
from anygauge.dialects.trl.methods import METHOD_KEYS

SFT_KEYS = table(
    {
        "dataset_text_field": into("data.columns", str, "text"),
        "packing": into("data.mode", bool),
        "completion_only_loss": into("data.train_on", bool),
        "assistant_only_loss": into("data.train_on", bool),
        "packing_strategy": into("data.mode", Any, "bfd"),
    },
    refused("a data set that is already tokenized", "dataset_kwargs.skip_prepare_dataset"),
    no_effect(
        "the template writes the special tokens", "dataset_kwargs.add_special_tokens dataset_kwargs.append_concat_token"
    ),
    no_effect("held-out rows have the same loss, packed or not", "eval_packing"),
)
OF_REWARDS = no_effect(
    "it is an argument of a reward function, which comes from --code",
    """cosine_min_value_wrong cosine_max_value_wrong cosine_min_value_correct cosine_max_value_correct cosine_max_len
    repetition_n_grams repetition_max_penalty code_language code_eval_test_batch_size code_eval_scoring_mode
    parallel_code_exec_per_proc e2b_router_url morph_router_url code_provider ioi_provider max_completion_len
    soft_punish_cache""",
)

_MODEL = table(
    {
        "trainer": into("train.method", str),
        "model_name_or_path": to("model.source", str),
        "model_revision": into("model.revision", str),
        "tokenizer_name_or_path": to("model.tokenizer", str),
        "use_peft": into("lora", bool),
        "dtype": into("train.precision", Any),
        "torch_dtype": Renamed("dtype"),
        "bnb_4bit_quant_type": into("model.quantization", Any, "nf4"),
        "router_aux_loss_coef": into("train.balance_loss_weight", NonNegativeFloat),
    },
    changed("the blocks' scales are always quantised too", "use_bnb_nested_quant", True),
    no_effect("no code from a model is ever run", "trust_remote_code model_init_kwargs.trust_remote_code"),
    no_effect(
        "kernels, padding and loading are ours",
        """attn_implementation use_flash_attention_2 bnb_4bit_quant_storage lora_task_type activation_offloading
        padding_free pad_to_multiple_of pad_token padding_value label_pad_token_id ignore_bias_buffers use_liger
        use_logits_to_keep model_init_kwargs.attn_implementation model_init_kwargs.use_cache""",
    ),
    {f"model_init_kwargs.{name}": Renamed("dtype") for name in ("dtype", "torch_dtype")},
)

_DATA = table(
    {
        "dataset_name": into("data.train", str),
        "dataset_config": into("data.train", str),
        "dataset_train_split": into("data.train", str, "train"),
        "dataset_test_split": into("data.val", str, "test"),
        "datasets": into("data.train", Any),
        "test_split_size": into("data.val_size", NonNegativeFloat),
        "dataset_mixture.datasets": Renamed("datasets"),
        "dataset_mixture.test_split_size": Renamed("test_split_size"),
        "dataset_mixer": into("data.train", dict[str, NonNegativeFloat]),
        "dataset_splits": into("data.train and data.val", list[str], ["train", "test"]),
        "dataset_configs": into("data.train", list[str]),
        "dataset_prompt_column": into("data.columns", str, "prompt"),
        "system_prompt": into("data.system", str),
        "chat_template": into("data.template", str),
        "chat_template_path": into("data.template", str),
        "chat_template_kwargs.enable_thinking": into("data.thinking", bool),
        "eos_token": to("data.eos_token", str),
        "max_length": into("data.seq_len", PositiveInt, 1024),
        "max_seq_length": Renamed("max_length"),
        "truncation_mode": into("data.max_prompt_len", Any),
        "shuffle_dataset": into("data.shuffle", bool),
    },
    changed("the data is fetched and tokenized first, and shuffled as a whole", "streaming dataset_streaming"),
    differs("no empty system message is added", "auto_insert_empty_system_msg"),
    refused("cutting a row at its start", "truncation_side", "right"),
    no_effect("train.seed fixes the order of the rows, and which are held out", "dataset_mixture.seed"),
    no_effect("tokenizing is ours", "dataset_num_proc preprocessing_num_workers dataset_batch_size"),
)

_AROUND = table(
    {"wandb_project": into("train.wandb_project", str)},
    changed("it is not set. Export these variables yourself", "env"),
    changed("no callback runs, and no benchmark", "callbacks benchmarks"),
    no_effect("the log is ours", "wandb_entity wandb_run_group"),
    no_effect("nothing is uploaded", "hub_model_revision overwrite_hub_revision push_to_hub_revision"),
)

KEYS = table(
    _MODEL, _DATA, _AROUND, SFT_KEYS, OF_REWARDS, METHOD_KEYS, LORA_KEYS, with_defaults(TRAINER_KEYS, logging_steps=10)
)
