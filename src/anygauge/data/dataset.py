"""A job's examples: its token files, split into training and held-out sets."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anygauge.data.files import find_files
from anygauge.data.order import Indices, permute, share
from anygauge.data.template import Template
from anygauge.data.token_cache import Progress, TokenFile, tokenize
from anygauge.job.errors import InputError
from anygauge.job.schema import DataSection

Tokens = tuple[NDArray[np.uint32], NDArray[np.bool_]]  # ids, and which of them train


class Dataset:
    """The examples of some files, or a selection of them."""

    def __init__(self, name: str, files: list[TokenFile], selection: Indices | None = None) -> None:
        self.name, self.files = name, files
        self._starts = np.cumsum([0, *map(len, files)])
        self._selection = np.arange(self._starts[-1]) if selection is None else selection
        self.lengths: Indices = np.concatenate([np.diff(file.offsets) for file in files])[self._selection]

    def __len__(self) -> int:
        return len(self._selection)

    def __getitem__(self, index: int) -> Tokens:
        row = self._selection[index]
        which = int(np.searchsorted(self._starts, row, side="right")) - 1
        file, row = self.files[which], row - self._starts[which]
        span = slice(file.offsets[row], file.offsets[row + 1])
        return file.ids[span], file.trained[span]

    @property
    def has_conversations(self) -> bool:
        return any(file.tally.formats != ["text"] for file in self.files)

    def fingerprint(self) -> str:
        """Of the tokens, so that moving or reformatting a file is no change."""
        digests = "".join(file.tally.digest for file in self.files)
        return hashlib.sha256(digests.encode() + self._selection.astype("<i8").tobytes()).hexdigest()


@dataclass(frozen=True)
class Datasets:
    train: Dataset
    held_out: list[Dataset]

    @property
    def files(self) -> list[TokenFile]:
        return list({file.path: file for dataset in (self.train, *self.held_out) for file in dataset.files}.values())


def load_datasets(data: DataSection, seed: int, template: Template, vocabulary: int, progress: Progress) -> Datasets:
    train = Dataset("train", _tokenize_all(find_files(data.train, "data.train"), template, data, vocabulary, progress))
    if not data.val_size:
        return Datasets(train, load_val_files(data, template, vocabulary, progress))
    count = data.val_size if isinstance(data.val_size, int) else share(data.val_size, len(train))
    if count >= len(train):
        raise InputError(f"data.val_size holds out {count:,} of {len(train):,} rows, leaving none to train. Lower it.")
    held_out = permute(np.arange(count), len(train), f"{seed}/held out")
    rest = np.setdiff1d(np.arange(len(train)), held_out)
    return Datasets(Dataset("train", train.files, rest), [Dataset("held-out split", train.files, held_out)])


def load_val_files(data: DataSection, template: Template, vocabulary: int, progress: Progress) -> list[Dataset]:
    """Each file of `data.val` is a set of its own."""
    paths = find_files(data.val or [], "data.val")
    names_differ = len({path.name for path in paths}) == len(paths)
    files = _tokenize_all(paths, template, data, vocabulary, progress)
    return [Dataset(file.path.name if names_differ else str(file.path), [file]) for file in files]


def _tokenize_all(
    paths: list[Path], template: Template, data: DataSection, vocabulary: int, progress: Progress
) -> list[TokenFile]:
    files = [tokenize(path, template, data, progress) for path in paths]
    for file in files:
        if file.tally.highest_id >= vocabulary:
            raise InputError(
                f"{file.path} uses token id {file.tally.highest_id:,}, but the model has {vocabulary:,} tokens. "
                "Set model.tokenizer to the model's own."
            )
    return files
