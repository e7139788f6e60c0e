"""Steering and its diagnostics on several ranks, and the manual's walk-through."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import steering_support
import support
import test_graphs
import torch
from ranks import on_ranks
from steering_support import saved_steps, stop_after, windows_of
from support import assert_same_run, command, metrics, saved_tensors, series, snapshot
from test_docs import code_blocks, shell_commands

import anygauge
from anygauge.training import learner
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

corpora, make_run = steering_support.corpora, steering_support.make_run
made, own_verdicts = test_graphs.made, test_graphs.own_verdicts

MEASURES = ("train.log_layers_every=2", "train.steps=2")


def train(job):
    return anygauge.train(job, quiet=True).output


def diagnostics(run):
    return {(line["step"], key): value for line in metrics(run) for key, value in line.items() if "/" in key}


def norms_by_layer(tensors):
    layers = {}
    for name, tensor in tensors.items():
        layer = ".".join(name.split(".")[: 3 if ".layers." in name else -1])
        layers.setdefault(layer, []).append(tensor.detach().double().flatten())
    return {layer: torch.cat(parts).norm().item() for layer, parts in layers.items()}


@pytest.mark.parametrize("implementation", ["auto", "transformers"])
def test_the_diagnostics_are_those_of_transformers_and_change_nothing(make_run, model_folder, implementation):
    settings = ("train.steps=1", "optimizer.weight_decay=0.1", f"model.implementation={implementation}")
    run = train(make_run(*settings, "train.log_layers_every=1", "parallel.micro_batch_tokens=16"))
    (line,), model, examples = metrics(run), support.load_reference(model_folder()), {"a": [], "b": []}
    for each in anygauge.documents(run, 1, quiet=True):
        examples[Path(each["source"]).name].append((np.array(each["ids"]), np.arange(9) > 0))
    expected = {f"loss/{name}": support.reference_loss(model, own).item() for name, own in examples.items()}
    support.reference_loss(model, examples["a"] + examples["b"]).backward()
    before, after = dict(model.named_parameters()), saved_tensors(run / "model")
    for kind, tensors in {
        "grad_norm": {name: each.grad for name, each in before.items()},
        "weight_norm": after,
        "update_norm": {name: after[name] - before[name] for name in before},
    }.items():
        expected |= {f"{kind}/{layer}": norm for layer, norm in norms_by_layer(tensors).items()}
    assert {key: line[key] for key in line if "/" in key} == pytest.approx(expected, rel=1e-5)
    plain = train(make_run(*settings, "parallel.micro_batch_tokens=16", output="plain"))
    torch.testing.assert_close(after, saved_tensors(plain / "model"), rtol=0, atol=0)


def test_a_source_that_a_step_lacks_has_no_loss_and_rows_weigh_by_their_tokens(make_job, rows, tmp_path):
    other = support.write_rows(tmp_path / "other.jsonl", support.chat_rows(3, seed=1))
    job = make_job(f"data.train=[{rows}, {other}]", "data.shuffle=false", "lora.rank=2", "train.log_layers_every=4")
    first, _, mixed, last = metrics(train(job))
    assert first["loss/rows.jsonl"] == pytest.approx(first["loss"]) and "loss/other.jsonl" not in first
    data = gather_inputs(job, Reporter()).datasets.train
    counts = [data.trained_tokens(np.array(each)) for each in ([8, 9], [10, 11])]
    assert np.average([mixed["loss/rows.jsonl"], mixed["loss/other.jsonl"]], weights=counts) == pytest.approx(
        mixed["loss"]
    )
    assert {key for key in last if key.startswith("update")} == {f"update_norm/model.layers.{n}" for n in (0, 1)}


def test_the_diagnostics_make_the_host_read_nothing_inside_a_step(make_run, monkeypatch):
    reads = []

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ in ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "nonzero"):
                reads[-1].append(function.__name__)
            return function(*arguments, **(options or {}))

    def watched(*arguments, real=learner.train_step):
        reads.append([])
        with Reads():
            return real(*arguments)

    monkeypatch.setattr(learner, "train_step", watched)
    assert len(diagnostics(train(make_run(*MEASURES)))) == 2 * 2 + 3 * 5
    train(make_run("train.steps=1", "data.train=mock", "data.weights=null", output="plain"))
    assert reads[0] == reads[1] == reads[2]


def test_a_replayed_graph_gives_each_sources_loss(make_run, made):
    replayed = train(make_run("data.weights=9,1"))
    plain = train(make_run("data.weights=9,1", "parallel.cuda_graphs=false", output="plain"))
    assert sum(graph.replays for graph in made) >= 4 and 8 < len(diagnostics(plain)) < 16
    assert diagnostics(replayed) == pytest.approx(diagnostics(plain), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        support.thorough("llama", 2, ["parallel.replicate=2"]),
        ("llama-tied", 4, ["parallel.pipeline=2", "parallel.shard=2"]),
        ("llama", 4, ["parallel.tensor=2", "parallel.sequence=true", "parallel.ring=2"]),
        ("qwen3-moe", 2, ["parallel.expert=2"]),
    ],
)
def test_the_diagnostics_are_the_same_on_any_layout(make_run, family, ranks, layout):
    alone = diagnostics(train(make_run(*MEASURES, family=family, output="alone")))
    run, *_ = on_ranks(ranks, train, make_run(*MEASURES, *layout, family=family))
    assert len(alone) > 15 and diagnostics(run) == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize("layout", ["parallel.shard=2", support.thorough("parallel.pipeline=2")])
def test_two_ranks_rewind_after_a_spike_as_one_does(make_run, tmp_path, layout):
    tokens = np.arange(21 * 32 + 1) % 5 + 3
    tokens[19 * 32 + 1 : 20 * 32] = np.random.default_rng(0).integers(100, 300, 31)
    settings = [f"data.train={support.write_documents(tmp_path / 'spiky', [tokens])}", "data.weights=null"]
    settings += ["data.shuffle=false", "train.steps=21", "optimizer.lr=3e-2", "checkpoint.every=8"]
    watches = [*settings, "train.spike_sigmas=3", "train.spike_skip=2"]
    run, _ = on_ranks(2, train, make_run(*watches, layout))
    alone = train(make_run(*watches, output="alone"))
    assert [json.loads((each / "run.json").read_text())["skipped"] for each in (run, alone)] == [["19-20"]] * 2
    known, _ = on_ranks(2, train, make_run(*settings, layout, "train.skip_steps=19-20", output="known"))
    assert_same_run(run, known)


def test_a_branch_goes_on_over_other_ranks_than_its_parent(make_run, tmp_path):
    parent = stop_after(make_run(), 3)
    child = anygauge.branch(parent, tmp_path / "child", ["data.weights=1,3", "parallel.tensor=2"], quiet=True)
    run, _ = on_ranks(2, train, child)
    alone = train(make_run("data.phases={after_step: 3, weights: [1, 3]}", output="alone"))
    assert dict(series(run)) == pytest.approx(dict(series(alone)), rel=1e-5)


def test_the_manuals_walk_through_runs_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, rng = code_blocks("docs/steering.md"), random.Random(0)
    Path("base.yaml").write_text(next(text for language, text in blocks if language == "yaml"))
    for name in ("web", "code", "books"):
        Path(f"{name}.txt").write_text(support.sentence(rng, 800, 800))
    inputs, web = gather_inputs(anygauge.load_job("base.yaml"), Reporter()), bytearray(Path("web.txt").read_bytes())
    for index in (each for each in inputs.order.at(23) if each < inputs.datasets.train.sizes[0]):
        web[32 * index + 2 : 32 * index + 30] = b"QZXJ" * 7
    Path("web.txt").write_bytes(web)

    base, cool, said = Path("runs/base"), Path("runs/cool"), {}
    for words in (words for language, text in blocks if language == "sh" for words in shell_commands(text)):
        if words[1] == "branch":
            parent = snapshot(base)
        done = command(*words[1:])
        assert done.exit_code == 0, f"{words}\n{done.output}"
        said[words[1]] = done.output

    first, losses = dict(series(base / "checkpoints/rewound/1")), dict(series(cool))
    assert max(range(15, 31), key=first.get) == 23 and "QZXJQZXJ" in said["documents"]
    assert sorted(losses) == [*range(1, 23), *range(24, 41)] and losses[22] == first[22] and losses[24] != first[24]
    assert snapshot(base) == parent and saved_steps(base) == [10, 20, 25, 30]
    assert len(json.loads((cool / "ranks.json").read_text())) == 2
    assert [rate for _, rate in series(cool, "lr")][-10:] == pytest.approx([3e-4 * left for left in range(10, 0, -1)])
    windows = windows_of(cool, range(1, 41))
    assert len(set(windows)) == len(windows) == 160 and [name for name, _ in windows].count("books.txt") == 20
    models = [anygauge.export(cool / f"checkpoints/step-{step}", str(step), quiet=True).folder for step in (35, 40)]
    early, late = map(saved_tensors, models)
    mean = {name: (early[name] + late[name]) / 2 for name in early}
    torch.testing.assert_close(saved_tensors("runs/cool-model"), mean)
    assert support.load_reference("runs/cool-model").config.model_type == "llama"
