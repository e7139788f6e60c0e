"""A user's layer, loss and optimizer: against a plain PyTorch loop, on several layouts, and across a stop."""

import runpy
from functools import partial

import pytest
import ranks
import support
import torch
from ranks import assemble, on_ranks
from support import ROOT, assert_near, command, series, thorough
from test_docs import code_blocks, shell_commands
from torch import nn

import anygauge
from anygauge import InputError
from anygauge.job.user_code import UserCode
from anygauge.models.kv_cache import KVCache
from anygauge.models.pack import UNTRAINED
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

pytestmark = pytest.mark.usefixtures("fp32_cpu")

EXAMPLE = ROOT / "examples/ideas.py"
IDEAS = runpy.run_path(str(EXAMPLE))
CUSTOM = ["model.init=random", "model.overrides.model_type=custom", "model.overrides.initializer_range=0.15"]
MIXED = [*CUSTOM, "model.overrides.mlp_class=Sine", "model.overrides.mixer_class=[null, RunningMean]"]


class RunningMean(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.value, self.gain = nn.Linear(hidden_size, hidden_size), nn.Parameter(torch.full([1], 2.0))

    def forward(self, x):
        return self.gain * self.value(x).cumsum(0) / torch.arange(1, len(x) + 1, device=x.device)[:, None]


def sgd(weight, grad, state, lr, step):
    state["velocity"] = 0.9 * state["velocity"] + grad
    weight -= lr * state["velocity"]


CODE = [EXAMPLE, RunningMean, sgd]


def train_and_record(job):
    anygauge.train = partial(anygauge.train, code=CODE)
    return ranks.train_and_record(job)


class AsAttention(RunningMean):
    def forward(self, hidden_states, **_):
        return super().forward(hidden_states[0])[None], None


@pytest.mark.parametrize(
    "layouts",
    [
        {"shard=3 sharding=full": 3, "tensor=2 sequence=true pipeline=2 recompute=full": 4},
        thorough({"pipeline=2 shard=2 recompute=selective": 4, "shard=2 offload_optimizer=true": 2}),
        thorough({"micro_batch_tokens=60": 1, "tensor=2 replicate=2": 4}),
    ],
)
def test_all_three_equal_a_plain_loop_and_resume_on_another_layout(make_job, tmp_path, layouts):
    rows = support.write_rows(tmp_path / "four.jsonl", support.chat_rows(4))
    settings = [*MIXED, f"data.train={rows}", "train.loss=focal", "optimizer.kind=sgd", "optimizer.lr=0.1"]
    settings += ["optimizer.clip_norm=0", "schedule.shape=constant"]
    runs = [
        on_ranks(count, train_and_record, make_job(*settings, f"train.steps={steps}", *(f"parallel.{x}" for x in keys)))
        for steps, keys, count in zip((2, 4), map(str.split, layouts), layouts.values(), strict=True)
    ]
    model = support.reference_model("llama")
    model.model.layers[1].self_attn = AsAttention(32)
    for layer in model.model.layers:
        layer.mlp = IDEAS["Sine"](32)

    def renamed(tensors):
        return {name.replace(".mixer.", ".self_attn."): each for name, each in tensors.items()}

    model.load_state_dict(renamed(assemble(runs[0], 0, "weights")))
    data = gather_inputs(make_job(f"data.train={rows}"), Reporter()).datasets.train
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for number, (_, logged) in enumerate(series(tmp_path / "run")):
        losses = []
        for (segment,) in map(data.segments, range(4)):
            logits, targets = (
                model(support.as_tensor(segment.inputs)[None]).logits[0],
                support.as_tensor(segment.targets),
            )
            chances = logits.softmax(1)[targets != UNTRAINED, targets[targets != UNTRAINED]]
            losses.append(-((1 - chances) ** 2) * chances.log())
        optimizer.zero_grad()
        (loss := torch.cat(losses).mean()).backward()
        assert logged == pytest.approx(loss.item(), rel=1e-5)
        assert_near(renamed(assemble(runs[number // 2], number % 2, "gradients")), support.reference_gradients(model))
        optimizer.step()
    assert_near(renamed(support.saved_tensors(tmp_path / "run" / "model")), dict(model.named_parameters()), 1e-5)


def load_custom(folder, seed=0, **options):
    overrides = {"model_type": "custom", "mlp_class": "Sine", "mixer_class": [None, "RunningMean"]}
    with UserCode(CODE).in_use():
        return support.load_ours(folder, seed=seed, init="random", overrides=overrides, **options)


def test_a_layer_starts_from_its_own_initialisation_and_the_seed(model_folder):
    state = torch.get_rng_state()
    one, again, other = (load_custom(model_folder(), seed).blocks for seed in (0, 0, 1))
    first, *rest = (block.sublayers[1].inner.up.weight for block in (one[0], again[0], one[1], other[0]))
    assert [torch.equal(first, each) for each in rest] == [True, False, False]
    assert 0.95 < first.abs().max() * 32**0.5 <= 1 and one[1].sublayers[0].inner.gain == 2
    assert torch.equal(state, torch.get_rng_state())


def test_a_mixer_generates_and_computes_in_bf16(model_folder):
    model, examples, cache = load_custom(model_folder()), support.random_examples([9, 5]), KVCache(2)
    expected = support.our_logits(model, examples)
    with torch.no_grad():
        model.next_logits([ids[:-2].tolist() for ids, _ in examples], cache)
        assert_near(model.next_logits([ids[-2:-1].tolist() for ids, _ in examples], cache), expected[[7, 12]], 1e-5)
    assert_near(support.our_logits(load_custom(model_folder(), dtype=torch.bfloat16), examples), expected, 3e-2)


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "book.txt").write_text(" ".join(row["output"] for row in support.chat_rows(80)))
    blocks = code_blocks("docs/extending.md")
    assert ("python", EXAMPLE.read_text()) in blocks
    train, *others = (words[1:] for language, text in blocks if language == "sh" for words in shell_commands(text))
    small = ["data.seq_len=16", "data.val_size=4", "data.test_size=0", "train.log_every=1", "schedule.shape=constant"]
    small += ["schedule.warmup_steps=0", "launch.procs=1", "launch.device=cpu"]
    for output, steps in (("whole", 4), ("ideas", 2), ("ideas", 4)):
        done = command(*train, *small, f"train.steps={steps}", f"output=runs/{output}")
        assert done.exit_code == 0, done.output
    assert series("runs/ideas") == series("runs/whole") and series("runs/ideas")[-1][1] < series("runs/ideas")[0][1]
    assert "Llama" not in (tmp_path / "runs/ideas/model/config.json").read_text()
    for words in others:
        assert (done := command(*words)).exit_code == 0, done.output
    done = command("eval", "runs/ideas")
    assert done.exit_code == 2 and "'Sine'" in done.stderr and "--code" in done.stderr


def layer(forward, **attributes):
    def Layer(hidden_size):
        module = nn.Linear(hidden_size, hidden_size)
        module.forward = partial(forward, module)
        for name, value in attributes.items():
            setattr(module, name, value(module))
        return module

    return Layer


def named(function):
    function.__name__ = "own"
    return function


MLP, MIXER = ([*CUSTOM, f"model.overrides.{key}_class=Layer"] for key in ("mlp", "mixer"))


@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        (MLP, layer(lambda self, x: x.cumsum(0)), "mixes tokens"),
        (MIXER, layer(lambda self, x: x - x.mean(0)), "see later ones"),
        (MLP, layer(lambda self, x: nn.functional.dropout(x)), "random numbers"),
        (MLP, layer(lambda self, x: x[:, 1:]), "in the shape of its input"),
        (MLP, layer(lambda self, x: x.oops), r"AttributeError.*line \d+ of test_own_code"),
        (MLP, layer(lambda self, x: x, table=lambda _: torch.ones(2)), "keeps table, which is no parameter"),
        (MLP, layer(lambda self, x: x, gain=lambda _: nn.Parameter(torch.ones(()))), "single number gain"),
        (MLP, layer(lambda self, x: x, again=lambda self: self.weight), "two names"),
        (MLP, sgd, "no such class"),
        (CUSTOM, sgd, "needs mixer_class or mlp_class"),
        (["optimizer.kind=own"], named(lambda w, g, state, lr, step: w.sub_(g / g.norm())), "depend on the layout"),
        (["optimizer.kind=own"], named(lambda w, g, state, lr, step: w - g), "in place"),
        (["optimizer.kind=own"], named(lambda w, g, state, lr, step: w.sub_(g + state["../m"])), "Name it like"),
        (["optimizer.kind=own"], named(lambda w, g, state, lr, step: w.sub_(g * ("m" in state))), "from the start"),
        (["optimizer.kind=own"], named(lambda w, g: None), "TypeError"),
        (["train.loss=own"], named(lambda log_probs, targets: -log_probs.mean()), "one loss for each"),
        (["train.loss=own"], named(lambda log_probs, targets: log_probs / log_probs.sum()), "depend on the layout"),
        (["train.loss=own"], named(lambda log_probs, targets: log_probs.detach()), "no gradient"),
        (["train.loss=own", "train.z_loss_weight=0.1"], named(lambda log_probs, targets: -log_probs), "keep one"),
        (["train.loss=focal"], sgd, "--code"),
    ],
)
def test_code_that_cannot_work_is_refused(make_job, tmp_path, settings, code, message):
    with pytest.raises(InputError, match=message):
        anygauge.train(make_job(*settings), code=[code])
    assert not (tmp_path / "run").exists()


def test_a_mixer_refuses_context_parallelism(make_job):
    with pytest.raises(InputError, match="needs whole examples"):
        anygauge.plan(make_job(*MIXED, "launch.procs=2", "parallel.ring=2"), code=CODE, quiet=True)


def test_a_plan_takes_the_code(make_job):
    job = make_job(*MIXED, "train.loss=focal", "optimizer.kind=sgd", "launch.procs=2")
    assert anygauge.plan(job, code=CODE, dry_run=True, quiet=True).fits
