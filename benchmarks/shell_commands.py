"""The commands that a shell script would run, worked out from its text. Nothing is run.

It follows variables, arrays, arithmetic, functions, `source`, and the tests of `if` and `case`. A loop is read once,
with its first value. A variable that the script does not set counts as unset in a test, and otherwise as UNKNOWN, like
a command's output.
"""

import ast
import fnmatch
import operator
import re
from collections.abc import Iterator
from pathlib import Path

UNKNOWN = "UNKNOWN"

_DEEPEST = 8
_PARENS = r"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"
_DOLLAR = rf"\${_PARENS}|\$\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}|`[^`]*`|\$(?:[A-Za-z_]\w*|[\d@*#])"
_PIECE = rf"""'[^']*'|"(?:\\.|{_DOLLAR}|[^"\\])*+"|{_DOLLAR}|\\.|[^\s;&|()]"""
_WORD = rf"(?:{_PIECE})++"
_ARRAY = rf"\w+\+?=\((?:\s|#[^\n]*|{_WORD})*+\)"
_TOKEN = re.compile(rf"#[^\n]*|{_ARRAY}|\(\)|\d?>&\d|{_WORD}|;;|&&|\|\||[\n;&|()]", re.DOTALL)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_TO_FILL_IN = re.compile(r'="[\w./]*[Yy]our [\w ./-]*"')  # "your data path" stands for one word
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def commands(script: Path) -> list[list[str]]:
    shell = _Shell(script)
    text = script.read_text(errors="replace")
    shell.read(_statements(_TO_FILL_IN.sub(lambda match: match[0].replace(" ", "_"), text)))
    return shell.commands


def _statements(text: str) -> Iterator[list[str]]:
    words: list[str] = []
    for token in [*_TOKEN.findall(text.replace("\r", "").replace("\\\n", "")), "\n"]:
        in_test = words[:1] in (["if"], ["elif"]) and token in ("&&", "||")
        if token in ("then", "else", "do") and not words:
            yield [token]
        elif token in ("\n", ";", "&", "|", "&&", "||", "(", ")", ";;") and not in_test:
            yield from [[*words, ")"] if token == ")" else words] if words else []
            yield from [[token]] if token in (";;", "&&", "||") else []
            words = []
        elif not token.startswith("#"):
            words.append(token)


class _Shell:
    def __init__(self, script: Path) -> None:
        self.folder, self.depth = script.parent, 0
        self.values: dict[str, list[str]] = {}
        self.functions: dict[str, list[list[str]]] = {}
        self.commands: list[list[str]] = []

    def read(self, statements: Iterator[list[str]]) -> None:
        self.depth += 1
        blocks: list[str] = []  # for each open `if` or `case`: on, off (until a branch fits) or done
        subjects, passed, skip = [""], True, False
        for words in statements if self.depth <= _DEEPEST else ():
            first, on = words[0], set(blocks) <= {"on"}
            if first in ("if", "case"):
                blocks.append("on" if first == "if" and self.holds(words[1:]) else "off")
                subjects.append(" ".join(self.expanded(words[1:2])) if first == "case" else "")
            elif first in ("elif", "else") and blocks:
                fits = first == "else" or self.holds(words[1:])
                blocks[-1] = "done" if blocks[-1] != "off" else "on" if fits else "off"
            elif first in ("fi", "esac") and blocks:
                blocks.pop(), subjects.pop()
            elif first == ";;" and blocks:
                blocks[-1] = "off" if blocks[-1] == "off" else "done"
            elif words[1:] == [")"] and blocks and blocks[-1] == "off":
                blocks[-1] = "on" if fnmatch.fnmatch(subjects[-1], first.strip("'\"")) else "off"
            elif first in ("&&", "||"):
                skip = passed != (first == "&&")
            elif "()" in words or first == "function":
                self.functions[words[first == "function"]] = [] if words[-1] == "}" else _body(statements)
            elif on and not skip and first not in ("then", "do", "done", "{", "}"):
                passed = self.holds(words) if first in ("[", "[[", "test") else self.do(words)
            else:
                skip = False
        self.depth -= 1

    def do(self, words: list[str]) -> bool:
        if words[0] in ("export", "local", "declare", "readonly"):
            words = [word for word in words[1:] if not word.startswith("-")]
        while words and (match := _ASSIGNMENT.fullmatch(words[0])):
            (name, adds, text), words = match.groups(), words[1:]
            earlier = self.values.get(name, []) if adds else []
            if text.startswith("("):
                self.values[name] = earlier + self.expanded([word for each in _statements(text[1:-1]) for word in each])
            else:
                self.values[name] = ["".join(earlier) + "".join(self.expanded([text], split=False))]
        match self.expanded(words):
            case ["for", name, "in", value, *_]:
                self.values[name] = [value]
            case ["source" | ".", name, *_] if (path := self.folder / Path(name).name).is_file():
                self.read(_statements(path.read_text(errors="replace")))
            case ["eval", *rest]:
                self.read(_statements(" ".join(rest)))
            case [name, *arguments] if name in self.functions:
                self.values |= {str(place): [value] for place, value in enumerate(arguments, 1)}
                self.read(iter(self.functions[name]))
            case [*_, "-c", text] if ".py" in text:
                self.read(_statements(text))
            case [name, *_] as command if name not in ("echo", "printf"):
                self.commands.append(command)
        return True

    def holds(self, words: list[str]) -> bool:
        for joint, combine in (("||", any), ("&&", all)):
            if joint in words:
                place = words.index(joint)
                return combine((self.holds(words[:place]), self.holds(words[place + 1 :])))
        operands = (word for word in words if word not in ("[", "]", "[[", "]]", "test"))
        match ["".join(self.expanded([word], split=False)).replace(UNKNOWN, "") for word in operands]:
            case ["-z", text]:
                return not text
            case ["-n", text] | [text]:
                return bool(text)
            case [left, "=" | "==" | "!=" as how, right]:
                return fnmatch.fnmatch(left, right) == (how != "!=")
            case [left, how, right] if how in _COMPARISONS and left.isdigit() and right.isdigit():
                return _COMPARISONS[how](int(left), int(right))
        return False

    def expanded(self, words: list[str], split: bool = True) -> list[str]:
        def piece(match: re.Match[str]) -> str:
            text = match[0]
            if text[0] == '"' and len(text) > 1:
                gap = "\0" if split and "[@]" in text else " "
                return re.sub(rf"\\([\"$\\])|{_DOLLAR}", lambda each: each[1] or self.value(each[0], gap), text[1:-1])
            if text[0] in "$`" and len(text) > 1:
                return re.sub(r"\s+", "\0", self.value(text)) if split else self.value(text)
            return text[1:-1] if text[0] == "'" else text[-1]

        texts = (re.sub(_PIECE, piece, word, flags=re.DOTALL) for word in words)
        return [part for text in texts for part in text.split("\0") if part]

    def value(self, text: str, gap: str = " ") -> str:
        if text.startswith("$(("):
            try:
                return str(self.number(ast.parse(" ".join(self.expanded([text[2:-1]], split=False))).body[0].value))
            except (SyntaxError, ValueError, KeyError, AttributeError, IndexError, ZeroDivisionError):
                return UNKNOWN
        match = re.fullmatch(r"\$\{?([\w@*]+)(?:\[(.*?)\])?(?:(:?[-=+?])(.*))?\}?", text.removesuffix("}"), re.DOTALL)
        if not match:
            return UNKNOWN
        name, index, how, other = match.groups("")
        values = self.values.get(name, [] if name in "@*" or how else [UNKNOWN])
        value = gap.join(values[int(index) : int(index) + 1] if index.isdigit() else values)
        if how and (value in ("", UNKNOWN)) != how.endswith("+"):
            value = UNKNOWN if how.endswith("?") else "".join(self.expanded([other], split=False))
            self.values |= {name: [value]} if how.endswith("=") else {}
        return value

    def number(self, node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _ARITHMETIC[type(node.op)](self.number(node.left), self.number(node.right))
        return int(self.values[node.id][0] if isinstance(node, ast.Name) else ast.literal_eval(node))


def _body(statements: Iterator[list[str]]) -> list[list[str]]:
    body = []
    while (words := next(statements, ["}"])) != ["}"]:
        body.append(words)
    return body
