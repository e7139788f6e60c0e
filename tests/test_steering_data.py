"""A changed or planned mixture takes each source on from its own place, and a step's documents can be listed."""

import json
import random
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest
import steering_support
import support
from steering_support import stop_after, windows_of
from support import assert_same_run, command, series

import anygauge
from anygauge import InputError
from anygauge.data import course
from anygauge.data.course import Course
from anygauge.data.legs import Batching, DataLeg, SourceFacts, legs_from
from anygauge.data.order import Ramp

corpora, make_run = steering_support.corpora, steering_support.make_run


def leg(after, sizes, weights, batch_size=4, ramp=None, whole_epochs=False, shuffle=True, length=8):
    sources = [SourceFacts(name, name, size, length * size) for name, size in sizes.items()]
    return DataLeg(after, sources, weights, Batching(batch_size, ramp, 3, shuffle, whole_epochs), {})


def taken(order, steps):
    """By source, its examples in the order of the steps."""
    found = {}
    for step in steps:
        everything = [(each.name, place) for each in order.leg_of(step).sources for place in range(each.size)]
        for name, place in (everything[index] for index in order.at(step)):
            found.setdefault(name, []).append(place)
    return found


def test_through_any_changes_a_source_gives_all_its_examples_before_any_comes_again(monkeypatch):
    monkeypatch.setattr(course, "_BLOCK", 7)
    rng = random.Random(0)
    for _ in range(30):
        sizes, legs, after = {name: rng.randint(9, 30) for name in "abcd"}, [], 0
        for _ in range(rng.randint(2, 5)):
            own = {name: sizes[name] for name in rng.sample(sorted(sizes), rng.randint(1, 4))}
            weights = rng.choice([None, [1, *(rng.choice([0, 0.3, 2]) for _ in list(own)[1:])]])
            ramp = rng.choice([None, Ramp(1, 1, 20)])
            legs.append(leg(after, own, weights, rng.randint(2, 8), ramp, whole_epochs=not legs and rng.random() < 0.3))
            after += rng.randint(1, 9)
        order = Course([DataLeg.parse(json.loads(json.dumps(asdict(each)))) for each in legs])
        steps = range(1, after + 10)
        assert order.examples_after(steps[-1]) == sum(len(order.at(step)) for step in steps)
        assert not any(order.reshuffled.values())
        for name, places in taken(order, steps).items():
            for start in range(0, len(places), sizes[name]):
                epoch = places[start : start + sizes[name]]
                assert len(set(epoch)) == len(epoch), legs


def test_a_changed_mixture_has_its_new_shares_and_each_sources_old_order():
    sizes = {"a": 10_000, "b": 10_000}
    changed, straight = (
        Course([leg(0, sizes, [0.7, 0.3]), leg(100, sizes, [0.5, 0.5])]),
        Course([leg(0, sizes, [7, 3])]),
    )
    assert Counter(index // 10_000 for step in range(101, 111) for index in changed.at(step)) == {0: 20, 1: 20}
    whole = taken(straight, range(1, 200))
    for name, places in taken(changed, range(1, 111)).items():
        assert places == whole[name][: len(places)]


def test_longer_windows_go_on_from_the_same_token_or_are_said_to_repeat():
    def longer(shuffle):
        return Course([leg(0, {"a": 200}, None, shuffle=shuffle), leg(5, {"a": 50}, None, shuffle=shuffle, length=32)])

    assert longer(False).at(6).tolist() == [5, 6, 7, 8] and longer(False).reshuffled[5] == []
    assert longer(True).reshuffled[5] == ["a"]
    assert longer(True).tokens_after(7) == 5 * 4 * 8 + 2 * 4 * 32


def test_a_resume_keeps_the_past_and_takes_the_jobs_plan_from_its_checkpoint():
    def legs(step, past, planned):
        made = [[leg(after, {"a": 9, "b": 9}, [1, weight]) for after, weight in each] for each in (past, planned)]
        return [(each.after, each.weights[1]) for each in legs_from(step, *made)]

    plan = [(0, 1), (10, 2), (20, 2), (30, 3)]
    assert all(legs(step, [(0, 1), (10, 2), (30, 3)], plan) == [(0, 1), (10, 2), (30, 3)] for step in range(40))
    assert legs(5, [(0, 1), (8, 2)], [(0, 2)]) == [(0, 1), (5, 2)]
    assert legs(8, [(0, 1), (8, 2)], [(0, 1)]) == [(0, 1)]


def test_a_planned_phase_a_changed_job_and_a_branch_are_one_run(make_run, tmp_path):
    phases = "data.phases=[{after_step: 3, weights: [0.25, 0.75]}]"
    planned = anygauge.train(make_run(phases, output="planned"), quiet=True).output
    stop_after(make_run(), 3)
    child = anygauge.branch(tmp_path / "run", tmp_path / "child", ["data.weights=0.25,0.75"], quiet=True)
    stop_after(make_run("data.weights=0.25,0.75"), 5, accept_changes=True)
    assert_same_run(anygauge.train(make_run("data.weights=0.25,0.75"), quiet=True).output, planned)
    assert_same_run(anygauge.train(child, quiet=True).output, planned)
    windows = windows_of(planned, range(1, 9))
    assert len(set(windows)) == 32 and Counter(name for name, _ in windows[12:]) == {"a.idx": 5, "b.idx": 15}


@pytest.mark.parametrize("stored_before_legs", [False, True])
@pytest.mark.parametrize("weights", ["0.75,0.25", "null"])
def test_a_new_source_repeats_nothing_and_moves_no_split(make_run, corpora, tmp_path, weights, stored_before_legs):
    run = anygauge.train(make_run(f"data.weights={weights}", "data.val_size=10"), quiet=True).output
    before = windows_of(run, range(1, 9))
    if stored_before_legs:
        record = json.loads((run / "run.json").read_text())
        kept = {key: record[key] for key in record.keys() - {"legs", "rewinds", "skipped", "parent"}}
        (run / "run.json").write_text(json.dumps(kept | {"format": 2, "began_in_format": 2}))
    mixture = {"data.train": corpora[::-1], "data.weights": [1, 1, 1], "train.steps": 20}
    child = anygauge.train(anygauge.branch(run, tmp_path / "child", mixture, quiet=True), quiet=True)
    windows = windows_of(child.output, range(1, 21))
    assert windows[:32] == before and len(set(windows)) == 80
    assert Counter(name for name, _ in windows[32:]) == {"a.idx": 16, "b.idx": 16, "c.idx": 16}
    scores = anygauge.evaluate(child.output, ["launch.device=cpu"], quiet=True)["held-out split"]
    assert {name: each.rows for name, each in scores.sources.items()} == {"a": 5, "b": 5, "c": 3}
    assert scores.loss == pytest.approx(child.eval_loss)


def test_a_mended_file_goes_on_from_its_place(make_run, corpora, tmp_path):
    stop_after(make_run(), 3)
    tokens = corpora[0].with_suffix(".bin")
    tokens.write_bytes(bytes(2) + tokens.read_bytes()[2:])
    with pytest.raises(InputError, match="has changed since it trained"):
        anygauge.documents(tmp_path / "run", 1)
    run = anygauge.train(make_run(), accept_changes=True, quiet=True).output
    assert windows_of(run, range(4, 9)) == windows_of(anygauge.train(make_run(output="whole")).output, range(4, 9))


def test_the_listed_documents_are_in_the_files_and_give_the_steps_losses(make_job, model_folder, tmp_path):
    rng = random.Random(0)
    texts = {name: [support.sentence(rng, 2, 12) for _ in range(30)] for name in ("web.jsonl", "code.jsonl")}
    files = [support.write_rows(tmp_path / name, [{"text": text} for text in own]) for name, own in texts.items()]
    settings = [f"data.train={list(map(str, files))}", "data.weights=1,1", "data.seq_len=12", "train.steps=3"]
    run = anygauge.train(make_job(*settings, "optimizer.lr=0"), quiet=True).output
    found = [json.loads(line) for line in command("documents", run, 2, "--json").stdout.splitlines()]
    assert found == anygauge.documents(run, 2, quiet=True) and len(found) > 4
    examples = {}
    for each in found:
        whole = texts[each["file"].rpartition("/")[2]][each["document"] - 1] + "<|im_end|>"
        assert whole.startswith(each["text"]) if each["start"] == 0 else each["text"] in whole
        examples.setdefault(each["example"], []).extend(each["ids"])
    batch = [(np.array(ids), np.arange(13) > 0) for ids in examples.values()]
    loss = support.reference_loss(support.load_reference(model_folder()), batch)
    assert dict(series(run))[2] == pytest.approx(loss.item(), rel=1e-5)
    assert command("documents", run, 4).exit_code == command("documents", tmp_path, 1).exit_code == 2


@pytest.mark.parametrize("mode", ["rows", "packs"])
def test_an_epochs_steps_list_each_row_once(make_job, mode):
    result = anygauge.train(make_job(f"data.mode={mode}", "data.seq_len=200"), quiet=True)
    found = [each for step in range(result.steps) for each in anygauge.documents(result.output, step + 1, quiet=True)]
    assert sorted(each["document"] for each in found) == list(range(1, 11))
    assert all(support.chat_rows(10)[each["document"] - 1]["output"] in each["text"] for each in found)


def test_a_length_in_tokens_follows_the_batch_size(make_run, tmp_path):
    result = anygauge.train(make_run("train.steps=null", "train.tokens=0.2K"), quiet=True)
    assert (
        result.steps == 200 // 32 == anygauge.plan(make_run("train.steps=null", "train.tokens=2e2"), quiet=True).steps
    )
    job = anygauge.branch(result.output, tmp_path / "child", ["train.batch_size=8", "train.tokens=400"], quiet=True)
    child = anygauge.train(job, quiet=True).output
    assert [tokens for _, tokens in series(child, "tokens")] == [32] * 6 + [64] * 3
    assert len(set(windows_of(child, range(1, 10)))) == 48


def test_rounds_of_grpo_refuse_a_changing_mixture(make_job, rows):
    settings = ["train.method=grpo", "grpo.rewards=exact_match", "grpo.passes=2", f"data.train=[{rows}, {rows}]"]
    with pytest.raises(InputError, match="mixture and batch size can't change"):
        anygauge.train(make_job(*settings, "data.phases={after_step: 1, weights: [1, 3]}"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.phases=[{after_step: 3, weights: [1]}]", "has 1 weights"),
        ("data.phases=[{step: 3, weights: [1, 1]}]", "write each phase as"),
        ("data.phases=[{after_step: 3, weights: [1, 1]}, {after_step: 3, weights: [1, 2]}]", "a later after_step"),
        ("data.weights=0,0", "at least one weight"),
        ("train.skip_steps=9-3", "neither a step"),
        ("train.tokens=3X", "train.tokens can't be"),
    ],
)
def test_a_wrong_key_is_refused(make_run, setting, message):
    with pytest.raises(InputError, match=message):
        make_run(setting)
