"""Turns what a user names as a job into a Job."""

import os
from pathlib import Path

from anygauge.job.load import Overrides, build_job, parse_overrides, read_values
from anygauge.job.schema import Job
from anygauge.recipes.catalogue import looks_like_a_recipe, recipe_job

# The user has not seen a recipe's keys, so setting one of these clears the recipe's other way of saying the same.
_REPLACES = {
    "data.val": ("data.val_size", 0),
    "data.test": ("data.test_size", 0),
    "train.epochs": ("train.steps", None),
    "schedule.warmup_ratio": ("schedule.warmup_steps", 0),
}


def load_job(path: str | os.PathLike[str] | None = None, overrides: Overrides = ()) -> Job:
    """Read a YAML or JSON job file or take a recipe by name, if one is given, and apply overrides to it.

    Overrides are `"key=value"` strings as on the command line, or a mapping such as `{"lora.rank": 8}`.
    """
    if isinstance(path, str) and looks_like_a_recipe(path) and not Path(path).is_file():
        changes = parse_overrides(overrides)
        rivals = {rival: cleared for key, (rival, cleared) in _REPLACES.items() if changes.get(key) is not None}
        return build_job(recipe_job(path).model_dump(exclude_unset=True), rivals | changes)
    return build_job({} if path is None else read_values(path), overrides)
