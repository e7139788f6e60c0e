"""`--module` and `--config`: the config that a Python function returns, as dotted keys."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anygauge.dialects.reading import find_rule, is_there
from anygauge.dialects.rules import Renamed
from anygauge.dialects.torchtitan.keys import KEYS
from anygauge.dialects.torchtitan.lora import CONVERTER
from anygauge.dialects.torchtitan.named_configs import NAMED, adamw, named_config
from anygauge.dialects.torchtitan.python_file import Function, Imported, Interpreter, Unknown, module_file
from anygauge.job.errors import InputError, did_you_mean, first_line
from anygauge.job.places import user_path

_Keys = Iterator[tuple[str, Any]]
_SHIPPED = re.compile(r"(?:torchtitan\.(?:models|experiments)\.)?(?:graph_trainer\.)?(\w+)(?:\.config_registry)?")
_MODEL = re.compile(r"torchtitan\.(?:models|experiments\.(?:graph_trainer|torchft|ft))\.(\w+)\.model_registry")
_BACKEND = re.compile(r"torchtitan\.experiments\.(transformers_modeling_backend)\.model_registry")
_RECOMPUTATION = re.compile(r"activation[-_]checkpoint:[\w-]+")  # tyro's subcommand, which has no dashes before it
_NPU_MODEL = re.compile(r"torchtitan_npu\.models\.(\w+)\.model_registry")
_NPU_CLASSES = ("torchtitan_npu.config.configs.", "torchtitan_npu.patches.optimizer.swap_optimizer.")
_TRAINERS = (
    "Trainer",
    "FaultTolerantTrainer",
    "GraphTrainer",
    "TransformersBackendConfig",
    f"{_NPU_CLASSES[0]}TrainerConfig",
)
_CLASSES = {"loss", "tokenizer"}  # sections whose class is a key too
_HUB_KEYS = {"path": "source", "name": "config", "split": "split", "revision": "revision"}
_TOKENS = "training.num_tokens_per_microbatch_per_dp_rank"


def with_named_config(flags: dict[str, Any]) -> dict[str, Any]:
    """The config's keys, and over them the other flags."""
    if not {"module", "config"} & flags.keys():
        return flags
    flags = {key: _without_subcommand(value) for key, value in flags.items()}
    module, name = flags.pop("module", None), flags.pop("config", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        raise InputError("--module and --config go together, such as --module llama3 --config llama3_debugmodel.")
    reader = Interpreter(_built_in)
    try:
        keys = dict(_Flattening(reader).job(_config(reader, module, name)))
    except (ArithmeticError, LookupError, TypeError, ValueError, AttributeError, RecursionError, OSError) as error:
        raise InputError(f"Can't work out {name} in {module} without running it: {first_line(error)}.") from None
    if {"training.seq_len", "training.local_batch_size"} & flags.keys() and _TOKENS in keys:
        # These are of the versions that counted a rank's rows, where a longer row made a larger step.
        tokens, length = keys.pop(_TOKENS), keys.get("training.max_context_length", 2048)
        keys["training.local_batch_size"] = tokens // length if type(tokens) is type(length) is int and length else None
    replaced = {_meaning(key) for key in flags}
    keys = {key: value for key, value in keys.items() if _meaning(key) not in replaced}
    for key, value in keys.items():
        rule = find_rule(KEYS, _meaning(key))
        if isinstance(value, Unknown) and rule and getattr(rule, "kind", "") != "no effect":
            raise InputError(
                f"{value.where}: a config is read and never run, so {key} is not known. Give it as --{key}."
            )
    return {key: "..." if isinstance(value, Unknown) else value for key, value in keys.items()} | flags


def _without_subcommand(value: Any) -> Any:
    words = [
        each for each in (value if isinstance(value, list) else [value]) if not _RECOMPUTATION.fullmatch(str(each))
    ]
    return words if len(words) > 1 else words[0] if words else True


def _meaning(key: str) -> str:
    key = key if key in KEYS else key.replace(".no_", ".")
    return rule.key if isinstance(rule := KEYS.get(key), Renamed) else key


def _config(reader: Interpreter, module: str, name: str) -> Any:
    """A file wins over the config that torchtitan ships under that name, since people edit their checkouts."""
    places = [f"torchtitan.{part}.{module}" for part in ("models", "experiments")] + [module]
    file: Path | None = user_path(module) if module.lower().endswith(".py") and is_there(module) else None
    if re.fullmatch(r"\w+(\.\w+)*", module) and not file:
        file = next(filter(None, map(module_file, [*(f"{each}.config_registry" for each in places), module])), None)
    if file:
        names = reader.module(file)
        known = [
            key
            for key, each in names.items()
            if isinstance(each, Function) and key[0] != "_" and not each.needs_arguments
        ]
        if name in known:
            return reader.call(names[name], {})
    elif (shipped := _SHIPPED.fullmatch(module)) and shipped[1] in NAMED:
        known = list(NAMED[shipped[1]])
        if (own := name.removeprefix("graph_trainer_")) in known:
            return named_config(shipped[1], own)
    else:
        raise InputError(
            f"--module {module} is no file of configs here, and none of torchtitan's that is supported: "
            f"{', '.join(NAMED)}. For your own, give its path."
        )
    raise InputError(
        f"{file or module} has no supported config {name}.{did_you_mean(name, known)} It has {', '.join(known)}."
    )


def _built_in(name: str, given: dict[Any, Any]) -> Any:
    """torchtitan's own helpers."""
    module, _, function = name.rpartition(".")
    if name == "torchtitan_npu.converters.get_model_converter_config":
        return Imported(str(given.get(0, given.get("name"))))
    if not (module.startswith("torchtitan.") or _NPU_MODEL.fullmatch(name)):
        return None
    if function == "default_adamw":
        return adamw(**{"lr" if key == 0 else key: value for key, value in given.items()})
    if function == "to_graph_trainer_config":  # it changes only how the model is compiled
        return given[0]
    if function == "model_registry":
        return Imported(name, {"flavor" if key == 0 else key: value for key, value in given.items()})
    if (shipped := _SHIPPED.fullmatch(module)) and function in NAMED.get(shipped[1], ()):
        return named_config(shipped[1], function)
    if function.islower() and module.endswith("config_registry"):
        raise InputError(f"This config starts from {name}, which is not supported.")
    return None


def _kind(value: Any) -> str:
    """The name of one of torchtitan's classes, or the whole name of anything else."""
    if not isinstance(value, Imported):
        return "code of your own"
    name = value.name.removesuffix(".Config")
    return name.rpartition(".")[2] if name.startswith("torchtitan.") else name


class _Flattening:
    def __init__(self, reader: Interpreter) -> None:
        self._reader = reader

    def job(self, config: Any) -> _Keys:
        if _kind(config) not in _TRAINERS:
            raise InputError(f"This config is for {_kind(config)}. Only those of torchtitan's Trainer are supported.")
        sections = dict(config.fields)
        loader, optimizer = sections.pop("dataloader", None), sections.pop("optimizer", None)
        has_groups = isinstance(optimizer, Imported) and "param_groups" in optimizer.fields
        version = "2026-08" if _kind(loader) == "GrainDataLoader" else "2026-06" if has_groups else "2026-02"
        yield "version", "npu" if _NPU_MODEL.fullmatch(_kind(sections.get("model_spec"))) else version
        yield from self._model(sections.pop("model_spec", None))
        yield from self._loader("dataloader", loader) if loader else ()
        yield from self._optimizer(optimizer) if has_groups else self._section("optimizer", optimizer)
        if isinstance(validator := sections.get("validator"), Imported) and "dataloader" in validator.fields:
            yield from self._loader("validator.dataloader", validator.fields.pop("dataloader"))
        if isinstance(converters := sections.pop("model_converters", None), Imported):
            yield "model_spec.converters", [_kind(each) for each in converters.fields.get("converters", ())]
        if _kind(sections.get("loss")).startswith("Chunked"):
            sections["loss"] = sections["loss"].fields.get("loss_fn")
        sections.pop("activation_checkpoint", None)
        for name, value in sections.items():
            if name in _CLASSES and value is not None:
                yield name, _kind(value)
            yield from self._section(name, value)

    def _section(self, name: str, value: Any) -> _Keys:
        if (
            isinstance(value, Imported)
            and value.name.startswith(("torchtitan.", *_NPU_CLASSES))
            and (name in _CLASSES or name not in KEYS)
        ):
            own = {key: each for key, each in value.fields.items() if not _is_only_read(each, value, key)}
            yield from ((f"{name}.{key}", self._plain(each)) for key, each in own.items())
        elif value is not None and name not in _CLASSES:
            yield name, self._plain(value)

    def _plain(self, value: Any) -> Any:
        self._reader.spend()
        if isinstance(value, list | dict):
            items = [self._plain(each) for each in (value.values() if isinstance(value, dict) else value)]
            whole = dict(zip(value, items, strict=True)) if isinstance(value, dict) else items
            return next((each for each in items if isinstance(each, Unknown)), whole)
        return Unknown(_kind(value)) if isinstance(value, Imported | Function) else value

    def _model(self, spec: Any) -> _Keys:
        name = spec.name if isinstance(spec, Imported) else _kind(spec)
        if not (found := _MODEL.fullmatch(name) or _NPU_MODEL.fullmatch(name) or _BACKEND.fullmatch(name)):
            raise InputError(f"This config's model_spec comes from {name}. Only torchtitan's own models are supported.")
        yield "model_spec.name", found[1]
        for key, value in spec.fields.items():
            if key == "converters":
                yield "model_spec.converters", [_kind(each) for each in value or ()]
                for each in (each for each in value or () if _kind(each) == CONVERTER):
                    yield from self._section("model_spec.lora", each)
            elif not _is_only_read(value, spec, key):
                yield f"model_spec.{key}", self._plain(value)

    def _optimizer(self, optimizer: Imported) -> _Keys:
        *special, usual = groups = [self._group(each.fields) for each in optimizer.fields.pop("param_groups")]
        if special or usual["pattern"] != ".*":
            yield "optimizer.param_groups", self._plain(groups)
        yield from ((f"optimizer.{key}", value) for key, value in usual.items() if key != "pattern")
        yield from self._section("optimizer", optimizer)

    def _group(self, fields: dict[str, Any]) -> dict[str, Any]:
        name = fields["optimizer_name"]
        usual = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.01 * (name == "AdamW")}  # torch's
        settings = usual | fields.get("optimizer_kwargs", {}) | {"name": name, "pattern": fields["pattern"]}
        settings["beta1"], settings["beta2"] = settings.pop("betas")
        return {key: self._plain(value) for key, value in settings.items()}

    def _loader(self, name: str, loader: Any) -> _Keys:
        if _kind(loader) not in ("GrainDataLoader", "HuggingFaceTextDataLoader"):
            raise InputError(f"This config reads its data with {_kind(loader)}, which is not supported.")
        fields = dict(loader.fields)
        if _kind(loader) == "GrainDataLoader":
            packing = fields.pop("dataset")
            yield f"{name}.packing", _kind(packing)
            if "PackingConfig" not in _kind(packing):
                return
            yield from self._data_set(name, packing.fields["dataset"])
        yield from self._section(name, Imported(loader.name, fields))

    def _data_set(self, name: str, data: Any) -> _Keys:
        if _kind(data) == "DATASETS":
            yield f"{name}.dataset", data.fields["[]"]
            return
        if _kind(data) != "SingleDatasetConfig" or data.fields.get("pre_filters"):
            raise InputError("This config mixes or filters its data, which is not read. Name one source.")
        source, processor = data.fields["source"].fields, data.fields.get("processor")
        files = source.get("patterns") or source.get("load_dataset_kwargs", {}).get("data_files")
        hub = {ours: source.get(theirs) for theirs, ours in _HUB_KEYS.items() if source.get(theirs)}
        yield f"{name}.source", self._plain(files or hub)
        yield f"{name}.columns", self._columns(processor)

    def _columns(self, processor: Any) -> Any:
        """Where its function only picks fields of a row. Else the name of what can't be read."""
        function = getattr(processor, "fields", {}).get(
            "text_fn" if _kind(processor) == "TextProcessor" else "messages_fn"
        )
        if (_kind(processor), function) == ("TextProcessor", None):
            return {"text": "text"}
        try:
            result = self._reader.call(function, {0: Imported("row")}) if isinstance(function, Function) else None
        except InputError:
            result = None
        match result:
            case Imported("row", {"[]": text}):
                return {"text": text}
            case [
                {"role": "user", "content": Imported("row", {"[]": question}), **asked},
                {"role": "assistant", "content": Imported("row", {"[]": answer}), **answered},
            ] if not (asked or answered):
                return {"instruction": question, "output": answer}
        return "a Python function"


def _is_only_read(value: Any, owner: Imported, key: Any) -> bool:
    """Naming an attribute makes a record of it, which stays empty of values unless something is assigned within."""
    return (
        isinstance(value, Imported)
        and value.name == f"{owner.name}.{key}"
        and all(_is_only_read(each, value, inner) for inner, each in value.fields.items())
    )
