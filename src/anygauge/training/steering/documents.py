"""The `documents` command: what a step of a run trains on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from anygauge.checkpoint.run_folder import record_of
from anygauge.data.datasets.packs import Packs
from anygauge.data.datasets.rows import Rows
from anygauge.data.datasets.text_cache import DocumentFile
from anygauge.data.datasets.windows import Windows
from anygauge.data.examples import Examples
from anygauge.data.order import Indices
from anygauge.job.data_keys import DataSection
from anygauge.job.errors import InputError
from anygauge.job.step_ranges import has_step
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs
from anygauge.training.run.model_spec import find_spec
from anygauge.training.steering.finding import open_run

_CHARACTERS_SHOWN = 80


def documents(path: Path, step: int, reporter: Reporter) -> list[dict[str, Any]]:
    record = record_of(path) or open_run(path)[1]
    if not 1 <= step <= record.steps:
        raise InputError(f"{path} has the steps 1 to {record.steps:,}, and no step {step}.")
    spec = find_spec(record.job, record.began_in_format == 1)
    inputs = gather_inputs(record.job, reporter, spec, record)
    course = inputs.course
    if not inputs.past or inputs.past[-1].sources != course.legs[-1].sources:
        raise InputError(f"The data of {path} has changed since it trained, so its steps can't be listed. Restore it.")
    if (leg := course.leg_of(step)).sources != course.legs[-1].sources:
        job = record.job.model_copy(deep=True)
        job.data, job.train.seed = DataSection(**leg.data), leg.batching.seed
        record.legs = [each for each in record.legs if each["after"] <= leg.after]
        inputs = gather_inputs(job, reporter, spec, record)
        if inputs.course.legs[-1].sources != leg.sources:
            raise InputError(f"The data that step {step:,} took has changed since, so it can't be listed. Restore it.")
    train, indices, found = inputs.datasets.train, course.at(record.job.grpo.data_step(step)), []
    for number, (index, source) in enumerate(zip(indices.tolist(), train.sources_of(indices), strict=True), start=1):
        for file, document, start, ids in _excerpts(train, index):
            text = inputs.template.tokenizer.decode(ids.tolist()) if inputs.template and file else None
            place = {"source": train.source_names[source], "file": file and str(file), "document": document + 1}
            found.append({"example": number, **place, "start": start, "ids": ids.tolist(), "text": text})
    if has_step(record.job.train.skip_steps, step):
        reporter.note(f"The run skips step {step:,}, which would have taken these:")
    for each in found:
        reporter.note(_line(each))
    return found


def _excerpts(train: Examples, index: int) -> Iterator[tuple[Path | None, int, int, Indices]]:
    if isinstance(train, Windows):
        for file, document, start, ids in train.documents(index):
            path = None if file is None else file.path if isinstance(file, DocumentFile) else file.index
            yield path, document, start, ids
        return
    assert isinstance(train, Rows)
    rows, members = (train.rows, train._rows_in(index)) if isinstance(train, Packs) else (train, np.array([index]))
    starts = np.cumsum([0, *map(len, rows.files)])
    for member, row in zip(members, rows.selection[members].tolist(), strict=True):
        which = int(np.searchsorted(starts, row, "right")) - 1
        yield rows.files[which].path, row - int(starts[which]), 0, rows[member][0].astype(np.int64)


def _line(each: dict[str, Any]) -> str:
    tokens = f"tokens {each['start']:,} to {each['start'] + len(each['ids']):,}"
    shown = " ".join(map(str, each["ids"])) if each["text"] is None else each["text"].replace("\n", "\\n")
    shown = shown[:_CHARACTERS_SHOWN] + " ..." * (len(shown) > _CHARACTERS_SHOWN)
    return f"{each['example']:>4}  {each['file'] or each['source']}, document {each['document']:,}, {tokens}: {shown}"
