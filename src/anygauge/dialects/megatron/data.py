"""Blends, splits and evaluation."""

import re
from fractions import Fraction
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from anygauge.dialects.megatron import fine_tuning, rotary
from anygauge.dialects.reading import Reading, is_there
from anygauge.dialects.rules import Renamed, changed, into, plain, table, to
from anygauge.job.documents import read_json_object
from anygauge.job.errors import InputError
from anygauge.job.places import user_path

KEYS = table(
    {
        "seq_length": to("data.seq_len", Annotated[int, Field(ge=2)]),
        "encoder_seq_length": Renamed("seq_length"),
        "data_path": into("data.train, data.weights", Any),
        "data_args_path": into("data.train, data.weights", str),
        "train_data_path": into("data.train, data.weights", Any),
        "valid_data_path": into("data.val", Any),
        "test_data_path": into("data.test", Any),
        "per_split_data_args_path": into("data.train, data.val, data.test", str),
        "json_keys": into("data.columns", list[str], ["text"]),
        "append_eod": into("data.add_eos", bool, False),
        "mock_data": into("data.train", bool, False),
        "split": into("data.val_size, data.test_size", str, "969,30,1"),
        "no_shuffle": into("data.shuffle", bool, False),
        "reset_attention_mask": into("data.attend_across_documents", bool, False),
        "reset_position_ids": into("data.reset_positions", bool, False),
        "dataloader_inter_document_masking": into("data.attend_across_documents", bool, False),
        "eval_iters": into("train.eval_batches, train.test_batches", NonNegativeInt, 100),
        "eval_interval": into("train.eval_every", NonNegativeInt, 1000),
        "eval_global_batch_size": into("train.eval_batches", PositiveInt),
        "full_validation": into("train.eval_batches", bool, False),
    },
    {"eod_mask_loss": into("data.predict_across_documents", bool, False)},
    {"calculate_per_token_loss": into("train.loss_group_size", bool, False)},
    {"fix_sub_seq_length": into("data.attention_span", int, -1)},
    changed("the held-out sets are scored together", "multiple_validation_sets"),
    changed("evaluation starts before the first step", "start_eval_at_iter"),
)

_UNKNOWN_DATA = "/path/to/data_prefix"
_SPLITS = {"train": "train", "valid": "val", "test": "test"}


def translate(reading: Reading) -> None:
    reading.settings["data.predict_across_documents"] = not reading["eod_mask_loss"]
    if fine_tuning.takes_rows(reading):
        reading.pass_over("the labels say what is trained", "eod_mask_loss")
        if reading["fix_sub_seq_length"] > 0:
            reading.differ("fix_sub_seq_length", "rows keep their own lengths")
    elif not reading["eod_mask_loss"]:
        reading.pass_over("every window has the same number of trained tokens", "calculate_per_token_loss")
    else:
        fine_tuning.average_micro_batches(reading)
    lists = _lists(reading)
    for theirs, (key, words) in lists.items():
        _blend(reading, key, words, _SPLITS[theirs])
    if reading["mock_data"]:
        reading.settings |= {"data.train": "mock", "data.weights": None}
    if reading.native("data.train") is None:
        reading.settings["data.train"] = _UNKNOWN_DATA
        reading.change("data_path", f"the job's data is not known, so {_UNKNOWN_DATA} stands in. Set data.train")
        reading.found.lacks.append(
            "This job's data is not known. Set data.train to the prefix of a .bin and .idx pair."
        )
    if any(key in ("train_data_path", "per_split_data_args_path") for key, _ in lists.values()):
        reading.pass_over("each split has its own data", "split")
    elif reading.has("split") or not reading["mock_data"]:
        _split(reading)
    reading.settings["data.shuffle"] = not reading["no_shuffle"]
    if not fine_tuning.takes_rows(reading):
        _documents(reading)
        _raw_text(reading)
    fine_tuning.translate_rows(reading)
    _evaluation(reading)


def _lists(reading: Reading) -> dict[str, tuple[str, Any]]:
    """For each split, the key that gives its data, and the weights and prefixes as written."""
    lists = {name: (f"{name}_data_path", reading[f"{name}_data_path"]) for name in _SPLITS}
    if reading["data_path"]:
        lists["train"] = ("data_path", reading["data_path"])
    for key in filter(reading.has, ("data_args_path", "per_split_data_args_path")):
        path = user_path(reading[key])
        if not is_there(path):
            reading.change(key, "there is no such file")
        elif key == "data_args_path":
            try:
                lists["train"] = (key, path.read_text(encoding="utf-8-sig").split())
            except (OSError, UnicodeError) as error:
                raise InputError(f"Can't read {path}: {error}. It should be a list of prefixes in UTF-8.") from None
        else:
            written = read_json_object(path).items()
            lists = {name: (key, each.split() if isinstance(each, str) else each) for name, each in written}
    return {name: each for name, each in lists.items() if each[1] and name in _SPLITS}


def _blend(reading: Reading, key: str, written: Any, split: str) -> None:
    if isinstance(written, str) and _is_number(next(iter(written.split()), "")):
        written = written.split()
    if not isinstance(written, str | list):
        return reading.found.problems.append(f"{key} needs a prefix, or weights and prefixes in turn.")
    words = [str(word).strip() for word in (written if isinstance(written, list) else [written])]
    weighted = len(words) > 1 and any(map(_is_number, words[::2]))
    if weighted and (len(words) % 2 or not all(_is_number(word) and float(word) >= 0 for word in words[::2])):
        return reading.found.problems.append(f"{key} has weights for only some prefixes. Write one before each.")
    pairs = zip(map(float, words[::2]), words[1::2], strict=True) if weighted else ((1.0, word) for word in words)
    used = [(weight, prefix) for weight, prefix in pairs if weight]
    reading.settings[f"data.{split}"] = used[0][1] if len(used) == 1 else [prefix for _, prefix in used]
    if weighted and len(used) > 1 and split == "train":
        reading.settings["data.weights"] = [weight for weight, _ in used]
    elif weighted and len(used) > 1:
        reading.change(key, "held-out sets are scored without their weights")
    return None


def _is_number(word: str) -> bool:
    return type(plain(word)) in (int, float)


def _split(reading: Reading) -> None:
    parts = [Fraction(part) for part in re.findall(r"\d+\.?\d*|\.\d+", reading["split"][:100])]
    if not 1 <= len(parts) <= 3 or not parts[0] or "-" in reading["split"]:
        return reading.found.problems.append("split needs up to three shares, the first above 0, such as 969,30,1.")
    for name, part in zip(("val", "test"), parts[1:], strict=False):
        if part and f"data.{name}" not in reading.settings:
            reading.settings[f"data.{name}_size"] = float(part / sum(parts))
            how = "the shares are of each source's windows, where Megatron counts documents"
            reading.change("split", "the held-out rows are drawn at random" if fine_tuning.takes_rows(reading) else how)
    return None


def _documents(reading: Reading) -> None:
    masks = reading["reset_attention_mask"] or reading["dataloader_inter_document_masking"]
    reading.settings["data.attend_across_documents"] = not masks
    if reading["reset_attention_mask"] and 0 < reading["fix_sub_seq_length"] <= (reading["seq_length"] or 0):
        reading.settings["data.attention_span"] = reading["fix_sub_seq_length"]
        reading.settings["data.reset_positions"] = reading["reset_position_ids"] or None
    else:
        reading.pass_over("it needs reset_attention_mask, and a length within seq_length", "fix_sub_seq_length")
    resets = reading["reset_position_ids"] or reading["dataloader_inter_document_masking"]
    if rotary.has_position_table(reading) and resets != masks:
        reading.settings["data.reset_positions"] = resets
    elif reading["reset_position_ids"] and not masks:
        reading.differ("reset_position_ids", "positions run on. They start again only with reset_attention_mask")


def _raw_text(reading: Reading) -> None:
    if not (reading["handler_name"] and fine_tuning.is_raw(reading.settings.get("data.train"))):
        return reading.pass_over("the data is already tokens", "json_keys", "append_eod")
    if reading["handler_name"] != "GeneralPretrainHandler" or len(reading["json_keys"]) != 1:
        reading.refuse("data_path", "a file is read only as GeneralPretrainHandler reads one of its json_keys")
    reading.settings |= {"data.mode": "windows", "data.columns": {"text": next(iter(reading["json_keys"]), "text")}}
    if not reading["append_eod"]:
        reading.settings |= {"data.add_eos": False, "data.predict_across_documents": True}
        if not reading["dataloader_inter_document_masking"]:  # the other keys look for that token
            runs_on = False if reading.settings.get("data.attention_span") else None
            reading.settings |= {"data.attend_across_documents": True, "data.reset_positions": runs_on}
    return None


def _evaluation(reading: Reading) -> None:
    settings, batches = reading.settings, reading["eval_iters"]
    if reading.has("eval_global_batch_size") and reading["global_batch_size"]:
        batches = -(-batches * reading["eval_global_batch_size"] // reading["global_batch_size"])
    settings["train.test_batches"] = batches or 1
    settings["train.eval_batches"] = None if reading["full_validation"] else batches or 1
    if batches or reading["full_validation"]:
        settings["train.eval_every"] = reading["eval_interval"] or None
        return
    settings["data.val"] = settings["data.test"] = None
    if settings.get("data.val_size") or settings.get("data.test_size"):
        reading.change("eval_iters", "one batch of the held-out data is still scored, at the start and the end")
