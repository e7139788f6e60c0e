"""Which of TRL's trainers a job is for. Its command says so, and its file does not."""

import re

from anygauge.dialects.reading import Reading, raise_problems
from anygauge.dialects.trl.keys import OF_REWARDS, SFT_KEYS
from anygauge.dialects.trl.methods import KEYS_OF, METHOD_KEYS

_KEYS = {"sft": {*SFT_KEYS, "loss_type"}} | {name: set(keys) for name, keys in KEYS_OF.items()}
_KEYS["grpo"] |= {*OF_REWARDS, "dataset_prompt_column"}
for _name in _KEYS.keys() - {"grpo", "distillation"}:
    _KEYS[_name].add("max_length")
_KEYS["gkd"] |= set(SFT_KEYS)
_LOSSES = {"nll": "sft", "dft": "sft", "kto": "kto", "simpo": "cpo", "sigmoid": "dpo"}
_OTHER_NAMES = {"simpo": "cpo", "rm": "reward"}
_LACKED = ("ppo", "rloo", "xpo", "bco", "prm", "nash", "online", "sppo", "spin")


def trainer_of(job: Reading) -> str:
    """By the keys that only some trainers take, and then by a trainer's name in the file's path or the output's."""
    if job["trainer"]:
        return job.choose("trainer", {name: name for name in _KEYS}) or "sft"
    fits = {name: sum(map(job.has, keys)) for name, keys in _KEYS.items()}
    likely = [name for name, count in fits.items() if count == max(fits.values())]
    by_loss = _LOSSES.get(next(iter(job["loss_type"] or ()), ""))
    likely = [by_loss] if by_loss in likely else likely
    if "sft" in likely and (others := [key for key in METHOD_KEYS if job.has(key) and key != "loss_type"]):
        _ask(
            job,
            f"SFT does not take {others[0]}. Add one of",
            [*likely, *(each for each in KEYS_OF if others[0] in KEYS_OF[each])],
        )
    for name in (*job.around.file_names, job["output_dir"]):
        words = {_OTHER_NAMES.get(word, word) for word in re.split(r"[^a-z]+", name.lower())}
        if not words.isdisjoint(_LACKED):
            _ask(job, f"{name} names a method that is not supported. If it is none, add one of", likely)
        if len(named := [each for each in likely if each in words]) == 1:
            job.judge("the trainer", "mapped" if len(likely) == 1 else "changed", f"{named[0]}, as in the name {name}")
            return named[0]
    if len(likely) > 1 and "sft" not in likely:
        _ask(job, "several take these keys. Add one of", likely)
    how = "by its keys" if len(likely) == 1 else "as nothing names another. Else add --trainer NAME"
    job.judge("the trainer", "mapped" if len(likely) == 1 else "changed", f"{likely[0]}, {how}")
    return likely[0]


def _ask(job: Reading, why: str, likely: list[str]) -> None:
    job.refuse("the trainer", f"{why} {', '.join(f'--trainer {each}' for each in dict.fromkeys(likely))}")
    raise_problems(job.found)
