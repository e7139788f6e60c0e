"""What a method that samples takes as a row's question and answer, and what its rewards are given."""

import functools
import shlex

import pytest
import support

import anygauge
from anygauge.data.formats.columns import ColumnNames
from anygauge.data.formats.conversation import RowError
from anygauge.data.formats.prompts import read_prompt_row
from anygauge.data.templates.named_templates import choose_template
from anygauge.job.data_keys import SourceEntry
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

pytestmark = pytest.mark.usefixtures("fp32_cpu")

ASKED, ANSWERED = {"role": "user", "content": "red"}, {"role": "assistant", "content": "a long way to 7"}
GRPO = ["train.method=grpo", "grpo.samples=2", "grpo.max_tokens=2", "train.batch_size=2", "train.steps=1"]


def read(row, **columns):
    return read_prompt_row(row, ColumnNames(SourceEntry(source="rows", columns=columns)))


@pytest.mark.parametrize(
    ("row", "columns", "question", "expected"),
    [
        ({"prompt": "red", "instruction": "old", "output": "so 7", "answer": 7}, {}, "red", "7"),
        ({"prompt": [ASKED], "messages": [{"role": "user", "content": "old"}]}, {}, "red", None),
        ({"messages": [ASKED, ANSWERED], "answer": "7"}, {}, "red", "7"),
        ({"messages": [ASKED, ANSWERED], "label": True}, {}, "red", ANSWERED["content"]),
        ({"prompt": "red", "gold": "8", "answer": "7"}, {"output": "gold"}, "red", "8"),
        ({"prompt": "red", "context": "stone"}, {"context": None}, "red", None),
        ({"prompt": "red", "context": "stone"}, {"prompt": None, "instruction": "prompt"}, "red\nstone", None),
    ],
)
def test_the_rewards_get_the_question_that_the_model_gets(row, columns, question, expected):
    found = read(row, **columns)
    assert [each.content for each in found.conversation] == [question] and found.expected == expected
    assert found.given in (question, [{"role": "user", "content": question}])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "red", "context": "stone"}, "only to the rewards"),
        ({"prompt": [ASKED, ANSWERED]}, "start of an answer"),
    ],
)
def test_a_question_in_doubt_is_refused(row, message):
    with pytest.raises(RowError, match=message):
        read(row)


def test_the_suggested_mapping_keeps_the_bare_answer(make_job, tmp_path):
    rows = support.write_rows(tmp_path / "q.jsonl", [{"problem": "red", "solution": "a long way", "answer": "7"}])
    with pytest.raises(anygauge.InputError) as refusal:
        gather_inputs(make_job(*GRPO, f"data.train={rows}", "grpo.rewards=exact_match"), Reporter())
    hint = shlex.split(str(refusal.value).rpartition(" add ")[2])[0]
    inputs = gather_inputs(make_job(*GRPO, f"data.train={rows}", "grpo.rewards=exact_match", hint), Reporter())
    assert inputs.datasets.train.row(0).expected == "7"


def test_a_partial_gets_a_tables_numbers_and_truth_values_as_those(make_job, tmp_path):
    def look(seen, prompts, whole, real, flag, mixed):
        seen.extend(zip(whole, real, flag, mixed, strict=True))
        return [0.0] * len(prompts)

    (rows := tmp_path / "q.csv").write_text("prompt,whole,real,flag,mixed\nred,0,1,False,4\nblue,,2.5,TRUE,1/2\n")
    job, seen = make_job(*GRPO, f"data.train={rows}", "grpo.rewards=look", "data.shuffle=false"), []
    anygauge.train(job, code=functools.partial(look, seen), quiet=True)
    assert repr(seen[::2]) == repr([(0, 1.0, False, "4"), (None, 2.5, True, "1/2")])


@pytest.mark.parametrize(
    ("prompt", "text", "final"),
    [
        ("red", " 7 ", "7"),
        ("red", "<think>5</think> 7", "7"),
        ("red", "<think>maybe 7", ""),
        ("red<think>\n", "maybe 7", ""),
        ("red<think>\n\n</think>\n\n", "7", "7"),
    ],
)
def test_reasoning_that_never_ends_gives_no_answer(make_job, prompt, text, final):
    template = choose_template("auto", gather_inputs(make_job(), Reporter()).template.tokenizer)
    assert template.after_reasoning(template.tokenizer.encode(prompt), text) == final


def test_a_lone_kto_answer_takes_its_baseline_from_another_row(make_job, tmp_path):
    rows = [
        {"prompt": "red", "completion": "blue", "label": True},
        {"prompt": "red", "completion": "river", "label": False},
    ]
    job = make_job("train.method=kto", f"data.train={support.write_rows(tmp_path / 'q.jsonl', rows)}")
    dataset = gather_inputs(job, Reporter()).datasets.train
    ours, theirs = (
        each.targets[each.targets >= 0].tolist() for each in (*dataset.mismatched([0]), *dataset.segments(1))
    )
    assert ours == theirs


def test_eval_names_the_rewards_and_gives_no_loss_without_answers(make_job, tmp_path, capsys):
    rows = support.write_rows(tmp_path / "q.jsonl", [{"prompt": each} for each in ("red", "blue", "river")])
    result = anygauge.train(make_job(*GRPO, f"data.train={rows}", "grpo.rewards=length", "data.val_size=1"), quiet=True)
    anygauge.evaluate(result.output)
    printed = capsys.readouterr().out
    assert "reward/length" in printed and "no answers" in printed and "nan" not in printed
