"""A model's tokenizer file, used as published: tokenizer.json, SentencePiece's tokenizer.model, or Kimi's ranks."""

import copy
import hashlib
import itertools
import json
import re
import shutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from anygauge.job.documents import read_json_object, write_json
from anygauge.job.errors import InputError, first_line
from anygauge.models.source import TIKTOKEN_FILE, Source

CHAT_TEMPLATE_FILE = "chat_template.jinja"
OTHER_TEMPLATES_FOLDER = "additional_chat_templates"
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
# The end of a document comes before the end of a turn, which a base model may never have seen.
_END_TOKENS = (
    "<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "</s>", "<eos>", "<EOS>", "<|eos|>",
    "[EOS]", "<eod>", "<|eod|>", "<|im_end|>",
)  # fmt: skip
_OTHER_ROLES = re.compile(r"(?i)unk|pad|mask|bos|cls|start|begin|<s>")
# The protobuf `normalizer_spec { add_dummy_prefix: false }`. Appended to a message, it replaces that one field.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
_TIKTOKEN_START = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
# An added token is found in a text as it is typed, and is not special, so that servers show it.
_PLAIN_TOKEN = dict.fromkeys(("lstrip", "normalized", "rstrip", "single_word", "special"), False)


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    spans: list[tuple[int, int]]  # each token's characters in the text


class Tokenizer(ABC):
    markers: dict[str, int]  # the special tokens
    added: dict[str, int]  # those, and the other tokens that are never split or joined
    adds_bos: bool
    needs_bos = False  # the model does, whatever its tokenizer or a named template adds
    size: int

    def __init__(self, file: Path) -> None:
        self.file = file
        self.config = _optional_json(file.with_name("tokenizer_config.json"))
        named = _optional_json(file.with_name("special_tokens_map.json")) | self.config
        self.named = {key: _content(named[key]) for key in _NAMED_TOKENS if named.get(key)}
        self.other_templates = _chat_templates(file.parent, self.config)  # by name, such as tool_use
        self.chat_template = self.other_templates.pop("default", None) or self.other_templates.get("tool_use")
        extra = named.get("extra_special_tokens")
        tokens = named | (extra if isinstance(extra, dict) else {})
        self._all_named = {
            key: _content(each)
            for key, each in tokens.items()
            if key.endswith("_token") and isinstance(each, str | dict)
        }

    @abstractmethod
    def encode_all(self, texts: list[str]) -> list[Encoded]:
        """Adds no token of its own. Markers written in the text become their ids."""

    @abstractmethod
    def ids_of(self, texts: list[str]) -> list[list[int]]:
        """The same ids without their spans, on every core."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def id_of(self, token: str) -> int | None: ...

    @abstractmethod
    def _loader_settings(self) -> dict[str, Any]:
        """What makes transformers read the saved file as we do, with no remote code."""

    @abstractmethod
    def _keep_whole(self, texts: list[str]) -> None: ...

    def document(self) -> dict[str, Any] | None:
        """Its tokenizer.json, unless it is SentencePiece's."""
        return None

    def _save_vocabulary(self, folder: Path) -> None:
        shutil.copyfile(self.file, folder / self.file.name)

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0].ids

    def keep_whole(self, texts: list[str]) -> None:
        """Makes them added tokens. One that is in the vocabulary keeps its id, and the others get the next ones."""
        self._keep_whole(texts)
        entries = {str(self.added[text]): {"content": text} | _PLAIN_TOKEN for text in texts}
        self.config["added_tokens_decoder"] = self.config.get("added_tokens_decoder", {}) | entries

    @property
    def special(self) -> set[str]:
        """The markers that a row's own text is not expected to hold."""
        entries = self.config.get("added_tokens_decoder", {}).values()
        plain = {token["content"] for token in entries if not token.get("special", True)}
        return self.markers.keys() - (plain - set(self.named.values()))

    @property
    def eos_id(self) -> int:
        if self.named.get("eos_token") not in self.markers:
            raise InputError(
                f"The tokenizer in {self.file.parent} names no end token, so answers could never end. "
                "Set data.eos_token, or eos_token in its tokenizer_config.json."
            )
        return self.markers[self.named["eos_token"]]

    @property
    def stop_tokens(self) -> dict[str, int]:
        """The added tokens at which generation ends, by the files beside the tokenizer."""
        files = (_optional_json(self.file.with_name(name)) for name in ("generation_config.json", "config.json"))
        given: Any = next((each["eos_token_id"] for each in files if each.get("eos_token_id") is not None), [])
        ids = [self.eos_id, *(given if isinstance(given, list) else [given])]
        return {text: index for text, index in self.added.items() if index in ids}

    @property
    def template_variables(self) -> dict[str, Any]:
        """transformers gives a chat template every token that has a name."""
        return self._all_named | self.named

    @property
    def opening(self) -> list[int]:
        """What comes before a plain text."""
        bos = self.markers.get(self.named.get("bos_token", ""))
        return [bos] if (self.adds_bos or self.needs_bos) and bos is not None else []

    def without_forced_bos(self) -> Self:
        """As the first release read it, and saved its named templates."""
        plain = copy.copy(self)
        plain.needs_bos = False
        return plain

    def fingerprint(self) -> str:
        settings = json.dumps([self.named, self.markers, self.config], sort_keys=True)
        return hashlib.sha256(self.file.read_bytes() + settings.encode()).hexdigest()

    def save(self, folder: Path, chat_template: str | None, eos_token: str) -> None:
        self._save_vocabulary(folder)
        config = {key: value for key, value in self.config.items() if key not in ("auto_map", "chat_template")}
        config |= self.named | {"eos_token": eos_token} | self._loader_settings()
        if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 takes only a mapping under that key
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        write_json(folder / "tokenizer_config.json", config)
        if chat_template is not None:
            (folder / CHAT_TEMPLATE_FILE).write_bytes(chat_template.encode())
        for name, jinja in self.templates_beside(chat_template).items():
            (folder / OTHER_TEMPLATES_FOLDER).mkdir(exist_ok=True)
            (folder / OTHER_TEMPLATES_FOLDER / f"{name}.jinja").write_bytes(jinja.encode())

    def templates_beside(self, default: str | None) -> dict[str, str]:
        """The other named templates, if `default` is this model's own. Each gets what a job has put before that."""
        if not (default and self.chat_template and default.endswith(self.chat_template)):
            return {}
        return {name: default.removesuffix(self.chat_template) + each for name, each in self.other_templates.items()}


def load_tokenizer(source: Source, needs_bos: bool = False) -> Tokenizer:
    kinds = {"tokenizer.json": _JsonTokenizer, "tokenizer.model": _SentencePieceTokenizer}
    for name, kind in (kinds | ({TIKTOKEN_FILE: _KimiTokenizer} if source.has_kimi_tokenizer else {})).items():
        if source.has(name):
            try:
                tokenizer = kind(source.folder / name)
            except InputError:
                raise
            except Exception as error:  # tokenizers raises nothing narrower
                raise InputError(f"Can't read {source.folder / name}: {first_line(error)}. Copy it again.") from None
            tokenizer.needs_bos = needs_bos
            return tokenizer
    if ranks := [*source.folder.glob(TIKTOKEN_FILE), *source.folder.glob("*.tiktoken")]:
        raise _unknown_tiktoken(ranks[0])
    raise InputError(f"{source.name} has no tokenizer.json or tokenizer.model. Set model.tokenizer to one that has.")


def _unknown_tiktoken(file: Path) -> InputError:
    return InputError(
        f"{file} is a tiktoken file, which does not say how text is cut into words. We know that only where "
        "tokenizer_config.json names Kimi's tokenization_kimi. Set model.tokenizer to a folder with a tokenizer.json."
    )


class _JsonTokenizer(Tokenizer):
    def __init__(self, file: Path) -> None:
        import tokenizers

        super().__init__(file)
        self._backend = backend = self._read()
        self._is_as_published = file.suffix == ".json"
        backend.no_truncation()
        backend.no_padding()
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        for _, token in sorted(self.config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
            if token["content"] not in added:
                backend.add_tokens([tokenizers.AddedToken(**token)])
        end = _optional_json(file.with_name("config.json")).get("eos_token_id")
        if isinstance(end, int) and end in backend.get_added_tokens_decoder():  # GPT-2 names it nowhere else
            self.named.setdefault("eos_token", backend.id_to_token(end))
        if "eos_token" not in self.named:
            self.named = _evident_names(backend) | self.named
        named = [token for token in self.named.values() if backend.token_to_id(token) is not None]
        backend.add_special_tokens([token for token in named if token not in added])
        special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        self.markers = {token: backend.token_to_id(token) for token in sorted({*special, *named})}
        self.added = {
            token.content: index for index, token in backend.get_added_tokens_decoder().items()
        } | self.markers
        self.size = backend.get_vocab_size()
        self.adds_bos = backend.encode("").ids[:1] == [self.markers.get(self.named.get("bos_token", ""))]

    def _read(self) -> Any:
        import tokenizers

        return tokenizers.Tokenizer.from_file(str(self.file))

    def document(self) -> dict[str, Any]:
        return read_json_object(self.file) if self._is_as_published else json.loads(self._backend.to_str())

    def _save_vocabulary(self, folder: Path) -> None:
        if self._is_as_published:
            return super()._save_vocabulary(folder)
        (folder / "tokenizer.json").write_bytes(self._backend.to_str().encode())

    def _keep_whole(self, texts: list[str]) -> None:
        from tokenizers import AddedToken, Regex, decoders

        from anygauge.data.templates.tiktoken_file import spelled

        backend, self._is_as_published = self._backend, False
        backend.add_tokens([AddedToken(text, **_PLAIN_TOKEN) for text in texts])
        self.added |= {text: backend.token_to_id(text) for text in texts}
        self.size = backend.get_vocab_size()
        # A byte-level decoder takes the é of an added token for the spelling of one byte, so that is respelled first.
        garbled = [text for text in texts if self.decode([self.added[text]]) != text and backend.decoder]
        garbled = [text for text in garbled if backend.decoder.decode([spelled(text.encode())]) == text]
        if steps := [decoders.Replace(Regex(rf"\A{re.escape(text)}\z"), spelled(text.encode())) for text in garbled]:
            backend.decoder = decoders.Sequence([*steps, backend.decoder])

    def encode_all(self, texts: list[str]) -> list[Encoded]:
        return [Encoded(each.ids, each.offsets) for each in self._backend.encode_batch(texts, add_special_tokens=False)]

    def ids_of(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def id_of(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def _loader_settings(self) -> dict[str, Any]:
        # The classes named after models rebuild parts of the file in their own way.
        return {"tokenizer_class": "PreTrainedTokenizerFast"}


def _evident_names(backend: Any) -> dict[str, str]:
    """A bare tokenizer.json does not say which token ends a text. Its spelling does, or that there is no other."""
    added = backend.get_added_tokens_decoder()
    special = {index: each.content for index, each in added.items() if each.special}
    ends = [token for token in _END_TOKENS if backend.token_to_id(token) in added]
    ends = ends or [token for token in special.values() if len(special) == 1 and not _OTHER_ROLES.search(token)]
    names = {"eos_token": ends[0]} if ends else {}
    if (first := backend.encode("a")).special_tokens_mask[:1] == [1] and first.ids[0] in special:
        names["bos_token"] = special[first.ids[0]]
    return names


class _KimiTokenizer(_JsonTokenizer):
    def _read(self) -> Any:
        from anygauge.data.templates.tiktoken_file import read_kimi_tokenizer

        return read_kimi_tokenizer(self.file, self.config)


class _SentencePieceTokenizer(Tokenizer):
    def __init__(self, file: Path) -> None:
        import sentencepiece

        super().__init__(file)
        if _TIKTOKEN_START.match(file.read_bytes()):  # as Llama 3's original has under this name
            raise _unknown_tiktoken(file)
        self._backend = backend = sentencepiece.SentencePieceProcessor(model_file=str(file))
        for key, index in (("bos_token", backend.bos_id()), ("eos_token", backend.eos_id())):
            if index >= 0:
                self.named.setdefault(key, backend.id_to_piece(index))
        self.markers = {token: backend.piece_to_id(token) for token in self.named.values()}
        self.markers |= _optional_json(file.with_name("added_tokens.json"))
        self.markers |= {token["content"]: int(i) for i, token in self.config.get("added_tokens_decoder", {}).items()}
        self._note_markers()
        self.adds_bos = bool(self.config.get("add_bos_token", True))
        self._after_marker = backend
        if not self.config.get("legacy", True):  # then only the text's first word gets SentencePiece's leading space
            self._after_marker = sentencepiece.SentencePieceProcessor(model_proto=file.read_bytes() + _NO_DUMMY_PREFIX)

    def _note_markers(self) -> None:
        self.added = dict(self.markers)
        self.size = max(self._backend.get_piece_size(), max(self.markers.values(), default=0) + 1)
        self._marker_pattern = re.compile(f"({'|'.join(map(re.escape, sorted(self.markers, key=len, reverse=True)))})")

    def _keep_whole(self, texts: list[str]) -> None:
        free = itertools.count(self.size)
        self.markers |= {text: next(free) if (index := self.id_of(text)) is None else index for text in texts}
        self._note_markers()

    def encode_all(self, texts: list[str]) -> list[Encoded]:
        return [self._encode(text) for text in texts]

    def ids_of(self, texts: list[str]) -> list[list[int]]:
        plain = zip(texts, self._backend.encode(texts), strict=True)
        return [self._encode(text).ids if self._marker_pattern.search(text) else ids for text, ids in plain]

    def _encode(self, text: str) -> Encoded:
        ids, spans, place = [], [], 0
        for part in self._marker_pattern.split(text):
            if part in self.markers:
                ids.append(self.markers[part])
                spans.append((place, place + len(part)))
            elif part:
                encoded = (self._after_marker if place else self._backend).encode_as_offset_mapping(part)
                ids += encoded["ids"]
                spans += [(place + start, place + stop) for start, stop in encoded["offsets"]]
            place += len(part)
        return Encoded(ids, spans)

    def decode(self, ids: list[int]) -> str:
        spelled = {index: token for token, index in self.markers.items()}
        text, backend = "", self._backend
        words: list[int] = []
        for index in ids:
            if index in spelled:
                text, words = text + "".join(backend.decode([words])) + spelled[index], []
                backend = self._after_marker
            elif index < self._backend.get_piece_size():
                words.append(index)
        return text + "".join(backend.decode([words]))

    def id_of(self, token: str) -> int | None:
        piece: int = self._backend.piece_to_id(token)
        return self.markers.get(token, None if piece == self._backend.unk_id() else piece)

    def _loader_settings(self) -> dict[str, Any]:
        prefix = bool(self._backend.normalize("a") != "a")
        return {
            "tokenizer_class": "LlamaTokenizer",
            "legacy": self.config.get("legacy", True),
            "add_prefix_space": prefix,
        }


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _chat_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """As in transformers, files take the place of all that tokenizer_config.json has."""
    files = {each.stem: each for each in sorted((folder / OTHER_TEMPLATES_FOLDER).glob("*.jinja"))}
    files |= {"default": folder / CHAT_TEMPLATE_FILE} if (folder / CHAT_TEMPLATE_FILE).is_file() else {}
    if files:
        return {name: file.read_text(encoding="utf-8-sig") for name, file in files.items()}
    # Some multimodal models have one only in their processor's file.
    given = config.get("chat_template") or _optional_json(folder / "chat_template.json").get("chat_template") or {}
    named = {each["name"]: each["template"] for each in given} if isinstance(given, list) else given
    named = named if isinstance(named, dict) else {"default": named}
    if unfit := [name for name in named if not re.fullmatch(r"[\w. -]+", name)]:
        raise InputError(f"{folder} has a chat template named {unfit[0]!r}, which can't be a file's name. Rename it.")
    return dict(named)
