"""Works out what a function in a Python file would return, from its text. Nothing is imported and nothing is run.

It follows literals, arithmetic, assignments, `if`, `for`, `replace` and the file's other functions. A call of anything
imported stays a record of its name and arguments.
"""

import ast
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anygauge.job.errors import InputError, first_line

_MOST_STEPS = 100_000
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: lambda base, power: base**power if abs(power) <= 64 else float(base) ** power,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


@dataclass(eq=False)
class Imported:
    """What calling, or only naming, something imported gives. Positional arguments are under their numbers."""

    name: str
    fields: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Unknown:
    """What only running the code would tell."""

    where: str


@dataclass(eq=False)
class Function:
    node: ast.FunctionDef
    path: Path
    names: dict[str, Any]

    @property
    def needs_arguments(self) -> bool:
        return len(self.node.args.args) > len(self.node.args.defaults)


_OPAQUE = (Imported, Unknown, Function)


def module_file(module: str) -> Path | None:
    """Where Python would find it, from the working folder."""
    paths = (Path(root, *module.split(".")) for root in ("", *sys.path))
    return next((file for path in paths if (file := path.with_name(f"{path.name}.py")).is_file()), None)


class Interpreter:
    def __init__(self, built_in: Callable[[str, dict[Any, Any]], Any]) -> None:
        """`built_in` gives the result of an imported function by its dotted name, or None."""
        self._built_in, self._steps = built_in, 0
        self._modules: dict[Path, dict[str, Any]] = {}

    def module(self, path: Path) -> dict[str, Any]:
        if (path := path.absolute()) not in self._modules:
            try:
                body = ast.parse(path.read_bytes()).body
            except (OSError, SyntaxError, ValueError, MemoryError) as error:
                raise InputError(f"Can't read {path} as Python: {first_line(error)}.") from None
            self._modules[path] = {"__name__": path.stem}
            next(self._run(body, path, self._modules[path]), None)
        return self._modules[path]

    def call(self, function: Function, given: dict[Any, Any]) -> Any:
        signature, path, names = function.node.args, function.path, dict(function.names)
        defaults = [*zip(signature.args[::-1], signature.defaults[::-1], strict=False)]
        defaults += [pair for pair in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if pair[1]]  # type: ignore[misc]
        names |= {each.arg: self._value(default, path, function.names) for each, default in defaults}
        if signature.vararg or signature.kwarg or function.node.decorator_list:
            raise _stop(function.node, path)
        names |= {signature.args[key].arg if type(key) is int else key: value for key, value in given.items()}
        return next(self._run(function.node.body, path, names), None)

    def spend(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise InputError("This config takes too many steps to work out. Write its values out.")

    def _run(self, body: list[ast.stmt], path: Path, names: dict[str, Any]) -> Iterator[Any]:
        """Yields what is returned."""
        for node in body:
            self.spend()
            match node:
                case ast.Return(value):
                    yield value and self._value(value, path, names)
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self._value(value, path, names), path, names)
                case ast.AugAssign(target, how, value):
                    changed = ast.copy_location(ast.BinOp(target, how, value), node)
                    self._assign(target, self._value(changed, path, names), path, names)
                case ast.If(test, then, otherwise) if type(holds := self._value(test, path, names)) not in _OPAQUE:
                    yield from self._run(then if holds else otherwise, path, names)
                case ast.For(target, items, inner, []) if isinstance(values := self._value(items, path, names), list):
                    for each in values:
                        self._assign(target, each, path, names)
                        yield from self._run(inner, path, names)
                case ast.FunctionDef(name):
                    names[name] = Function(node, path, names)
                case ast.ClassDef(name):
                    names[name] = _unknown(node, path)
                case ast.Import(aliases):
                    names |= {each.asname or each.name: Imported(each.name) for each in aliases}
                case ast.ImportFrom(module, aliases, level):
                    names |= {
                        each.asname or each.name: self._import(module, each.name, level, path) for each in aliases
                    }
                case ast.Expr(ast.Call(ast.Attribute(owner, "append"), [item])):
                    if isinstance(listed := self._value(owner, path, names), Imported) and not listed.fields:
                        self._assign(owner, listed := [], path, names)  # a list that was left to its default
                    listed.append(self._value(item, path, names))
                case ast.Expr(ast.Call(ast.Name(name)) as call) if isinstance(names.get(name), Function):
                    self._value(call, path, names)
                case ast.Expr(ast.Constant()) | ast.Assert() | ast.Pass() | ast.If(ast.Name("TYPE_CHECKING")):
                    pass
                case _:
                    raise _stop(node, path)

    def _import(self, module: str | None, name: str, level: int, path: Path) -> Any:
        """Only other files of configs are followed."""
        if level:
            parts = (*path.parents[level - 1].parts, *(module.split(".") if module else ()))
            file: Path | None = Path(*parts).with_suffix(".py")
            packages = (place for place, part in enumerate(parts) if part in ("torchtitan", "torchtitan_npu"))
            start = max(packages, default=len(parts) - 1)
            module = ".".join(parts[start:])
        else:
            file = module_file(str(module)) if str(module).endswith("config_registry") else None
        if file and file.stem == "config_registry" and file.is_file() and name in self.module(file):
            return self.module(file)[name]
        return Imported(f"{module}.{name}")

    def _assign(self, target: ast.expr, value: Any, path: Path, names: dict[str, Any]) -> None:
        match target:
            case ast.Name(name):
                names[name] = value
            case ast.Attribute(owner, name) if isinstance(record := self._value(owner, path, names), Imported):
                record.fields[name] = value
            case ast.Subscript(owner, ast.Constant(key)) if isinstance(items := self._value(owner, path, names), dict):
                items[key] = value
            case _:
                raise _stop(target, path)

    def _value(self, node: ast.expr, path: Path, names: dict[str, Any]) -> Any:
        def of(inner: ast.expr) -> Any:
            return self._value(inner, path, names)

        self.spend()
        match node:
            case ast.Constant(str() | int() | float() | None as constant):
                return constant
            case ast.Name(name) if name in names:
                return names[name]
            case ast.List(items) | ast.Tuple(items):
                return list(map(of, items))
            case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
                return {of(key): of(value) for key, value in zip(filter(None, keys), values, strict=True)}
            case ast.UnaryOp(ast.USub(), inner) if type(number := of(inner)) in (int, float):
                return -number
            case ast.BinOp(left, how, right) | ast.Compare(left, [how], [right]) if type(how) in _OPERATORS:
                pair = of(left), of(right)
                kinds = set(map(type, pair))
                if kinds <= {int, float} or (kinds == {str} and isinstance(how, ast.Eq | ast.NotEq | ast.Add)):
                    result = _OPERATORS[type(how)](*pair)
                    return result if len(str(result)) < 1000 else _unknown(node, path)
            case ast.IfExp(test, then, otherwise) if type(holds := of(test)) not in _OPAQUE:
                return of(then if holds else otherwise)
            case ast.Attribute(owner, name) if isinstance(record := of(owner), Imported):
                # A section that was left to its defaults comes to be when it is first named.
                return record.fields.setdefault(name, Imported(f"{record.name}.{name}"))
            case ast.Subscript(owner, ast.Constant(key)):
                whole = of(owner)
                if isinstance(whole, Imported):
                    return Imported(whole.name, {"[]": key})
                return whole if isinstance(whole, Unknown) else whole[key]
            case ast.Call(function, arguments, keywords) if all(each.arg for each in keywords):
                given: dict[Any, Any] = dict(enumerate(map(of, arguments)))
                given |= {each.arg: of(each.value) for each in keywords}
                if isinstance(called := of(function), Function):
                    return self.call(called, given)
                if isinstance(called, Imported):
                    return self._imported(called.name, given)
        return _unknown(node, path)

    def _imported(self, name: str, given: dict[Any, Any]) -> Any:
        if name == "dataclasses.replace" and isinstance(original := given.pop(0, None), Imported):
            return Imported(original.name, original.fields | given)
        return self._built_in(name, given) or Imported(name, given)


def _unknown(node: ast.stmt | ast.expr, path: Path) -> Unknown:
    return Unknown(f"{path.name}, line {node.lineno}")


def _stop(node: ast.stmt | ast.expr, path: Path) -> InputError:
    return InputError(
        f"{path}, line {node.lineno}: a config is read and never run, and this can't be worked out. "
        "Assign its values plainly, or give them as flags."
    )
