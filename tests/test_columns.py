"""A column or a key that changes what a row means is obeyed or refused, and a suggested setting is right."""

import csv
import json
import random
import shlex

import pyarrow
import pyarrow.parquet
import pytest
import support

import anygauge
from anygauge import InputError
from anygauge.data.formats.conversation import Message, Pair
from anygauge.data.formats.reading import FileReading, Found, Pass
from anygauge.data.readers.parts import Asking
from anygauge.data.readers.sources import find_sources

KINDS = ("jsonl", "csv", "parquet")
Q, A, WORSE, PASSAGE, SYSTEM, THOUGHT = "When?", "At six.", "Never.", "It opens at six.", "Be brief.", "It says so."
ASKED, ANSWERED = {"role": "user", "content": Q}, {"role": "assistant", "content": A}
CHAT, PLAIN = {"messages": [ASKED, ANSWERED]}, {"prompt": Q, "completion": A}
CALL = {"name": "tide", "arguments": {"port": "Ås", "days": 2}}


def save(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        cells = [[json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()] for row in rows]
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([list(rows[0]), *cells])
    else:
        support.write_rows(path, rows)
    return path


def outline(content):
    """Each message's text, with a * before an answer that trains and its reasoning in brackets."""
    if isinstance(content, Pair | str):
        return content if isinstance(content, str) else tuple(map(outline, content))
    trains = [each.role == "assistant" and each.trained for each in content]
    said = [f"[{each.reasoning}]" * bool(each.reasoning) + each.content for each in content]
    return ["*" * mark + text for mark, text in zip(trains, said, strict=True)]


@pytest.fixture
def read(tmp_path):
    def contents(rows, *settings, kind="jsonl", pairs=False, shown=outline):
        path = save(tmp_path / f"rows.{kind}", rows) if isinstance(rows, list) else rows
        data = anygauge.load_job(None, ["model.source=tiny_llama", f"data.train={path}", *settings]).data
        source = find_sources(data.entries("train"), "data.train", asking=Asking(data))[-1]
        contents.found = Found()
        reading = FileReading(path, source.names, None, data.skip_bad_rows, "pairs" if pairs else "any")
        return [each for _, each in Pass(reading, contents.found, tmp_path).contents(lambda _, each: shown(each))]

    return contents


def settings_in(message):
    lines = [line.partition(", add ")[2].rpartition(" to the command")[0] for line in str(message).splitlines()]
    return [word for line in lines for word in shlex.split(line)]


def offered(call, *arguments, match=None, **options):
    with pytest.raises(InputError, match=match) as refusal:
        call(*arguments, **options)
    return settings_in(refusal.value)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("row", "column", "good", "bad"),
    [
        (PLAIN, "label", True, False),
        (CHAT, "Label", "TRUE", "FALSE"),
        ({"instruction": Q, "output": A}, "kto_tag", 1, 0),
        (CHAT, "kto_tag", True, False),
        (CHAT, "loss_weight", 1.0, 0.0),
        (PLAIN, "weight", 1, 0),
    ],
)
def test_a_row_that_is_marked_as_not_to_be_learned_is_left_out(read, kind, row, column, good, bad):
    rows = [row | {column: mark} for mark in (bad, good, None, bad)]
    assert read(rows, kind=kind) == [[Q, f"*{A}"]] * 2
    assert (read.found.unwanted, read.found.unused_columns) == ({column.lower(): 2}, [])
    assert len(read(rows, "data.columns={label: null, weight: null}", kind=kind)) == 4
    with pytest.raises(InputError, match=f"Every row .* marked by '{column.lower()}'"):
        read(rows[:1], kind=kind)


def test_a_class_beside_an_answer_is_no_verdict(read):
    rows = [{"instruction": Q, "output": A, "label": label, "weight": "2 kg"} for label in (0, 1, 2, "bad", "news")]
    assert len(read(rows)) == 5 and read.found.unused_columns == ["label", "weight"]


def with_answer(**keys):
    return {"messages": [ASKED, ANSWERED | keys]}


def parts(*texts_and_keys):
    return [{"type": "text", "text": text} | keys for text, keys in texts_and_keys]


BOTH = [[Q, f"*{A}"]] * 2


@pytest.mark.parametrize(
    ("row", "named", "results"),
    [
        (PLAIN | {"label": 0}, "label", [BOTH[:1], BOTH]),
        (CHAT | {"label": "bad"}, "label", [BOTH[:1], BOTH]),
        ({"prompt": Q, "completion": "No.", "label": False}, "label", [BOTH[:1], [[Q, "*No."], BOTH[0]]]),
        (CHAT | {"kto_tag": "perhaps"}, "kto_tag", [BOTH]),
        (CHAT | {"weight": 0.1}, "weight", [BOTH]),
        (PLAIN | {"sample_weight": "0,5"}, "sample_weight", [BOTH]),
        (with_answer(loss_weight=0.5), "loss_weight", [BOTH]),
        (with_answer(train_detail=[{"begin_offset": 0, "end_offset": 2, "train": False}]), "train_detail", [BOTH]),
        (with_answer(content=parts(("At ", {"train": False}), ("six.", {}))), "different weights", [BOTH]),
        ({"messages": [ASKED | {"train": True}, ANSWERED]}, r"messages\[0\].train", [BOTH]),
        (CHAT | {"context": PASSAGE}, "context", [BOTH]),
        (PLAIN | {"context": [ASKED]}, "context", [BOTH]),
        (CHAT | {"chat_template_kwargs": {"custom_instructions": SYSTEM}}, "custom_instructions", [BOTH]),
    ],
)
def test_what_cannot_be_obeyed_is_refused_with_settings_that_go_on(read, row, named, results):
    rows, mine = [row, CHAT], ("data.columns={system: null}", "data.skip_bad_rows=true")
    settings = offered(read, rows, *mine, match=f"line 1 .*{named}")
    assert [read(rows, *mine, setting) for setting in settings] == results
    assert all("system: null" in setting for setting in settings)


@pytest.mark.parametrize("row", [CHAT, PLAIN, {"instruction": Q, "output": A}])
def test_a_lone_rejected_answer_can_make_a_pair_or_be_left(read, row):
    rows = [row | {"rejected_response": WORSE}]
    as_pairs, alone = offered(read, rows, match="rejected_response")
    assert read(rows, as_pairs, pairs=True) == [([Q, f"*{A}"], [Q, f"*{WORSE}"])] and read(rows, alone) == BOTH[:1]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": Q, "context": PASSAGE, "output": A}, [f"{Q}\n{PASSAGE}", f"*{A}"]),
        ({"instruction": Q, "input": "Now", "context": PASSAGE, "output": A}, [f"{Q}\nNow\n{PASSAGE}", f"*{A}"]),
        ({"instruction": "", "input": Q, "context": "", "output": A}, [Q, f"*{A}"]),
        (PLAIN | {"context": PASSAGE}, [f"{Q}\n{PASSAGE}", f"*{A}"]),
        (PLAIN | {"input": PASSAGE, "history": [["Hi", "Yes?"]]}, ["Hi", "Yes?", f"{Q}\n{PASSAGE}", f"*{A}"]),
        ({"prompt": PASSAGE + Q, "context": PASSAGE, "input": Q, "completion": A}, [PASSAGE + Q, f"*{A}"]),
        (CHAT | {"system_prompt": SYSTEM, "context": Q}, [SYSTEM, Q, f"*{A}"]),
        ({"prompt": [ASKED], "completion": [ANSWERED]}, [Q, f"*{A}"]),
        ({"prompt": Q, "completion": json.dumps([ASKED])}, [Q, f"*{json.dumps([ASKED])}"]),
        ({"instruction": Q, "output": A, "history": [ASKED, ANSWERED]}, [Q, f"*{A}"] * 2),
    ],
)
def test_all_that_a_row_gives_of_its_question_is_asked_once(read, kind, row, expected):
    assert read([row], kind=kind) == [expected] and read.found.unused_columns == []


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("blank", ["", " ", None])
def test_an_empty_question_is_a_bad_row_in_every_kind_of_file(read, kind, blank):
    for question, answers in (
        ("instruction", ["output"]),
        ("prompt", ["completion"]),
        ("prompt", ["chosen", "rejected"]),
    ):
        rows = [{question: text} | dict.fromkeys(answers, A) for text in (Q, blank)]
        options = {"kind": kind, "pairs": len(answers) == 2}
        with pytest.raises(InputError, match=f"row 2.*('{question}' is null or empty|has no prompt)"):
            read(rows, **options)
        assert len(read(rows, "data.skip_bad_rows=true", **options)) == 1


def test_any_mix_of_marks_trains_just_the_answers_that_none_holds_back(read):
    rng, rows, expected = random.Random(0), [], []
    spellings = {True: [1, 1.0, True, "true", "1"], False: [0, 0.0, False, "False", "0"]}
    for _ in range(200):
        messages, said = [], []
        for turn in range(rng.randint(1, 3)):
            keys = rng.sample(["weight", "loss_weight", "train", "training", "trainable", "loss", "masked"], turn)
            marks = {key: rng.random() < 0.7 for key in keys}
            written = {key: rng.choice(spellings[trains != (key == "masked")]) for key, trains in marks.items()}
            held = rng.choice(["text", "value", "content"])
            answer = rng.choice([{"content": A} | written, {"content": [{"type": "text", held: A} | written]}])
            answer |= {"role": "assistant", "loss_scale": None}
            messages += [ASKED | rng.choice([{}, {"loss_weight": 0.0}]), rng.choice([answer, json.dumps(answer)])]
            said += [Q, "*" * all(marks.values()) + A]
        rows.append({"messages": messages})
        expected.append(said)
    assert read(rows) == expected and read.found.unused_columns == []


def test_a_key_or_a_column_that_is_not_read_is_listed(read):
    system = {"role": "system", "content": SYSTEM}
    read([{"messages": [system, ASKED | {"name": "Ann", "seen": None}, ANSWERED], "system": "Another.", "id": 1}])
    assert read.found.unused_columns == ["id", "messages[].name", "system"]
    assert read([with_answer(content=None, refusal="No.")]) == [[Q, "*No."]]


def test_every_way_to_write_a_call_gives_its_arguments_as_an_object(read):
    once = json.dumps(CALL["arguments"])
    answers = [
        *({"tool_calls": [{"function": CALL | {"arguments": text}}]} for text in (once, json.dumps(once))),
        {"tool_calls": json.dumps([json.dumps(CALL)])},
        {"tool_calls": [{"name": "tide", "args": CALL["arguments"]}]},
        {"content": [{"type": "tool_call", "value": json.dumps(CALL)}]},
        {"content": [{"type": "tool_use", "name": "tide", "input": CALL["arguments"]}]},
    ]
    tools = [{"name": "tide", "parameters": '{"type": "object"}'}]
    rows = [{"messages": [ASKED, {"role": "assistant"} | answer], "tools": tools} for answer in answers]
    tool = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}
    call = {"type": "function", "function": CALL}
    assert read(rows, shown=list) == [[Message("user", Q, tools=(tool,)), Message("assistant", "", calls=(call,))]] * 6
    with pytest.raises(InputError, match=r"arguments' should be JSON"):
        read([with_answer(tool_calls=[CALL | {"arguments": '"Ås"'}])])


def test_what_datasets_saves_as_json_text_is_read_as_it_was_written(read, tmp_path):
    from datasets import Dataset, Features, Json, List, Value

    rows = [with_answer(weight=0), with_answer(content=[{"type": "reasoning", "value": THOUGHT}, *parts((A, {}))])]
    message = {"role": Value("string"), "content": Json(), "weight": Value("int8")}
    for messages in (Json(), List(Json()), List(message)):
        Dataset.from_list(rows, Features(messages=messages)).to_parquet(path := tmp_path / "saved.parquet")
        assert read(path) == [[Q, A], [Q, f"*[{THOUGHT}]{A}"]]


def test_a_transcript_that_both_answers_continue_is_their_prompt(read):
    rng, rows, expected = random.Random(0), [], []
    for _ in range(100):
        *turns, good, bad = (" ".join(rng.choices(["a", "b\n\nc", "Human"], k=2)) for _ in range(rng.choice([3, 5, 7])))
        shared = "".join(f"\n\n{('Human', 'Assistant')[at % 2]}: {text}" for at, text in enumerate(turns))
        shared = rng.choice([shared, shared.lstrip()]) + "\n\nAssistant: "
        rows.append({"chosen": shared + good, "rejected": shared + bad})
        asked = ["*" * (at % 2) + text for at, text in enumerate(turns)]
        expected.append(([*asked, f"*{good}"], [*asked, f"*{bad}"]))
    assert read(rows, pairs=True) == expected


def test_other_texts_share_a_prompt_up_to_a_word_unless_a_column_has_it(read):
    row = {"chosen": "The sky is blue.", "rejected": "The sky is black."}
    assert read([row], pairs=True) == [(["The sky is", "* blue."], ["The sky is", "* black."])]
    (setting,) = offered(read, [row | {"query": Q}], match="no prompt", pairs=True)
    assert read([row | {"query": Q}], setting, pairs=True) == [tuple([Q, f"*{text}"] for text in row.values())]


@pytest.mark.parametrize("kind", KINDS)
def test_a_pair_has_the_rest_of_its_question_and_its_messages_in_any_kind_of_file(read, kind):
    row = {"prompt": Q, "input": PASSAGE, "chosen": A, "rejected": WORSE}
    assert read([row], kind=kind, pairs=True) == [tuple([f"{Q}\n{PASSAGE}", f"*{text}"] for text in (A, WORSE))]
    row = {"prompt": Q, "chosen": CHAT["messages"], "rejected": with_answer(content=WORSE)["messages"]}
    assert read([row], kind=kind, pairs=True) == [([Q, f"*{A}"], [Q, f"*{WORSE}"])]


def random_row(rng):
    """Columns as data sets usually name them, and what they mean."""
    question = rng.choice(["instruction", "question", "prompt", "query", "problem", "input", "inputs", "user"])
    answer = rng.choice(["response", "answer", "solution", "reply", "assistant", "target", "targets"])
    row, asked, before, thought = {question: Q, answer: A}, Q, [], ""
    if rng.random() < 0.6:
        row[rng.choice(["context", "passage", "article", "document", "story", "schema", "paragraph"])] = PASSAGE
        asked += f"\n{PASSAGE}"
    if rng.random() < 0.3:
        row[rng.choice(["system", "system_prompt"])], before = SYSTEM, [SYSTEM]
    is_pair = rng.random() < 0.25
    if is_pair:
        good, bad = rng.choice(
            [("chosen_response", "rejected_response"), ("good", "bad"), ("response_j", "response_k")]
        )
        row |= {good: row.pop(answer), bad: WORSE}
    elif rng.random() < 0.3:
        row[rng.choice(["reasoning", "thinking", "complex_cot"])], thought = THOUGHT, f"[{THOUGHT}]"
    notes = {"id": "x-1", "category": "open", "source": "wiki", "score": 4, "question_id": 7, "annotator": "Ann"}
    row |= dict(rng.sample(sorted(notes.items()), rng.randint(0, 3)))
    spell = rng.choice([str, str.title, str.upper])
    sides = [[*before, asked, f"*{thought}{text}"] for text in (A, WORSE)]
    return {spell(name): row[name] for name in rng.sample(list(row), len(row))}, tuple(sides) if is_pair else sides[0]


def test_a_suggested_mapping_gives_the_right_conversation_for_the_usual_columns(read):
    rng = random.Random(0)
    for _ in range(200):
        row, expected = random_row(rng)
        kind, pairs = rng.choice(KINDS[:2]), isinstance(expected, tuple)
        (setting,) = offered(read, [row], kind=kind)
        assert read([row], setting, kind=kind, pairs=pairs) == [expected], row


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": Q, "context": "", "response": A, "category": "open_qa"}, [Q, f"*{A}"]),
        ({"problem": Q, "answer": "6", "solution": A}, [Q, f"*{A}"]),
        ({"instruction": "Answer.", "question": Q, "answer": A}, [f"Answer.\n{Q}", f"*{A}"]),
        ({"question": Q, "prompt": f"Q: {Q} A:", "answer": A}, [Q, f"*{A}"]),
        ({"question": Q, "options": [A, WORSE], "answer": A}, [f"{Q}\n{A}\n{WORSE}", f"*{A}"]),
        ({"id": "1", "article": PASSAGE, "highlights": A}, [PASSAGE, f"*{A}"]),
        ({"sentence": PASSAGE, "label": "calm", "idx": 0}, [PASSAGE, "*calm"]),
        ({"source": Q, "target": A}, [Q, f"*{A}"]),
        ({"Frage": Q, "Antwort": A, "id": "a-1"}, [Q, f"*{A}"]),
        ({"prompt": [ASKED], "response": A}, [Q, f"*{A}"]),
        ({"dialog": CHAT["messages"], "prompt": Q}, [Q, f"*{A}"]),
        ({"title": "Locks", "url": "a.org", "content": PASSAGE}, PASSAGE),
        ({"Frage": Q, "Kontext": None, "Antwort": A}, None),
        ({"prompt": Q, "response_a": A, "response_b": WORSE, "winner": "a"}, None),
        ({"prompt": Q, "completions": [A, WORSE], "labels": [True, False]}, None),
        ({"question": Q, "choices": {"text": [A, WORSE]}, "answer": "A"}, None),
        ({"premise": PASSAGE, "hypothesis": A, "label": 0}, None),
        ({"question": Q, "context": PASSAGE}, None),
    ],
)
def test_a_suggestion_is_right_or_absent(read, row, expected):
    assert [read([row], setting)[0] for setting in offered(read, [row])] == [expected] * bool(expected)


def test_a_suggestion_keeps_what_is_mapped_and_reaches_only_its_own_source(read, tmp_path):
    rows = [{"q": Q, "answer": A, "system": SYSTEM, "Hinweis": PASSAGE}]
    mine = "data.columns={system: null, instruction: q}"
    assert read(rows, *offered(read, rows, mine, match="does not read 'hinweis'")) == BOTH[:1]
    path = tmp_path / "rows.jsonl"
    for sources in (f"[mock, {path}]", f"{{source: {path}, columns: {{system: null, instruction: q}}}}"):
        (setting,) = offered(read, rows, mine, f"data.train={sources}")
        assert setting.startswith("data.train=") and read(rows, mine, setting) == BOTH[:1]


def test_plain_text_with_only_notes_beside_it_gets_no_suggestion(read):
    assert read([{"text": PASSAGE, "timestamp": "noon", "url": "a.org"}]) == [PASSAGE]
    assert (read.found.unused_columns, read.found.as_answers) == (["timestamp", "url"], {})


def test_the_summary_tells_of_columns_that_windows_leave_and_of_rows_left_out(make_job, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    path = save(tmp_path / "moods.csv", [{"text": "red river", "label": "blue"}] * 4)
    anygauge.prepare(make_job(f"data.train={path}", "data.seq_len=4"))
    said = capsys.readouterr().out
    assert "the columns label" in said
    anygauge.prepare(make_job(f"data.train={path}", *settings_in(said)))
    said = capsys.readouterr().out
    assert "(Alpaca)" in said and "Not used" not in said
    path = save(tmp_path / "kto.jsonl", [PLAIN | {"label": good} for good in (False, True, False)])
    assert anygauge.prepare(make_job(f"data.train={path}", "data.train_on=all")).rows == 1
    assert "2 of 3 rows are left out, because 'label'" in capsys.readouterr().out


def test_a_stored_run_is_asked_nothing_new_and_tells_of_changed_tokens(make_job, tmp_path):
    def as_released(rows, unread):
        """That release passed over these columns with no mapping."""
        path, output = save(tmp_path / f"{unread}.jsonl", rows), unread
        run = anygauge.train(
            make_job(f"data.train={path}", f"data.columns.{unread}=null", "train.steps=1", output=output), quiet=True
        )
        record = json.loads((run.output / "run.json").read_text())
        record["job"]["data"]["columns"] = {}
        (run.output / "run.json").write_text(json.dumps(record | {"began_in_format": 1}))
        return make_job(f"data.train={path}", "train.steps=2", output=output)

    assert anygauge.train(as_released([PLAIN | {"weight": 0.5}], "weight"), quiet=True).steps == 2
    job = as_released([PLAIN | {"context": PASSAGE}], "context")
    with pytest.raises(InputError, match="the training data changed"):
        anygauge.train(job, quiet=True)
    assert anygauge.train(job, accept_changes=True, quiet=True).steps == 2


def test_a_length_past_the_limit_is_refused_with_the_job():
    with pytest.raises(InputError, match=r"data\.seq_len of at most 16,777,216"):
        anygauge.load_job(None, ["model.source=tiny_llama", "data.train=mock", "data.seq_len=1000000000"])
