"""The named data sets, and validation."""

import glob
import math
import os
from typing import Any

from anygauge.dialects.reading import Reading
from anygauge.dialects.torchtitan.flavours import Flavour
from anygauge.dialects.torchtitan.keys import keys_in
from anygauge.dialects.torchtitan.model import joins_attention

_C4 = "allenai/c4"
_DATA_SETS = {  # where each is by default, and its split of C4
    "c4": (_C4, "train"),
    "c4_validation": (_C4, "validation"),
    "c4_test": ("tests/assets/c4_test", None),
    "enwiki-eod": ("tests/assets/enwiki", None),
    "alpaca": ("tests/assets/alpaca", None),
}
_FILE_KINDS = ("*.json*", "*.parquet")
_PACKS_AT_ONCE = 8
_TOKENS_IN_A_C4_FILE = 10**8  # at least: each of the 1,024 has over 350,000 documents


def read_data(reading: Reading, flavour: Flavour | None, data_ranks: int) -> None:
    batch, seq_len = reading.native("train.batch_size"), reading["training.seq_len"]
    batch = batch if type(batch) is int and batch > 0 else 1  # the job's own check tells what is wrong
    factor = reading.settings.get("data.pack_factor") or 1
    tokens = None if reading.overridden("train.epochs") else reading["training.steps"] * batch * factor * (seq_len + 1)
    reading.settings |= {
        "data.train": _source(reading, "training", "data.train", tokens),
        "data.columns": None if reading.overridden("data.train") else {"text": "text"},  # whatever else it has
        "data.mode": "windows",
        "data.shuffle": False,
        "data.windows_overlap": False,
        "data.add_bos": True,
        "data.attend_across_documents": not (flavour and flavour.masks_documents),
    }
    if reading["version"] == "2026-08":
        _read_grain(reading, joins_attention(reading, flavour))
    if data_ranks > 1 and not reading.settings["data.shuffle"]:
        reading.change("the order of the text", "it is torchtitan's on one rank. There, each rank reads its own part")
    if not reading["validation.enable"]:
        return reading.pass_over("validation is off", *keys_in("validation."))
    reading.settings |= {
        "data.val": _source(reading, "validation", "data.val", None),
        "train.eval_every": reading["validation.freq"],
    }
    if isinstance(same := reading.settings["data.val"], str) and same == reading.settings["data.train"]:
        # Held-out files are left out of a folder, but not of a list.
        files = [file for kind in _FILE_KINDS for file in glob.glob(f"{glob.escape(same)}/{kind}")]  # noqa: PTH207
        reading.settings["data.train"] = sorted(files) or same
    if reading["version"]:  # a rank then validates on as many windows as it trains on at once
        rows = (reading["training.num_tokens_per_microbatch_per_dp_rank"] or 0) // seq_len
        usual = 16_384 // seq_len if reading["version"] == "2026-08" else 8
        rows = rows or (reading["training.local_batch_size"] if reading.has("training.local_batch_size") else usual)
    else:
        rows = reading["validation.local_batch_size"]
    if not reading["version"] and reading["validation.seq_len"] != seq_len:
        reading.change("validation.seq_len", f"held-out windows are as long as those of training, {seq_len} tokens")
    if (windows := reading["validation.steps"] * max(1, rows // factor) * data_ranks) > 0:
        reading.settings["train.eval_batches"] = batches = -(-windows // batch)
        if windows % batch:
            reading.change("validation.steps", f"{batches * batch} examples, not {windows}, to make whole batches")
    return None


def _read_grain(reading: Reading, attends_across: bool) -> None:
    """torchtitan's loader from August 2026 on shifts each document by itself, and then joins them."""
    settings, columns = reading.settings, reading["dataloader.columns"] or {"text": "text"}
    settings |= {"data.shuffle": reading["dataloader.shuffle"], "data.attend_across_documents": False}
    is_text = isinstance(columns, dict) and "text" in columns
    if not isinstance(columns, dict) and not reading.overridden("data.train"):
        reading.refuse("dataloader.columns", "it does more than pick fields. Save the rows, and set data.train")
    elif not reading.overridden("data.train"):
        settings["data.columns"] = columns
    if is_text and reading.choose("dataloader.packing", {"ConcatThenSplitPackingConfig": True}):
        settings |= {"data.mode": "joined", "data.windows_overlap": None}
        if attends_across:
            span = reading["training.seq_len"] * (settings.get("data.pack_factor") or 1)
            settings |= {"data.attention_span": span, "data.reset_positions": True}
    elif not is_text and reading.choose("dataloader.packing", {"FirstFitPackingConfig": True}):
        settings |= {
            "data.mode": "packs",
            "data.windows_overlap": None,
            "data.add_bos": None,
            "data.drop_long_rows": True,
            "data.pack_bins": _PACKS_AT_ONCE,
            "data.attend_across_documents": attends_across,
        }
        how = "the template alone adds BOS or EOS, and a row's last token takes a place"
        reading.differ("dataloader.packing", how)


def _source(reading: Reading, section: str, native: str, tokens: int | None) -> Any:
    name, given_path = f"{section}.dataset", f"{section}.dataset_path"
    own = "dataloader.source" if section == "training" else "validator.dataloader.source"
    if reading.overridden(native):
        reading.pass_over(f"{native} overrides it", name, given_path, own)
        return None
    if reading[own] and not reading.has(name):
        return reading[own]
    usual_path, split = reading.choose(name, _DATA_SETS) or (None, None)
    path: str | None = reading[given_path] or usual_path
    if not path or not split or (os.path.isdir(path) and not os.path.isdir(f"{path}/en")):  # noqa: PTH112 (Path raises on a long name)
        return path
    files = f"en/c4-{split}.*.json.gz"
    # C4 is 300 GB, and is read in order. Powers of ten keep the choice the same when a run is made a little longer.
    digits = math.ceil(math.log10(-(-tokens // _TOKENS_IN_A_C4_FILE))) if tokens and split == "train" else 4
    if digits < 4:
        files = f"en/c4-train.{'?' * digits:0>5}-of-01024.json.gz"
    which = f"{10**digits} of its 1024 files, enough for this run," if digits < 4 else "all of it"
    reading.change(name, f"it is not streamed: {which} will be read and tokenized before the first step")
    return f"{_C4}:{files}" if path == _C4 else f"{glob.escape(path.rstrip('/'))}/{files}"
