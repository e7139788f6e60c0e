"""What a user should know before step 1: the facts of the run, one example, and what looks wrong."""

import itertools

import numpy as np
import torch

from anygauge.data.dataset import Dataset
from anygauge.data.formats import Message
from anygauge.data.token_cache import TokenFile
from anygauge.data.tokenizer import Tokenizer
from anygauge.devices.device import Compute
from anygauge.kernels import dispatch
from anygauge.kernels.attention import has_flash
from anygauge.kernels.matmul import cpu_library
from anygauge.models.decoder import Decoder
from anygauge.models.layers import Projection
from anygauge.training.inputs import Inputs
from anygauge.training.memory import MicroBatching
from anygauge.training.reporter import Facts, MarkedText, Reporter
from anygauge.training.schedule import warmup_steps

# A token that pre-training never saw keeps a row near zero, or drifts with the other unseen ones until they are alike.
_BLANK_LENGTH, _BLANK_LIKENESS = 0.05, 0.999


def report_run(inputs: Inputs, compute: Compute, batching: MicroBatching, reporter: Reporter) -> None:
    job, model = inputs.job, inputs.model
    steps = f"{inputs.steps:,} of {min(job.train.batch_size, len(inputs.datasets.train)):,} examples"
    reporter.facts(
        [
            ("Model", inputs.blueprint.source.name + ("" if inputs.blueprint.pretrained else ", random weights")),
            ("Parameters", _parameters(inputs)),
            ("Device", _device(model, compute)),
            ("Precision", compute.precision + (", with loss scaling" if job.train.precision == "fp16" else "")),
            ("Steps", f"{steps} (epochs: {inputs.steps / inputs.order.steps_per_epoch:.3g})"),
            ("Micro-batch", f"up to {batching.tokens:,} tokens, recomputation: {batching.recompute}"),
        ]
    )
    report_data(inputs, 1, reporter)
    for note in compute.notes:
        reporter.note(note)
    if job.lora is not None and not model.shape.tied and inputs.blueprint.family.tie_word_embeddings:
        reporter.note("The embedding and the head, which this model ties, are now separate weights.")
    if (warmup := warmup_steps(job.schedule, inputs.steps)) >= inputs.steps:
        reporter.warn(f"The warm-up ({warmup:,} steps) lasts the whole run, so the rate never reaches optimizer.lr.")
    if blank := _blank_markers(inputs):
        reporter.warn(
            f"The base model never learned the template's {' and '.join(blank)}, and LoRA leaves such embeddings "
            "frozen, so the model may never stop. Set lora.extra_modules=embed_tokens,lm_head or data.template=alpaca."
        )


def report_data(inputs: Inputs, examples: int, reporter: Reporter) -> None:
    datasets, seq_len = inputs.datasets, inputs.job.data.seq_len
    train, tallies = datasets.train, [file.tally for file in datasets.files]
    formats = ", ".join(sorted({name for tally in tallies for name in tally.formats}))
    median, long = np.percentile(train.lengths, [50, 95], method="nearest")
    trained_share = sum(tally.trained_tokens for tally in tallies) / sum(tally.tokens for tally in tallies)
    facts: Facts = [
        ("Rows", f"{len(train):,} to train, {sum(map(len, datasets.held_out)):,} held out ({formats})"),
        ("Rows cut", f"{sum(tally.cut for tally in tallies):,} at {seq_len:,} tokens"),
        ("Tokens", f"{train.lengths.sum():,} an epoch, {trained_share:.0%} of them trained"),
        ("Lengths", f"median {median:,}, 95th percentile {long:,}, longest {train.lengths.max():,}"),
    ]
    if train.has_conversations:
        facts.append(("Template", inputs.template.name))
    if unused := sorted({name for tally in tallies for name in tally.unused_columns}):
        facts.append(("Not used", "the columns " + ", ".join(unused)))
    reporter.facts(facts)
    for index in range(min(examples, len(train))):
        reporter.example(_marked_text(train, index, inputs.template.tokenizer))
    for file in datasets.files:
        warn_of_cut_rows(file, reporter)
    if train.lengths.max() > (limit := inputs.model.shape.max_positions):
        reporter.warn(f"Some examples are longer than the {limit:,} positions that the model was built for.")


def warn_of_cut_rows(file: TokenFile, reporter: Reporter) -> None:
    tally = file.tally
    if tally.cut:
        reporter.warn(
            f"{file.path.name}: {tally.cut:,} of {tally.rows:,} rows were cut; what is left of their answers trains. "
            f"data.seq_len={tally.longest_uncut} would keep all of them whole."
        )
    if tally.dropped:
        lines = ", ".join(map(str, tally.dropped_lines)) + (", ..." if tally.dropped > len(tally.dropped_lines) else "")
        reporter.warn(
            f"{file.path.name}: {tally.dropped:,} rows have nothing to train and are left out (line {lines})."
        )


def _parameters(inputs: Inputs) -> str:
    model, lora = inputs.model, inputs.job.lora
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    if lora is None:
        return f"{trained:,}, all trained"
    adapted = [each for each in model.modules() if isinstance(each, Projection) and each.lora]
    base = sum(each.numel() for each in model.parameters()) - sum(p.lora_a.numel() + p.lora_b.numel() for p in adapted)
    return f"{base:,}; {trained:,} trained ({trained / base:.1%}), LoRA rank {lora.rank}"


def _device(model: Decoder, compute: Compute) -> str:
    if compute.device.type == "cpu":
        library = cpu_library() if compute.precision == "fp32" else "oneDNN"
        return f"cpu: {compute.hardware}, {torch.get_num_threads()} threads, {library}"
    kernels = "Triton kernels" if dispatch.use_triton(compute.device) else "slow kernels (no Triton or C compiler)"
    flash = has_flash(compute.device, compute.dtype, model.shape.head_size)
    return f"{compute.device}: {compute.hardware}, {kernels}, {'flash attention' if flash else 'attention per example'}"


def _marked_text(dataset: Dataset, index: int, tokenizer: Tokenizer) -> MarkedText:
    ids, trained = (array.tolist() for array in dataset[index])
    stretches, end, shown = [], 0, 0
    for trains, run in itertools.groupby(trained):
        end += len(list(run))
        text = tokenizer.decode(ids[:end])  # from the start, because a token's leading space depends on what precedes
        stretches.append((text[shown:], trains))
        shown = len(text)
    return stretches


@torch.no_grad()
def _blank_markers(inputs: Inputs) -> list[str]:
    model, template = inputs.model, inputs.template
    if not (inputs.blueprint.pretrained and inputs.datasets.train.has_conversations):
        return []
    used = {*template.prompt([Message("user", "?")]), template.tokenizer.markers[template.end_token]}
    markers = {text: index for text, index in template.tokenizer.markers.items() if index in used}
    blank = set()
    for table in {model.embedding.weight, model.head_weight}:
        if not table.requires_grad:
            rows = table[list(markers.values())].float()
            lengths = torch.cat([chunk.float().norm(dim=1) for chunk in table.split(4096)])
            products = torch.cat([rows @ chunk.float().T for chunk in table.split(4096)], dim=1)
            twins = (products > _BLANK_LIKENESS * rows.norm(dim=1)[:, None] * lengths).sum(1) > 1
            faint = rows.norm(dim=1) <= _BLANK_LENGTH * lengths.median()
            blank |= set(itertools.compress(markers, (twins | faint).tolist()))
    return [text for text in markers if text in blank]
