"""Checkpoints: logical tensors in safetensors files, under a JSON index with a version and checksums."""

import json
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from anygauge.checkpoint.index import Holdings, ListedPieces, PiecesByCut, cuts_and_tensors, key_of
from anygauge.checkpoint.shards import write_shards
from anygauge.job.errors import InputError, first_line
from anygauge.job.places import UNFINISHED, flush_to_disk, move_files, remove, replace_folder
from anygauge.parallel.placement import Piece, Shape
from anygauge.parallel.world import World

FORMAT = 3
WEIGHTS = "weights"

_INDEX = "index.json"
_STEPS_LISTED = 50
_USUAL_FILES = re.compile(r"index\.json|(weights|exp_avg|exp_avg_sq)(-rank-\d+)?(-\d{5}-of-\d{5})?\.safetensors")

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
    best_step: int | None = None  # only if it is to be kept
    best_loss: float | None = None
    best_score: float | None = None  # of the task metric that the run follows, if any
    evaluations_since_best: int = 0
    # From format 3 on.
    last_milestone: int = 0
    recent_losses: list[float] = field(default_factory=list)  # if spikes are watched for. It is replaced, not changed
    recent_losses_end: int = 0  # the step of the last of them


@dataclass
class WrittenPart:
    """What one rank wrote."""

    holdings: Holdings
    suffix: str
    first_keys: dict[str, list[str]]  # by role, of each file but the first
    checksums: dict[str, int]


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            index = json.loads((folder / _INDEX).read_bytes())
            if index["format"] > FORMAT:
                raise InputError(f"{folder} was written by a newer anygauge. Upgrade to open it.")
            if index.pop("crc32") != _index_checksum(index):
                raise DamagedCheckpoint("index.json fails its checksum")
            self.progress, self.checksums = Progress(**index["progress"]), index["files"]
            self._pieces = ListedPieces(index) if index["format"] == 1 else PiecesByCut(index)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"index.json is unreadable ({first_line(error)})") from None

    def verify(self, reader: int = 0, readers: int = 1, role: str = "") -> None:
        """Several readers can each take a share of the files."""
        for name, checksum in [each for each in self.checksums.items() if each[0].startswith(role)][reader::readers]:
            if not (self.folder / name).is_file():
                raise DamagedCheckpoint(f"{name} is missing")
            if _file_checksum(self.folder / name) != checksum:
                raise DamagedCheckpoint(f"{name} fails its checksum")

    def files(self) -> list[Path]:
        return [self.folder / name for name in (*self.checksums, _INDEX)]

    @property
    def shapes(self) -> dict[str, Shape]:
        return self._pieces.shapes(WEIGHTS)

    def shapes_of(self, role: str) -> dict[str, Shape]:
        """Nothing, if it lacks that role."""
        return self._pieces.shapes(role) if any(name.startswith(role) for name in self.checksums) else {}

    def restore(self, tensors: Tensors) -> None:
        for role, pieces in tensors.items():
            for piece, out in pieces:
                try:
                    self._fill(out, role, piece)
                except KeyError:
                    raise InputError(
                        f"{self.folder} has no {role} for {piece.name}, so another optimizer wrote it. Set "
                        "optimizer.kind as it was, or start a new run with that checkpoint as model.source."
                    ) from None

    def weight(self, piece: Piece) -> Tensor:
        return self._fill(torch.empty(piece.shape, dtype=torch.float32), WEIGHTS, piece)

    def _fill(self, out: Tensor, role: str, wanted: Piece) -> Tensor:
        """The stored pieces need not be cut as the wanted one is."""
        for stored, file_name, key in self._pieces.overlapping(role, wanted):
            if common := wanted.overlap(stored):
                with safe_open(self.folder / file_name, "pt") as file:
                    out[common.within(wanted)] = file.get_tensor(key)[common.within(stored)]
        return out


class Checkpoints:
    """The `checkpoints/` folder of a run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def steps(self) -> list[int]:
        """A folder that has only a user's files left in it is no checkpoint."""
        names = (re.fullmatch(r"step-(\d{6}|[1-9]\d{6,})", path.name) for path in self.folder.glob("step-*"))
        steps = sorted(int(name[1]) for name in names if name)
        return [step for step in steps if any(_USUAL_FILES.fullmatch(file.name) for file in self.path(step).glob("*"))]

    def listing(self) -> str:
        """A sentence for a message."""
        steps = self.steps()
        listed = "..., " * (len(steps) > _STEPS_LISTED) + ", ".join(map(str, steps[-_STEPS_LISTED:]))
        return f"Its checkpoints are of the steps {listed}." if steps else "It has no checkpoints."

    def first_whole(self, steps: list[int], world: World, warn: Callable[[str], None]) -> Checkpoint | None:
        """Every rank calls it, and gets the same."""
        for step in steps:
            try:
                checkpoint, found = Checkpoint(self.path(step)), None
                checkpoint.verify(world.rank, world.size)
            except DamagedCheckpoint as error:
                found = str(error)
            if (damage := next(filter(None, world.gather(found)), None)) is None:
                return checkpoint
            warn(f"Passing over the damaged checkpoint {self.path(step)}: {damage}.")
        return None

    def draft(self, step: int) -> Path:
        return self.folder / f"{UNFINISHED}{self.path(step).name}"

    def publish(self, progress: Progress, parts: list[WrittenPart]) -> None:
        """Turns the draft, which holds these parts, into a checkpoint."""
        draft = self.draft(progress.step)
        index = {
            "format": FORMAT,
            "progress": asdict(progress),
            **cuts_and_tensors([part.holdings for part in parts]),
            "writers": [(part.suffix, part.first_keys) for part in parts],
            "files": {file: checksum for part in parts for file, checksum in part.checksums.items()},
        }
        text = json.dumps(index | {"crc32": _index_checksum(index)})
        (draft / _INDEX).write_text(text, encoding="utf-8")
        flush_to_disk(draft / _INDEX)
        folder, names = self.path(progress.step), [*(name for part in parts for name in part.checksums), _INDEX]
        ours, others = _ours_and_others(folder)
        if not others and not folder.is_symlink():
            return replace_folder(folder, draft)
        move_files(draft, folder, names)
        for name in ours.difference(names):
            (folder / name).unlink()
        remove(draft)

    def remove(self, step: int) -> None:
        """What a user has put into its folder stays there."""
        folder = self.path(step)
        ours, others = _ours_and_others(folder)
        if not others:
            return remove(folder)
        for name in ours:
            (folder / name).unlink()

    def sweep(self) -> None:
        """Removes the saves that were cut short. Only the run that holds the folder may call it."""
        for draft in self.folder.glob(f"{UNFINISHED}step-*"):
            remove(draft)


def _ours_and_others(folder: Path) -> tuple[set[str], set[str]]:
    names = {path.name for path in folder.glob("*")}
    ours = set(filter(_USUAL_FILES.fullmatch, names))
    if ours != names:  # another optimizer has other roles
        with suppress(DamagedCheckpoint, InputError):
            ours |= names.intersection(Checkpoint(folder).checksums)
    return ours, names - ours


def write_part(draft: Path, tensors: Tensors, suffix: str) -> WrittenPart:
    draft.mkdir(parents=True, exist_ok=True)
    part = WrittenPart(
        Holdings.of((role, piece) for role, pieces in tensors.items() for piece, _ in pieces), suffix, {}, {}
    )
    for role, pieces in tensors.items():
        if keyed := {key_of(piece): tensor for piece, tensor in pieces if all(piece.shape)}:
            # Sorted, so that the first key of each file tells a reader where any other is.
            homes = write_shards(draft, role + suffix, ((key, keyed[key]) for key in sorted(keyed)))
            first_keys: dict[str, str] = {}
            for key, file in homes.items():
                first_keys.setdefault(file, key)
            if len(first_keys) > 1:
                part.first_keys[role] = list(first_keys.values())[1:]
            for file in first_keys:
                flush_to_disk(draft / file)
                part.checksums[file] = _file_checksum(draft / file)
    return part


def _index_checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum
