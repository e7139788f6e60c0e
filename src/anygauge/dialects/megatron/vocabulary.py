"""The tokenizer, and the size of the embedding that follows from it."""

from pathlib import PurePath

from pydantic import NonNegativeInt, PositiveInt

from anygauge.dialects.reading import Reading, is_there
from anygauge.dialects.rules import into, table, to
from anygauge.job.documents import read_json_object
from anygauge.job.errors import InputError, first_line
from anygauge.job.places import user_path

SIZE = "model.overrides.vocab_size"

KEYS = table(
    {
        "padded_vocab_size": to(SIZE, PositiveInt),
        "vocab_size": into(SIZE, PositiveInt),
        "make_vocab_size_divisible_by": into(SIZE, PositiveInt, 128),
        "pad_vocab_size": into(SIZE, bool, True),
        "vocab_extra_ids": into(SIZE, NonNegativeInt, 0),
        "vocab_file": into(SIZE, str),
        "tokenizer_type": into(f"model.tokenizer, {SIZE}", str, "GPT2BPETokenizer"),
        "tokenizer_model": into(f"model.tokenizer, {SIZE}", str),
        "tokenizer_name_or_path": into(f"model.tokenizer, {SIZE}", str),
    }
)

# Each type's format, and the size that is assumed where its file is absent.
_TYPES = {
    "GPT2BPETokenizer": ("json", 50257),
    "SentencePieceTokenizer": ("pieces and markers", 32000),
    "GPTSentencePieceTokenizer": ("pieces", 32000),
    "Llama2Tokenizer": ("pieces", 32000),
    "HuggingFaceTokenizer": ("folder", 128256),
    "PretrainedFromHF": ("folder", 128256),
    "SFTTokenizer": ("folder", 131072),
    "TikTokenizer": ("stated", 131072),
    "MagistralTokenizer": ("stated", 131072),
    "NullTokenizer": ("none", 131072),
}
_MARKERS = ("<CLS>", "<SEP>", "<EOD>", "<MASK>")


def translate_tokenizer(reading: Reading) -> None:
    kind, _ = reading.choose("tokenizer_type", _TYPES) or ("none", 0)
    name = _name(reading, kind)
    if name and (kind == "folder" or PurePath(name).name == "tokenizer.model"):
        reading.settings["model.tokenizer"] = name
    elif name and kind != "none" and not reading.overridden("model.tokenizer"):
        reading.change(
            "tokenizer_type",
            "the model is saved without a tokenizer. To chat with it, set model.tokenizer to a hub id, or to a folder "
            "with tokenizer.json or tokenizer.model",
        )


def translate_size(reading: Reading) -> None:
    if reading["padded_vocab_size"]:
        return reading.pass_over("the padded size is given", "vocab_size", "make_vocab_size_divisible_by")
    multiple = reading["make_vocab_size_divisible_by"] * reading["tensor_model_parallel_size"]
    size = _unpadded_size(reading)
    reading.settings[SIZE] = -(-size // multiple) * multiple if reading["pad_vocab_size"] else size
    return None


def _name(reading: Reading, kind: str) -> str | None:
    name: str | None = reading["vocab_file" if kind == "json" else "tokenizer_model"]
    return reading["tokenizer_name_or_path"] or name if kind == "folder" else name


def _unpadded_size(reading: Reading) -> int:
    kind, usual = reading.choose("tokenizer_type", _TYPES) or ("stated", 1)
    stated: int | None = reading["vocab_size"]
    if kind == "stated":
        return stated or usual
    if kind == "none" and stated:
        reading.change("vocab_size", "one more token ends documents, as in Megatron 0.12; its latest version adds none")
        return stated + 1
    if chosen := reading.around.overrides.get("model.tokenizer"):
        name, kind = str(chosen), "folder" if kind != "pieces and markers" else kind
    else:
        name = _name(reading, kind) or ""
    if name and (size := _count(name, kind, reading["vocab_extra_ids"])):
        reading.pass_over("the tokenizer gives the size", "vocab_size")
        return size
    if not stated:
        absent = f"the tokenizer {name} is absent" if name else "the job names no tokenizer file"
        reading.change("the vocabulary", f"{absent}, so {usual:,} tokens are assumed. Set {SIZE}")
        reading.found.lacks.append(f"The vocabulary's size is not known, as {absent}. Set model.tokenizer or {SIZE}.")
    return stated or usual


def _count(name: str, kind: str, extra_ids: int) -> int | None:
    from anygauge.data.templates.tokenizer import load_tokenizer
    from anygauge.models.source import Source

    path = user_path(name)
    if kind == "folder":
        try:
            source = Source.of_tokenizer(name)
        except (InputError, OSError):
            return None
        return load_tokenizer(source).size
    path = path / "tokenizer.model" if is_there(path, "tokenizer.model") else path
    if not is_there(path) or not path.is_file():
        return None
    if kind == "json":
        return len(read_json_object(path))
    import sentencepiece

    try:
        pieces = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise InputError(f"Can't read {name} as a SentencePiece model: {first_line(error)}.") from None
    added = [pieces.piece_to_id(marker) == pieces.unk_id() for marker in _MARKERS]
    added += [index < 0 for index in (pieces.pad_id(), pieces.bos_id(), pieces.eos_id())]
    return int(pieces.get_piece_size()) + (sum(added) + extra_ids if kind == "pieces and markers" else 0)
