"""The verdict on each key, as the user reads it."""

import json
import re
from dataclasses import dataclass
from typing import Any

from anygauge.dialects.rules import KeyKind

_LONGEST_VALUE = 60
_SECRET = re.compile(r"(hub|auth)_token|api_key|secret|webhook")  # accounts end up in logs and bug reports


@dataclass(frozen=True)
class KeyVerdict:
    kind: KeyKind
    key: str  # as the user wrote it
    value: Any
    detail: str
    given: bool = True  # or the original program's default
    another_run: bool = False  # a change of the tokens, the batch, the rates, the trained modules or the loss

    def __str__(self) -> str:
        detail = "ANOTHER RUN: " * self.another_run + self.detail
        if not self.given and self.value is None:
            return _one_line(f"{self.key}: {detail}")
        value = self.value if isinstance(self.value, str) else json.dumps(self.value, default=str, skipkeys=True)
        value = "..." if self.value and _SECRET.search(self.key) else value
        shown = value if len(value) <= _LONGEST_VALUE else f"{value[: _LONGEST_VALUE - 3]}..."
        return _one_line(f"{self.key}={shown}{'' if self.given else ' (by default)'}: {detail}")


def whole_account(verdicts: list[KeyVerdict]) -> str:
    """What matters most comes last, where a terminal still shows it."""
    order = ("no effect", "mapped", "changed", "refused")
    ordered = sorted(verdicts, key=lambda each: (order.index(each.kind), each.another_run))
    return "\n".join(f"{each.kind:9}  {each}" for each in ordered)


def _one_line(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
