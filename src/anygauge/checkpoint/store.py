"""Checkpoints: logical tensors in safetensors files, under a JSON index with a version and checksums."""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from anygauge.checkpoint.shards import write_shards
from anygauge.job.documents import write_json
from anygauge.job.errors import InputError, first_line
from anygauge.job.places import atomic_folder, remove
from anygauge.parallel.placement import Piece, Shape

FORMAT = 1
WEIGHTS = "weights"

# Pieces of logical tensors, by role: the weights, and each of the optimizer's moments.
Tensors = dict[str, list[tuple[Piece, Tensor]]]


class DamagedCheckpoint(Exception):
    pass


@dataclass
class Progress:
    """All of a run's state that is not a tensor. The step is also the place in the data."""

    step: int = 0
    updates: int = 0  # steps that were not skipped
    skipped_in_a_row: int = 0
    tokens: int = 0
    loss_scale: float | None = None
    steps_at_this_scale: int = 0
    evaluated_step: int = -1
    best_step: int | None = None
    best_loss: float | None = None


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._index = index = json.loads((folder / "index.json").read_bytes())
            if index["format"] > FORMAT:
                raise InputError(f"{folder} was written by a newer anygauge. Upgrade to open it.")
            if index.pop("crc32") != _index_checksum(index):
                raise DamagedCheckpoint("index.json fails its checksum")
            self.progress = Progress(**index["progress"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"index.json is unreadable ({first_line(error)})") from None

    def verify(self) -> None:
        for name, checksum in self._index["files"].items():
            if not (self.folder / name).is_file():
                raise DamagedCheckpoint(f"{name} is missing")
            if _file_checksum(self.folder / name) != checksum:
                raise DamagedCheckpoint(f"{name} fails its checksum")

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: tuple(tensor["shape"]) for name, tensor in self._index["tensors"][WEIGHTS].items()}

    def restore(self, tensors: Tensors) -> None:
        for role, pieces in tensors.items():
            for piece, out in pieces:
                self._fill(out, role, piece)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, shape in self.shapes.items():
            yield name, self._fill(torch.empty(shape, dtype=torch.float32), WEIGHTS, Piece.whole(name, *shape))

    def _fill(self, out: Tensor, role: str, wanted: Piece) -> Tensor:
        """The stored pieces need not be cut as the wanted one is."""
        for entry in self._index["tensors"][role][wanted.name]["pieces"]:
            stored = Piece(wanted.name, wanted.full_shape, tuple(entry["start"]), tuple(entry["shape"]))
            if common := wanted.overlap(stored):
                with safe_open(self.folder / entry["file"], "pt") as file:
                    out[common.within(wanted)] = file.get_tensor(entry["key"])[common.within(stored)]
        return out


class Checkpoints:
    """The `checkpoints/` folder of a run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def latest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The newest checkpoint that is whole."""
        for step in reversed(self.steps()):
            try:
                checkpoint = Checkpoint(self.path(step))
                checkpoint.verify()
                return checkpoint
            except DamagedCheckpoint as damage:
                warn(f"Passing over the damaged checkpoint {self.path(step)}: {damage}.")
        return None

    def save(self, progress: Progress, tensors: Tensors) -> None:
        index: dict[str, Any] = {"format": FORMAT, "progress": asdict(progress), "tensors": {}}
        with atomic_folder(self.path(progress.step)) as draft:
            for role, pieces in tensors.items():
                homes = write_shards(draft, role, ((_key(piece), tensor) for piece, tensor in pieces))
                index["tensors"][role] = _describe((piece for piece, _ in pieces), homes)
            index["files"] = {file.name: _file_checksum(file) for file in sorted(draft.iterdir())}
            write_json(draft / "index.json", index | {"crc32": _index_checksum(index)})

    def prune(self, newest: int, keep: int) -> None:
        """Keeps the latest, and the best that each of them knows of. Any past `newest` is damaged, and stays."""
        steps = [step for step in self.steps() if step <= newest]
        kept: set[int | None] = set()
        whole = 0
        for step in reversed(steps):
            try:
                if whole < keep:
                    kept |= {step, Checkpoint(self.path(step)).progress.best_step}
                    whole += 1
            except DamagedCheckpoint:
                continue
        for step in set(steps) - kept:
            remove(self.path(step))


def _key(piece: Piece) -> str:
    return piece.name if piece.shape == piece.full_shape else f"{piece.name}@{','.join(map(str, piece.start))}"


def _describe(pieces: Iterable[Piece], homes: dict[str, str]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for piece in pieces:
        entry = {"file": homes[_key(piece)], "key": _key(piece), "start": piece.start, "shape": piece.shape}
        tensors.setdefault(piece.name, {"shape": piece.full_shape, "pieces": []})["pieces"].append(entry)
    return tensors


def _index_checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum
