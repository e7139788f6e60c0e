"""Baichuan-7B."""

from anygauge.recipes.recipe import Recipe

_RECIPE = Recipe("baichuan_7b", published="baichuan-inc/Baichuan-7B", defaults={"gbs": 512})
model, trainer, pretrain_recipe, finetune_recipe = _RECIPE.functions()
