"""Generating for many prompts at once, against transformers and against one prompt at a time."""

import pytest
import support
import torch
from ranks import on_ranks
from support import load_ours, thorough
from test_other_models import folder  # noqa: F401

from anygauge.devices.device import choose_compute
from anygauge.generation.sampler import Sampling, batch_that_fits, in_order, stream
from anygauge.models.weights.starting import StartingWeights
from anygauge.parallel.layout import choose_layout
from anygauge.parallel.mesh import Mesh
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs
from anygauge.training.run.loading import build_engine, connect

PROMPTS = [ids.tolist() for ids, _ in support.random_examples([9, 2, 23, 1, 14])]
SEEDS = range(len(PROMPTS))
ENDING_APART = Sampling(12, stop_ids=range(0, 300, 5))
FAMILIES = ["llama3", "mistral", "qwen3-moe", "deepseek-v3", "deepseek-v32", "mamba2-groups"]


def generate(model, prompts, sampling, seeds):
    return list(in_order(stream(model, prompts, sampling, seeds)))


def assert_same(ours, expected):
    assert [each.ids for each in ours] == [each.ids for each in expected]
    for one, other in zip(ours, expected, strict=True):
        assert one.log_probabilities == pytest.approx(other.log_probabilities, abs=1e-4)


def assert_greedy_by(reference, completions):
    """One pass of transformers over each finished text must choose the same tokens."""
    assert len({len(each.ids) for each in completions}) > 1
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + completion.ids[:-1]])).logits[0, len(prompt) - 1 :]
        best = logits.log_softmax(1).max(1)
        assert completion.ids == best.indices.tolist()
        assert completion.log_probabilities == pytest.approx(best.values.tolist(), abs=1e-4)
        stops = [token in ENDING_APART.stop_ids for token in completion.ids]
        assert not any(stops[:-1]) and (stops[-1] or len(stops) == ENDING_APART.max_tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_greedy_batch_equals_transformers(model_folder, family):
    completions = generate(load_ours(model_folder(family)).eval(), PROMPTS, ENDING_APART, SEEDS)
    assert_greedy_by(support.load_reference(model_folder(family)), completions)


@pytest.mark.parametrize("kind", ["phimoe", "falcon_mamba"])
def test_a_greedy_batch_on_transformers_code(folder, kind):  # noqa: F811
    completions = generate(load_ours(folder(kind)).eval(), PROMPTS, ENDING_APART, SEEDS)
    assert_greedy_by(support.load_reference(folder(kind)), completions)


MANY = [ids.tolist() for ids, _ in support.random_examples([9, 2, 23, 1, 14, 3, 30, 1, 7, 12, 5] * 2, seed=1)]


def assert_any_batch_size_writes_the_same(model, temperature=0.0):
    sampling, sizes = Sampling(12, temperature, ENDING_APART.stop_ids), []
    alone = [generate(model, [prompt], sampling, [seed])[0] for seed, prompt in enumerate(MANY)]
    own = model.next_logits
    model.next_logits = lambda new, cache: sizes.append(len(new)) or own(new, cache)
    for size in (3, 10):
        sizes.clear()
        assert_same(list(in_order(stream(model, MANY, sampling, range(len(MANY)), batch_size=size))), alone)
        assert max(sizes) == size


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3.5", "gemma4-small", "gpt-oss", "phi4-mini"])
def test_waiting_prompts_take_the_places_of_those_that_end(model_folder, family):
    assert_any_batch_size_writes_the_same(load_ours(model_folder(family)).eval(), 0.7)


@pytest.mark.parametrize("kind", ["phimoe", "cohere2"])
def test_an_attention_model_on_transformers_code_generates_in_batches(folder, kind):  # noqa: F811
    model = load_ours(folder(kind)).eval()
    assert_greedy_by(support.load_reference(folder(kind)), generate(model, PROMPTS, ENDING_APART, SEEDS))
    assert_any_batch_size_writes_the_same(model)


def test_the_batch_stays_full_while_prompts_wait(model_folder):
    model, sizes = load_ours(model_folder()).eval(), []
    own = model.next_logits
    model.next_logits = lambda new, cache: sizes.append((len(new), any(cache.lengths))) or own(new, cache)
    list(stream(model, MANY, ENDING_APART, range(len(MANY)), batch_size=4))
    last_to_join = max(index for index, (_, goes_on) in enumerate(sizes) if not goes_on)
    assert {size for size, goes_on in sizes[:last_to_join] if goes_on} == {4}


def test_the_batch_is_as_large_as_the_memory_allows(model_folder, monkeypatch):
    model = load_ours(model_folder()).eval()
    config = support.load_reference(model_folder()).config
    cached = 4 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 10_000
    monkeypatch.setattr("anygauge.generation.sampler.free_memory", lambda device: 3 * 5.5 * cached)
    assert [batch_that_fits(model, tokens) for tokens in (10, 10_000, 10**6)] == [64, 5, 1]


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_a_completion_does_not_depend_on_its_batch(model_folder, temperature):
    model, sampling = load_ours(model_folder("mistral")).eval(), Sampling(12, temperature, ENDING_APART.stop_ids)
    alone = [generate(model, [prompt], sampling, [seed])[0] for prompt, seed in zip(PROMPTS, SEEDS, strict=True)]
    assert_same(generate(model, PROMPTS, sampling, SEEDS), alone)


def test_tokens_are_drawn_as_often_as_the_temperature_says(model_folder):
    model, draws = load_ours(model_folder()).eval(), 4000
    completions = generate(model, [PROMPTS[1]] * draws, Sampling(1, 0.3), range(draws))
    with torch.no_grad():
        expected = (support.load_reference(model_folder())(torch.tensor(PROMPTS[1:2])).logits[0, -1] / 0.3).softmax(0)
    counts = torch.tensor([each.ids[0] for each in completions]).bincount(minlength=len(expected))
    deviation = (draws * expected * (1 - expected)).sqrt()
    assert ((counts - draws * expected).abs() < 4 * deviation + 2).all() and (counts > 0).sum() > 5


def test_a_completion_ends_at_the_model_s_last_position(model_folder):
    model = load_ours(model_folder(), overrides={"max_position_embeddings": 25}).eval()
    assert [len(each.ids) for each in generate(model, PROMPTS, Sampling(12), SEEDS)] == [12, 12, 2, 12, 11]
    with pytest.raises(ValueError, match="room for one more"):
        generate(model, [[5] * 25], Sampling(12), [0])


def generate_on_ranks(job, shares):
    inputs, compute = gather_inputs(job, Reporter()), choose_compute(job.launch, "fp32")
    layout = choose_layout(job.parallel, 2, inputs.model.config, 64)
    mesh = connect(Mesh.of(layout, torch.distributed.get_rank()), job, compute.device)
    engine = build_engine(job, inputs.spec, inputs.loss, mesh, compute, "none", job.parallel.sharding == "full")
    StartingWeights(inputs.spec, inputs.model, job.train.seed).load(engine.modules)
    engine.evaluating(True)
    own = PROMPTS[shares[mesh.data.rank]]
    return generate(engine.stages[0], own, ENDING_APART, range(len(own)))


UNEVEN, ONE_IDLE, SHARED = (slice(4), slice(4, 5)), (slice(0), slice(5)), (slice(5),) * 2


@pytest.mark.parametrize(
    ("family", "layout", "shares"),
    [
        ("llama", "shard=2 sharding=full", UNEVEN),
        ("llama", "tensor=2 sequence=false", SHARED),
        thorough("qwen3-moe", "shard=2 expert=2", ONE_IDLE),
        thorough("deepseek-v32", "tensor=2 sequence=false", SHARED),
        thorough("mamba2", "tensor=2 sequence=false", SHARED),
        thorough("mamba2-groups", "tensor=2 sequence=false", SHARED),
    ],
)
def test_two_ranks_write_what_one_process_does(make_job, model_folder, family, layout, shares):
    job = make_job(*(f"parallel.{key}" for key in layout.split()), family=family)
    expected = generate(load_ours(model_folder(family)).eval(), PROMPTS, ENDING_APART, SEEDS)
    for completions, share in zip(on_ranks(2, generate_on_ranks, job, shares), shares, strict=True):
        assert_same(completions, expected[share])
