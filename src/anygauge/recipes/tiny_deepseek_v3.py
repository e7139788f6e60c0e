"""A tiny DeepSeek-V3."""

from anygauge.recipes.recipe import tiny

_RECIPE = tiny("tiny_deepseek_v3")
model, trainer, pretrain_recipe, finetune_recipe = _RECIPE.functions()
