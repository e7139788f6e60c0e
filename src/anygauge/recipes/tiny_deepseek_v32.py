"""A tiny DeepSeek-V3.2."""

from anygauge.recipes.recipe import tiny

_RECIPE = tiny("tiny_deepseek_v32")
model, trainer, pretrain_recipe, finetune_recipe = _RECIPE.functions()
