"""A tiny Qwen3-MoE."""

from anygauge.recipes.recipe import tiny

_RECIPE = tiny("tiny_qwen3_moe")
model, trainer, pretrain_recipe, finetune_recipe = _RECIPE.functions()
