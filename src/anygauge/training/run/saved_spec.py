"""A model folder, or an adapter's together with its base, as a model to use."""

from typing import Any

from anygauge.job.documents import read_json_object
from anygauge.job.errors import InputError
from anygauge.job.run_inputs import RunInputs
from anygauge.job.schema import LoraSection, ModelSection
from anygauge.models.language_model import LanguageModel
from anygauge.models.source import Source
from anygauge.models.spec import ModelSpec
from anygauge.models.weights.adapter import ADAPTER_CONFIG, BASE_RECORD, read_base_record
from anygauge.models.weights.starting import StartingWeights
from anygauge.training.run.model_spec import with_pad_token


def saved_spec(source: Source, name: str, base_model: str | None = None) -> tuple[ModelSpec, int]:
    """With the seed of a base that was drawn at random."""
    if not source.has(ADAPTER_CONFIG):
        if not source.config.is_file():
            raise InputError(f"{name} is not a run, a model or an adapter. Give the `output` of a run.")
        return ModelSpec.find(ModelSection(source=source.name, revision=source.commit), None), 0
    base, section = read_base_record(source), ModelSection(**base_keys(source, name, base_model))
    try:
        Source.find(section.source, "The adapter's base model", section.revision)
    except InputError as error:
        raise InputError(f"{error}\n{_naming_the_base(source)}") from None
    drawn_by_first_release = section.init == "random" and "implementation" not in base
    spec = ModelSpec.find(section, LoraSection(adapter=source.name), drawn_by_first_release)
    return with_pad_token(spec), base.get("seed", 0)


def checked_weights(spec: ModelSpec, model: LanguageModel, seed: int) -> StartingWeights:
    weights = StartingWeights(spec, model, seed)
    if spec.adapter and weights.adapter_had_another_base():
        raise InputError(
            f"The weights of {spec.source.name} are not those that {spec.adapter.source.name} was trained on.\n"
            f"{_naming_the_base(spec.adapter.source)} To use these regardless, delete {BASE_RECORD} beside it."
        )
    return weights


def base_keys(adapter: Source, name: str, base_model: str | None = None) -> dict[str, Any]:
    config, base = read_json_object(adapter.folder / ADAPTER_CONFIG), read_base_record(adapter)
    config |= {"base_model_name_or_path": base_model, "revision": None} if base_model else {}
    if not config.get("base_model_name_or_path"):
        raise InputError(f"The adapter {name} names no base model. {_naming_the_base(adapter)}")
    source = RunInputs(adapter.folder.parent).own(str(config["base_model_name_or_path"]))
    recorded = {key: base[key] for key in ("init", "overrides", "quantization", "implementation") if key in base}
    return {"source": source, "revision": config.get("revision")} | recorded


def _naming_the_base(adapter: Source) -> str:
    return f"Set base_model_name_or_path in {adapter.folder / ADAPTER_CONFIG} to the model it was trained on."
