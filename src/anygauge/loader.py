"""Turns what a user names as a job into a Job."""

import os

from anygauge.job.load import Overrides, build_job, read_values
from anygauge.job.schema import Job


def load_job(path: str | os.PathLike[str] | None = None, overrides: Overrides = ()) -> Job:
    """Read a YAML or JSON job file, if one is given, and apply overrides to it.

    Overrides are `"key=value"` strings as on the command line, or a mapping such as `{"lora.rank": 8}`.
    """
    return build_job({} if path is None else read_values(path), overrides)
