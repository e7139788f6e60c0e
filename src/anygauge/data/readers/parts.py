"""Tells the shards of one split from files that should not be joined unasked: other splits, configs or copies."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import PurePosixPath

from anygauge.data.formats.columns import ColumnMap, columns_setting
from anygauge.data.readers.opening import COMPRESSIONS
from anygauge.job.data_keys import DataSection, SourceEntry
from anygauge.job.errors import InputError
from anygauge.job.places import user_path

Parts = list[list[str]]

_TRAINING = {"train", "training"}
_SPLITS = _TRAINING | {"validation", "valid", "val", "dev", "test", "testing", "eval", "evaluation"}  # the hub's words
_OF_SO_MANY = re.compile(r"[-_.]?\d+[-_]of[-_]\d+.*")  # -00001-of-00004, and any hash after it
_SHARD_WORD = re.compile(r"(part|shard|chunk)?\d*|(?=.*\d)[0-9a-f]{8,}")
_PARTS_SHOWN = 6


@dataclass(frozen=True)
class Asking:
    """Has the user choose where a source can be read in several ways. Keys are `train`, `val` and `test`."""

    data: DataSection  # as the user gave it
    earlier: DataSection | None = None  # a run goes on with the sources that it has, as it has read them
    was_never_asked: bool = False  # that run began when columns in doubt were passed over
    joins: bool = False  # whatever the parts are

    def stored(self, key: str, source: str) -> list[SourceEntry]:
        """The earlier run's entries for this source."""
        entries = self.earlier.entries(key) if self.earlier else []
        return [each for each in entries if user_path(each.source).absolute() == user_path(source).absolute()]

    def check(self, key: str, place: int, parts: Parts, prefix: str, select: Callable[[str], list[str]]) -> None:
        """`prefix` makes a source of a pattern, and `select` gives the files that the pattern would then take."""
        data, parts = self.data, _without_copies(parts)
        if len(parts) < 2 or self.joins or self.stored(key, source := data.entries(key)[place].source):
            return

        def setting(files: list[str]) -> str:
            pattern = next((each for each in _patterns(files) if sorted(select(each)) == sorted(files)), None)
            sources = [prefix + each for each in ([pattern] if pattern else map(glob.escape, files))]
            return data.setting(key, place, [{"source": each, "config": None, "split": None} for each in sources])

        lines = [
            f"data.{key}: {source} has {len(parts)} parts, which may be different splits or the same rows again. "
            "Choose one:",
            *(f"  {setting(part)}" for part in parts[:_PARTS_SHOWN]),
            *([f"  ... and {len(parts) - _PARTS_SHOWN} more."] if len(parts) > _PARTS_SHOWN else []),
        ]
        whole = sorted(file for part in parts for file in part)
        if len(_without_copies([whole])) == 1 and any(sorted(select(each)) == whole for each in _patterns(whole)):
            raise InputError("\n".join([*lines, "Or join them all:", f"  {setting(whole)}"]))
        raise InputError("\n".join([*lines, "To join several, give a list of them."]))

    def columns_setting(self, key: str, place: int, columns: ColumnMap) -> str:
        """`data.columns` would not reach a source with columns of its own, and may not suit the others."""
        given = self.data.listed(key)
        if key == "train" and len(given) == 1 and getattr(given[0], "columns", None) is None:
            return columns_setting(columns)
        return self.data.setting(key, place, [{"columns": columns}])


def words_of(file: str) -> set[str]:
    return set(re.split(r"[^a-z]+", file.lower()))


def hub_parts(files: list[str]) -> Parts:
    """By folder and split. As on the hub, a folder's files that are named for no split are one part."""
    return _grouped(files, lambda file: (PurePosixPath(file).parent, _split_name(file)))


def folder_parts(files: list[str], trains: bool) -> Parts:
    """A local folder may gather any files, but not several splits. Held-out files are each scored by themselves."""

    def split(file: str) -> str:
        name = _split_name(file)
        return name if trains or words_of(name) & _TRAINING else name and "held out"

    return _grouped(files, split) if len(set(map(split, files)) - {""}) > 1 else [files]


def _without_copies(parts: Parts) -> Parts:
    """Divides by file type each part that has one name in several types."""

    def has_copies(files: list[str]) -> bool:
        names = _grouped(files, lambda file: (PurePosixPath(file).parent, _OF_SO_MANY.sub("", _stem(file))))
        return any(len(set(map(_suffix, same))) > 1 for same in names)

    return [each for part in parts for each in (_grouped(part, _suffix) if has_copies(part) else [part])]


def _grouped(files: list[str], label: Callable[[str], Hashable]) -> Parts:
    groups = defaultdict(list)
    for file in files:
        groups[label(file)].append(file)
    return list(groups.values())


def _suffix(file: str) -> str:
    path = PurePosixPath(file)
    return "".join(path.suffixes[-2 if path.suffix.lower() in COMPRESSIONS else -1 :])


def _stem(file: str) -> str:
    return PurePosixPath(file).name.removesuffix(_suffix(file))


def _split_name(file: str) -> str:
    """`train_sft` for train_sft-00001-of-00004.parquet, and nothing for a file that is named for no split."""
    stem = _stem(file).lower()
    if not words_of(stem) & _SPLITS:
        return ""
    name = _OF_SO_MANY.sub("", stem)
    if name != stem and words_of(name) & _SPLITS:  # any other number in it belongs to the split's name
        return name
    words = [word for word in re.split(r"[\W_]+", stem) if not _SHARD_WORD.fullmatch(word)]
    return "_".join(bare if (bare := word.rstrip("0123456789")) in _SPLITS else word for word in words)


def _patterns(files: list[str]) -> list[str]:
    """Some that match all the files, the plainest first. They may match others too."""
    if len(files) == 1:
        return [glob.escape(files[0])]
    start = os.path.commonprefix(files).rstrip("0123456789")
    end = os.path.commonprefix([file.removeprefix(start)[::-1] for file in files])[::-1]
    start, end, suffix = glob.escape(start), glob.escape(end), _suffix(f"name{end}")
    splits = sorted(set.intersection(*(words_of(file) for file in files)) & _SPLITS)
    middles = ["*", "[0-9]*", *(f"*{split}*" for split in splits)]
    return [start + middle + ending for ending in (suffix, end) for middle in middles]
