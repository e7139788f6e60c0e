"""A hub data set's commit, its list of files, and the files. What is cached of a commit needs no network."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import huggingface_hub as hub
from filelock import FileLock

from anygauge.job.errors import InputError, first_line
from anygauge.job.places import cache_folder


def find_commit(name: str, revision: str | None, key: str) -> str:
    """A commit is its own answer. Where the hub is out of reach, a branch is at the commit that was last seen."""
    with _explaining_errors(name, key):
        return hub.resolve_revision(name, repo_type="dataset", revision=revision).resolved


def list_files(name: str, commit: str, key: str) -> list[str]:
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    def cached() -> list[str]:
        return [file.path for file in hub.get_cached_repo_tree(name, repo_type="dataset", revision=commit)]

    with _explaining_errors(name, key):
        with suppress(CachedRepoTreeNotFoundError):
            return cached()
        # Only on request, or a passing network fault would quietly shrink the data to what is at hand.
        if hub.is_offline_mode():
            folder = Path(hub.snapshot_download(name, repo_type="dataset", revision=commit))
            return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
        with taking_turns(name), suppress(CachedRepoTreeNotFoundError, OSError):
            # Any snapshot puts the whole list in the cache, and every repository has this small file.
            hub.snapshot_download(name, repo_type="dataset", revision=commit, allow_patterns=".gitattributes")
            return cached()
        return hub.list_repo_files(name, repo_type="dataset", revision=commit)  # the cache may be read-only


def download(name: str, commit: str, file: str, key: str) -> Path:
    with _explaining_errors(name, key):
        if isinstance(cached := hub.try_to_load_from_cache(name, file, repo_type="dataset", revision=commit), str):
            return Path(cached)
        with taking_turns(name):
            return Path(hub.hf_hub_download(name, file, repo_type="dataset", revision=commit))


@contextmanager
def taking_turns(name: str) -> Iterator[None]:
    """Of the ranks that share a cache, the first asks the hub, and the others then find its answer there."""
    with ExitStack() as stack:
        with suppress(OSError):  # without the lock, each asks for itself
            stack.enter_context(FileLock(cache_folder() / "hub" / f"{name.replace('/', '--')}.lock"))
        yield


@contextmanager
def _explaining_errors(name: str, key: str) -> Iterator[None]:
    from huggingface_hub import errors, utils

    try:
        with nullcontext() if sys.stderr.isatty() else utils.disable_progress_bars():
            yield
    except errors.RevisionNotFoundError:
        raise InputError(f"{key}: {name} has no such revision. Set the source's `revision` to one it has.") from None
    except Exception as error:  # the hub's HTTP library, and with it the error types, differs between its versions
        raise InputError(
            f"{key}: {name} is not a local path, and could not be fetched as a hub data set ({first_line(error)}).\n"
            "Check the name and the network; log in for a private or gated one. For a machine with no network, run "
            "`anygauge prepare` on one that shares its HF_HOME, or set HF_HUB_OFFLINE=1 if all the files are there."
        ) from None
