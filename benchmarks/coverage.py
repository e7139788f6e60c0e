"""Counts the jobs in other projects' checkouts that `anygauge convert` takes with no options, and why the rest fail.

    python benchmarks/coverage.py CHECKOUT ... [--papers CHECKOUT ... --histories GIT_FOLDER ...] [--list]

Nothing in a checkout is run, and the network is not used. What a file is follows from the rules below, and not from
anygauge's own opinion of it. Each of these is one job, whatever it trains:

    Megatron        A shell script that starts a Python program named *train* or *tune* with Megatron's flags; a
                    model_config.yaml of Megatron's functional tests, but for those of inference; a file for --yaml-cfg
    torchtitan      A TOML file with [model] and [training]; each public function without arguments in a
                    config_registry.py
    LLaMA-Factory   A YAML file with model_name_or_path and stage; one with model and train_dataset (v1); a shell script
                    that passes --model_name_or_path and --stage
    TRL             A YAML file with model_name_or_path and dataset_name, datasets, dataset_mixer or dataset_mixture
    Axolotl         A YAML file with base_model and datasets or pretraining_dataset

A script counts once, by its first such command, and copies of a job in one checkout count once. A script is left out,
and counted as `unread`, if all that is wrong is a value that comes from its arguments or from a command's output.
One with MindSpeed's --handler-name may get a file of rows in place of its data, and has the worse of the two verdicts.
Papers' checkouts are counted apart. Many hold a copy of their trainer, so a job of theirs is left out if one of the
histories, which are the trainers' own, has ever had its file.

A job that is taken, but with other tokens, batch, rates, trained modules or loss, `differs`. The share is of the jobs
that convert and mean the same run. The exit status is 1 if a job crashed.
"""

import argparse
import ast
import contextlib
import hashlib
import os
import re
import subprocess
import sys
import tomllib
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml
from shell_commands import UNKNOWN, commands

from anygauge import loader
from anygauge.job.errors import InputError

VERDICTS = ("converts", "differs", "refused", "crashed", "unread")
_HEADINGS = {
    "converts": "the jobs that convert with each change",
    "differs": "the jobs that each change makes another run",
    "refused": "the jobs that each reason stops",
}
_TRAINING_PROGRAM = re.compile(r"(.*/)?\w*(train|tune)\w*\.py")
_TRL_DATA = {"dataset_name", "datasets", "dataset_mixer", "dataset_mixture"}
_NOT_A_REASON = re.compile(r"This job can't run|If they have no|The file was read|.*--ignore-unknown")


class Found(NamedTuple):
    format: str
    name: str
    file: Path | None = None
    flags: tuple[str, ...] = ()
    dialect: str | None = None


def files_ever_in(git_folder: Path) -> set[str]:
    """By the hashes of their content."""
    command = ["git", "--git-dir", str(git_folder), "cat-file", "--batch-all-objects", "--batch-check=%(objectname)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def _git_hash(content: bytes) -> str:
    content = content.replace(b"\r\n", b"\n")
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def jobs_in(checkout: Path, copies: set[str]) -> Iterator[Found]:
    readers = {".sh": _script, ".slurm": _script, ".sbatch": _script, ".yaml": _yaml, ".yml": _yaml, ".toml": _toml}
    seen = set()
    for path in sorted(checkout.rglob("*")):
        reader = _registry if path.name == "config_registry.py" else readers.get(path.suffix)
        for job in reader(path) if reader and path.is_file() else ():
            if (content := job.flags or path.read_bytes()) not in seen and _git_hash(path.read_bytes()) not in copies:
                seen.add(content)
                yield job


def _script(path: Path) -> Iterator[Found]:
    for command in commands(path):
        starts = (place for place, word in enumerate(command) if _TRAINING_PROGRAM.fullmatch(word) or word == "train")
        words = command[next(starts, len(command)) + 1 :]
        words = words[: next((place for place, word in enumerate(words) if re.match(r"\d?[<>]", word)), None)]
        # An unset variable among the flags is empty. Only as a flag's first value is it missed.
        words = [
            word for last, word in zip(["", *words], words, strict=False) if word != UNKNOWN or last.startswith("--")
        ]
        names = {word.partition("=")[0] for word in words}
        if "--micro-batch-size" in names and names & {"--num-layers", "--encoder-num-layers", "--seq-length"}:
            yield Found("Megatron", str(path), None, tuple(words), "megatron")
            return
        if {"--model_name_or_path", "--stage"} <= names:
            yield Found("LLaMA-Factory", str(path), None, tuple(words), "llamafactory")
            return


def _yaml(path: Path) -> Iterator[Found]:
    try:
        document = yaml.load(path.read_bytes(), yaml.CSafeLoader)
    except yaml.YAMLError:
        return
    keys = set(document) if isinstance(document, dict) else set()
    if keys and "--micro-batch-size" in (document.get("MODEL_ARGS") or ()) and document.get("MODE") != "inference":
        yield Found("Megatron", str(path), None, tuple(_test_flags(document["MODEL_ARGS"])), "megatron")
    elif {"language_model", "model_parallel"} <= keys:
        yield Found("Megatron", str(path), path)
    elif {"model_name_or_path", "stage"} <= keys:
        yield Found("LLaMA-Factory", str(path), path)
    elif {"model", "train_dataset"} <= keys:
        yield Found("LLaMA-Factory v1", str(path), path)
    elif "model_name_or_path" in keys and keys & _TRL_DATA:
        yield Found("TRL", str(path), path)
    elif "base_model" in keys and keys & {"datasets", "pretraining_dataset"}:
        yield Found("Axolotl", str(path), path)


def _test_flags(arguments: dict) -> Iterator[str]:
    """As Megatron's _run_training.sh makes them."""
    for flag, value in arguments.items():
        yield flag
        if isinstance(value, list):
            yield from map(str, value)
        elif re.fullmatch(r"\[[^]]+\]|[\d ]+", str(value)):
            yield from str(value).strip("[]").split()
        elif value not in (None, "true") and value is not True:
            yield re.sub(r"\$\{\w+\}", UNKNOWN, str(value))


def _toml(path: Path) -> Iterator[Found]:
    with contextlib.suppress(tomllib.TOMLDecodeError):
        if {"model", "training"} <= set(tomllib.loads(path.read_text(errors="replace"))):
            yield Found("torchtitan TOML", str(path), path)


def _registry(path: Path) -> Iterator[Found]:
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_") and not node.args.args:
            flags = ("--module", str(path), "--config", node.name)
            yield Found("torchtitan Python", f"{path}:{node.name}", None, flags, "torchtitan")


def judged(job: Found) -> tuple[str, list[str]]:
    """The verdict, and the lines that say why, or that say what the conversion changed."""
    on_rows = [job._replace(flags=(*job.flags, "--data-path", "rows.jsonl"))] * ("--handler-name" in job.flags)
    return max(map(_as_it_is, [job, *on_rows]), key=lambda each: VERDICTS.index(each[0]))


def _as_it_is(job: Found) -> tuple[str, list[str]]:
    try:
        read = loader.read(job.file, job.flags, job.dialect, False)
    except InputError as error:
        lines = [line.strip() for line in str(error).splitlines() if not _NOT_A_REASON.match(line)] or [str(error)]
        own = [line for line in lines if not re.search(rf"={UNKNOWN}.*: it should be a valid", line)]
        return ("refused", own) if own or job.file else ("unread", lines)
    except Exception:
        return "crashed", traceback.format_exc().splitlines()
    return ("differs", list(read.differences)) if read.differences else ("converts", list(read.changes))


def _reason(line: str) -> str:
    """Without the job's own values, so that the same reason is counted together."""
    if line.startswith("Unknown key"):
        return "unknown keys"
    return re.sub(r"^([\w.]+)=.*?: ", r"\1: ", line).replace("ANOTHER RUN: ", "")[:120]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkouts", nargs="+", type=Path)
    parser.add_argument("--papers", nargs="+", type=Path, default=[], help="checkouts of papers' repositories")
    parser.add_argument("--histories", nargs="+", type=Path, default=[], help="the trainers' .git folders")
    parser.add_argument("--list", action="store_true", help="print every job's verdict, with all of its reasons")
    parser.add_argument("--reasons", type=int, default=10, help="how many to print for each format")
    options = parser.parse_args()
    if absent := [each for each in (*options.checkouts, *options.papers, *options.histories) if not each.is_dir()]:
        parser.error(f"{absent[0]} is not a folder")
    os.environ["HF_HUB_OFFLINE"] = "1"
    counts, reasons = defaultdict(Counter), defaultdict(Counter)
    copies = set().union(*map(files_ever_in, options.histories))
    checkouts = {each.resolve(): each in options.papers for each in (*options.checkouts, *options.papers)}
    for checkout, is_paper in checkouts.items():
        with contextlib.chdir(checkout):  # jobs name their side files from there
            for job in jobs_in(Path(), copies if is_paper else set()):
                verdict, lines = judged(job)
                kind, group = (f"{job.format}, papers", "~papers") if is_paper else (job.format, "~examples")
                for row in ((kind, checkout.name), (kind, "~all"), ("~all", group), ("~all", "~~all")):
                    counts[row][verdict] += 1
                reasons[kind, verdict].update(set(map(_reason, lines)))
                if options.list or verdict == "crashed":
                    print("\n    ".join([f"{verdict} {checkout.name}/{job.name}", *lines]))
    print(f"\n{'':72}{'share':>6}", *(f"{name:>9}" for name in VERDICTS))
    for (kind, checkout), count in sorted(counts.items()):
        share = count["converts"] / max(count.total() - count["unread"], 1)
        print(f"{kind.strip('~'):27}{checkout.strip('~'):45}{share:6.0%}", *(f"{count[name]:9}" for name in VERDICTS))
    for (kind, verdict), count in sorted(reasons.items()):
        if verdict in _HEADINGS and options.reasons:
            print(f"\n{kind}: {_HEADINGS[verdict]}")
            print("\n".join(f"{jobs:5}  {reason}" for reason, jobs in count.most_common(options.reasons)))
    return int(counts["~all", "~~all"]["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
