"""DeepSeek-V3 671B."""

from anygauge.recipes.recipe import deepseek

_RECIPE = deepseek("deepseek_v3", "deepseek-ai/DeepSeek-V3-Base")
model, trainer, pretrain_recipe, finetune_recipe = _RECIPE.functions()
