"""The legs of a run's data: those that its record has, and those that its job plans."""

import hashlib
import itertools
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from anygauge.checkpoint.run_folder import Record
from anygauge.data.datasets.dataset import Datasets, Reader
from anygauge.data.datasets.rows import Rows
from anygauge.data.datasets.windows import Windows
from anygauge.data.examples import Examples
from anygauge.data.legs import Batching, DataLeg, SourceFacts
from anygauge.data.readers.sources import absolute
from anygauge.job.data_keys import DataSection
from anygauge.job.errors import InputError
from anygauge.job.hashes import name_of, same_fingerprint
from anygauge.job.schema import Job


@dataclass(frozen=True)
class SplitKeepingReader(Reader):
    legs: tuple[DataLeg, ...] = ()

    def datasets(self, seed: int) -> Datasets:
        return with_kept_splits(super().datasets(seed), self.data, self.legs)


def with_kept_splits(datasets: Datasets, data: DataSection, legs: tuple[DataLeg, ...]) -> Datasets:
    """A corpus that the run knows keeps its held-out windows, which would move as other sources come and go."""
    if not (legs and isinstance(train := datasets.train, Windows)):
        return datasets
    alike = (leg for leg in legs if (leg.data["val_size"], leg.data["test_size"]) == (data.val_size, data.test_size))
    known = {source.fingerprint: source for leg in alike for source in leg.sources}
    splits: list[list[range]] = [[], [], []]
    for stretch, own in zip(train.stretches, source_facts(datasets, bool(data.val_size)), strict=True):
        kept = known.get(own.fingerprint, own)
        ends = 0, kept.size, kept.size + kept.held_out, train.cut.count(stretch.corpus)
        for split, (low, high) in zip(splits, itertools.pairwise(ends), strict=True):
            split.append(range(low, high))

    def recut(sets: list[Examples], size: float, windows: list[range]) -> list[Examples]:
        if not size:
            return sets
        return [each.with_windows(windows) for each in sets if isinstance(each, Windows) and any(windows)]

    held_out, test = recut(datasets.held_out, data.val_size, splits[1]), recut(datasets.test, data.test_size, splits[2])
    return replace(datasets, train=train.with_windows(splits[0]), held_out=held_out, test=test)


def planned_legs(job: Job, datasets: Datasets) -> list[DataLeg]:
    data, sources = job.data, source_facts(datasets, bool(job.data.val_size))
    batching, section = Batching.of(job.train, data, datasets.train.whole_epochs), data.model_dump(mode="json")
    mixtures = [(0, data.weights), *((phase.after_step, phase.weights) for phase in data.phases)]
    if data.phases and (empty := [each.name for each in sources if not each.size]):
        raise InputError(f"data.val_size and data.test_size take all of {empty[0]}, leaving none to train.")
    return [DataLeg(after, sources, weights, batching, section) for after, weights in mixtures]


def past_legs(earlier: Record, recorded: str | None, datasets: Datasets, reader: Reader) -> list[DataLeg]:
    """A record before format 3 has none. Its job tells the one that it was on, if the `recorded` data can be read."""
    if earlier.legs:
        return list(map(DataLeg.parse, earlier.legs))
    with suppress(InputError):
        if not same_fingerprint(recorded, datasets.train.fingerprint()):
            datasets = replace(reader, data=earlier.job.data).datasets(earlier.job.train.seed)
        if same_fingerprint(recorded, datasets.train.fingerprint()):
            return planned_legs(earlier.job, datasets)
    return []


def source_facts(datasets: Datasets, splits_off: bool) -> list[SourceFacts]:
    train = datasets.train
    held_out = datasets.held_out[0].sizes if splits_off and isinstance(train, Windows) else [0] * len(train.sizes)
    firsts = np.cumsum([0, *train.sizes]).tolist()
    if isinstance(train, Windows):
        fingerprints = train.source_fingerprints()
        tokens = (train.lengths(np.array(firsts[:-1])) * train.sizes).tolist()
    else:
        assert isinstance(train, Rows)
        fingerprints = _row_fingerprints(train)
        tokens = [int(each.sum()) for each in np.split(train.all_lengths, firsts[1:-1])]
    facts = zip(map(absolute, train.source_names), fingerprints, train.sizes, tokens, held_out, strict=True)
    return [SourceFacts(*each) for each in facts]


def _row_fingerprints(rows: Rows) -> list[str]:
    fingerprints, low = [], 0
    for files in rows.sources:
        high = low + sum(map(len, files))
        own = rows.selection[(rows.selection >= low) & (rows.selection < high)] - low
        digests = [file.tally.digest for file in files]
        fingerprints.append(name_of([digests, hashlib.sha256(own.astype("<i8").tobytes()).hexdigest()]))
        low = high
    return fingerprints
