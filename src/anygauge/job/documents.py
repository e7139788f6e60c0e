"""Small YAML, JSON and TOML documents, read safely and with errors that name the place."""

import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from anygauge.job.errors import InputError, first_line

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 10_000

_TOML_TABLE = re.compile(rb"(?m)^(\xef\xbb\xbf)?\[[\w.]+\][ \t]*(#.*)?\r?$")
# tomllib takes time and memory by the square of a key's parts.
_DEEP_TOML_KEY = re.compile(
    rf"""(?m)(^|[{{,\[])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){{{MAX_DEPTH}}}"""
)
# YAML 1.1 ends a line at these three, and JSON and YAML 1.2 don't. The parser sees halves of surrogate pairs in their
# place, which no text holds. Before an indent they still end a line, as the first release wrote them so in job.yaml.
_ODD_BREAKS, _STAND_INS = "\x85\u2028\u2029", "\udb80\udb81\udb82"
_WITHIN_A_LINE = re.compile(f"[{_ODD_BREAKS}](?!  )")
_RESTORED = str.maketrans(_STAND_INS, _ODD_BREAKS)
_NEEDS_AN_ESCAPE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")


class _Loader(yaml.SafeLoader):
    """Refuses what plain YAML reads silently or slowly: repeated keys, deep nesting and alias bombs."""

    depth = 0
    values = 0

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self.buffer = _WITHIN_A_LINE.sub(lambda found: _STAND_INS[_ODD_BREAKS.index(found[0])], self.buffer)

    def compose_scalar_node(self, anchor: Any) -> Any:
        node = super().compose_scalar_node(anchor)
        node.value = node.value.translate(_RESTORED)
        return node

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self.values += 1
        if self.depth > MAX_DEPTH or self.values > MAX_VALUES:
            raise _too_large()
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        pending, seen = [node], 0
        while pending:  # follows aliases, so it counts what they expand to
            current = pending.pop()
            seen += 1
            if seen > MAX_VALUES:
                raise _too_large()
            if isinstance(current, yaml.MappingNode):
                _refuse_repeated_keys(current)
                pending += [part for pair in current.value for part in pair]
            elif isinstance(current, yaml.SequenceNode):
                pending += current.value
        return super().construct_document(node)


class _Dumper(yaml.SafeDumper):
    """Quotes the texts that `_Loader` would take for numbers."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, '"' if _NEEDS_AN_ESCAPE.search(value) else style)


def _integer(loader: _Loader, node: Any) -> int | str:
    return node.value if re.fullmatch(r"0\d+", node.value) else loader.construct_yaml_int(node)


# YAML 1.1 reads 1e-4 as text, 010 as 8 and 2025-01-31 as a date. Users mean none of these.
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )
_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _too_large() -> ValueError:
    return ValueError(f"it has more than {MAX_VALUES:,} values or {MAX_DEPTH} levels, aliases included")


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value}; keep one")
            seen.add(key.value)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object hook that refuses a repeated key, where json would keep the last."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key!r} appears twice; keep one")
        values[key] = value
    return values


def parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{where} is not UTF-8 text ({first_line(error)}). Save it as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"{where}: {error}.") from None


def read_job_file(path: Path) -> Any:
    """A job, or a file of settings that a job names."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Can't read the job file {path}: {error.strerror}. Settings are written key=value.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 1024} KiB, too large for a job. Data goes in data.train=FILE.")
    suffix = path.suffix.lower()
    is_toml = suffix == ".toml" or _TOML_TABLE.search(content)
    if not is_toml and suffix != ".json":
        return parse_yaml(content, str(path))
    try:
        return _within_limits(_parse_toml(content) if is_toml else json.loads(content, object_pairs_hook=unique_keys))
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({first_line(error)}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        reason = first_line(_too_large() if isinstance(error, RecursionError) else error)
        if is_toml:
            repeated = " A key or a table may appear only once." if re.search("overwrite|twice", reason) else ""
            raise InputError(f"{path}: not valid TOML: {reason}.{repeated}") from None
        raise InputError(f"{path} is not a JSON job: {reason}. Data goes in data.train=FILE.") from None


def _parse_toml(content: bytes) -> dict[str, Any]:
    text = content.decode("utf-8-sig")
    if _DEEP_TOML_KEY.search(text):
        raise _too_large()
    return tomllib.loads(text)


def _within_limits(document: Any) -> Any:
    level, seen = [document], 0
    for _ in range(MAX_DEPTH):
        containers = (each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list))
        level = [member for container in containers for member in container]
        seen += len(level)
    if level or seen > MAX_VALUES:
        raise _too_large()
    return document


def read_json_object(path: Path) -> dict[str, Any]:
    """A settings file of a model or a run, such as config.json."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Can't read {path}: {first_line(error)}. Repair or restore that file.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} should hold one JSON object. Repair or restore that file.")
    return value


def json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Of a run's log, each with its number. One that a kill cut short, or an edit spoiled, is passed over."""
    if path.is_file():
        with path.open("rb") as file:
            for number, text in enumerate(file, start=1):
                with suppress(ValueError, RecursionError):
                    yield number, json.loads(text)


def yaml_text(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def yaml_line(value: Any) -> str:
    """JSON that reads the same as YAML, which can't take every character raw, nor an escaped surrogate pair."""
    return _NEEDS_AN_ESCAPE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"


def write_json(path: Path, value: Any) -> None:
    path.write_text(json_text(value), encoding="utf-8")
