"""A tiny Mamba-2."""

from anygauge.recipes.recipe import tiny

_RECIPE = tiny("tiny_mamba2")
model, trainer, pretrain_recipe, finetune_recipe = _RECIPE.functions()
