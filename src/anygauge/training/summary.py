"""What a user should know before step 1: the facts of the run, one example, and what looks wrong."""

import itertools

import numpy as np
import torch

from anygauge.data.examples import Examples
from anygauge.data.order import StreamOrder
from anygauge.data.rows import Rows
from anygauge.data.sources import as_list
from anygauge.data.token_cache import TokenFile
from anygauge.data.tokenizer import Tokenizer
from anygauge.data.windows import Windows
from anygauge.devices.device import Compute
from anygauge.job.schema import DataSection
from anygauge.kernels import dispatch
from anygauge.kernels.attention import has_flash
from anygauge.kernels.matmul import cpu_library
from anygauge.models.decoder import Decoder
from anygauge.models.layers import projections_of
from anygauge.parallel.layout import Layout
from anygauge.training.inputs import Inputs
from anygauge.training.markers import blank_markers
from anygauge.training.memory import MicroBatching
from anygauge.training.preflight import Checked
from anygauge.training.reporter import Facts, MarkedText, Reporter
from anygauge.training.schedule import warmup_steps


def report_run(checked: Checked, compute: Compute, batching: MicroBatching, reporter: Reporter) -> None:
    inputs, layout = checked.inputs, checked.layout
    job, model = inputs.job, inputs.model
    batch = job.train.batch_size if isinstance(inputs.order, StreamOrder) else len(inputs.order.at(1))
    ramp = f", rising from {job.train.ramp_start:,}" if job.train.ramp_start else ""
    epochs = float(inputs.order.epochs_after(inputs.steps))
    facts = [
        ("Model", inputs.blueprint.source.name + ("" if inputs.blueprint.pretrained else ", random weights")),
        ("Parameters", _parameters(inputs)),
        ("Device", _device(model, compute)),
        ("Precision", compute.precision + (", with loss scaling" if compute.scales_loss else "")),
        (
            "Steps",
            f"{inputs.steps:,} of {batch:,} examples{ramp} (epochs: {epochs:.3g})",
        ),
        ("Micro-batch", f"up to {batching.tokens:,} tokens, recomputation: {batching.recompute}"),
    ]
    if layout.ranks > 1:
        facts.insert(3, ("Ranks", _ranks(layout, batching)))
    reporter.facts(facts)
    report_data(inputs, 1, reporter)
    for note in compute.notes:
        reporter.note(note)
    if job.lora is not None and not model.shape.tied and inputs.blueprint.family.tie_word_embeddings:
        reporter.note("The embedding and the head, which this model ties, are now separate weights.")
    if layout.ring > 1 and any(window and window < inputs.datasets.train.longest for window in model.shape.windows):
        reporter.note("A ring computes sliding-window layers without a fast kernel. parallel.ulysses has one.")
    if batch < layout.data_ranks:
        reporter.warn(f"A step has {batch} examples for {layout.data_ranks} data-parallel ranks, so some stay idle.")
    if (warmup := warmup_steps(job.schedule, inputs.steps)) >= inputs.steps:
        reporter.warn(f"The warm-up ({warmup:,} steps) lasts the whole run, so the rate never reaches optimizer.lr.")
    if checked.weights.adapter_had_another_base():
        reporter.warn("The adapter was trained over other weights than those of model.source.")
    if blank := blank_markers(inputs, checked.weights):
        reporter.warn(
            f"The base model never learned the template's {' and '.join(blank)}, and LoRA leaves such embeddings "
            "frozen, so the model may never stop. Set lora.extra_modules=embed_tokens,lm_head or data.template=alpaca."
        )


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
    if weights := inputs.job.data.weights:
        shares = zip(as_list(inputs.job.data.train), weights, train.sizes, strict=True)
        reporter.facts([("Mixture", f"{w / sum(weights):.1%} from {name} ({n:,} examples)") for name, w, n in shares])
    if template is not None and datasets.train_files:
        for index in range(min(examples, len(train))):
            reporter.example(_marked_text(train, index, template.tokenizer))
    for file in datasets.token_files:
        warn_of_cut_rows(file, reporter)
    if unread := datasets.passed_over:
        names = ", ".join(path.name for path in unread[:5]) + (", ..." if len(unread) > 5 else "")
        reporter.warn(f"Not read, as subfolders or as other kinds of file: {names}. A glob with ** reaches subfolders.")
    for path in sorted(set(datasets.train_files) & set(datasets.evaluation_files)):
        reporter.warn(f"{path.name} is both trained and evaluated on, so its loss says nothing of new data.")
    if train.longest > (limit := inputs.model.shape.max_positions):
        reporter.warn(f"Some examples are longer than the {limit:,} positions that the model was built for.")


def _row_facts(inputs: Inputs, train: Rows, counts: str) -> Facts:
    tallies = [file.tally for file in inputs.datasets.token_files]
    formats = ", ".join(sorted({name for tally in tallies for name in tally.formats}))
    median, long = np.percentile(train.all_lengths, [50, 95], method="nearest")
    trained_share = sum(tally.trained_tokens for tally in tallies) / sum(tally.tokens for tally in tallies)
    facts: Facts = [
        ("Rows", f"{counts} ({formats})"),
        ("Rows cut", f"{sum(tally.cut for tally in tallies):,} at {inputs.job.data.seq_len:,} tokens"),
        ("Tokens", f"{train.tokens:,} an epoch, {trained_share:.0%} of them trained"),
        ("Lengths", f"median {median:,}, 95th percentile {long:,}, longest {train.longest:,}"),
    ]
    if inputs.template and train.has_conversations:
        facts.append(("Template", inputs.template.name))
    if unused := sorted({name for tally in tallies for name in tally.unused_columns}):
        facts.append(("Not used", "the columns " + ", ".join(unused)))
    return facts


def _window_facts(data: DataSection, train: Windows, counts: str) -> Facts:
    corpora = [stretch.corpus for stretch in train.stretches]
    documents = sum(file.documents for corpus in corpora for file in corpus.files)
    left_over = sum((corpus.tokens - 1) % data.seq_len for corpus in corpora if corpus.tokens > data.seq_len)
    attention = "across" if data.attend_across_documents else "within"
    return [
        ("Windows", f"{counts}, of {train.longest:,} tokens"),
        ("Tokens", f"{train.tokens:,} an epoch; {left_over:,} are left over after the last window"),
        *([("Documents", f"{documents:,}, with attention {attention} them")] if documents else []),
    ]


def _ranks(layout: Layout, batching: MicroBatching) -> str:
    text = f"{layout.ranks}: {layout}"
    if layout.weight_shards > 1:
        text += f"; sharding: {'full' if batching.full_sharding else 'optimizer'}"
    if layout.pipeline > 1:
        text += f"; {layout.schedule} over stages of {', '.join(map(str, layout.stage_layers))} layers"
    return text


def warn_of_cut_rows(file: TokenFile, reporter: Reporter) -> None:
    tally = file.tally
    if tally.cut:
        reporter.warn(
            f"{file.path.name}: {tally.cut:,} of {tally.rows:,} rows were cut; what is left of their answers trains. "
            f"data.seq_len={tally.longest_uncut} would keep all of them whole."
        )
    if tally.with_omissions:
        reporter.warn(
            f"{file.path.name}: the chat template leaves out part of {tally.with_omissions:,} rows, such as a system "
            "message or the reasoning of earlier answers. A named data.template keeps all of it."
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
    adapted = [each for each in projections_of(model) if each.lora]
    base = sum(each.numel() for each in model.parameters()) - sum(p.lora_a.numel() + p.lora_b.numel() for p in adapted)
    return f"{base:,}; {trained:,} trained ({trained / base:.1%}), LoRA rank {lora.rank}"


def _device(model: Decoder, compute: Compute) -> str:
    if compute.device.type == "cpu":
        library = cpu_library() if compute.precision == "fp32" else "oneDNN"
        return f"cpu: {compute.hardware}, threads: {torch.get_num_threads()}, {library}"
    kernels = "Triton kernels" if dispatch.use_triton(compute.device) else "slow kernels (no Triton or C compiler)"
    flash = has_flash(compute.device, compute.dtype, model.shape.head_size)
    return f"{compute.device}: {compute.hardware}, {kernels}, {'flash attention' if flash else 'attention per example'}"


def _marked_text(dataset: Examples, index: int, tokenizer: Tokenizer) -> MarkedText:
    ids, trained = (array.tolist() for array in dataset[index])
    stretches, end, shown = [], 0, 0
    for trains, run in itertools.groupby(trained):
        end += len(list(run))
        text = tokenizer.decode(ids[:end])  # from the start, because a token's leading space depends on what precedes
        stretches.append((text[shown:], trains))
        shown = len(text)
    return stretches
