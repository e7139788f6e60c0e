"""A recipe's data sets: one by name, TRL's `datasets`, or the mixtures of alignment-handbook and open-r1."""

from typing import Any, get_args

from pydantic import NonNegativeFloat

from anygauge.dialects.hf_trainer.sources import (
    SOURCE_KEYS,
    Entry,
    entries_of,
    held_out,
    set_sources,
    source,
    sources_of,
)
from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import Renamed, into, plain, refused, table
from anygauge.job.data_keys import Column

_KEYS = table(
    SOURCE_KEYS,
    {"id": Renamed("path"), "config": Renamed("name")},
    {"columns": into("data.columns", list[str]), "weight": into("its share", NonNegativeFloat, 1)},
    refused("a folder of a data set (give its files in data_files)", "data_dir"),
    refused("cutting the data sets to a proportion", "fraction"),
)
# TRL reads none of these, and an Alpaca row only by its `text`.
_UNREAD = ("instruction", "input", "output", "system", "history", "context", "reasoning_content", "weight", "label")
_REWARDS_OF_OPEN_R1 = """accuracy format reasoning_steps cosine repetition_penalty length code binary_code ioi_code
cf_code code_format tag_count soft_overlong_punishment"""
_SELECTABLE = [name for name in get_args(Column) if name not in ("role", "content")]


def read_datasets(job: Reading, trainer: str) -> None:
    columns = job.settings["data.columns"] = _columns(job, trainer)
    evaluates = plain(job["eval_strategy"]) is not False and not job.overridden("data.val", "data.val_size")
    if job.overridden("data.train"):
        job.pass_over("data.train overrides it", "dataset_name", "datasets", "dataset_mixer")
    elif job["datasets"]:
        job.pass_over("the list of data sets wins", "dataset_name", "dataset_config")
        listed = entries_of(job, "datasets", job["datasets"], _KEYS)
        set_sources(job, "data.train", [each for dataset in listed for each in _mixed(dataset, columns)])
        job.settings["data.val_size"] = held_out(job["test_split_size"])
    elif job["dataset_mixer"]:
        _mixer(job)
    else:
        job.require("dataset_name")
        for key, split in (("data.train", "dataset_train_split"), *[("data.val", "dataset_test_split")] * evaluates):
            configs = job["dataset_configs"] or [None]
            set_sources(job, key, [source(job, job["dataset_name"], job["dataset_config"] or configs[0], split)])


def is_open_r1(job: Reading) -> bool:
    """Its script makes a chat of a prompt that is a text, which TRL gives to the model as it is."""
    has_its_rewards = not set(job["reward_funcs"] or ()).isdisjoint(_REWARDS_OF_OPEN_R1.split())
    return has_its_rewards or job.has("dataset_prompt_column") or job.has("system_prompt")


def _columns(job: Reading, trainer: str) -> dict[str, Any]:
    columns: dict[str, Any] = dict.fromkeys(name for name in _UNREAD if (name, trainer) != ("label", "kto"))
    if trainer in ("grpo", "distillation"):
        return columns | {"instruction" if is_open_r1(job) else "prompt": job["dataset_prompt_column"]}
    is_own = trainer == "sft" and job["dataset_text_field"] not in ("text", "messages", "conversations")
    return columns | ({"text": job["dataset_text_field"]} if is_own else {})


def _mixed(dataset: Reading, columns: dict[str, Any]) -> list[Entry]:
    own = _part(dataset, "weight", dataset["weight"], "sample")
    if kept := dataset["columns"]:
        own["columns"] = dict.fromkeys(name for name in _SELECTABLE if name not in kept) | columns
    return [each | own for each in sources_of(dataset)] if dataset["weight"] else []


def _part(reading: Reading, key: str, weight: float, how: str) -> Entry:
    if weight > 1:
        reading.refuse(key, "a data set's rows can't be taken more than once")
    elif 0 < weight < 1:
        return {how: weight}
    return {}


def _mixer(job: Reading) -> None:
    """The handbook's form until 2025. A split's name says what it is for."""
    configs, mixer = job["dataset_configs"] or [], job["dataset_mixer"]
    for key, word in (("data.train", "train"), ("data.val", "test")):
        sources = []
        for place, (name, weight) in enumerate(mixer.items()):
            part = _part(job, "dataset_mixer", weight, "share") if word == "train" else {}
            for split in (each for each in job["dataset_splits"] if word in each and weight):
                given = {"path": name, "name": next(iter(configs[place:]), None), "split": split}
                dataset = job.side_file(_KEYS, given, f"dataset_mixer[{place}]")
                sources += [each | part for each in sources_of(dataset)]
        set_sources(job, key, sources)
    if not job.has("auto_insert_empty_system_msg"):
        job.differ("auto_insert_empty_system_msg", "no empty system message is added, as that release did by default")
