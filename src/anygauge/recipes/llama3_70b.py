"""Llama 3 70B."""

from anygauge.recipes.recipe import Recipe

_RECIPE = Recipe(
    "llama3_70b",
    published="meta-llama/Meta-Llama-3-70B",
    defaults={"num_nodes": 4, "tensor_parallelism": 8, "sequence_parallelism": True, "seq_length": 8192, "gbs": 512},
    settings={"parallel.sequence": True},
    pretraining_settings={"optimizer.lr": 1.5e-4, "schedule.min_lr": 1.5e-5},
    finetuning_defaults={"num_nodes": 4, "tensor_model_parallel_size": 8},
)
model, trainer, pretrain_recipe, finetune_recipe = _RECIPE.functions()
