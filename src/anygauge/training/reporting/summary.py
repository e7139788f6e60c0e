"""What a user should know before step 1: the facts of the run, and what looks wrong."""

import json
import shlex

import torch

from anygauge.data.order import EpochOrder
from anygauge.devices.device import Compute
from anygauge.job.schema import LoraSection
from anygauge.memory.inventory import Parameters
from anygauge.memory.micro_batching import ignored_settings
from anygauge.memory.workload import MicroBatching
from anygauge.models.low_precision import describe_base, fp8_products, matrices_of
from anygauge.models.objective import Objective
from anygauge.models.spec import ModelSpec
from anygauge.optim.schedule import warmup_fills_run
from anygauge.parallel.layout import Layout
from anygauge.training.reporting.data_summary import report_data
from anygauge.training.reporting.health import too_short
from anygauge.training.reporting.markers import blank_markers
from anygauge.training.reporting.reporter import Facts, Reporter
from anygauge.training.run.preflight import Checked

_TOKENS_LISTED = 4


def report_run(checked: Checked, compute: Compute, batching: MicroBatching, paths: str, reporter: Reporter) -> None:
    inputs, layout = checked.inputs, checked.layout
    job, model = inputs.job, inputs.model
    batch = len(inputs.order.at(1)) if isinstance(inputs.order, EpochOrder) else job.train.batch_size
    ramp = f", rising from {job.train.ramp_start:,}" if job.train.ramp_start else ""
    epochs = float(inputs.order.epochs_after(inputs.steps))
    lanes = f", {batching.lanes} at once" if batching.lanes > 1 else ""
    facts = [
        ("Model", inputs.spec.source.name + ("" if inputs.spec.pretrained else ", random weights")),
        ("Parameters", describe_parameters(Parameters.of(model), job.lora)),
        ("Device", _device(compute)),
        ("Precision", _precision(checked, compute)),
        ("Fast paths", paths),
        (
            "Steps",
            f"{inputs.steps:,} of {batch:,} examples{ramp} (epochs: {epochs:.3g})",
        ),
        ("Micro-batch", f"up to {batching.tokens:,} tokens{lanes}, recomputation: {batching.recompute}"),
    ]
    if layout.ranks > 1:
        facts.insert(3, ("Ranks", describe_ranks(layout, batching)))
    if parent := checked.record.parent:
        facts.insert(1, ("Branch of", f"{parent['run']}, after step {parent['step']:,}"))
    if job.train.skip_steps:
        facts.append(("Skips", "the steps " + ", ".join(map(str, job.train.skip_steps))))
    facts += _added_tokens(inputs.spec)
    reporter.facts(facts + _objective(model.objective, model.config.experts) + inputs.loss.summary())
    report_data(inputs, 1, reporter)
    for note in (*compute.notes, *inputs.spec.notes, *model.notes, *describe_base(model, inputs.spec.quantised)):
        reporter.note(note)
    if job.lora is not None and not model.config.tied and inputs.spec.family.tie_word_embeddings:
        reporter.note("The embedding and the head, which this model ties, are now separate weights.")
    for warning in (*ignored_settings(job.parallel, model.supports), *too_short(job, inputs.steps)):
        reporter.warn(warning)
    if published := checked.weights.published:
        new = [name for name in checked.weights.published_tensors() if published.is_new(name)]
        if new:
            reporter.note(f"{len(new):,} tensors that the weights lack start from random values, such as {new[0]}.")
    windows = [x.window for x in model.config.sublayer_configs if x.window]
    if layout.ring > 1 and any(window < inputs.datasets.train.longest for window in windows):
        reporter.note("A ring computes sliding-window layers without a fast kernel. parallel.ulysses has one.")
    if batch < layout.data_ranks:
        reporter.warn(f"A step has {batch} examples for {layout.data_ranks} data-parallel ranks, so some stay idle.")
    if warmup_fills_run(job.schedule, inputs.steps, inputs.order.examples_after):
        reporter.warn("The warm-up lasts the whole run, so the rate never reaches optimizer.lr.")
    if checked.weights.adapter_had_another_base():
        reporter.warn("The adapter was trained over other weights than those of model.source.")
    if compute.fp8 and not fp8_products(model):
        reporter.warn("No projection of this model has a size that FP8 takes, so train.precision=fp8 changes nothing.")
    if compute.dtype == torch.float16 and inputs.spec.family.overflows_fp16 and inputs.spec.pretrained:
        reporter.warn(
            "This model's activations can outgrow fp16. If the loss is not finite, use a device with bf16, "
            "or set train.precision=fp32, which takes more memory."
        )
    record = inputs.spec.adapter.base_record if inputs.spec.adapter else {}
    if record and (before := record.get("quantization")) != job.model.quantization:
        reporter.warn(f"The adapter was trained with model.quantization={before or 'null'}, unlike this run.")
    if blank := blank_markers(inputs, checked.weights):
        setting = f"model.added_tokens={json.dumps([*job.model.added_tokens, *blank], ensure_ascii=False)}"
        reporter.warn(
            f"The base model never learned the template's {' and '.join(blank)}, and LoRA leaves such embeddings "
            f"frozen, so the model may never stop. To train them, add {shlex.quote(setting)}."
        )


def describe_ranks(layout: Layout, batching: MicroBatching) -> str:
    text = f"{layout.ranks}: {layout}"
    if layout.weight_shards > 1:
        text += f"; sharding: {'full' if batching.full_sharding else 'optimizer'}"
    if layout.pipeline > 1:
        text += f"; {layout.schedule} over stages of {', '.join(map(str, layout.stage_layers))} layers"
    return text


def _precision(checked: Checked, compute: Compute) -> str:
    text = compute.precision + (", with loss scaling" if compute.scales_loss else "")
    if compute.fp8:
        model = checked.inputs.model
        return f"fp8 in {len(fp8_products(model))} of {len(matrices_of(model))} projections, all else in {text}"
    quantization = checked.inputs.job.model.quantization
    return text + (f", frozen projections in {quantization.upper()}" if quantization else "")


def _added_tokens(spec: ModelSpec) -> Facts:
    if not (texts := spec.added_tokens.texts):
        return []
    listed = ", ".join(map(repr, texts[:_TOKENS_LISTED])) + (", ..." if len(texts) > _TOKENS_LISTED else "")
    before, after = spec.stored_sizes.get("vocab_size", spec.family.vocab_size), spec.family.vocab_size
    tables = f"the tables grow from {before:,} to {after:,} rows" if after > before else "the tables keep their size"
    return [("Added tokens", f"{len(texts):,} ({listed}); {tables}")]


def _objective(objective: Objective, experts: int) -> Facts:
    facts = []
    if experts:
        ways = [f"bias updates of {objective.bias_rate:g}"] * bool(objective.bias_rate)
        ways += [f"a loss of weight {objective.balance_weight:g}"] * bool(objective.balance_weight)
        facts.append(
            ("Experts", f"{experts:,} a layer, " + (f"balanced by {' and '.join(ways)}" if ways else "not balanced"))
        )
    if objective.indexer != "frozen":
        alone = objective.indexer == "warmup"
        facts.append(("Indexer", "learns alone, under dense attention" if alone else "learns beside the model"))
    if objective.mtp_weight:
        facts.append(("Predictors", f"multi-token prediction, with weight {objective.mtp_weight:g}"))
    return facts


def describe_parameters(parameters: Parameters, lora: LoraSection | None) -> str:
    base, active, trained = parameters
    size = f"{base:,}" + (f" ({active:,} active)" if active < base else "")
    if trained == base and lora is None:
        return f"{size}, all trained"
    return f"{size}; {trained:,} trained ({trained / base:.1%})" + (f", LoRA rank {lora.rank}" if lora else "")


def _device(compute: Compute) -> str:
    threads = f", threads: {torch.get_num_threads()}" if compute.device.type == "cpu" else ""
    return f"{compute.device}: {compute.hardware}{threads}"
