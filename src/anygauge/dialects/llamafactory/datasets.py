"""dataset_info.json: where each named data set is, and what its columns are called."""

from pathlib import PurePath
from typing import Any

from pydantic import PositiveInt

from anygauge.dialects.dialect import Dialect, flattened
from anygauge.dialects.hf_trainer.sources import held_out
from anygauge.dialects.llamafactory.known_datasets import KNOWN
from anygauge.dialects.reading import Findings, Reading, is_there
from anygauge.dialects.rules import Renamed, into, no_effect, refused, table
from anygauge.job.errors import did_you_mean
from anygauge.job.load import read_document
from anygauge.job.places import user_path

_INFO = "dataset_info.json"
_PLACES = ("hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name", "file_name")

# By its name for each: ours, and the values that need no mapping. A field that is not needed is read only if named.
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output", "system": "system", "history": "history"}
_SHAREGPT = {"messages": "messages", "system": "system", "tools": "tools"}
_USUAL_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
_NEEDED = ("prompt", "response", "messages")
_DECIDING = ("prompt", "messages")  # named even where they are the usual, so that a row with both is read one way
_MESSAGE_FIELDS: dict[str, tuple[str, ...]] = {
    "tags.role_tag": ("role", "from"),
    "tags.content_tag": ("content", "value"),
}
_SIDES: dict[str, tuple[str, ...]] = {"columns.chosen": ("chosen",), "columns.rejected": ("rejected",)}
_ROLES = {
    "tags.user_tag": ("user", "human"),
    "tags.assistant_tag": ("assistant", "gpt"),
    "tags.system_tag": ("system",),
    "tags.observation_tag": ("tool", "observation"),
    "tags.function_tag": ("tool_call", "function_call"),
}
_FORMATS = {"alpaca": _ALPACA | {"tools": "tools"}, "sharegpt": _SHAREGPT, "openai": _SHAREGPT}

_KEYS = table(
    dict.fromkeys(("file_name", "hf_hub_url", "subset", "folder"), into("data.train", str)),
    dict.fromkeys(("ms_hub_url", "om_hub_url", "script_url", "cloud_file_name"), into("data.train", str)),
    {f"columns.{name}": into("data.columns", str) for name in (*_ALPACA, "messages", "tools", "chosen", "rejected")},
    {name: into("data.columns", str) for name in _MESSAGE_FIELDS},
    {name: into("data.roles", str) for name in _ROLES},
    {
        "formatting": into("data.columns", Any, "alpaca"),
        "split": into("data.train", str, "train"),
        "num_samples": into("data.max_rows", PositiveInt),
        "ranking": into("data.columns", bool),
        "columns.kto_tag": into("data.columns", str),
        "columns.tag": Renamed("columns.kto_tag"),
        "columns.role": Renamed("tags.role_tag"),
        "columns.content": Renamed("tags.content_tag"),
    },
    refused("training on images, video or audio", "columns.images columns.videos columns.audios"),
    no_effect("the file is used as it is", "file_sha1 stage"),
    no_effect("LLaMA-Factory reads no such column either", "columns.*"),
)


def read_datasets(job: Reading, stage: Any) -> None:
    if not job.overridden("data.train"):
        job.require("dataset")
    wanted = {key: job[name] for name, key in (("dataset", "data.train"), ("eval_dataset", "data.val")) if job[name]}
    for name, key in (("dataset", "data.train"), ("eval_dataset", "data.val")):
        if job.overridden(key) and wanted.pop(key, None):
            job.pass_over(f"{key} overrides it", name)
    info = _info(job) if wanted else {}
    sources = {key: [_source(job, name, info, key, stage) for name in names] for key, names in wanted.items()}
    _share_mappings(job, [source for each in sources.values() for source in each])
    for key, each in sources.items():
        entries = [source if len(source) > 1 else source["source"] for source in each]
        job.settings[key] = entries[0] if len(entries) == 1 and isinstance(entries[0], str) else entries
    if job["val_size"] and job["eval_dataset"]:
        job.refuse("val_size", "eval_dataset is set too. Keep one")
    job.settings["data.val_size"] = held_out(job["val_size"])
    _mixture(job, len(wanted.get("data.train", ())))


def _info(job: Reading) -> dict[str, Any] | None:
    folder = job["dataset_dir"]
    path = user_path(folder) / _INFO
    if folder == "ONLINE":
        return {name: {"hf_hub_url": name} for key in ("dataset", "eval_dataset") for name in job[key] or ()}
    if folder.startswith("REMOTE:"):
        job.refuse("dataset_dir", f"download its {_INFO}, and name that folder")
    elif is_there(path):
        return read_document(path)
    job.change(str(path), "absent, so a data set is the one that LLaMA-Factory ships under that name, else NAME.json")
    return None


def _source(job: Reading, name: str, info: dict[str, Any] | None, key: str, stage: Any) -> dict[str, Any]:
    guess = {"file_name": f"{name}.json"}
    entry = KNOWN.get(name, guess) if info is None else info.get(name)
    if not isinstance(entry, dict):
        job.found.problems.append(
            f"{_INFO} in {job['dataset_dir']} has no data set {name}.{did_you_mean(name, map(str, info or ()))}"
        )
        entry = guess
    dataset = job.side_file(_KEYS, flattened(entry, _KEYS), f"data set {name}")
    if stage in ("dpo", "orpo", "rm") and not dataset["ranking"] and entry is not guess:
        dataset.refuse("ranking", f"the stage {stage} needs pairs of answers, marked with `ranking: true`")
    if dataset["ranking"] and stage in ("sft", "pt", "kto"):
        dataset.refuse("ranking", f"pairs of answers don't suit the stage {stage}")
    source = _entry(dataset, entry, job["dataset_dir"], key, stage == "pt", job["max_samples"])
    if stage == "kto":
        dataset.judge("columns.kto_tag", "mapped", "data.columns")
    if entry is guess:  # nothing says what its format is
        for field in ("instruction", "context", "label"):
            source.get("columns", {}).pop(field, None)
    return source


def _entry(
    dataset: Reading, entry: dict[str, Any], folder: str, key: str, text: bool, most: int | None
) -> dict[str, Any]:
    source: dict[str, Any] = _place(dataset, folder, key)
    named = {name: dataset[f"columns.{name}"] for name in (*_ALPACA, *_SHAREGPT)}
    named = named if entry.get("columns") else dict.fromkeys(named) | _USUAL_COLUMNS
    if text:
        columns = {"text": named["prompt"]} if not source["source"].lower().endswith(".txt") else {}
        if dataset["columns.query"]:
            dataset.differ("columns.query", "only the prompt's column is read as text")
    else:
        fields = dataset.choose("formatting", _FORMATS) or {}
        usual = {
            theirs: (ours, _USUAL_COLUMNS.get(theirs, ours), *[None] * (theirs in _NEEDED))
            for theirs, ours in fields.items()
        }
        columns = {ours: named[theirs] for theirs, ours in fields.items() if named[theirs] not in usual[theirs]}
        columns |= {fields[theirs]: named[theirs] for theirs in _DECIDING if theirs in fields and named[theirs]}
        columns |= {"reasoning_content": None, "context": None, "label": dataset["columns.kto_tag"]}
        columns |= _unusual(dataset, _MESSAGE_FIELDS | _SIDES)
        if columns["label"]:
            dataset.differ("columns.kto_tag", "the rows that it marks as good are trained on, and the others left out")
    if rows := dataset["num_samples"]:
        source["max_rows"] = min(rows, most or rows)
        dataset.differ("num_samples", "the first rows are taken, each once, and not a random sample")
    return source | {name: each for name, each in (("columns", columns), ("roles", _unusual(dataset, _ROLES))) if each}


def _unusual(dataset: Reading, tags: dict[str, tuple[str, ...]]) -> dict[str, str]:
    return {usual[0]: dataset[tag] for tag, usual in tags.items() if dataset[tag] not in (None, *usual)}


def _place(dataset: Reading, folder: str, key: str) -> dict[str, str]:
    kind = next((each for each in _PLACES if dataset[each]), None)
    dataset.pass_over(f"{kind} wins", *(each for each in _PLACES if each != kind))
    if kind == "file_name":
        path = PurePath(folder, dataset[kind])
        return {"source": str(path) if path.suffix or path.is_absolute() else f"./{path}"}  # or it looks like a hub id
    if kind != "hf_hub_url":
        dataset.refuse(
            kind or "file_name", "only a file_name or an hf_hub_url is read. Download the rows, and give their file"
        )
        return {"source": "none"}
    return _on_the_hub(dataset, key)


def _on_the_hub(dataset: Reading, key: str) -> dict[str, str]:
    name, split, subset, folder = (dataset[each] for each in ("hf_hub_url", "split", "subset", "folder"))
    if not split.replace("_", "").replace("-", "").isalnum():
        dataset.refuse("split", "only a whole split is read. Use num_samples or max_samples")
    if folder and split == "train":
        dataset.differ("folder", "every data file in it is read, whichever split it is named for")
    if folder:
        return {"source": f"{name}:{folder}/*" + f"{split}*" * (split != "train")}
    is_usual = (split, key) in (("train", "data.train"), ("validation", "data.val"))
    return {"source": name} | ({"config": subset} if subset else {}) | ({} if is_usual else {"split": split})


def _share_mappings(job: Reading, sources: list[dict[str, Any]]) -> None:
    """What all data sets have in common is said once, unless an override brings in a source that it may not suit."""
    for name in () if not sources or job.overridden("data.train", "data.val", "data.test") else ("columns", "roles"):
        if all(source.get(name) == sources[0].get(name) for source in sources):
            job.settings[f"data.{name}"] = sources[0].get(name)
            for source in sources:
                source.pop(name, None)


def _mixture(job: Reading, sources: int) -> None:
    strategies = {"concat": False, "interleave_once": False, "interleave_under": True, "interleave_over": True}
    if not job.choose("mix_strategy", strategies) or sources < 2:
        return job.pass_over("every row is taken once an epoch", "interleave_probs")
    job.settings["data.weights"] = job["interleave_probs"] or [1.0] * sources
    if job["max_steps"] <= 0:
        job.differ(
            "mix_strategy", "an epoch is as many rows as the data sets have together. Set max_steps to fix the length"
        )
    return None


def _by_name(document: dict[str, Any]) -> dict[str, Any]:
    """Each entry in a list, so that it stays one value. Any other document has no keys of this kind."""
    entries = [each for each in document.values() if isinstance(each, dict) and each.keys() & set(_PLACES)]
    return {name: [entry] for name, entry in document.items()} if 2 * len(entries) > len(document) else {}


def _list_datasets(info: Reading) -> None:
    usable = info.settings["data.train"] = []
    for name in list(info.found.verdicts):
        (entry,), own = info[name], Findings(info.found.title)
        entry = entry if isinstance(entry, dict) else {}
        dataset = Reading(_KEYS, flattened(entry, _KEYS), info.around, own)
        is_text = dataset["columns.prompt"] and not (dataset["columns.response"] or dataset["ranking"])
        source = _entry(dataset, entry, "data", "data.train", is_text, None)
        reasons = [str(each) for each in own.verdicts.values() if each.kind == "refused"] + own.problems + own.unknown
        usable += [] if reasons else [source]
        info.judge(
            name,
            *(
                ("no effect", f"a job that names it is refused: {reasons[0]}")
                if reasons
                else ("mapped", source["source"])
            ),
        )


DIALECT = Dialect(
    f"LLaMA-Factory's {_INFO}", {"*": into("data.train", Any)}, _list_datasets, rearrange=_by_name, is_job=False
)
