"""DeepSeek-V3.2 671B."""

from anygauge.recipes.recipe import deepseek

_RECIPE = deepseek("deepseek_v32", "deepseek-ai/DeepSeek-V3.2")
model, trainer, pretrain_recipe, finetune_recipe = _RECIPE.functions()
