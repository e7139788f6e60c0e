"""The commands that take a run's result."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from typing import Annotated, Any

import typer

import anygauge
from anygauge.cli.failures import reporting_failures
from anygauge.cli.job_arguments import CodeFiles, IgnoreUnknown, Settings, read_arguments
from anygauge.job.errors import InputError

RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run or its checkpoint, or the folder or hub id of a model or adapter.")
]
MaxTokens = Annotated[int, typer.Option(help="The longest answer.")]
Temperature = Annotated[float, typer.Option(help="0 always takes the likeliest token.")]


def evaluate(
    run: RunArgument,
    settings: Settings = None,
    code: CodeFiles = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each set's figures as JSON.")] = False,
) -> None:
    """Print the loss and the task metrics on held-out data.

    \b
    anygauge eval runs/mine data.val=test.csv train.metrics=exact_match
    """
    from anygauge.job.documents import json_text

    with reporting_failures(), redirect_stdout(sys.stderr) if as_json else nullcontext():
        scores = anygauge.evaluate(run, settings or [], code=code or ())
    if as_json:
        from anygauge.training.evaluation import with_each_source

        print(json_text({name: score.figures() for name, score in with_each_source(scores).items()}), end="")


def generate(
    run: RunArgument,
    data: Annotated[str, typer.Argument(metavar="DATA", help="Rows with a question each, in any format that trains.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="Where the rows and their answers go, as JSON Lines.")],
    settings: Settings = None,
    max_tokens: MaxTokens = 512,
    temperature: Temperature = 0.0,
    samples: Annotated[int | None, typer.Option(help="Write a list of this many answers for each row.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file, instead of going on.")] = False,
    code: CodeFiles = None,
) -> None:
    """Answer every row of a file. The same command again goes on where it stopped."""
    options: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "samples": samples}
    with reporting_failures():
        anygauge.generate(run, data, settings or [], out=out, overwrite=overwrite, code=code or (), **options)


def chat(
    run: RunArgument,
    prompt: Annotated[str | None, typer.Option(help="Answer this and exit.")] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_tokens: MaxTokens = 512,
    temperature: Temperature = 0.0,
    code: CodeFiles = None,
) -> None:
    """Talk to the result."""
    from anygauge.display.terminal import printable
    from anygauge.job.user_code import UserCode

    with reporting_failures(), UserCode(code or ()).in_use():
        conversation = anygauge.Chat(run, system=system, max_tokens=max_tokens, temperature=temperature)
        for question in _questions() if prompt is None else [prompt]:
            for text in conversation.stream(question):
                print(printable(text), end="", flush=True)
            print(flush=True)


def export(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN OUT", help="A run, model or adapter, and a new folder; or a LLaMA-Factory export file."
        ),
    ],
    format: Annotated[
        str | None,
        typer.Option(help="hf, a Hugging Face folder; or gguf, for llama.cpp and Ollama. An OUT of *.gguf implies it."),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            help="fp32 (hf's default) is exact, fp16 (gguf's) and bf16 half the size. gguf also has q8_0, and with "
            "llama-quantize on the PATH, q4_k_m, q5_k_m, q6_k and the other usual types."
        ),
    ] = None,
    base: Annotated[str | None, typer.Option(help="An adapter's base model, if it is not the one named in it.")] = None,
    template: Annotated[str, typer.Option(help="The chat template to save: a name or a Jinja file.")] = "auto",
    average: Annotated[
        str | None,
        typer.Option(metavar="STEPS", help="Take the mean of the run's checkpoints, such as 800,900 or 800-1000."),
    ] = None,
    code: CodeFiles = None,
    dialect: Annotated[str | None, typer.Option(hidden=True)] = None,
    ignore_unknown: IgnoreUnknown = False,
) -> None:
    """Write the result as one model, with its adapter merged in."""
    from anygauge.api import tell_changes

    with reporting_failures():
        if not dialect and not os.path.isfile(arguments[0]):  # noqa: PTH113 (Path raises on a long name)
            if len(arguments) != 2 or any(word.startswith("--") for word in arguments):
                raise InputError(f"Give a run and a new folder, not {shlex.join(arguments)}. See --help.")
            run, out = arguments
            anygauge.export(
                run, out, format=format, dtype=dtype, base=base, template=template, average=average, code=code or ()
            )
            return
        read = read_arguments(arguments, dialect, ignore_unknown)
        if (merge := read.export) is None:
            raise InputError("This job has no export_dir. To export its result, give the run and a new folder.")
        tell_changes(read.changes)
        template = merge.template if template == "auto" else template  # LLaMA-Factory's flag has our option's name
        dtype, base = dtype or merge.dtype, base or merge.base
        anygauge.export(merge.run, merge.out, format=format, dtype=dtype, base=base, template=template, average=average)


def _questions() -> Iterator[str]:
    typed = sys.stdin.isatty()
    if typed:
        print("Type a message. Ctrl-D ends the chat.")
    while True:
        try:
            line = input("\n> " if typed else "")
        except EOFError:
            return
        if line.strip():
            yield line
