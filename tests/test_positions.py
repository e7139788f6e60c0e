"""Positions that restart elsewhere than attention does, against transformers with the same ids and mask."""

import itertools

import numpy as np
import pytest
import support
import torch
import torch.nn.functional as F
from ranks import assemble, on_ranks, train_and_record
from support import assert_near, thorough
from test_data_modes import inputs_of
from test_megatron import LLAMA, changes, flags

pytestmark = pytest.mark.usefixtures("fp32_cpu")

DOCUMENTS = [list(range(5, 5 + size)) for size in (9, 4, 30, 1, 6, 3, 50, 7, 8)]
SPANS = "data.attention_span=13 data.reset_positions=true"


def examples(joined):
    """Each token with its target, and whether a document starts there. A joined one is cut every 16 tokens."""
    if joined:
        places = [(*pair, at % 16 == 0) for each in DOCUMENTS for at, pair in enumerate(itertools.pairwise(each))]
    else:
        tokens = [(token, at == 0) for each in DOCUMENTS for at, token in enumerate(each)]
        places = [(token, target, starts) for (token, starts), (target, _) in itertools.pairwise(tokens)]
    return torch.tensor(places[:96]).view(3, 32, 3).mT


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        (SPANS, 1),
        ("data.reset_positions=true model.implementation=transformers", 1),
        (f"{SPANS} model.implementation=transformers parallel.kernels=plain", 1),
        ("data.mode=joined data.seq_len=16 data.pack_factor=2 data.attention_span=32 data.reset_positions=true", 1),
        (f"{SPANS} parallel.tensor=2 parallel.sequence=true parallel.ring=2 parallel.recompute=full", 4),
        thorough(f"{SPANS} parallel.pipeline=2 parallel.ulysses=2", 4),
    ],
)
def test_positions_restart_with_each_document_and_attention_does_not(make_job, tmp_path, settings, ranks):
    support.write_documents(tmp_path / "corpus", DOCUMENTS)
    common = f"data.train={tmp_path}/corpus data.seq_len=32 data.shuffle=false train.steps=1 train.batch_size=3"
    recorded = on_ranks(ranks, train_and_record, make_job(*f"{common} {settings}".split()))
    model, places = support.reference_model("llama").double(), torch.arange(32)
    spans = places // (13 if SPANS in settings else 32)
    mask = torch.zeros(32, 32).double().masked_fill((spans[:, None] != spans) | (places[:, None] < places), -torch.inf)
    for tokens, targets, starts in examples("joined" in settings):
        positions = places - (places * starts).cummax(0).values
        logits = model(tokens[None], position_ids=positions[None], attention_mask=mask[None, None]).logits[0]
        (F.cross_entropy(logits, targets) / 3).backward()
    assert_near(assemble(recorded, 0, "gradients"), support.reference_gradients(model))


def test_a_table_of_positions_can_run_on_while_attention_restarts(tmp_path):
    support.write_documents(tmp_path / "corpus", DOCUMENTS)
    job = flags(f"--reset-attention-mask data.train={tmp_path}/corpus data.seq_len=16 data.val_size=0 data.test_size=0")
    segments = inputs_of(job).datasets.train.segments(0)
    assert [len(each.inputs) for each in segments] == [9, 4, 3]
    assert np.concatenate([each.extras["position"] for each in segments]).tolist() == list(range(16))


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("--reset-position-ids", True),
        ("--reset-attention-mask", False),
        ("--reset-attention-mask --reset-position-ids", None),
        ("--dataloader-inter-document-masking", None),
        (f"{LLAMA} --reset-attention-mask", None),
        (f"{LLAMA} --reset-attention-mask --fix-sub-seq-length 8", None),
        (f"{LLAMA} --reset-attention-mask --reset-position-ids --fix-sub-seq-length 8", True),
    ],
)
def test_megatrons_two_resets(more, expected):
    assert flags(more).data.reset_positions is expected and "ANOTHER RUN" not in changes(flags(more))
