"""GLM-5's layers that take another's selected keys. The tests of every family cover its logits and gradients."""

import itertools
import random

import numpy as np
import pytest
import support
from support import PeakBytes, accumulate_gradients, assert_near, load_ours, our_gradients, pack
from test_megatron import LATENT, LLAMA, flags, spec
from transformers import AutoConfig

from anygauge import InputError
from anygauge.job.schema import ModelSection, ParallelSection
from anygauge.models.layers import mla
from anygauge.models.spec import ModelSpec
from anygauge.parallel.layout import choose_layout

EXAMPLES = support.random_examples([9, 41, 2])
SIZES = support.SHAPE | support.DEEPSEEK | support.INDEXER
del SIZES["num_key_value_heads"]


def config_of(**keys):
    return ModelSpec.find(ModelSection(source="glm_moe_dsa", init="random", overrides=SIZES | keys), None).config


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
        {"index_topk_freq": 3},
        {"index_topk_pattern": "FSFFS" * 2},
    ],
)
def test_the_layers_with_an_indexer_are_transformers(keys):
    kinds = AutoConfig.for_model("glm_moe_dsa", num_hidden_layers=10, **keys).indexer_types
    assert config_of(num_hidden_layers=10, **keys).stage_starts == tuple(np.flatnonzero(np.array(kinds) == "full"))


@pytest.mark.parametrize(
    ("pattern", "message"), [("SF", "first layer"), ("F", "for each layer"), ("FC", "an F or an S")]
)
def test_a_pattern_that_cannot_work_is_refused(pattern, message):
    with pytest.raises(InputError, match=message):
        config_of(index_topk_pattern=pattern)


def test_no_stage_starts_with_a_layer_that_borrows():
    rng = random.Random(0)
    for _ in range(30):
        pattern = "FFFF" + "".join(rng.choices("FSS", k=rng.randrange(12)))
        config = config_of(num_hidden_layers=len(pattern), index_topk_pattern=pattern)
        asked = ParallelSection(pipeline=2, pipeline_schedule=rng.choice(["1f1b", "interleaved", "zero_bubble"]))
        *starts, depth = itertools.accumulate(choose_layout(asked, 2, config, 64).stage_layers)
        assert depth == len(pattern) and {pattern[each] for each in starts} == {"F"}
    config = config_of(num_hidden_layers=4, index_topk_pattern="FSSF")
    with pytest.raises(InputError, match=r"(?s)with layer 2, which takes.*stage_layers=3,1"):
        choose_layout(ParallelSection(pipeline=2, stage_layers=[2, 2]), 2, config, 64)
    with pytest.raises(InputError, match="2 groups of layers"):
        choose_layout(ParallelSection(pipeline=4), 4, config, 64)


def test_keys_are_selected_once_for_a_group_even_when_it_is_recomputed(model_folder, monkeypatch):
    calls, select = [], mla.select_keys
    monkeypatch.setattr(mla, "select_keys", lambda *given: calls.append(1) or select(*given))
    model = load_ours(model_folder("glm5"), train={})
    model.recompute = "full"
    accumulate_gradients(model, [pack(EXAMPLES)])
    assert len(calls) == 2


def test_the_indexers_weight_scales_only_their_gradients(model_folder):
    gradients = []
    for weight in (1, 0.01):
        accumulate_gradients(
            model := load_ours(model_folder("glm5"), train={"indexer_loss_weight": weight}), [pack(EXAMPLES)]
        )
        gradients.append(our_gradients(model))
    assert {name.split(".")[2] for name in gradients[0] if ".indexer." in name} == {"0", "2"}
    assert_near(
        gradients[1], {name: each * (0.01 if ".indexer." in name else 1) for name, each in gradients[0].items()}
    )
    with pytest.raises(InputError, match="no indexer learns"):
        load_ours(model_folder("llama"), train={"indexer_loss_weight": 0.5})


def test_the_predicted_peak_meets_the_real_one():
    packs = [pack([(ids, np.ones(len(ids), bool)) for ids, _ in support.random_examples([400, 624])])]
    overrides = {"model_type": "glm_moe_dsa", "num_hidden_layers": 4, "index_topk_pattern": "FSFS"}
    with PeakBytes() as counted:
        model = load_ours("tiny_deepseek_v32", init="random", train={}, overrides=overrides)
        support.stepper(model, packs)()
    assert 0.95 <= support.predicted_peak(model, packs) / counted.peak <= 1.1


@pytest.mark.parametrize(
    ("more", "starts"),
    [
        ("--enable-dsa-indexer --index-topk-freq 4 --index-skip-topk-offset 3", (0, 1, 2, 6)),
        ("--enable-dsa-indexer --index-topk-freq 3", (0, 1, 4, 7)),
        ("--enable-dsa-indexer --index-topk-pattern CSSCSSSS", (0, 3)),
        ("--experimental-attention-variant dsa --dsa-indexer-topk-freq 4", (0, 4)),
        ("--enable-dsa-indexer --apply-rope-no-in-complex", tuple(range(8))),
    ],
)
def test_megatrons_and_mindspeeds_flags_give_the_same_layers_an_indexer(more, starts):
    job = flags(f"{LLAMA} {LATENT} --q-lora-rank 8 --num-layers 8 {more}")
    assert (job.model.source, spec(job).config.stage_starts) == ("glm_moe_dsa", starts)
