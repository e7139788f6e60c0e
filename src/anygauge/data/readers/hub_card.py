"""A hub data set's configs and splits, as `datasets` works them out from its card and the names of its files."""

import glob
import json
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from anygauge.data.readers import hub
from anygauge.data.readers.files import is_data_file
from anygauge.job.errors import InputError, first_line
from anygauge.job.hashes import name_of
from anygauge.job.places import cache_folder, write_atomically

_VERSION = 1
_CARD, _MORE_OF_THE_CARD = "README.md", ".huggingface.yaml"
_ARCHIVES = (".zip", ".tar", ".bz2", ".xz", ".lz4")  # we don't read them, but the user should hear that they are there
_CHANGES_THE_ROWS = ("filters", "columns", "usecols", "names", "column_names", "field", "skiprows", "nrows")


@dataclass(frozen=True)
class HubConfig:
    name: str | None  # none if the card has none, or if it has several and the choice is open
    choices: list[str]  # the card's
    splits: dict[str, list[str]] = field(default_factory=dict)
    declared: bool = False  # whether the card names the files, or `datasets` went by their names
    options: list[str] = field(default_factory=list)  # with which `datasets` would make other rows of those files


def read_config(name: str, commit: str, config: str | None, key: str) -> HubConfig:
    """The answer is kept, so that the other ranks and a resumed run need not import `datasets`."""
    listed = sorted(hub.list_files(name, commit, key))
    cards = {file: hub.download(name, commit, file, key) for file in (_CARD, _MORE_OF_THE_CARD) if file in listed}
    files = [file for file in listed if is_data_file(PurePosixPath(file)) or file.endswith(_ARCHIVES)]
    recipe = [_VERSION, files, config, [card.read_bytes().hex() for card in cards.values()]]
    kept = cache_folder() / "hub" / f"{name_of(recipe)}.json"
    with hub.taking_turns(name):
        with suppress(OSError, ValueError, TypeError):
            return HubConfig(**json.loads(kept.read_bytes()))
        try:
            found = _resolve(cards, files, config)
        except Exception as error:  # a card is anybody's YAML, and `datasets` has no error type for a bad one
            raise InputError(
                f"{key}: can't follow the card of {name} ({first_line(error)}). Name its files with {name}:PATTERN."
            ) from None
        with suppress(OSError):
            write_atomically(kept, json.dumps(asdict(found)))
    return found


def _resolve(cards: dict[str, Path], files: list[str], name: str | None) -> HubConfig:
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCardData, metadata_load

    card = (metadata_load(cards[_CARD]) if _CARD in cards else None) or {}
    if _MORE_OF_THE_CARD in cards:
        card |= yaml.safe_load(cards[_MORE_OF_THE_CARD].read_bytes()) or {}
    configs = MetadataConfigs.from_dataset_card_data(DatasetCardData(configs=card.get("configs")))
    by_name = {str(each): configs[each] for each in configs}  # YAML reads a config named 2020 as a number
    if not configs:  # then a config is a folder, as the loading scripts of such data sets had it
        return HubConfig(name, [], _splits(files, name if name != "default" else None, None))
    default = configs.get_default_config_name()
    if (name := name or (default and str(default))) not in by_name:
        return HubConfig(None, list(by_name))
    config = by_name[name]
    splits = _splits(files, config.get("data_dir"), config.get("data_files"))
    options = [option for option in _CHANGES_THE_ROWS if config.get(option)]
    return HubConfig(name, list(by_name), splits, "data_files" in config, options)


def _splits(files: list[str], folder: str | None, declared: Any) -> dict[str, list[str]]:
    """Empty files stand in for the data set's, so this fetches nothing and has none of its code to run."""
    from datasets.data_files import EmptyDatasetError, get_data_patterns, resolve_pattern, sanitize_patterns

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve()
        for path in (root / _inside(file) for file in files):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        base = (root / _inside(folder or "")).as_posix()

        def matches(pattern: str) -> list[str]:
            try:
                return [Path(each).relative_to(root).as_posix() for each in resolve_pattern(_inside(pattern), base)]
            except FileNotFoundError:  # a file that the card names in full must not go missing unnoticed
                return [] if glob.has_magic(pattern) else [PurePosixPath(folder or "", pattern).as_posix()]

        try:
            patterns = get_data_patterns(base) if declared is None else sanitize_patterns(declared)
        except EmptyDatasetError:
            return {}
        return {
            str(split): list(dict.fromkeys(file for pattern in patterns[split] for file in matches(pattern)))
            for split in patterns
        }


def _inside(path: str) -> str:
    if "://" in path or "::" in path or PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts:
        raise ValueError(f"it names {path}, which is not one of its own files")
    return path
