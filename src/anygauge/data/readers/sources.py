"""What each entry of `data.train`, `data.val` or `data.test` stands for."""

import functools
import glob
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from anygauge.data.formats.columns import ColumnNames
from anygauge.data.readers import hub
from anygauge.data.readers.files import KINDS, NOT_DATA, is_data_file, read_rows
from anygauge.data.readers.hub_sources import HubSource
from anygauge.data.readers.opening import Scan
from anygauge.data.readers.parts import Asking, folder_parts
from anygauge.job.data_keys import SOURCE_KEYS, DataSection, SourceEntry
from anygauge.job.errors import InputError, did_you_mean
from anygauge.job.places import user_path

MOCK = "mock"

_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<pattern>.+))?")


@dataclass(frozen=True)
class DataSource:
    entry: SourceEntry
    files: tuple[Path, ...]  # none for mock data; an indexed pair is its .idx
    passed_over: tuple[Path, ...]  # what else is in its folder, and might have been meant as data
    names: ColumnNames
    is_settled: bool  # the run that the job goes on from has read it, with no question about its columns

    @property
    def name(self) -> str:
        return self.entry.source


def is_local(source: str) -> bool:
    """A hub id is `owner/name`, where no such folder and no data suffix says otherwise."""
    found = _HUB_ID.fullmatch(source)
    if source == MOCK or not found:
        return source != MOCK
    name = Path(found["name"])
    return name.parent.exists() or _is_readable(name)


def absolute(source: str) -> str:
    return str(user_path(source).absolute()) if is_local(source) else source


def find_sources(
    entries: list[SourceEntry], key: str, held_out: Collection[Path] = (), asking: Asking | None = None
) -> list[DataSource]:
    """`held_out` files are passed over where a folder or a glob would take them in. Only `asking` refuses a join."""
    found, passed, role = [], {file.resolve() for file in held_out}, key.removeprefix("data.")
    asking = asking or Asking(DataSection.model_validate({"train": MOCK, role: entries or MOCK}), joins=True)
    for place, entry in enumerate(entries):
        if name := _hub_name(entry):
            files, others = HubSource(entry, hub.find_commit(name, entry.revision, key), role, place, asking).files()
        elif extra := next((each for each in ("revision", "config", "split") if getattr(entry, each)), None):
            raise InputError(f"{key}: {entry.source} is not a hub data set. Leave out its `{extra}`.")
        elif entry.source == MOCK:
            files = others = ()
        else:
            files, others = _local_files(entry.source, key, passed)
            paths, is_folder = list(map(str, files)), user_path(entry.source).is_dir()
            parts = folder_parts(paths, trains=role == "train") if is_folder else [paths]
            asking.check(role, place, parts, "", lambda pattern: list(map(str, _matches(Path(pattern), passed))))
        entry = _with_its_share(entry, files, key) if entry.share else entry
        names = ColumnNames(entry, functools.partial(asking.columns_setting, role, place))
        is_settled = asking.was_never_asked and bool(asking.stored(role, entry.source))
        found.append(DataSource(entry, files, others, names, is_settled))
    return found


def with_commits(data: DataSection, asking: Asking) -> DataSection:
    """Each hub source with the commit, config and split that it stands for now. A data set is asked for once."""
    commits: dict[tuple[str, str | None], str] = {}

    def pin(key: str, place: int, entry: SourceEntry) -> dict[str, str]:
        if not (name := _hub_name(entry)):
            return {}
        if (name, entry.revision) not in commits:
            commits[name, entry.revision] = hub.find_commit(name, entry.revision, f"data.{key}")
        return HubSource(entry, commits[name, entry.revision], key, place, asking).pinned()

    return data.with_sources(pin)


def with_commits_of(earlier: DataSection, data: DataSection) -> DataSection:
    """A hub source with no revision takes the one that `earlier` has for its data set, from the entry most like it."""

    def pin(key: str, place: int, entry: SourceEntry) -> dict[str, str]:
        name = None if entry.revision else _hub_name(entry)
        ranked = [
            (old.source == entry.source, old_key == key, old_place == place, old.revision)
            for old_key in SOURCE_KEYS
            for old_place, old in enumerate(earlier.entries(old_key))
            if old.revision and old.source.partition(":")[0] == name
        ]
        return {"revision": max(ranked)[-1]} if ranked else {}

    return data.with_sources(pin)


def short_names(sources: list[str]) -> list[str]:
    """Without their folders where that tells them apart, and numbered where nothing does."""
    short = [Path(source).name for source in sources]
    names = short if len(set(short)) == len(set(sources)) else sources
    counts = Counter(names)
    return [f"{name} ({place})" if counts[name] > 1 else name for place, name in enumerate(names, start=1)]


def _with_its_share(entry: SourceEntry, files: tuple[Path, ...], key: str) -> SourceEntry:
    """As a number of rows, rounded as `datasets` rounds a split such as train[:20%]."""
    if not files or not all(map(is_data_file, files)):
        raise InputError(f"{key}: {entry.source} has no rows, only running text. Leave out its `share`.")
    if entry.max_rows:  # it wins, and only its files have been fetched
        return entry
    scans = (Scan(file, ColumnNames(entry), skip=lambda line, error: None) for file in files)
    rows = sum(1 for scan in scans for _ in read_rows(scan))
    return entry.model_copy(update={"max_rows": max(1, round(rows * (entry.share or 1)))})


def _hub_name(entry: SourceEntry) -> str | None:
    return None if entry.source == MOCK or is_local(entry.source) else entry.source.partition(":")[0]


def _is_readable(path: Path) -> bool:
    return is_data_file(path) or path.suffix in (".bin", ".idx")


def _local_files(source: str, key: str, held_out: set[Path]) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
    path, others = user_path(source), []
    if path.is_file() or Path(f"{path}.idx").is_file():
        matches = [path if path.is_file() else Path(f"{path}.idx")]
    elif path.is_dir():
        entries = [
            each for each in path.iterdir() if not NOT_DATA.fullmatch(each.name) and each.resolve() not in held_out
        ]
        matches = [each for each in entries if each.is_file() and _is_readable(each)]
        others = sorted(set(entries) - set(matches))
    else:
        matches = _matches(path, held_out)
    files = sorted({(file.with_suffix(".idx") if file.suffix == ".bin" else file).absolute() for file in matches})
    if not files:
        raise InputError(f"{key}: {_why_nothing(path)}")
    if indexed := [file for file in files if file.suffix == ".idx"]:
        # A file with a pair's own name describes it or is its text. Any other may be its text, and would count twice.
        if raw := next((file for file in files if file.with_suffix(".idx") not in indexed), None):
            raise InputError(f"{key}: {source} has both {indexed[0].name} and {raw.name}. Name the files to use.")
        files = indexed
    for file in files:
        if not _is_readable(file):
            raise InputError(f"{key}: {file} is not a {KINDS} file. Save it as one of those.")
    return tuple(files), tuple(others)


def _matches(pattern: Path, held_out: set[Path]) -> list[Path]:
    found = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    return [file for file in found if file.is_file() and file.resolve() not in held_out]


def _why_nothing(path: Path) -> str:
    if path.is_dir():
        return f"the folder {path} holds no {KINDS} file to use. Check the path."
    if path.exists():
        return f"{path} is not a regular file. Save the rows to a .jsonl file."
    neighbours = [file.name for file in path.parent.iterdir()] if path.parent.is_dir() else []
    return f"no file matches {path.absolute()}.{did_you_mean(path.name, neighbours) or ' Check the path.'}"
