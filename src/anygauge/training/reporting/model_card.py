"""A model's README.md: the hub's metadata, and sections in which names from the job stay text."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import yaml

from anygauge.data.readers.sources import MOCK
from anygauge.job.data_keys import DataSection
from anygauge.job.documents import parse_yaml
from anygauge.job.errors import InputError
from anygauge.training.reporting.metrics import Line

TRAINING = "Training"

_METADATA = re.compile(r"(?s)\s*---\r?\n(.*?\n)?---[ \t]*(?:\r?\n|$)")


@dataclass
class ModelCard:
    metadata: dict[str, Any] = field(default_factory=dict)
    text: str = ""

    @classmethod
    def parse(cls, content: str, where: str) -> Self:
        if not (found := _METADATA.match(content)):
            return cls({}, content)
        if not isinstance(metadata := parse_yaml(found[1] or "", where) or {}, dict):
            raise InputError(f"{where}: the lines between the two --- should be keys and values. Mend them.")
        return cls(metadata, content[found.end() :].lstrip("\r\n"))

    def __str__(self) -> str:
        return f"---\n{yaml.safe_dump(self.metadata, sort_keys=False)}---\n\n{self.text}"

    def add(self, title: str, body: str) -> None:
        """Before the settings, which are long. A section that is there already may hold the user's words, and stays."""
        if body and not re.search(rf"(?m)^## {title}\s*$", self.text):
            before, heading, after = self.text.partition(f"\n## {TRAINING}\n")
            self.text = f"{before.rstrip()}\n\n## {title}\n\n{body}{heading}{after}"

    def add_scores(self, lines: Iterable[Line], step: int) -> None:
        """Of the weights after `step`. The test set is scored on the weights in model/, whichever step its line has."""
        scored = [line for line in lines if "eval_loss" in line or "test_loss" in line]
        held_out = {line["step"]: scores_of(line) for line in scored if "eval_loss" in line}
        if step in held_out:
            columns = {"before": held_out.get(0, {}), f"step {step}": held_out[step]}
            self.add("Held-out scores", _table(columns))
        if tests := [scores_of(line) for line in scored if "test_loss" in line]:
            self.add("Test scores", _table({f"step {step}": tests[-1]}))

    def remove_scores(self) -> None:
        self.text = re.sub(r"(?m)^## (Held-out|Test) scores\n\n(    .*\n)+\n", "", self.text)

    def add_datasets(self, data: DataSection) -> None:
        """Of a run's own job, in which each local source is an absolute path."""
        sources = (entry.source for entry in data.entries("train") if entry.source != MOCK)
        names = [source.partition(":")[0] for source in sources if re.match(r"\w[\w.-]*/", source)]
        if names:
            self.metadata.setdefault("datasets", list(dict.fromkeys(names)))

    def trained(self, fact: str) -> int | None:
        """The `steps` or the `tokens` behind the weights beside the card."""
        found = re.search(rf"(?m)^    {fact}: (\d{{1,18}})$", self.text.partition(f"## {TRAINING}\n")[2])
        return int(found[1]) if found else None


def scores_of(line: Line) -> dict[str, float | None]:
    return {key: value for key, value in line.items() if key.startswith(("eval_", "test_"))}


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def as_text(block: str) -> str:
    """Markdown reads nothing in an indented block."""
    return textwrap.indent(block, "    ")


def _table(columns: dict[str, dict[str, float | None]]) -> str:
    rows = [["", *columns]]
    for key in list(columns.values())[-1]:
        name = re.sub(r"//.*/", "/", key.partition("_")[2], flags=re.S)  # a source may be named by its whole path
        rows.append(["".join(filter(str.isprintable, name)), *(figure(each.get(key)) for each in columns.values())])
    width = max(len(row[0]) for row in rows)
    return as_text("".join(row[0].ljust(width) + "".join(f" {cell:>11}" for cell in row[1:]) + "\n" for row in rows))
