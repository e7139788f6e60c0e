"""A tiny Llama."""

from anygauge.recipes.recipe import tiny

_RECIPE = tiny("tiny_llama")
model, trainer, pretrain_recipe, finetune_recipe = _RECIPE.functions()
