"""Writes a saved model as one GGUF file and a Modelfile. All that can be refused is, before a weight is read."""

import os
from pathlib import Path

import gguf

from anygauge.job.errors import InputError
from anygauge.job.places import new_files, removing_if_left_empty
from anygauge.models.families.multimodal import Multimodal
from anygauge.serving.export import Export, checked_dtype, checked_template, drafted_folder, exported_jinja
from anygauge.serving.gguf.architectures import find_architecture
from anygauge.serving.gguf.modelfile import MODELFILE, is_quotable, modelfile
from anygauge.serving.gguf.prompts import ServedPrompts
from anygauge.serving.gguf.quantizer import QUANTIZED_TYPES, Quantizer, refuse_importance
from anygauge.serving.gguf.tensors import FILE_TYPES, GgufTensors
from anygauge.serving.gguf.vocabulary import read_vocabulary
from anygauge.serving.merge import Merge
from anygauge.serving.saved_model import SavedModel
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.model_folder import stop_ids

_UNQUANTIZED = "unquantized.fp16"  # in the draft. The result's name ends in .gguf, so the two can't clash


def export(name: str, out: Path, dtype_name: str, reporter: Reporter, base: str | None, template_name: str) -> Export:
    refuse_importance(dtype_name)
    dtype_name = checked_dtype(dtype_name, (*FILE_TYPES, *QUANTIZED_TYPES))
    template_name = checked_template(name, template_name)
    quantizer = Quantizer(dtype_name) if dtype_name in QUANTIZED_TYPES else None
    file = out if out.suffix.lower() == ".gguf" else out / "model.gguf"
    if file == out:
        _check_names(file)
    new_folder = new_files(file.parent) if file == out else drafted_folder(out)
    saved = SavedModel.find(name, base)
    saved.check_writes_text()
    architecture = find_architecture(saved)
    if quantizer:
        quantizer.check(architecture.config)
    writer = gguf.GGUFWriter(None, architecture.name)
    architecture.describe(writer)
    for warning in architecture.warnings():
        reporter.warn(warning)
    for_ollama = _describe_prompts(writer, saved, template_name, file.name, reporter)

    merge = Merge(saved, dtype_name)
    tensors = GgufTensors(architecture, merge.shapes)
    with removing_if_left_empty(file.parent), new_folder as draft:
        (draft / MODELFILE).write_bytes(for_ollama.encode())
        if quantizer is None:
            tensors.write(writer, draft / file.name, merge, dtype_name)
        else:
            tensors.write(writer, draft / _UNQUANTIZED, Merge(saved, dtype_name), "fp16")
            reporter.note(f"Quantizing to {dtype_name} with llama-quantize.")
            quantizer.quantize(draft / _UNQUANTIZED, draft / file.name, tensors.unfit_for_blocks)
            (draft / _UNQUANTIZED).unlink()
            tensors.count_rounding(draft / file.name, merge)
    reporter.note(f"Exported to {file} in {dtype_name}, with a {MODELFILE} for Ollama beside it.")
    if isinstance(saved.spec.family, Multimodal):
        reporter.note("The file has only the text model, and no vision or audio tower. The format hf keeps those.")
    merge.tell_rounding(reporter, "A wider type has less, and fp32 none.")
    return Export(file.parent, merge.rounding_error, file)


def _describe_prompts(
    writer: gguf.GGUFWriter, saved: SavedModel, template_name: str, file_name: str, reporter: Reporter
) -> str:
    """The tokenizer, the template and the stop tokens. Returns the Modelfile, which has the last two as well."""
    template = saved.template(template_name)
    vocabulary = read_vocabulary(template.tokenizer, saved.model.config.vocabulary, reporter)
    prompts = ServedPrompts(template, exported_jinja(template, template_name), vocabulary, reporter)
    prompts.describe(writer, stop_ids(saved.spec, template))
    stops = [template.tokenizer.decode([each]) for each in stop_ids(saved.spec, template)]
    return modelfile(file_name, stops, prompts.for_ollama if prompts.jinja else None, reporter)


def _check_names(file: Path) -> None:
    if not is_quotable(file.name):
        raise InputError(f"A {MODELFILE} can't name {file.name!r}. Leave out quotes and unprintable characters.")
    for path in (file, file.with_name(MODELFILE)):
        if os.path.lexists(path):
            raise InputError(f"{path} already exists. Remove it or choose another folder.")
