"""The user's own functions and classes. They come from `--code` or from Python, and never from a job file."""

import functools
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from anygauge.job.errors import InputError, first_line
from anygauge.job.places import PathLike, user_path

Function = Callable[..., Any]
Code = PathLike | Function | Sequence[PathLike | Function]


class UserCode:
    """Each rank runs the files itself, once. Functions travel to it by value, as a notebook's have no file."""

    def __init__(self, code: Code = ()) -> None:
        given = code if isinstance(code, Sequence) and not isinstance(code, str) else [code]
        self._given = [each if callable(each) else user_path(each).absolute() for each in given]
        self._names: dict[str, Function] | None = None
        for each in self._given:
            if isinstance(each, Path) and not (each.is_file() and each.suffix == ".py"):
                raise InputError(f"--code takes a Python file, and {each} is none. Check the path.")
            if callable(each) and not _name_of(each).isidentifier():
                raise InputError("A job asks for a function by its name, so define it with `def`.")

    def functions(self) -> dict[str, Function]:
        """Without the files' classes."""
        return {name: each for name, each in self.names().items() if each in self._given or not inspect.isclass(each)}

    def names(self) -> dict[str, Function]:
        if self._names is None:
            found = (_run(each) if isinstance(each, Path) else {_name_of(each): each} for each in self._given)
            self._names = {name: function for each in found for name, function in each.items()}
        return self._names

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Meanwhile a job finds its own layers, loss and optimizer here."""
        _in_use.append(self)
        try:
            yield
        finally:
            _in_use.remove(self)

    def __reduce__(self) -> tuple[Function, tuple[bytes]]:
        import cloudpickle

        return _received, (cloudpickle.dumps(self._given),)


_in_use: list[UserCode] = []


def registered() -> dict[str, Function]:
    """All that the code of the command in progress defines."""
    return {name: function for code in _in_use for name, function in code.names().items()}


def described(error: BaseException) -> str:
    """An error of the user's code, with the line that raised it."""
    torch_file = getattr(sys.modules.get("torch"), "__file__", None) or __file__
    not_theirs = ("<frozen", f"{Path(__file__).parents[1]}{os.sep}", f"{Path(torch_file).parent}{os.sep}")
    frames = [
        each for each in traceback.extract_tb(error.__traceback__)[1:] if not each.filename.startswith(not_theirs)
    ]
    place = f", in line {frames[0].lineno} of {Path(frames[0].filename).name}" if frames else ""
    return f"{type(error).__name__}: {first_line(error)}{place}"


def _name_of(function: Function) -> str:
    """As in TRL, a `partial` has its function's name, and an object its class's."""
    inner = function.func if isinstance(function, functools.partial) else function
    return getattr(inner, "__name__", type(inner).__name__)


def _received(pickled: bytes) -> UserCode:
    import cloudpickle

    return UserCode(cloudpickle.loads(pickled))


def _run(path: Path) -> dict[str, Function]:
    """As a module, which may import the files beside it."""
    spec = importlib.util.spec_from_file_location(f"anygauge_user_{path.stem}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:  # the user's code raises any type
        raise InputError(f"Can't run {path}: {described(error)}.") from None
    return {name: each for name, each in vars(module).items() if callable(each)}
