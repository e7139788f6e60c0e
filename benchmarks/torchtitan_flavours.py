"""Imported by torchtitan, which has no flag for a model's depth."""

from dataclasses import replace

from torchtitan.models.deepseek_v3 import deepseekv3_args

deepseekv3_args["16B-cut"] = replace(deepseekv3_args["16B"], n_layers=6)
