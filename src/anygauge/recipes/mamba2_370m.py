"""Mamba-2 370M."""

from anygauge.recipes.recipe import Recipe

_RECIPE = Recipe("mamba2_370m", published="state-spaces/mamba2-370m", tokenizer="EleutherAI/gpt-neox-20b")
model, trainer, pretrain_recipe, finetune_recipe = _RECIPE.functions()
