"""Where files go, and how they get there whole."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

UNFINISHED = ".unfinished-"


def cache_folder() -> Path:
    """Holds what can be made again: tokens and measurements of this machine."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "anygauge"
    return Path(os.environ.get("ANYGAUGE_CACHE") or default).expanduser()


def write_atomically(path: Path, text: str) -> None:
    draft = _scratch_name(path)
    draft.write_text(text, encoding="utf-8")
    flush_to_disk(draft)
    draft.replace(path)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that becomes `path`, replacing what was there, only once it is complete."""
    draft = _scratch_name(path)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.iterdir():
            flush_to_disk(file)
        old = path.rename(_scratch_name(path)) if path.exists() else None
        draft.rename(path)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    if old is not None:
        shutil.rmtree(old)


def remove(path: Path) -> None:
    """A folder is renamed first, so that a kill can't leave half of it under its own name."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(_scratch_name(path)))
    else:
        path.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _scratch_name(path: Path) -> Path:
    return path.with_name(f"{UNFINISHED}{uuid.uuid4().hex[:12]}")
