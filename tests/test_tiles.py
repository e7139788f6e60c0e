"""`parallel.recompute=tiled`, with tiles of a few tokens."""

import numpy as np
import pytest
import support
import torch
from ranks import assemble, on_ranks, train_and_record
from support import PeakBytes, load_ours, pack

import anygauge
from anygauge.models.layers import tiles

WIDE = {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 2, "head_dim": 32}


@pytest.fixture
def packs(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_TOKENS", 100)
    return [pack([(ids, np.ones(len(ids), bool)) for ids, _ in support.random_examples([700, 330])])]


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_tiles_save_memory_as_predicted(model_folder, packs, lora):
    peaks = []
    for recompute in ("full", "tiled"):
        with PeakBytes() as counted:
            model = load_ours(model_folder(), lora, init="random", overrides=WIDE)
            model.recompute = recompute
            support.stepper(model, packs)()
        assert 0.95 <= support.predicted_peak(model, packs) / counted.peak <= 1.1
        peaks.append(counted.peak)
    assert peaks[1] < 0.7 * peaks[0]


@pytest.mark.parametrize(("family", "lora"), [("llama-biases", None), ("gemma2", None), ("qwen3", {"rank": 4})])
def test_the_gradients_are_those_without_tiles(model_folder, monkeypatch, family, lora):
    monkeypatch.setattr(tiles, "TILE_TOKENS", 16)
    packs, gradients = [pack(support.random_examples([50, 23]))], []
    for recompute in ("none", "tiled"):
        model = load_ours(model_folder(family), lora)
        torch.manual_seed(0)
        support.randomise_adapters(model)
        model.recompute = recompute
        support.accumulate_gradients(model, packs)
        gradients.append(support.our_gradients(model))
    support.assert_near(*gradients)


def train_in_small_tiles(job):
    tiles.TILE_TOKENS = 16
    return train_and_record(job)


@pytest.mark.parametrize(
    "layout",
    [
        ["parallel.sharding=full"],
        support.thorough(["parallel.tensor=2", "parallel.sequence=true"]),
        support.thorough(["parallel.ring=2"]),
        support.thorough(["parallel.pipeline=2"]),
    ],
)
def test_two_ranks_with_tiles_equal_one_without(model_folder, tmp_path, layout):
    rows = support.write_rows(tmp_path / "rows.jsonl", support.chat_rows(6))
    common = [f"model.source={model_folder()}", f"data.train={rows}", "train.batch_size=6", "train.steps=1"]
    common += ["train.precision=fp32", "launch.device=cpu"]
    alone = on_ranks(1, train_and_record, anygauge.load_job(None, [*common, f"output={tmp_path / 'one'}"]))
    job = anygauge.load_job(None, [*common, *layout, "parallel.recompute=tiled", f"output={tmp_path / 'two'}"])
    tiled = on_ranks(2, train_in_small_tiles, job)
    support.assert_near_or_zero(assemble(tiled, 0, "gradients"), assemble(alone, 0, "gradients"))


@pytest.mark.parametrize(("length", "is_tiled"), [(200_000, False), (500_000, True)])
def test_auto_takes_tiles_only_where_an_example_needs_them(length, is_tiled):
    settings = ["model.source=llama3_8b", f"model.overrides.max_position_embeddings={length}", "data.train=mock"]
    settings += [f"data.seq_len={length}", "train.batch_size=1", "lora.rank=16", "model.quantization=nf4"]
    job = anygauge.load_job(None, [*settings, "launch.procs=1", "parallel.offload_activations=true"])
    plan = anygauge.plan(job, hardware="h100", quiet=True)
    assert plan.fits and (plan.parallel["recompute"] == "tiled") == is_tiled
