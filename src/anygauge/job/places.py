"""Where files go, and how they get there whole."""

import atexit
import functools
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from anygauge.job.errors import InputError

PathLike = str | os.PathLike[str]
UNFINISHED = ".unfinished-"

_SCRATCH = re.compile(rf"{re.escape(UNFINISHED)}[0-9a-f]{{12}}(\.lock)?")


def user_path(text: PathLike) -> Path:
    """A `~name` that is no user's stays as it is, where Path.expanduser would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def cache_folder() -> Path:
    """Holds what can be made again: tokens and measurements of this machine."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "anygauge"
    return user_path(os.environ.get("ANYGAUGE_CACHE") or default)


@functools.cache
def process_folder() -> Path:
    """For files that only this process knows of, until it ends. The cache would not do: it may go at any time."""
    folder = Path(tempfile.mkdtemp(prefix="anygauge-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def take_lock(file: Path, if_held: str, if_unwritable: Callable[[str | None], str]) -> BaseFileLock:
    """Without waiting, and with its folder made. `if_unwritable` words the refusal from the system's reason."""
    lock = FileLock(file)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(if_held) from None
    except OSError as error:
        raise InputError(if_unwritable(error.strerror)) from None
    return lock


def write_atomically(path: Path, text: str) -> None:
    draft = scratch_name(path.parent)
    try:
        draft.write_text(text, encoding="utf-8")
        flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def removing_if_left_empty(path: Path) -> Iterator[None]:
    """Takes away `path` and its parents, as far as they are new and hold nothing."""
    new = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]
    try:
        yield
    finally:
        for folder in new:
            remove_if_empty(folder)


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """A hidden folder in `folder`, which goes afterwards. Its lock tells a sweep that its writer is alive."""
    folder.mkdir(parents=True, exist_ok=True)
    sweep_drafts(folder)
    draft = scratch_name(folder)
    with _holding(draft):
        draft.mkdir()
        yield draft


def sweep_drafts(folder: Path) -> None:
    """Removes the drafts of processes that were killed."""
    for draft in folder.glob(f"{UNFINISHED}*"):
        if is_scratch(draft) and draft.is_dir():
            with suppress(OSError), _holding(draft):  # its writer holds it, or it is another user's
                pass


@contextmanager
def _holding(draft: Path) -> Iterator[None]:
    lock = Path(f"{draft}.lock")
    with FileLock(lock, blocking=False):
        try:
            yield
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            lock.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path, drafts: Path | None = None) -> Iterator[Path]:
    """Yields an empty folder that becomes `path`, replacing what was there, only once it is complete.

    It is drafted beside `path`, or in `drafts`.
    """
    with drafting(drafts or path.parent) as draft:
        yield draft
        flush_files(draft)
        replace_folder(path, draft)


@contextmanager
def new_files(folder: Path) -> Iterator[Path]:
    """Like `atomic_folder`, for a folder that must stay: it may be a mount point, or a shell's current directory."""
    with drafting(folder) as draft:
        yield draft
        move_files(draft, folder, flush_files(draft))


def link_or_copy(file: PathLike, new: PathLike) -> None:
    """For a file that nothing changes, so that two folders can share it."""
    try:
        os.link(os.path.realpath(file), new)
    except OSError:
        shutil.copyfile(file, new)


def flush_files(folder: Path) -> list[str]:
    """Returns their names, with those of the folders that they are in."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    for file in files:
        flush_to_disk(file)
    return [file.relative_to(folder).as_posix() for file in files]


def move_files(draft: Path, folder: Path, names: list[str]) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)


def replace_folder(path: Path, draft: Path) -> None:
    old = path.rename(scratch_name(draft.parent)) if path.exists() else None
    draft.rename(path)
    if old is not None:
        shutil.rmtree(old, ignore_errors=True)  # a sweep may be at it too


def remove(path: Path) -> None:
    """A folder is renamed first, so that a kill can't leave half of it under its own name."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(scratch_name(path.parent)), ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove_if_empty(folder: Path) -> None:
    """A link to a folder stays."""
    with suppress(OSError):
        folder.rmdir()


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def scratch_name(folder: Path) -> Path:
    return folder / f"{UNFINISHED}{uuid.uuid4().hex[:12]}"


def is_scratch(path: Path) -> bool:
    return bool(_SCRATCH.fullmatch(path.name))
