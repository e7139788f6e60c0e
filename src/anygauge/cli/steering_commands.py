"""The commands that steer a long run."""

import json
from typing import Annotated

import typer

import anygauge
from anygauge.cli.failures import reporting_failures
from anygauge.cli.job_arguments import CodeFiles, Settings

Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder.")]


def branch(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, or one of its checkpoints.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The new run's folder.")],
    settings: Settings = None,
    step: Annotated[int | None, typer.Option(help="The checkpoint to start from. Default: the latest.")] = None,
    code: CodeFiles = None,
) -> None:
    """Make a new run from a checkpoint, with its optimizer state and its place in the data.

    \b
    anygauge branch runs/base runs/cool --step 9000 train.steps=10000 schedule.shape=linear schedule.decay_steps=1000
    anygauge train runs/cool/job.yaml
    """
    with reporting_failures():
        anygauge.branch(run, out, settings or [], step=step, code=code or ())


def rewind(
    run: Run,
    to: Annotated[
        int | None, typer.Option(metavar="STEP", help="A checkpoint. Default: the latest before the steps to skip.")
    ] = None,
    skip: Annotated[
        str | None,
        typer.Option(metavar="STEPS", help="Steps to pass over, such as 7,120-125. `none` undoes earlier skips."),
    ] = None,
) -> None:
    """Take a run back to a checkpoint. What came after it is set aside, and `train` goes on from there."""
    with reporting_failures():
        anygauge.rewind(run, to=to, skip=skip or ())


def documents(
    run: Run,
    step: Annotated[int, typer.Argument(metavar="STEP", help="Counted from 1.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print them in full, as JSON Lines.")] = False,
    code: CodeFiles = None,
) -> None:
    """List the documents that a step trains on."""
    with reporting_failures():
        found = anygauge.documents(run, step, code=code or (), quiet=as_json)
    for each in found if as_json else ():
        print(json.dumps(each))
