"""GRPO: against TRL's trainer on the same samples, on several layouts, and across a resume."""

import json
import math
import os
import re
import statistics
from pathlib import Path

import numpy as np
import pytest
import support
import torch
from attention_stand_ins import install_flash
from ranks import assemble, on_ranks, train_and_record
from support import assert_near_or_zero, series, thorough
from vllm_stand_in import VllmStandIn

import anygauge
from anygauge.kernels.attention import shared_prefix
from anygauge.kernels.attention.options import AttentionOptions
from anygauge.kernels.attention.shared_prefix import SharedPrefixes, shared_prefix_attention
from anygauge.kernels.dispatch import Fast
from anygauge.models.decoder import Decoder
from anygauge.training.batches import grpo, sampled
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

pytestmark = pytest.mark.usefixtures("fp32_cpu")

HERE = Path(__file__).with_name("hooks") / "rewards.py"
ROWS = [
    {"prompt": [{"role": "user", "content": row["instruction"]}], "answer": row["output"], "number": number}
    for number, row in enumerate(support.chat_rows(12))
]
GRPO = ["train.method=grpo", "grpo.samples=4", "grpo.max_tokens=9", "train.batch_size=4", "train.steps=3"]
GRPO += [
    "schedule.shape=constant",
    "optimizer.eps=1e-3",
    "optimizer.lr=5e-4",
    "optimizer.clip_norm=0",
    "data.shuffle=false",
]


@pytest.fixture
def rows(tmp_path):
    return support.write_rows(tmp_path / "prompts.jsonl", ROWS)


@pytest.fixture(scope="session")
def model_folder(model_folder, tmp_path_factory):
    """With many stop tokens, so that a random model's answers have all lengths."""
    made = {}

    def folder(family="llama"):
        if family not in made:
            made[family] = copy = tmp_path_factory.mktemp(family)
            for file in model_folder(family).iterdir():
                (copy / file.name).write_bytes(file.read_bytes())
            (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, *range(20, 60)]}))
        return made[family]

    return folder


@pytest.fixture
def make_job(make_job):
    return lambda *settings, **options: make_job(*GRPO, "grpo.rewards=uneven", *settings, **options)


def with_samples(job):
    """Also the answers of each round."""
    rounds, real = [], sampled.SampledSource._sample

    def sample(self, *arguments):
        rounds.append(rollouts := real(self, *arguments))
        return rollouts

    sampled.SampledSource._sample = sample
    steps = train_and_record(job, code=HERE)
    return steps, [[each.ids[each.span(at)].tolist() for at in range(len(each.lengths))] for each in rounds]


def train(job):
    return anygauge.train(job, code=HERE, quiet=True)


AS_IN_TRL = {
    "DAPO": (
        ["grpo.mask_cut=true", "grpo.passes=3", "grpo.clip_low=0.02", "grpo.clip_high=0.03"],
        {"mask_truncated_completions": True, "num_iterations": 3, "epsilon": 0.02, "epsilon_high": 0.03},
    ),
    "GRPO": (
        ["grpo.mean_over=answers", "grpo.kl_weight=0.5", "grpo.temperature=0.7"],
        {"loss_type": "grpo", "beta": 0.5, "temperature": 0.7},
    ),
    "Dr. GRPO": (
        ["grpo.mean_over=max_tokens", "grpo.scale_advantages=none", "lora.rank=4", "grpo.kl_weight=0.3"],
        {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.3},
    ),
    "GSPO": (
        [
            "grpo.ratio=sequence",
            "grpo.mean_over=answers",
            "grpo.passes=3",
            "grpo.clip_low=0.15",
            "grpo.scale_advantages=batch",
        ],
        {
            "importance_sampling_level": "sequence",
            "loss_type": "grpo",
            "num_iterations": 3,
            "epsilon": 0.15,
            "scale_rewards": "batch",
        },
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", AS_IN_TRL)
def test_losses_and_gradients_equal_trls_on_the_same_samples(make_job, model_folder, tmp_path, name):
    from datasets import Dataset
    from hooks import rewards
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    settings, options = AS_IN_TRL[name]
    settings = [*settings, "grpo.rewards=uneven,sometimes,later", "grpo.reward_weights=1,0.5,-2"]
    job = make_job(*settings, "parallel.micro_batch_tokens=48")
    ((recorded, rounds),) = on_ranks(1, with_samples, job)
    model, gradients = support.load_reference(model_folder()), []
    if job.lora:  # a run at rate 0 leaves the adapter that both start from
        start = train(make_job(*settings, "optimizer.lr=0", "train.steps=1", output="start"))
        model = support.load_reference(model_folder(), start.model, trainable=True)

    class Recorder(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.append({name: each.clone() for name, each in support.reference_gradients(model).items()})

    class OnOurSamples(GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            return rounds.pop(0), None, None

    same = {"learning_rate": 5e-4, "adam_epsilon": 1e-3, "max_grad_norm": 0, "max_steps": 3, "num_generations": 4}
    same |= {"lr_scheduler_type": "constant", "per_device_train_batch_size": 16, "shuffle_dataset": False}
    same |= {"max_completion_length": 9, "reward_weights": [1, 0.5, -2]}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "logging_steps": 1}
    trainer = OnOurSamples(
        model,
        [rewards.uneven, rewards.sometimes, rewards.later],
        GRPOConfig(str(tmp_path / "theirs"), **same, **plain, **options, disable_tqdm=True),
        Dataset.from_list(ROWS),
        processing_class=AutoTokenizer.from_pretrained(model_folder()),
        callbacks=[Recorder()],
    )
    trainer.train()
    theirs = [line for line in trainer.state.log_history if "loss" in line]
    keys = {
        "loss": "loss",
        "reward": "reward",
        "reward_std": "reward_std",
        "reward/sometimes": "rewards/sometimes/mean",
    }
    keys |= {"kl": "kl", "answer_tokens": "completions/mean_length", "cut_share": "completions/clipped_ratio"}
    for ours, line in zip(support.metrics(job.output), theirs, strict=True):
        shared = {own: line[key] for own, key in keys.items() if key in line}
        assert {key: ours[key] for key in shared} == pytest.approx(shared, rel=1e-4, abs=1e-5)
    if job.grpo.passes > 1:
        assert 0 < series(job.output, "clipped_share")[-1][1] < 1
    elif name == "GRPO":
        assert series(job.output, "entropy")[0][1] == pytest.approx(theirs[0]["entropy"], rel=1e-4)
    for step, expected in enumerate(gradients):
        assert_near_or_zero(assemble([recorded], step, "gradients"), expected)


ROUNDS = ["grpo.steps_per_round=2", "grpo.passes=2", "grpo.kl_weight=0.2", "grpo.ratio=sequence", "grpo.top_p=0.9"]


@pytest.mark.parametrize(
    ("family", "settings", "ranks", "layout"),
    [
        ("llama", ROUNDS, 2, ["parallel.sharding=full"]),
        ("qwen3", ["lora.rank=4", "grpo.kl_weight=0.2"], 2, ["parallel.tensor=2"]),
        ("qwen3-moe", ROUNDS, 2, ["parallel.expert=2"]),
        ("llama", ["train.batch_size=1", "data.shuffle=true"], 3, ["parallel.answers_at_once=1"]),
        thorough("qwen3-moe", ["lora.rank=4"], 4, ["parallel.expert=4", "parallel.tensor=2"]),
        thorough("llama", ROUNDS, 4, ["parallel.replicate=2", "parallel.shard=1", "parallel.tensor=2"]),
        thorough("mamba2", [], 2, []),
        thorough("llama", ["lora.rank=4", "model.implementation=transformers", "grpo.kl_weight=0.2"], 2, []),
    ],
)
def test_every_layout_samples_and_learns_the_same(make_job, tmp_path, family, settings, ranks, layout):
    settings = [*settings, "data.val_size=3"]
    ((alone, expected),) = on_ranks(1, with_samples, make_job(*settings, family=family, output="alone"))
    results = on_ranks(
        ranks, with_samples, make_job(*settings, *layout, "parallel.micro_batch_tokens=50", family=family)
    )
    assert all(rounds == expected for _, rounds in results)
    for step in range(3):
        assert_near_or_zero(
            assemble([steps for steps, _ in results], step, "gradients"), assemble([alone], step, "gradients")
        )
    for key in ("loss", "reward", "entropy", "tokens", "eval_reward", "kl"):
        assert dict(series(tmp_path / "run", key)) == pytest.approx(dict(series(tmp_path / "alone", key)), 1e-4, 1e-5)


@pytest.mark.parametrize(
    "family", ["mistral", "gpt-oss", "gemma2", "gemma4-small", thorough("qwen3-moe"), thorough("olmo3")]
)
def test_answers_that_share_their_prompt_have_the_gradients_of_separate_rows(make_job, family):
    def run(tokens):
        job = make_job("train.steps=1", f"parallel.micro_batch_tokens={tokens}", family=family, output=str(tokens))
        ((steps, _),) = on_ranks(1, with_samples, job)
        return assemble([steps], 0, "gradients"), json.loads(Path(job.output, "ranks.json").read_text())[0]["tokens"]

    (shared, few), (apart, many) = run(4096), run(1)
    assert_near_or_zero(shared, apart)
    assert few < many / 2


@pytest.mark.parametrize("window", [None, 5])
def test_flash_attention_is_given_shared_prompts_rightly(monkeypatch, switch_on, window):
    lengths, prefixes = (7, 3, 9, 4, 5, 1, 2), (0, 7, 7, 0, 0, 5, 0)
    shared, options = SharedPrefixes(lengths, prefixes, torch.from_numpy), AttentionOptions(window)
    torch.manual_seed(0)
    qkv = [torch.randn(sum(lengths), heads, 8, requires_grad=True) for heads in (4, 2, 2)]

    def results():
        out = shared_prefix_attention(*qkv, shared, options)
        return out, *torch.autograd.grad(out.square().sum(), qkv)

    plain = results()
    install_flash(monkeypatch.setattr, fp32=True)
    switch_on([Fast.FLASH])
    monkeypatch.setattr(shared_prefix, "causal_attention", None)
    torch.testing.assert_close(results(), plain)


def test_a_prompt_is_read_once_and_a_group_with_equal_rewards_is_not_trained_on(make_job, monkeypatch, tmp_path):
    passes, real = [], Decoder.hidden_states

    def hidden_states(self, x, *rest):
        passes.append((torch.is_grad_enabled(), len(x)))
        return real(self, x, *rest)

    monkeypatch.setattr(Decoder, "hidden_states", hidden_states)
    job = make_job("train.steps=1", "train.batch_size=2", "grpo.max_tokens=1", "parallel.answers_at_once=8")
    train(job)
    first, second = gather_inputs(job, Reporter()).datasets.train.lengths(np.arange(2))
    assert passes[:2] == [(False, first + second), (True, first - 1 + 4)]
    assert series(job.output, "equal_group_share") == [(1, 0.5)]


def test_a_step_in_which_nothing_can_be_learned_is_still_taken(make_job):
    job = make_job("grpo.rewards=pattern", "grpo.pattern=never seen", "lora.rank=4")
    assert train(job).loss == 0 and series(job.output, "grad_norm") == [(1, 0), (2, 0), (3, 0)]


@pytest.mark.parametrize(
    "settings", [ROUNDS, ["lora.rank=4", "lora.dropout=0.1", "model.quantization=nf4", "grpo.kl_weight=0.1"]]
)
def test_a_resume_is_exact_even_within_a_round(make_job, tmp_path, settings):
    settings = [*settings, "data.val_size=2", "train.eval_every=3"]
    whole = train(make_job(*settings, "train.steps=6", output="whole"))
    train(make_job(*settings, "train.steps=3"))
    with (tmp_path / "run/samples.jsonl").open("a") as file:
        file.write('{"step": 6, "answer": "of a step that was lost"}\n{"ste')
    support.assert_same_run(train(make_job(*settings, "train.steps=6")).output, whole.output)
    assert (tmp_path / "run/samples.jsonl").read_text() == (tmp_path / "whole/samples.jsonl").read_text()


@pytest.mark.parametrize(("fault", "message"), [("raises", "failed .*KeyError.*rewards.py"), ("nan", "returned nan")])
def test_a_reward_that_fails_stops_the_run_saved_and_names_the_row(make_job, monkeypatch, tmp_path, fault, message):
    whole = train(make_job("grpo.rewards=broken", output="whole"))
    monkeypatch.setenv("REWARD_FAULT", fault)
    with pytest.raises(anygauge.RunError, match=f"(?s)broken {message}.*step-000001") as caught:
        train(make_job("grpo.rewards=broken"))
    assert "prompts.jsonl, line 6" in str(caught.value)
    monkeypatch.delenv("REWARD_FAULT")
    support.assert_same_run(train(make_job("grpo.rewards=broken")).output, whole.output)


def failure_of(job):
    os.environ["REWARD_FAULT"] = "raises"
    with pytest.raises(anygauge.RunError) as caught:
        train(job)
    return str(caught.value)


def test_a_reward_that_fails_on_one_rank_stops_all_after_a_save(make_job):
    # Both ranks learn of the failure, and whichever is first tells it.
    short, told = sorted(on_ranks(2, failure_of, make_job("grpo.rewards=broken")), key=len)
    assert "line 6" in told and "step-000001" in told and "another rank failed" in short


def test_the_built_in_rewards_score_as_the_docs_say(make_job, tmp_path):
    seen = []

    def look(prompts, completions, completion_ids, **columns):
        seen.extend(zip(prompts, completions, completion_ids, columns["Gold"], columns["rare"], strict=True))
        columns["log_metric"]("calls", 1)
        columns["log_extra"]("size", list(map(len, completion_ids)))
        return torch.zeros(len(prompts))

    rows = support.write_rows(tmp_path / "q.jsonl", [{"Q": "red", "Gold": "e"}, {"Q": "blue", "Gold": 7, "rare": [1]}])
    settings = [f"data.train={rows}", "data.columns={prompt: Q, completion: Gold}", "train.steps=1", "grpo.samples=16"]
    settings += ["grpo.rewards=look,pattern,length,chrf", "grpo.pattern=[a-m]", "grpo.free_tokens=4"]
    anygauge.train(job := make_job(*settings), code=look, quiet=True)
    assert [(prompt, gold, rare) for prompt, _, _, gold, rare in seen[::16]] == [("red", "e", None), ("blue", 7, [1])]
    (line,) = support.metrics(job.output)
    assert line["reward/pattern"] == np.mean([bool(re.search("[a-m]", text)) for _, text, *_ in seen]) > 0
    assert line["reward/length"] == pytest.approx(-np.mean([max(0, len(ids) - 4) / 5 for _, _, ids, *_ in seen]))
    assert line["reward"] == pytest.approx(sum(line[f"reward/{name}"] for name in job.grpo.rewards))
    assert line["reward/chrf"] > 0 and line["logged/calls"] == 1
    samples = list(map(json.loads, Path(job.output, "samples.jsonl").read_text().splitlines()))
    assert [(each["answer"], each["size"]) for each in samples] == [(text, len(ids)) for _, text, ids, *_ in seen[:16]]


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_advantages_follow_their_formula(scale):
    rng = np.random.default_rng(0)
    for _ in range(50):
        rewards = rng.choice([0.1, 0.7, 3.0, np.nan], (rng.integers(1, 5), rng.integers(2, 6)))
        known = [[each for each in group if each == each] for group in rewards.tolist()]
        for group, own, found in zip(rewards, known, grpo.advantages_of(rewards, scale), strict=True):
            if len(set(own)) < 2:
                assert not found.any()
                continue
            spread = statistics.stdev(own if scale == "group" else [x for each in known for x in each]) + 1e-4
            expected = np.nan_to_num(group - statistics.fmean(own)) / (1 if scale == "none" else spread)
            assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["parallel.pipeline=2"], "can't sample with parallel.pipeline"),
        (["parallel.ulysses=2"], "parallel.ulysses"),
        (["parallel.tensor=2", "parallel.sequence=true"], "parallel.sequence"),
        (["train.method=auto"], "is for train.method=grpo"),
        (["grpo.rewards=[]"], "needs grpo.rewards"),
        (["grpo.rewards=unevn"], "Did you mean uneven"),
        (["grpo.rewards=pattern"], "needs grpo.pattern"),
        (["grpo.rewards=pattern", "grpo.pattern=(a"], "no regular expression"),
        (["grpo.reward_weights=1,2"], "one number for each"),
        (["data.train=mock"], "needs rows"),
        (["data.seq_len=8"], "line 1.*the prompt has .* raise data.seq_len"),
        (
            ["grpo.rewards=exact_match", "data.columns={prompt: prompt}", "data.train=BARE"],
            "line 1: the row has no answer",
        ),
        (["data.train=BARE"], "Can't call the reward uneven: missing a required argument: 'number'"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_anything_is_written(make_job, tmp_path, settings, message):
    bare = support.write_rows(tmp_path / "bare.jsonl", [{"prompt": "red"}])
    with pytest.raises(anygauge.InputError, match=message):
        train(make_job(*(each.replace("BARE", str(bare)) for each in settings)))
    assert not (tmp_path / "run").exists()


def test_eval_gives_the_rewards_that_training_logged(make_job):
    result = train(make_job("data.val_size=4", "grpo.rewards=uneven,length", "train.metrics=chrf"))
    (score,) = anygauge.evaluate(result.output, code=HERE, quiet=True).values()
    last = support.metrics(result.output, "eval_reward")[-1]
    assert last["eval_loss"] == -last["eval_reward"]
    assert score.metrics == pytest.approx({key[5:]: last[key] for key in last.keys() - {"step", "eval_loss", "time"}})


@pytest.mark.parametrize(
    ("settings", "ranks", "layout"),
    [
        (["lora.rank=4"], 1, []),
        (ROUNDS, 2, ["parallel.pipeline=2"]),
        thorough(ROUNDS, 4, ["parallel.ring=2", "parallel.shard=2"]),
    ],
)
def test_a_server_samples_from_the_weights_of_each_step(make_job, model_folder, tmp_path, settings, ranks, layout):
    settings = [*settings, "train.steps=5", "optimizer.lr=2e-2", "grpo.top_p=1", "grpo.temperature=0.8"]
    with VllmStandIn(model_folder()) as server:
        train(make_job(*settings, f"grpo.server={server.address}/v1", output="alone"))
        on_ranks(ranks, train, job := make_job(*settings, *layout, f"grpo.server={server.address}"))
    assert not server.adapters and not list(Path(job.output).glob(".for-*"))
    assert max(gap for _, gap in series(job.output, "server_gap")) < 1e-4
    for key in ("loss", "grad_norm", "reward"):
        assert dict(series(job.output, key)) == pytest.approx(dict(series(tmp_path / "alone", key)), 2e-3, 1e-4)


@pytest.mark.parametrize(("shift", "factor"), [(0.2, math.exp(-0.2)), (-2.0, 3.0)])
def test_the_servers_other_probabilities_are_corrected_for(make_job, model_folder, shift, factor):
    def first_step(shift):
        with VllmStandIn(model_folder(), shift) as server:
            train(job := make_job("train.steps=1", f"grpo.server={server.address}", output=str(shift)))
        return support.metrics(job.output)[0]

    exact, shifted = first_step(0.0), first_step(shift)
    assert shifted["grad_norm"] == pytest.approx(factor * exact["grad_norm"], rel=1e-4)
    assert shifted["server_gap"] == pytest.approx(abs(shift), rel=1e-4)


def test_a_lost_server_is_tried_again_and_then_the_run_saves_and_stops(make_job, model_folder):
    with VllmStandIn(model_folder()) as server:
        settings = ["lora.rank=4", f"grpo.server={server.address}", "grpo.server_wait=1"]
        whole = train(make_job(*settings, output="whole"))
        server.restarts_after = server.answered + 5
        support.assert_same_run(train(make_job(*settings, output="restarted")).output, whole.output)
        server.dies_after = server.answered + 5
        with pytest.raises(anygauge.RunError, match=r"(?s)server at .* does not answer.*step-000001"):
            train(make_job(*settings))
        with pytest.raises(anygauge.InputError, match="Start the server first"):
            train(make_job(*settings))
        server.dies_after = math.inf
        support.assert_same_run(train(make_job(*settings)).output, whole.output)


def test_a_run_that_can_learn_nothing_is_told_so_once(make_job, capsys):
    anygauge.train(make_job("grpo.rewards=pattern", "grpo.pattern=never seen", "train.steps=7", "grpo.max_tokens=2"))
    printed = capsys.readouterr().out
    assert printed.count("all get the same reward") == 1 and "reward 0.000" in printed and "worst" in printed


def test_a_plan_counts_the_cache_of_long_answers():
    settings = ["model.source=llama3_8b", "data.train=owner/prompts", "data.seq_len=512", "train.batch_size=1"]
    settings += ["train.method=grpo", "grpo.rewards=length", "grpo.max_tokens=20000", "lora.rank=32"]
    job = anygauge.load_job(None, [*settings, "model.quantization=nf4", "parallel.recompute=full", "launch.procs=1"])
    plan, cache = anygauge.plan(job, hardware="h100", quiet=True), 8 * 20_512 * 32 * 2 * 1024 * 2
    assert cache < plan.peak_bytes_by_kind["activations"] < 1.1 * cache and plan.peak_bytes_per_rank < 54.3e9


def test_a_branch_within_a_round_goes_on_with_its_answers_and_keeps_its_data(make_job, tmp_path):
    whole = train(make_job(*ROUNDS, "train.steps=5", "checkpoint.milestones=3"))
    job = anygauge.branch(whole.output, tmp_path / "child", step=3, code=HERE, quiet=True)
    support.assert_same_run(train(job).output, whole.output)
    with pytest.raises(anygauge.InputError, match=r"With grpo\.passes .* can't change"):
        anygauge.branch(whole.output, tmp_path / "other", ["train.batch_size=2"], step=3, code=HERE, quiet=True)
