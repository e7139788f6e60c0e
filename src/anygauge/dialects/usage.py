"""`python -m anygauge.dialects.NAME`: its help, and the command of ours that it stands for."""

_ABOUT = {
    "axolotl": """Runs a job that was written for Axolotl, in place of `axolotl train`.

  {program} train job.yml
  {program} train job.yml --learning-rate 1e-4""",
    "bigdl": """Runs a job that was written for BigDL's lora_finetune.py, or alpaca-lora's finetune.py.

  {program} --base_model MODEL --data_path rows.json --output_dir out""",
    "llamafactory": """Runs a job that was written for LLaMA-Factory, in place of `llamafactory-cli`.

  {program} train job.yaml
  {program} export merge.yaml
  {program} --model_name_or_path MODEL --dataset NAME --template qwen3 --output_dir out""",
    "megatron": """Runs a job that was written for Megatron-LM or MindSpeed, in place of pretrain_gpt.py.

  torchrun --nproc-per-node 8 -m anygauge.dialects.megatron --num-layers 12 --hidden-size 768 ...
  {program} --yaml-cfg job.yaml""",
    "torchtitan": """Runs a job that was written for torchtitan, in place of torchtitan.train.

  torchrun --nproc-per-node 8 -m anygauge.dialects.torchtitan --module llama3 --config llama3_8b
  {program} --job.config_file job.toml --training.steps 100""",
    "trl": """Runs a job that was written for TRL, alignment-handbook or open-r1, in place of `trl` or their scripts.
The trainer is sft, dpo, kto, orpo, cpo, reward, grpo, distillation or gkd.

  {program} sft --config recipe.yaml
  {program} dpo --model_name_or_path MODEL --dataset_name NAME --output_dir out
  {program} grpo --config recipe.yaml --code rewards.py""",
}
_COMMON = """
It takes that program's own flags, with their defaults. It says where the run will differ, and refuses what it can't do.
You can add anygauge's key=value settings, which win, and these options:

  --ignore-unknown  Pass over unknown keys, unless they look like a part of the method or the model.
  --code FILE.py    A Python file with functions of your own.
  --overwrite       Delete the run in the output folder and start again.
  --accept-changes  Resume although the job or its data changed.

For the verdict on each key, and the same job in anygauge's keys:

  anygauge convert --dialect {name} ..."""

_TRAINERS = ("sft", "dpo", "kto", "orpo", "cpo", "reward", "grpo", "rloo", "distillation", "gkd")


def command_line(name: str, words: list[str]) -> list[str]:
    """The first word may be the program's own command, as in `llamafactory-cli export` and `trl sft`."""
    first, *rest = words
    if name == "trl" and first in _TRAINERS:
        return ["train", "--dialect", name, *rest, "--trainer", first]
    exports = first == "export" or any(word.startswith(("--export_dir", "--export-dir")) for word in words)
    return ["export" if exports else "train", "--dialect", name, *(rest if first in ("train", "export") else words)]


def usage(name: str) -> str:
    return f"{_ABOUT[name]}\n{_COMMON}".format(program=f"python -m anygauge.dialects.{name}", name=name)
