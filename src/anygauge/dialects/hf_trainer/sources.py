"""The arguments of `datasets.load_dataset`, as our sources."""

import glob
import os
import re
from pathlib import PurePath
from typing import Any

from anygauge.dialects.dialect import flattened
from anygauge.dialects.reading import Reading, is_there
from anygauge.dialects.rules import Table, into, no_effect, table
from anygauge.job.places import user_path

Entry = dict[str, Any]

SOURCE_KEYS = table(
    dict.fromkeys(("path", "name", "revision"), into("a source", str)),
    {"split": into("a source", str), "data_files": into("a source", list[str])},
    no_effect("no code from a data set is ever run", "trust_remote_code"),
)

_FILE_TYPES = ("json", "csv", "parquet", "arrow", "text")
_DATA_FILE = re.compile(r".*\.(jsonl?|csv|tsv|parquet|arrow|txt|gz|zst)")
_SPLIT = re.compile(r"(?P<name>\w[\w.-]*)(\[0?:(?P<first>[1-9]\d{0,15})(?P<percent>%?)\])?")


def entries_of(job: Reading, key: str, listed: Any, keys: Table) -> list[Reading]:
    """A reading of each data set in a list. Their keys' verdicts are numbered."""
    listed = [listed] if isinstance(listed, dict) else listed or []
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        job.refuse(key, "it should be a list of data sets, each a mapping")
        return []
    name = job.spelling(key)
    return [job.side_file(keys, flattened(each, keys), f"{name}[{place}]") for place, each in enumerate(listed)]


def sources_of(dataset: Reading) -> list[Entry]:
    dataset.require("path")
    path, files = dataset["path"], dataset["data_files"]
    if files:
        prefix = "" if path in _FILE_TYPES or _is_local(path) else f"{path}:"
        places = [{"source": prefix + file} for file in files]
        if (part := _first_rows(dataset, "split")) and len(files) > 1:
            dataset.refuse("split", "a part of several files is not supported. Name one file")
    else:
        places, part = [source(dataset, path, dataset["name"], "split")], {}
    revision = {} if _is_local(path) or not dataset["revision"] else {"revision": dataset["revision"]}
    return [place | part | revision for place in places]


def source(job: Reading, path: str, config: str | None, split_key: str) -> Entry:
    """A folder's files belong to the split that they are named for, if any is."""
    part, split = _first_rows(job, split_key), (job[split_key] or "train").partition("[")[0]
    if "://" in path:
        job.refuse("path", "only files and the Hugging Face hub are read. Download it")
    if not _is_local(path):
        return {"source": path} | ({"config": config} if config else {}) | _split(split) | part
    folder = PurePath(glob.escape(path))
    saved = ["data-*.arrow"] * (split == "train")  # by save_to_disk, with notes beside them
    patterns = [str(folder / each) for each in (f"{split}/data-*.arrow", f"{split}/*", *saved, f"**/*{split}*.*")]
    is_folder = os.path.isdir(user_path(path))  # noqa: PTH112 (Path raises on a long name)
    named = (each for each in patterns if is_folder and glob.glob(str(user_path(each)), recursive=True))  # noqa: PTH207
    if (found := next(named, path)) == path and split != "train":
        job.found.lacks.append(f"{path} has no files for the split {split}. Name them in data.train or data.val.")
    return {"source": found} | part


def set_sources(job: Reading, key: str, sources: list[Entry]) -> None:
    if sources and not job.overridden(key):
        job.settings[key] = [each if len(each) > 1 else each["source"] for each in sources]


def held_out(size: Any) -> float | None:
    """A count, or a fraction."""
    return int(size) if size and size >= 1 else size or None


def _split(name: str) -> Entry:
    return {} if name == "train" else {"split": name}


def _is_local(path: str) -> bool:
    return (
        is_there(path) or path.startswith((".", "/", "~")) or path.count("/") != 1 or bool(_DATA_FILE.fullmatch(path))
    )


def _first_rows(job: Reading, key: str) -> Entry:
    if not (found := _SPLIT.fullmatch(job[key] or "train")):
        job.refuse(key, "only a split or its first rows are read, as in train, train[:500] or train[:20%]")
    elif found["first"] and not found["percent"]:
        return {"max_rows": int(found["first"])}
    elif found["first"] and int(found["first"]) < 100:
        return {"share": int(found["first"]) / 100}
    return {}
