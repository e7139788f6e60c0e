"""Qwen3 0.6B."""

from anygauge.recipes.recipe import Recipe

_RECIPE = Recipe("qwen3_600m", published="Qwen/Qwen3-0.6B", defaults={"gbs": 32, "mbs": 4})
model, trainer, pretrain_recipe, finetune_recipe = _RECIPE.functions()
