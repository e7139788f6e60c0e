"""Tools, reasoning and the system text, through a model's own template and the named ones."""

import json

import pyarrow
import pyarrow.parquet
import pytest
import support
import tokenizers
from test_templates import encode, trained_texts
from transformers import AutoTokenizer

import anygauge
from anygauge import InputError
from anygauge.data.formats.conversation import Message, RowError
from anygauge.data.formats.row_formats import read_row
from anygauge.data.readers.files import read_rows
from anygauge.data.templates.named_templates import choose_template
from anygauge.data.templates.styles import STYLES
from anygauge.data.templates.tokenizer import load_tokenizer
from anygauge.job.data_keys import TEMPLATES
from anygauge.models.source import Source
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

ADD = {"name": "add", "description": "Sums é", "parameters": {"properties": {"a": {"type": "number", "minimum": 0}}}}
TOOLS = [{"type": "function", "function": ADD}]
CALLS = [{"name": "add", "arguments": {"a": 1.5}}, {"name": "add", "arguments": {"b": [2, 3], "c": "é"}}]
CHAT = [
    {"role": "user", "content": "red?"},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": each} for each in CALLS]},
    {"role": "tool", "content": "seven"},
    {"role": "assistant", "content": "blue", "reasoning_content": "hm"},
]
WITH_TOOLS = (  # like published ones, it insists that a result follows a call
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
    "{{ '<|eom_id|>' if m.tool_calls else '<|im_end|>' }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTION, ANSWER = Message("user", "red?"), Message("assistant", "blue")
CONVERSATION = read_row({"messages": CHAT, "tools": TOOLS})[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = support.save_tokenizer(tmp_path_factory.mktemp("tokenizer"), WITH_TOOLS, eos_token="<|endoftext|>")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<|eom_id|>", *(token for style in STYLES.values() for token in style.needs)])
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def theirs(folder):
    return AutoTokenizer.from_pretrained(folder)


def template_in(folder, name="auto", jinja=None, **choices):
    tokenizer = load_tokenizer(Source.find(str(folder), "test"))
    tokenizer.chat_template = jinja or tokenizer.chat_template
    return choose_template(name, tokenizer, **choices)


def marked(template, conversation):
    example = encode(template, conversation, seq_len=9999)
    return template.tokenizer.decode(example.ids), trained_texts(template, example)


def test_each_layout_of_tools_reasoning_and_parts_gives_the_same_conversation(tmp_path):
    as_text = [{"function": each | {"arguments": json.dumps(each["arguments"])}} for each in CALLS]
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "bl"}, {"type": "text", "text": "ue"}]
    openai = [CHAT[0], {"role": "assistant", "tool_calls": as_text}, CHAT[2], {"role": "assistant", "content": parts}]
    tagged = "\n".join(f"<tool_call>\n{json.dumps(each)}\n</tool_call>" for each in CALLS)
    rows = [{"messages": openai, "functions": [ADD]}]
    for calls in ([json.dumps(CALLS)], [tagged], CALLS):
        turns = [("human", "red?"), *(("function_call", each) for each in calls), ("observation", "seven")]
        said = [{"from": who, "value": text} for who, text in [*turns, ("gpt", "blue")]]
        rows.append({"conversations": said, "tools": json.dumps([ADD]), "reasoning_content": "hm"})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"messages": CHAT, "tools": TOOLS}]), tmp_path / "a.parquet")
    for path in (support.write_rows(tmp_path / "a.jsonl", rows), tmp_path / "a.parquet"):
        assert {repr(read_row(row)[1]) for _, row in read_rows(path)} == {repr(CONVERSATION)}


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"training": "False"}, {"loss": False}])
def test_a_flag_keeps_an_answer_out_of_the_loss(folder, flag):
    conversation = read_row({"messages": [CHAT[0], CHAT[1] | flag, *CHAT[2:]]})[1]
    assert marked(template_in(folder), conversation)[1] == ["(hm)blue<|im_end|>"]


@pytest.mark.parametrize("turns", [2, 4])
def test_tools_and_reasoning_have_transformers_ids_and_only_answers_train(folder, theirs, turns):
    template = template_in(folder)
    assert encode(template, CONVERSATION[:turns]).ids == theirs.apply_chat_template(CHAT[:turns], TOOLS)["input_ids"]
    calls = "".join(json.dumps(each, ensure_ascii=False) for each in CALLS)
    assert marked(template, CONVERSATION[:turns])[1] == [f"{calls}<|eom_id|>", "(hm)blue<|im_end|>"][: turns // 2]


def test_a_template_with_no_place_for_tools_refuses_them_and_reasoning_opens_the_answer(folder):
    for name in ("auto", "plain", "alpaca_lora"):
        template = template_in(folder, name, support.CHAT_TEMPLATE)
        for conversation in (CONVERSATION, [CONVERSATION[0], ANSWER], [QUESTION, CONVERSATION[1]]):
            with pytest.raises(RowError, match="no place for tools"):
                encode(template, conversation)
        assert "<think>\nhm\n</think>\n\nblue" in marked(template, [QUESTION, CONVERSATION[3]])[1][0]
        template = template_in(folder, name, support.CHAT_TEMPLATE, thinking=False)
        assert "hm" not in marked(template, [QUESTION, CONVERSATION[3]])[0]


@pytest.mark.parametrize("name", sorted({*TEMPLATES} - {"auto"}))
def test_a_saved_named_template_gives_the_trained_text_and_is_chosen_again(folder, theirs, name):
    has_tools = name in STYLES and STYLES[name].tools
    plain = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    messages, tools = ([*plain, *CHAT[:3], *CHAT[2:]], TOOLS) if has_tools else (plain, None)
    conversation = read_row({"messages": messages, "tools": tools})[1]
    for choices in ({}, {"system": 'Be #} {{ 1 }} "kind" 😀', "thinking": False}):
        template = template_in(folder, name, **choices)
        text = marked(template, conversation)[0]
        served = {"tools": tools, "chat_template": template.jinja, "tokenize": False}
        assert theirs.apply_chat_template(messages, **served) == text and choices.get("system", "") in text
        asked = theirs.apply_chat_template(messages[:-1], add_generation_prompt=True, **served)
        assert asked == template.tokenizer.decode(template.prompt(conversation[:-1])) and text.startswith(asked)
        again = template_in(folder, jinja=template.jinja)
        assert again.name == name and encode(again, conversation) == encode(template, conversation)


@pytest.mark.parametrize(
    ("name", "thinking", "text", "trained"),
    [
        ("llama2", True, "<|endoftext|>[INST] <<SYS>>\ns\n<</SYS>>\n\nred? [/INST]blue", "blue<|endoftext|>"),
        ("mistral", True, "<|endoftext|>[INST] s\n\nred?[/INST] blue", " blue<|endoftext|>"),
        ("qwen3", True, "assistant\n<think>\n\n</think>\n\nblue", "<think>\n\n</think>\n\nblue<|im_end|>\n"),
        ("qwen_mindspeed", True, "assistant\nblue<|im_end|>", "blue<|im_end|>"),
        ("qwen3", False, "assistant\n<think>\n\n</think>\n\nblue", "blue<|im_end|>\n"),
    ],
)
def test_the_habits_of_named_templates(folder, name, thinking, text, trained):
    whole, answers = marked(template_in(folder, name, system="s", thinking=thinking), [QUESTION, ANSWER])
    assert text in whole and answers == [trained]


def test_a_separator_stands_between_turns_and_does_not_train(folder):
    whole, answers = marked(template_in(folder, "qwen_mindspeed"), [QUESTION, ANSWER] * 2)
    assert whole.count("blue<|im_end|>\n<|im_start|>user") == 1 and answers == ["blue<|im_end|>"] * 2


def test_mixed_thinking_trains_reasoning_and_no_empty_block(make_job, folder, tmp_path):
    answers = ["blue", "<think>\nhm\n</think>\n\nblue"]
    rows = support.write_rows(tmp_path / "a.jsonl", [{"instruction": "q", "output": each} for each in answers])
    keys = f"data.train={rows}", f"model.tokenizer={folder}"
    usual, mixed = (
        gather_inputs(make_job(*keys, "data.template=qwen3", f"data.thinking={each}"), Reporter())
        for each in ("true", "mixed")
    )
    for index, answer in enumerate(answers):
        ids, trained = mixed.datasets.train[index]
        assert ids.tolist() == usual.datasets.train[index][0].tolist()
        assert mixed.template.tokenizer.decode(ids[trained].tolist()) == f"{answer}<|im_end|>\n"
    with pytest.raises(InputError, match="needs a named template"):
        gather_inputs(make_job(keys[0], "data.thinking=mixed"), Reporter())


def test_baichuan_predicts_eos_after_each_answer_and_holds_only_the_last(make_job, folder, tmp_path):
    path = support.write_rows(tmp_path / "a.jsonl", [{"history": [["q", "a"]], "instruction": "q", "output": "a"}])
    job = make_job(f"data.train={path}", f"model.tokenizer={folder}", "data.template=baichuan")
    inputs = gather_inputs(job, Reporter())
    user, q, assistant, a = map(inputs.template.tokenizer.id_of, ("<reserved_102>", "q", "<reserved_103>", "a"))
    ((ids, targets, *_),) = inputs.datasets.train.segments(0)
    assert ids.tolist() == [user, q, assistant, a] * 2 + [0]
    assert [each if each >= 0 else None for each in targets] == [None, None, a, 0] * 2 + [None]


@pytest.mark.parametrize("more", ["", "north"])
def test_alpaca_lora_tokenizes_the_whole_text_and_ends_only_if_there_is_room(tmp_path, more):
    template = template_in(support.save_sentencepiece(tmp_path, add_bos_token=True), "alpaca_lora")
    paired = ", paired with an input that provides further context" * bool(more)
    prompt = (
        f"Below is an instruction that describes a task{paired}"
        ". Write a response that appropriately completes the request.\n\n### Instruction:\nred?\n\n"
        + f"### Input:\n{more}\n\n" * bool(more)
        + "### Response:\n"
    )
    asked, whole = ([1, *template.tokenizer.encode(text)] for text in (prompt, prompt + "blue"))
    conversation = read_row({"instruction": "red?", "input": more, "output": "blue"})[1]
    example = encode(template, conversation)
    assert example.ids == [*whole, 2] and example.trained.index(True) == len(asked)
    assert encode(template, conversation, "all", len(whole)).ids == whole and template.prompt(conversation[:1]) == asked


def test_the_system_text_is_saved_with_a_models_own_template(make_job):
    result = anygauge.train(make_job("data.system=Say {{ 1 }} 😀", "train.steps=1"), quiet=True)
    served = AutoTokenizer.from_pretrained(result.model)
    assert served.apply_chat_template(CHAT[:1], tokenize=False).startswith("<|im_start|>system\nSay {{ 1 }} 😀<")
    assert "Say" not in served.apply_chat_template([{"role": "system", "content": "s"}, CHAT[0]], tokenize=False)
    template = template_in(result.model)
    assert "Say {{ 1 }} 😀" in template.tokenizer.decode(template.prompt([QUESTION]))
