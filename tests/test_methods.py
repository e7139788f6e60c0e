"""KTO, ORPO, SimPO, reward models and distillation, against their formulas in fp64 on transformers' models."""

import json
import shutil
from pathlib import Path

import pytest
import support
import torch
from ranks import assemble, on_ranks, train_and_record
from support import as_tensor, assert_near_or_zero, series, thorough
from torch.nn.functional import cross_entropy, logsigmoid

import anygauge
from anygauge.kernels import head_divergence
from anygauge.kernels.head_divergence import Logits
from anygauge.kernels.head_loss import HeadUpdate
from anygauge.models.pack import UNTRAINED
from anygauge.training.batches import sampled
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

pytestmark = pytest.mark.usefixtures("fp32_cpu")

PAIRS = support.pair_rows(8)
LABELLED = [
    {"prompt": row["prompt"], "completion": row["chosen"], "label": number % 3 > 0} for number, row in enumerate(PAIRS)
]
PLAIN = ["data.shuffle=false", "schedule.shape=constant", "optimizer.eps=1e-3", "parallel.micro_batch_tokens=90"]
TENSOR, SHARDED = (2, ["parallel.tensor=2"]), (2, ["parallel.sharding=full"])
CUT = (4, ["parallel.ring=2", "parallel.pipeline=2"])


@pytest.fixture
def rows(tmp_path):
    return support.write_rows(tmp_path / "pairs.jsonl", PAIRS)


def chat(prompt, answer):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def log_probability(model, inputs, targets):
    logits = model(as_tensor(inputs)[None]).logits[0]
    return -cross_entropy(logits, as_tensor(targets), ignore_index=UNTRAINED, reduction="sum")


def at_step(model, recorded, step):
    model.load_state_dict(assemble(recorded, step, "weights"), strict=False)
    return model.double()


def assert_has_the_gradients(job, recorded, step, model, loss):
    loss.backward()
    assert series(job.output)[step][1] == pytest.approx(loss.item(), rel=1e-4)
    assert_near_or_zero(assemble(recorded, step, "gradients"), support.reference_gradients(model))


def simpo(chosen, rejected):
    return -logsigmoid(1.5 * (chosen - rejected) - 0.3)


def orpo(chosen, rejected):
    odds = [each.exp() / (1 - each.exp()) for each in (chosen, rejected)]
    return -chosen - 0.4 * logsigmoid((odds[0] / odds[1]).log())


@pytest.mark.parametrize(("ranks", "layout"), [(1, []), thorough(*TENSOR), thorough(*CUT)])
@pytest.mark.parametrize(
    ("formula", "settings"),
    [(simpo, ["train.simpo_beta=1.5", "train.simpo_gamma=0.3"]), (orpo, ["train.orpo_beta=0.4"])],
)
def test_a_loss_without_a_reference_equals_its_papers(make_job, model_folder, formula, settings, ranks, layout):
    settings = [*PLAIN, *settings, f"train.method={formula.__name__}", "train.steps=1"]
    recorded = on_ranks(ranks, train_and_record, job := make_job(*settings, *layout))
    pairs, model = gather_inputs(job, Reporter()).datasets.train, support.load_reference(model_folder()).double()

    def mean(segment):
        return log_probability(model, *segment[:2]) / (segment.targets != UNTRAINED).sum()

    loss = sum(formula(*map(mean, pairs.segments(index))) for index in range(4)) / 4
    assert_has_the_gradients(job, recorded, 0, model, loss)


@pytest.mark.parametrize(("ranks", "layout"), [(1, []), SHARDED, thorough(*TENSOR), thorough(*CUT)])
def test_kto_equals_its_papers_formula(make_job, model_folder, tmp_path, ranks, layout):
    rows = support.write_rows(
        tmp_path / "labelled.jsonl", [row | {"label": n > 0} for n, row in enumerate(LABELLED[:4])]
    )
    settings = [
        f"data.train={rows}",
        "train.method=kto",
        "train.kto_beta=0.3",
        "train.kto_weights=1,2",
        "train.steps=2",
    ]
    recorded = on_ranks(ranks, train_and_record, job := make_job(*PLAIN, *settings, *layout))
    examples = gather_inputs(job, Reporter()).datasets.train
    start, model = (
        support.load_reference(model_folder()).double(),
        at_step(support.load_reference(model_folder()), recorded, 1),
    )

    def gain(prompt_of, answer_of):
        (first, trained), (second, of_answer) = examples[prompt_of], examples[answer_of]
        prompt, answer = first[: trained.argmax()].tolist(), second[of_answer].tolist()
        ids = (prompt + answer)[: examples.longest]
        given = ids[:-1], [UNTRAINED] * (len(prompt) - 1) + ids[len(prompt) :]
        return log_probability(model, *given) - log_probability(start, *given).detach()

    baseline = sum(gain(index, (index - 1) % 4) for index in range(4)).item() / 4
    assert baseline > 0.1 and series(job.output, "kl")[1][1] == pytest.approx(baseline, rel=1e-4)
    good = sum(1 - (0.3 * (gain(index, index) - baseline)).sigmoid() for index in (1, 2, 3))
    assert_has_the_gradients(job, recorded, 1, model, (good + 2 * (1 - (0.3 * (baseline - gain(0, 0))).sigmoid())) / 4)


def test_kto_takes_a_pair_as_a_good_and_a_bad_answer_and_resumes_exactly(make_job, tmp_path):
    sides = (("chosen", "yes"), ("rejected", 0))
    apart = [{"prompt": row["prompt"], "completion": row[side], "kto_tag": tag} for row in PAIRS for side, tag in sides]
    settings = ["train.method=kto", "lora.rank=4", "schedule.shape=constant", f"data.val={tmp_path / 'pairs.jsonl'}"]
    settings += ["train.eval_every=2"]
    whole = anygauge.train(make_job(*settings, "train.steps=4", output="whole"), quiet=True)
    for steps in (2, 4):
        rows = support.write_rows(tmp_path / "apart.jsonl", apart)
        anygauge.train(make_job(*settings, f"train.steps={steps}", f"data.train={rows}"), quiet=True)
    support.assert_same_run(tmp_path / "run", whole.output)
    assert series(whole.output, "eval_loss")[0][1] == 0.5 > whole.eval_loss
    assert anygauge.evaluate(whole.output, quiet=True)["pairs.jsonl"].rows == len(PAIRS)


@pytest.mark.parametrize(
    ("row", "message"),
    [({"label": None}, "line 2.*needs a label"), ({"label": 4}, "line 2.*should be true for a good")],
)
def test_a_row_without_a_verdict_is_named(make_job, tmp_path, row, message):
    rows = support.write_rows(tmp_path / "bad.jsonl", [LABELLED[0], LABELLED[1] | row])
    with pytest.raises(anygauge.InputError, match=message):
        anygauge.prepare(make_job("train.method=kto", f"data.train={rows}"))


def classifier(folder, **options):
    from transformers import AutoModelForSequenceClassification

    model, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True, **options)
    assert options or not any(report.values()), report
    return model


def scores(model, folder, side):
    from transformers import AutoTokenizer

    chats = [chat(row["prompt"], row[side]) for row in PAIRS]
    return model(
        **AutoTokenizer.from_pretrained(folder).apply_chat_template(chats, padding=True, return_tensors="pt")
    ).logits[:, 0]


@pytest.mark.parametrize(("ranks", "layout"), [(1, []), TENSOR, thorough(*SHARDED), thorough(*CUT)])
def test_a_reward_model_learns_as_transformers_classifier_does(make_job, model_folder, ranks, layout):
    settings = ["train.method=reward", "train.reward_center_weight=0.2", "train.steps=2", "train.batch_size=8"]
    recorded = on_ranks(ranks, train_and_record, job := make_job(*PLAIN, *settings, *layout))
    model = at_step(classifier(model_folder(), num_labels=1), recorded, 1)
    chosen, rejected = (scores(model, model_folder(), side) for side in ("chosen", "rejected"))
    assert_has_the_gradients(
        job, recorded, 1, model, (0.2 * (chosen + rejected) ** 2 - logsigmoid(chosen - rejected)).mean()
    )


@pytest.mark.parametrize(
    ("family", "lora"),
    [("llama-tied", []), ("qwen3", ["lora.rank=4"]), thorough("qwen3-moe", []), thorough("gemma2", ["lora.rank=4"])],
)
def test_a_reward_model_loads_in_transformers_and_serves_grpo(make_job, model_folder, rows, tmp_path, family, lora):
    from peft import PeftModel

    result = anygauge.train(
        make_job("train.method=reward", "train.steps=4", f"data.val={rows}", *lora, family=family), quiet=True
    )
    anygauge.export(result.output, tmp_path / "merged", dtype="fp32", quiet=True)
    models = [classifier(tmp_path / "merged")]
    models += [
        PeftModel.from_pretrained(classifier(model_folder(family), num_labels=1), result.model)
        if lora
        else classifier(result.model)
    ]
    for model in models:
        margins = scores(model, result.model, "chosen") - scores(model, result.model, "rejected")
        assert -logsigmoid(margins).mean().item() == pytest.approx(result.eval_loss, rel=1e-4)
    (score,) = anygauge.evaluate(result.output, quiet=True).values()
    assert (score.loss, score.metrics["reward_accuracy"]) == pytest.approx(
        (result.eval_loss, (margins > 0).float().mean().item())
    )
    with pytest.raises(anygauge.InputError, match="is a reward model"):
        anygauge.generate(result.output, rows, quiet=True)

    from transformers import AutoTokenizer

    settings = ["train.method=grpo", "grpo.rewards=model", f"grpo.reward_model={result.output}", "grpo.max_tokens=5"]
    anygauge.train(make_job(*settings, "train.steps=1", output="policy"), quiet=True)
    for line in map(json.loads, (tmp_path / "policy/samples.jsonl").read_text().splitlines()):
        ids = AutoTokenizer.from_pretrained(result.model).apply_chat_template(
            chat(line["prompt"], line["answer"]), return_tensors="pt"
        )
        assert line["reward"] == pytest.approx(models[0](**ids).logits.item(), rel=1e-4, abs=1e-5)


def divergence(student, teacher, inputs, targets, reverse):
    kept = as_tensor(targets) != UNTRAINED
    ours, theirs = (
        model(as_tensor(inputs)[None]).logits[0, kept, : support.VOCABULARY] / 1.5 for model in (student, teacher)
    )
    ours, theirs = ours.log_softmax(1), theirs.detach().log_softmax(1).double()
    return torch.nn.functional.kl_div(
        *((theirs, ours) if reverse else (ours, theirs)), reduction="sum", log_target=True
    )


def with_samples(job):
    rounds, real = [], sampled.SampledSource._sample
    sampled.SampledSource._sample = lambda *arguments: rounds.append(real(*arguments)) or rounds[-1]
    return train_and_record(job), [[each.ids[each.span(at)].tolist() for at in range(4)] for each in rounds]


@pytest.mark.parametrize(
    ("teacher", "settings", "ranks", "layout"),
    [
        ("gemma2", [], 1, []),
        ("qwen3", ["distill.kl=reverse", "distill.answers=sampled"], *TENSOR),
        ("qwen3-moe", ["distill.kl=reverse"], *SHARDED),
        ("qwen3", ["model.implementation=transformers", "parallel.kernels=plain"], 1, []),
        thorough("deepseek-v3", [], *CUT),
        thorough("padded", [], 2, ["parallel.tensor=2", "parallel.sequence=true"]),
        thorough("mamba2", ["distill.answers=sampled"], 2, []),
    ],
)
def test_distillation_equals_the_kl_of_whole_logits(make_job, model_folder, tmp_path, teacher, settings, ranks, layout):
    folder = tmp_path / "teacher" if teacher == "padded" else model_folder(teacher)
    if teacher == "padded":
        padded = support.load_reference(model_folder("qwen3"))
        padded.resize_token_embeddings(support.VOCABULARY + 53)
        padded.save_pretrained(folder)
        support.save_tokenizer(folder)
    rows = support.write_rows(tmp_path / "rows.jsonl", support.chat_rows(4))
    settings = [*PLAIN, *settings, f"data.train={rows}", "train.method=distill", f"distill.teacher={folder}"]
    job = make_job(*settings, *layout, "distill.temperature=1.5", "distill.max_tokens=6", "train.steps=1")
    recorded, rounds = zip(*on_ranks(ranks, with_samples, job), strict=True)
    examples, model = gather_inputs(job, Reporter()).datasets.train, support.load_reference(model_folder()).double()
    texts = [examples.segments(index)[0][:2] for index in range(4)]
    for index, answer in enumerate(rounds[0][0] if job.distill.answers == "sampled" else ()):
        prompt = examples[index][0].tolist()
        texts[index] = prompt + answer[:-1], [UNTRAINED] * (len(prompt) - 1) + answer
    total = sum(divergence(model, support.load_reference(folder), *each, job.distill.kl == "reverse") for each in texts)
    assert_has_the_gradients(job, recorded, 0, model, total / sum(id != UNTRAINED for _, ids in texts for id in ids))


@pytest.mark.parametrize("reverse", [False, True])
def test_the_divergence_never_holds_all_logits_and_equals_its_formula(monkeypatch, reverse):
    monkeypatch.setattr(head_divergence, "chunk_tokens", lambda *_: 1)
    torch.manual_seed(0)
    shapes = (1000, 8), (500, 8), (1000, 2), (500, 2)
    hidden, weight, low, b = trained = [torch.randn(shape, requires_grad=True) for shape in shapes]
    student, teacher = (
        Logits(hidden, weight, HeadUpdate(low, b), 5.0),
        Logits(torch.randn(1000, 4), torch.randn(500, 4)),
    )
    with support.PeakBytes() as memory:
        loss = head_divergence.head_divergence(student.divided_by(2), teacher.divided_by(2), reverse, 0.5, None)
    assert memory.peak < 1000 * 500 * 4 / 2
    ours = (((hidden.double() @ weight.double().T + low.double() @ b.double().T) / 5).tanh() * 5 / 2).log_softmax(1)
    theirs = (teacher.hidden.double() @ teacher.weight.double().T / 2).log_softmax(1)
    expected = (ours.exp() * (ours - theirs) if reverse else theirs.exp() * (theirs - ours)).sum()
    support.assert_near(loss, expected, 1e-6)
    for pair in zip(*(torch.autograd.grad(each / 2, trained) for each in (loss, expected)), strict=True):
        support.assert_near(*pair, 1e-5)


def test_sampled_distillation_resumes_exactly_and_notices_another_teacher(make_job, model_folder, tmp_path):
    teacher = anygauge.train(
        make_job("lora.rank=4", "train.steps=2", family="qwen3", output="teacher"), quiet=True
    ).output
    settings = ["train.method=distill", f"distill.teacher={teacher}", "distill.answers=sampled", "distill.max_tokens=8"]
    settings += ["lora.rank=4", "schedule.shape=constant", "data.val_size=3", "train.eval_every=3"]
    whole = anygauge.train(make_job(*settings, "train.steps=6", output="whole"), quiet=True)
    for steps in (3, 6):
        anygauge.train(make_job(*settings, f"train.steps={steps}"), quiet=True)
    support.assert_same_run(tmp_path / "run", whole.output)
    assert whole.eval_loss < series(whole.output, "eval_loss")[0][1]
    with pytest.raises(anygauge.InputError, match=r"weights of distill\.teacher changed"):
        anygauge.train(make_job(*settings, "train.steps=7", f"distill.teacher={model_folder('qwen3')}"), quiet=True)


def test_a_teacher_with_another_vocabulary_is_refused(make_job, model_folder, tmp_path):
    shutil.copytree(model_folder(), other := tmp_path / "other")
    document = json.loads((other / "tokenizer.json").read_text())
    words = document["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]
    (other / "tokenizer.json").write_text(json.dumps(document))
    with pytest.raises(anygauge.InputError, match=r"another vocabulary.*token \d+ is 'b', and the student's is 'a'"):
        anygauge.train(make_job("train.method=distill", f"distill.teacher={other}"), quiet=True)
    assert not Path(tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.method=sft"], "The rows are pairs"),
        (["train.method=distill"], "needs distill.teacher"),
        (["train.orpo_beta=0.3"], "is for train.method=orpo"),
        (["train.method=simpo", "data.mode=rows"], "does not suit this train.method"),
        (["train.method=reward", "model.implementation=transformers"], "can't be a reward model"),
    ],
)
def test_a_method_that_does_not_fit_the_job_is_refused(make_job, settings, message):
    with pytest.raises(anygauge.InputError, match=message):
        anygauge.train(make_job(*settings), quiet=True)


@pytest.mark.parametrize(
    "settings",
    [
        ["train.method=kto"],
        ["train.method=reward", "lora.rank=4"],
        ["train.method=grpo", "grpo.rewards=length", "grpo.kl_weight=0.1", "grpo.ratio=sequence", "grpo.max_tokens=8"],
        ["train.method=distill", "distill.teacher=TEACHER", "distill.answers=sampled", "distill.max_tokens=8"],
    ],
)
def test_each_method_has_a_plan_and_a_dry_run(make_job, model_folder, settings):
    settings = [each.replace("TEACHER", str(model_folder("qwen3"))) for each in settings]
    plan = anygauge.plan(make_job(*settings, "data.seq_len=96", "launch.procs=2"), dry_run=True, quiet=True)
    assert plan.fits and plan.dry_run_ranks == [0, 1]


def test_a_plan_counts_the_teacher(make_job, model_folder):
    job = make_job("data.train=mock", "data.seq_len=64")
    taught = make_job("data.train=mock", "data.seq_len=64", "train.method=distill", f"distill.teacher={model_folder()}")
    alone, beside = (anygauge.plan(each, hardware="h100", quiet=True) for each in (job, taught))
    assert beside.peak_bytes_by_kind["weights"] == alone.peak_bytes_by_kind["weights"] + 4 * alone.parameters
