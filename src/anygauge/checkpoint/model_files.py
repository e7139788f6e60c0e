"""The files that a run wrote into its `model/`. Users keep their own there too, and may edit ours."""

import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from anygauge.job.documents import json_text, read_json_object
from anygauge.job.errors import InputError
from anygauge.job.hashes import content_hash, content_hashes
from anygauge.job.places import drafting, flush_files, move_files, remove_if_empty, write_atomically
from anygauge.models.weights.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_RECORD

Warn = Callable[[str], None]
Stamps = dict[str, dict[str, Any]]  # by name, a file's `size`, `mtime_ns` and `sha256` as it was written

MODEL_CARD = "README.md"

_FORMAT = 1
_CONFIGS = ("config.json", ADAPTER_CONFIG)
_FIRST_CARD = re.compile(rb"(?s:---\n.*?---)\n\n# A .* anygauge\n\nPrompt it .*\n\n## Training\n\n(    .*\n)+")


class ModelFiles:
    """`folder` may be a link or a mount point, so only its files are ever replaced."""

    def __init__(self, folder: Path, listing: Path) -> None:
        self._folder, self._listing = folder, listing

    def exist(self) -> bool:
        return any((self._folder / name).exists() for name in self._written())

    def damaged(self) -> str | None:
        """The first file that is lost. An edited setting is no damage, and nor is any change to the card."""
        written = self._written()
        for name, stamp in written.items():
            path = self._folder / name
            lost = (
                not path.is_file() or _is_cut_short(path) or (path.suffix == ".safetensors" and _differs(path, stamp))
            )
            if lost and name != MODEL_CARD:
                return name
        return None if written else "the model"

    @contextmanager
    def replacing(self, warn: Warn) -> Iterator[Path]:
        """Yields an empty folder for the new files. The config comes last, so half a model can't be opened."""
        with drafting(self._folder if self._folder.exists() else self._folder.parent) as draft:
            yield draft
            names, stamps = sorted(flush_files(draft), key=_CONFIGS.__contains__), {}
            for name, digest in zip(names, content_hashes(draft / name for name in names), strict=True):
                status = (draft / name).stat()
                stamps[name] = {"size": status.st_size, "mtime_ns": status.st_mtime_ns, "sha256": digest}
            self.remove(warn)
            for name in names:
                _move_aside(self._folder / name, warn)
            self._list(stamps)
            move_files(draft, self._folder, names)

    def remove(self, warn: Warn) -> None:
        written = self._written()
        if self.exist():
            self._list(written)  # after a kill, they could not be worked out again from half of the files
        for name in sorted(written, key=_CONFIGS.__contains__, reverse=True):
            path = self._folder / name
            if path.is_file() and (not _differs(path, written[name]) or _are_broken_weights(path)):
                path.unlink()
                remove_if_empty(path.parent)
            _move_aside(path, warn)
        self._list({})

    def move_to(self, other: "ModelFiles") -> None:
        """The config leaves first, so that half a model can't be opened here."""
        written = {name: stamp for name, stamp in self._written().items() if (self._folder / name).is_file()}
        if not written:
            return
        other._list(written)
        for name in sorted(written, key=_CONFIGS.__contains__, reverse=True):
            (other._folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self._folder / name, other._folder / name)
            remove_if_empty((self._folder / name).parent)
        self._list({})

    def _list(self, stamps: Stamps) -> None:
        write_atomically(self._listing, json_text({"format": _FORMAT, "files": stamps}))

    def _written(self) -> Stamps:
        with suppress(InputError):
            listing = read_json_object(self._listing)
            if listing.get("format") == _FORMAT:  # a name from a run that was downloaded must not lead elsewhere
                return {name: each for name, each in listing["files"].items() if not re.search(r"^/|\.\.", name)}
        return {name: {} for name in _unlisted(self._folder)}


def _unlisted(folder: Path) -> list[str]:
    """What the first release wrote, which kept no list. The weights and the config are named even if they are gone."""

    def content(name: str) -> bytes:
        return (folder / name).read_bytes() if (folder / name).is_file() else b""

    if content(ADAPTER_CONFIG) or content(BASE_RECORD):
        needed, others = [ADAPTER_WEIGHTS, ADAPTER_CONFIG], [BASE_RECORD]
    else:
        index = "model.safetensors.index.json"
        shards = sorted(set(re.findall(r"model-\d{5}-of-\d{5}\.safetensors", content(index).decode("latin-1"))))
        needed, others = [*(shards or ["model.safetensors"]), "config.json"], [index]
    tokenizer = "tokenizer.model" if b'"LlamaTokenizer"' in content("tokenizer_config.json") else "tokenizer.json"
    others += [tokenizer, "tokenizer_config.json", "chat_template.jinja", "generation_config.json"]
    others += [MODEL_CARD] if _FIRST_CARD.fullmatch(content(MODEL_CARD)) else []
    return needed + [name for name in others if (folder / name).exists()]


def _differs(path: Path, stamp: dict[str, Any]) -> bool:
    status = path.stat()
    if not stamp or (status.st_size, status.st_mtime_ns) == (stamp["size"], stamp["mtime_ns"]):
        return False
    return status.st_size != stamp["size"] or content_hash(path) != stamp["sha256"]


def _is_cut_short(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
    except ValueError:
        return True
    return _are_broken_weights(path)


def _are_broken_weights(path: Path) -> bool:
    try:
        if path.suffix == ".safetensors":
            safe_open(path, "pt")
    except SafetensorError:
        return True
    return False


def _move_aside(path: Path, warn: Warn) -> None:
    if os.path.lexists(path):
        names = (Path(f"{path}.kept-{number}") for number in itertools.count(1))
        kept = path.rename(next(name for name in names if not os.path.lexists(name)))
        warn(f"{path} was not as this run wrote it, so it is kept as {kept.name}.")
