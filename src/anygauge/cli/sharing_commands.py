"""The commands that show a result to people: beside other runs, or on the hub."""

from pathlib import Path
from typing import Annotated

import typer

import anygauge
from anygauge.cli.failures import reporting_failures


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN RUN ...", help="Run folders, finished or not.")],
    prompt: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Have each run answer this. May be repeated.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="The longest answer.")] = 256,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The picture. Default: compare.png, or the next free number.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the picture if it exists.")] = False,
) -> None:
    """Show how runs differ: their settings, scores, curves and answers."""
    with reporting_failures():
        anygauge.compare(*runs, prompts=prompt or (), max_tokens=max_tokens, out=out, overwrite=overwrite)


def push(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The folder of a run, a model, an adapter or an export.")],
    repo: Annotated[str, typer.Argument(metavar="REPO", help="OWNER/NAME, or a NAME under your own account.")],
    public: Annotated[bool, typer.Option("--public", help="Let anyone download it.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model that REPO holds.")] = False,
) -> None:
    """Upload the result and its model card to the Hugging Face hub, in private unless asked."""
    with reporting_failures():
        anygauge.push(run, repo, public=public, overwrite=overwrite)
