"""Llama 3 8B."""

from anygauge.recipes.recipe import Recipe

_RECIPE = Recipe("llama3_8b", published="meta-llama/Meta-Llama-3-8B", defaults={"seq_length": 8192, "gbs": 512})
model, trainer, pretrain_recipe, finetune_recipe = _RECIPE.functions()
