"""Axolotl's `datasets`. Each has a `type`, which says how its rows become tokens."""

from typing import Any

from anygauge.dialects.axolotl.templates import WRITTEN, chat_template
from anygauge.dialects.hf_trainer.sources import SOURCE_KEYS, Entry, entries_of, held_out, set_sources, sources_of
from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import Renamed, differs, into, no_effect, refused, table
from anygauge.job.data_keys import TEMPLATES

_FIELDS = {
    "field_messages": "messages",
    "field_tools": "tools",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
    "message_property_mappings.role": "role",
    "message_property_mappings.content": "content",
}
_ROLES = {"user": ("user", "human"), "assistant": ("assistant", "gpt"), "system": ("system",), "tool": ("tool",)}
_KEYS = table(
    SOURCE_KEYS,
    dict.fromkeys((*_FIELDS, "field"), into("data.columns", str)),
    {f"roles.{role}": into("data.roles", list[str]) for role in _ROLES},
    {f"message_field_{name}": Renamed(f"message_property_mappings.{name}") for name in ("role", "content")},
    dict.fromkeys(("chat_template", "chat_template_jinja"), into("data.template", str)),
    {
        "type": into("data.template and data.columns", Any),
        "roles_to_train": into("data.train_on", list[str], ["assistant"]),
        "drop_system_message": into("data.template", bool),
        "conversation": into("data.template", Any),
        "train_on_split": Renamed("split"),
    },
    refused("training other end tokens than each answer's", "train_on_eos train_on_eot", "turn"),
    refused("a mark of that name on a message", "message_field_training", "train", "training"),
    refused("training a part of an answer", "message_field_training_detail"),
    refused("reasoning under that name", "field_thinking", "reasoning_content", "reasoning", "thinking"),
    refused("reading a shard of the data", "shards"),
    differs("an answer reaches the template as it is written", "split_thinking"),
    no_effect("reasoning goes into the field that the template reads", "template_thinking_key"),
    no_effect("it belongs to another type", "strict roles.input roles.output field_human field_model"),
    no_effect("a file's suffix says what it is", "ds_type"),
)
# By method, the types that we read.
_TYPES = {
    "sft": ("chat_template", "alpaca", "completion"),
    "dpo": ("chat_template", "chat_template.default"),
    "cpo": ("chat_template", "chat_template.default"),
    "orpo": ("chat_template.argilla",),
    "reward": ("bradley_terry.chat_template",),
    "grpo": (None,),
    "kto": (),
}
# The types that Axolotl dropped in 0.5, with their column. FastChat's conversations gave them their text.
_SHAREGPT = {"sharegpt": "conversations", "sharegpt.load_ultrachat": "messages"}
_CONVERSATIONS = {"llama3": "llama3", "llama-3": "llama3", "chatml": "chatml", "gemma": "gemma"}
_WITHOUT_SYSTEM = '{% if messages[0].role == "system" %}{% set messages = messages[1:] %}{% endif %}'
_UNREAD = dict.fromkeys(("history", "context", "reasoning_content", "weight", "label"))


def read_datasets(job: Reading, trainer: str) -> None:
    if not (job.overridden("data.train") or job["pretraining_dataset"]):
        job.require("datasets")
    templates = set()
    for name, key in (("datasets", "data.train"), ("test_datasets", "data.val")):
        sources: list[Entry] = []
        for dataset in entries_of(job, name, job[name], _KEYS):
            if dataset["type"] not in (*_TYPES[trainer], *(_SHAREGPT if trainer == "sft" else ())):
                types = ", ".join(map(str, _TYPES[trainer])) or "none"
                dataset.refuse("type", f"it is not supported. For {trainer} these are: {types}")
                continue
            mapping = {"columns": _columns(dataset, trainer), "roles": _roles(dataset)}
            sources += [each | {name: own for name, own in mapping.items() if own} for each in sources_of(dataset)]
            if job.overridden("data.train") and key == "data.train":  # other rows of the same kind
                job.settings |= {f"data.{name}": own or None for name, own in mapping.items()}
            if dataset["type"] != "completion":
                templates.add(_template(job, dataset, trainer))
        set_sources(job, key, sources)
    if len(templates) > 1:
        job.refuse("datasets", "they need different templates, and a job has one. Give them all the same type")
    job.settings["data.template"] = next(iter(templates), None)
    if job["val_set_size"] and not job["test_datasets"]:
        job.settings["data.val_size"] = held_out(job["val_set_size"])
        if job["curriculum_sampling"] or not job["shuffle_merged_datasets"]:  # or its last rows are random ones too
            job.differ("val_set_size", "the held-out rows are drawn at random, and are not the last ones")


def _template(job: Reading, dataset: Reading, trainer: str) -> str | None:
    if dataset["type"] == "alpaca":
        job.pass_over("Alpaca rows have their own prompt, which is saved with the model", "chat_template")
        return "alpaca_axolotl"
    if dataset["type"] in _SHAREGPT:
        dataset.differ(
            "type", "an answer trains from its first token to its template's end token, with no EOS after it"
        )
        if dataset["conversation"] in ("llama3", "chatml"):
            job.settings["data.system"] = job["default_system_message"] or "You are a helpful assistant."
        return WRITTEN.get(dataset.choose("conversation", _CONVERSATIONS) or "")
    dataset.pass_over("it belongs to another type", "conversation")
    if not set(dataset["roles_to_train"]) <= {*_ROLES["assistant"], *(dataset["roles.assistant"] or ())}:
        dataset.refuse("roles_to_train", "only the assistant's turns can be chosen. train_on_inputs trains all")
    template = chat_template(job, dataset if dataset["chat_template"] or dataset["chat_template_jinja"] else job)
    if dataset["drop_system_message"] and template:
        template = _WITHOUT_SYSTEM + template
    elif dataset["drop_system_message"]:
        dataset.refuse("drop_system_message", "it needs a chat_template that we write, or chat_template_jinja")
    if trainer == "sft":
        _label_answers(job)
    elif trainer == "dpo" and (job["special_tokens.eos_token"] or "\0") not in (template or ""):
        job.differ("the tokens", "an answer ends at its template's end token. Axolotl adds EOS if that is another")
    return template


def _label_answers(job: Reading) -> None:
    if job["train_on_inputs"]:
        job.differ("train_on_inputs", "the markers around a chat's turns train too")
    elif job.native("data.template") not in set(TEMPLATES) - {"auto"}:  # our named ones have their own labels
        job.settings |= {"data.train_on": "axolotl", "data.eot_tokens": job["eot_tokens"]}


def _columns(dataset: Reading, trainer: str) -> dict[str, Any]:
    kind = dataset["type"]
    if kind is None:
        return {}
    if kind == "completion":
        dataset.differ("type", "a text longer than sequence_len does not go on in further examples")
        return {"text": dataset["field"] or "text"}
    if kind == "alpaca":
        return {"instruction": "instruction", "system": None, "tools": None} | _UNREAD
    if kind.startswith("bradley_terry"):
        return {"prompt": "input"} | _UNREAD
    named = {ours: dataset[theirs] for theirs, ours in _FIELDS.items() if dataset[theirs] not in (None, ours)}
    if trainer == "sft":
        return {"messages": _SHAREGPT.get(kind, "messages")} | named | _UNREAD
    prompt = {} if kind.endswith("argilla") else {"prompt": named.pop("messages", "messages")}  # it may be a text
    return prompt | named | {"input": None, "system": None} | _UNREAD


def _roles(dataset: Reading) -> dict[str, str]:
    words = {role: [each for each in dataset[f"roles.{role}"] or () if each not in _ROLES[role]] for role in _ROLES}
    for role in (role for role in words if len(words[role]) > 1):
        dataset.refuse(f"roles.{role}", "a role can have only one word beside the usual ones")
    return {role: own[0] for role, own in words.items() if own}
