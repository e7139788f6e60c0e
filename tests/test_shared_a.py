"""`lora.shared_a` against PEFT, whose separate A matrices are tied for the comparison."""

import re

import pytest
import support
from peft import PeftModel
from ranks import on_ranks
from support import assert_near, load_ours, load_reference, pack, random_examples, thorough

import anygauge
from anygauge import InputError
from anygauge.parallel.placement import placed_parameters

SHARED = ["lora.rank=4", "lora.shared_a=true", "optimizer.lr=1e-2", "optimizer.eps=1e-3", "train.steps=3"]


def first_of(name):
    return re.sub(r"[kv]_proj(?=.lora_A)", "q_proj", re.sub(r"up_proj(?=.lora_A)", "gate_proj", name))


@pytest.mark.parametrize("targets", ["all", "q_proj,v_proj,down_proj"])
def test_it_saves_a_peft_adapter_and_a_gets_the_sum_of_pefts_gradients(make_job, model_folder, targets):
    result = anygauge.train(make_job(*SHARED, f"lora.targets={targets}"), quiet=True)
    theirs = PeftModel.from_pretrained(load_reference(model_folder()), result.model, is_trainable=True)
    saved = {name.removeprefix("base_model.model."): each for name, each in support.saved_tensors(result.model).items()}
    assert all(each.equal(saved[first_of(name)]) for name, each in saved.items())
    ours = load_ours(model_folder(), {"rank": 4, "shared_a": True, "targets": targets})
    for parameter, placement in placed_parameters(ours):
        for piece, view in placement.split(parameter) if parameter.requires_grad else ():
            view.copy_(saved[piece.name])
    examples, expected = random_examples([9, 30]), {}
    support.accumulate_gradients(ours, [pack(examples)])
    support.reference_loss(theirs, examples).backward()
    for name, gradient in support.reference_gradients(theirs).items():
        expected[first_of(name)] = expected.get(first_of(name), 0) + gradient
    assert len(expected) < len(saved)
    assert_near(support.our_gradients(ours), expected)


def test_each_expert_shares_its_own_and_the_saved_adapter_scores_as_the_run_did(make_job):
    result = anygauge.train(make_job(*SHARED, "data.val_size=2", family="qwen3-moe"), quiet=True)
    saved = support.saved_tensors(result.model)
    of_up = [name for name in saved if ".experts." in name and "up_proj.lora_A" in name]
    assert of_up and all(saved[name].equal(saved[first_of(name)]) for name in of_up)
    assert not saved[of_up[0]].equal(saved[of_up[1]])
    (score,) = anygauge.evaluate(result.output, quiet=True).values()
    assert score.loss == pytest.approx(support.series(result.output, "eval_loss")[-1][1], rel=1e-5)


def train(job):
    return anygauge.train(job, quiet=True).output


@pytest.mark.parametrize("layout", ["parallel.tensor=2", thorough("parallel.expert=2")])
def test_it_is_the_same_run_on_other_layouts(make_job, layout):
    alone = train(make_job(*SHARED, family="qwen3-moe", output="alone"))
    run, _ = on_ranks(2, train, make_job(*SHARED, layout, family="qwen3-moe"))
    assert dict(support.series(run, "grad_norm")) == pytest.approx(dict(support.series(alone, "grad_norm")), rel=1e-4)
    support.assert_near_or_zero(*(support.saved_tensors(each / "model") for each in (run, alone)))


def test_it_is_refused_where_nothing_could_be_shared(make_job):
    with pytest.raises(InputError, match="only for our own families"):
        train(make_job(*SHARED, "model.implementation=transformers"))
    adapter = train(make_job("lora.rank=4", "train.steps=1", output="first"))
    with pytest.raises(InputError, match="for a new adapter"):
        train(make_job(*SHARED, f"lora.adapter={adapter}"))
