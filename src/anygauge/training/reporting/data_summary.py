"""What a user should know of the data: its facts, an example, and what looks wrong."""

import itertools

import numpy as np

from anygauge.data.datasets.dataset import files_read
from anygauge.data.datasets.instruction_files import PREPARED
from anygauge.data.datasets.labelled import LabelledAnswers
from anygauge.data.datasets.packs import Packs
from anygauge.data.datasets.rows import Rows
from anygauge.data.datasets.token_cache import TokenFile
from anygauge.data.datasets.windows import Windows
from anygauge.data.examples import Examples
from anygauge.data.formats.columns import columns_setting
from anygauge.data.formats.reading import SKIPPED_LIST
from anygauge.data.templates.tokenizer import Tokenizer
from anygauge.job.data_keys import DataSection
from anygauge.training.reporting.reporter import Facts, MarkedText, Reporter
from anygauge.training.run.inputs import Inputs

_OF_RUNNING_TEXT = ("add_eos", "attention_span", "reset_positions")


def report_data(inputs: Inputs, examples: int, reporter: Reporter) -> None:
    datasets, train, template = inputs.datasets, inputs.datasets.train, inputs.template
    counts = f"{len(train):,} to train, {sum(map(len, datasets.held_out)):,} held out"
    counts += f", {sum(map(len, datasets.test)):,} to test" if datasets.test else ""
    if len(files := datasets.train_files) > 1:
        reporter.facts([("Files", f"{len(files):,}, from {files[0].name} to {files[-1].name}")])
    if isinstance(train, Rows):
        reporter.facts(_row_facts(inputs, train, counts))
    elif isinstance(train, Windows):
        reporter.facts(_window_facts(inputs.job.data, train, counts))
    if unused := sorted({name for file in files_read(datasets.all) for name in file.tally.unused_columns}):
        reporter.facts([("Not used", "the columns " + ", ".join(unused))])
    if weights := inputs.job.data.weights:
        shares = zip((each.source for each in inputs.job.data.entries("train")), weights, train.sizes, strict=True)
        reporter.facts([("Mixture", f"{w / sum(weights):.1%} from {name} ({n:,} examples)") for name, w, n in shares])
    for phase in inputs.job.data.phases:
        later = ", ".join(f"{weight / sum(phase.weights):.1%}" for weight in phase.weights)
        reporter.facts([("Mixture", f"after step {phase.after_step:,}: {later}")])
    if template is not None and datasets.train_files:
        for index in range(min(examples, len(train))):
            reporter.example(_marked_text(train, index, template.tokenizer))
    warn_of_lost_rows(datasets.all, reporter)
    for key in _OF_RUNNING_TEXT if isinstance(train, Rows) else ():
        if getattr(inputs.job.data, key) != DataSection.model_fields[key].default:
            reporter.warn(f"data.{key} is for running text, and has no effect on rows.")
    if unread := datasets.passed_over:
        names = ", ".join(path.name for path in unread[:5]) + (", ..." if len(unread) > 5 else "")
        reporter.warn(f"Not read, as subfolders or as other kinds of file: {names}. A glob with ** reaches subfolders.")
    for path in sorted(set(datasets.train_files) & set(datasets.evaluation_files)):
        reporter.warn(f"{path.name} is both trained and evaluated on, so its loss says nothing of new data.")
    if (limit := inputs.model.config.max_positions) and train.longest_sequence > limit:
        reporter.warn(f"Some examples are longer than the {limit:,} positions that the model was built for.")


def _row_facts(inputs: Inputs, train: Rows, counts: str) -> Facts:
    tallies = [file.tally for file in inputs.datasets.token_files]
    formats = ", ".join(sorted({name for tally in tallies for name in tally.formats}))
    median, long = np.percentile(train.all_lengths, [50, 95], method="nearest")
    trained_share = sum(tally.trained_tokens for tally in tallies) / sum(tally.tokens for tally in tallies)
    long_rows = "Rows dropped" if inputs.job.data.drop_long_rows or inputs.loss.examples == "ranked" else "Rows cut"
    use = {"prompts": "before the answers are sampled", "ranked": "scored at each answer's end"}
    facts: Facts = [
        ("Packs", f"{counts}; those that train hold {len(train.rows):,} rows ({formats})")
        if isinstance(train, Packs)
        else ("Rows", f"{counts} ({formats})"),
        (long_rows, f"{sum(tally.cut for tally in tallies):,} at {inputs.job.data.seq_len:,} tokens"),
        (
            "Tokens",
            f"{train.tokens:,} an epoch, {use.get(inputs.loss.examples, f'{trained_share:.0%} of them trained')}",
        ),
        ("Lengths", f"median {median:,}, 95th percentile {long:,}, longest {train.longest:,}"),
    ]
    if inputs.template and train.has_conversations:
        facts.append(("Template", inputs.template.name))
    if isinstance(train, LabelledAnswers):
        good = len(train.good_ones())
        facts.append(("Answers", f"{good:,} good and {len(train) - good:,} bad"))
    elif split := sum(tally.split for tally in tallies if tally.formats != [PREPARED]):
        sequences = split + sum(tally.continuations for tally in tallies)
        facts.append(("Rows split", f"{split:,} into {sequences:,} examples, as the template rewrites earlier turns"))
    if switched := sum(tally.thinking_switched_on for tally in tallies):
        facts.append(("Thinking", f"switched on for the {switched:,} rows that have reasoning or ask for it"))
    return facts


def _window_facts(data: DataSection, train: Windows, counts: str) -> Facts:
    corpora = [stretch.corpus for stretch in train.stretches]
    documents = sum(file.documents for corpus in corpora for file in corpus.files)
    left_over = sum(map(train.cut.left_over, corpora))
    kind = "block" if train.cut.blocks else "window"
    attention = "across them" if data.attend_across_documents else "within them"
    attention = f"in spans of {data.attention_span:,} tokens" if data.attention_span else attention
    attention += {None: "", True: "; positions restart with each", False: "; positions run on"}[data.reset_positions]
    return [
        (f"{kind.title()}s", f"{counts}, of {train.longest:,} tokens"),
        ("Tokens", f"{train.tokens:,} an epoch; {left_over:,} are left over after the last {kind}"),
        *([("Documents", f"{documents:,}, with attention {attention}")] if documents else []),
    ]


def warn_of_lost_rows(sets: list[Examples], reporter: Reporter) -> None:
    files = files_read(sets)
    if plain := next((file for file in files if file.tally.as_answers), None):
        reporter.warn(
            f"{plain.path.name} is read as plain text, so no other column trains. If its rows are questions and "
            f"answers, add {columns_setting(plain.tally.as_answers)} to the command."
        )
    for file in files:
        for column, count in file.tally.unwanted.items():
            reporter.warn(
                f"{file.path.name}: {count:,} of {file.tally.rows_read:,} rows are left out, because {column!r} marks "
                "them as not to be learned. To train on them too, map `label` or `weight` to null in data.columns."
            )
        if (found := file.tally).skipped:
            listed = "".join(f"\n  {text.splitlines()[0]}" for text in found.first_skipped)
            rest = f"\n  {file.entry / SKIPPED_LIST} lists them all." * (found.skipped > len(found.first_skipped))
            share = f"{found.skipped:,} of {found.rows_read:,}"
            reporter.warn(f"{file.path.name}: {share} rows are bad and were skipped.{listed}{rest}")
        if isinstance(file, TokenFile):
            _warn_of_cut_rows(file, reporter)


def _warn_of_cut_rows(file: TokenFile, reporter: Reporter) -> None:
    tally, drops = file.tally, file.tally.drops_long_rows
    if tally.cut:
        fate = "are too long, and are left out" if drops else "were cut; what is left of their answers trains"
        reporter.warn(
            f"{file.path.name}: {tally.cut:,} of {tally.rows:,} rows {fate}. "
            f"data.seq_len={tally.longest_uncut} would keep all of them whole."
        )
    if tally.with_omissions:
        reporter.warn(
            f"{file.path.name}: the chat template leaves out part of {tally.with_omissions:,} rows, such as a system "
            "message, or earlier reasoning under data.train_on=all. A named data.template keeps all of it."
        )
    if tally.with_odd_labels:
        reporter.warn(
            f"{file.path.name}: as in Axolotl, {tally.with_odd_labels:,} rows train no end token, so the model may not "
            "learn to stop, or train the wrong tokens, since the template rewrites earlier answers. "
            "data.train_on=answers mends both."
        )
    if tally.with_special_tokens:
        reporter.warn(
            f"{file.path.name}: {tally.with_special_tokens:,} rows spell out a special token, such as "
            f"{tally.first_special_token}. It becomes that token, so an end token there ends the turn."
        )
    if tally.dropped > tally.cut * drops:
        lines = ", ".join(map(str, tally.dropped_lines)) + (", ..." if tally.dropped > len(tally.dropped_lines) else "")
        reporter.warn(
            f"{file.path.name}: {tally.dropped:,} rows have nothing to train and are left out (line {lines})."
        )


def _marked_text(dataset: Examples, index: int, tokenizer: Tokenizer) -> MarkedText:
    ids, trained = (array.tolist() for array in dataset[index])
    stretches, before, start = [], 0, 0
    for trains, run in itertools.groupby(trained):
        end = start + len(list(run))
        # With the stretch before, because a token's leading space depends on what precedes it.
        stretches.append((tokenizer.decode(ids[before:end])[len(tokenizer.decode(ids[before:start])) :], trains))
        before, start = start, end
    return stretches
