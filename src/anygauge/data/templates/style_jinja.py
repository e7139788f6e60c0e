"""Writes a named template as the Jinja that is saved with a model.

Servers tokenize the text whole, so it spells out the spaces that SentencePiece puts before each part.
"""

import itertools

from anygauge.data.templates.jinja import literal
from anygauge.data.templates.styles import CONTENT, Style, StyleParts
from anygauge.data.templates.tokenizer import Tokenizer


def gap(tokenizer: Tokenizer, before: str, after: str = "a") -> str:
    """What must stand between two texts, for the whole to be tokenized as the two are apart."""
    apart = tokenizer.encode(before) + tokenizer.encode(after)
    return " " if tokenizer.encode(before + after) != apart == tokenizer.encode(f"{before} {after}") else ""


def style_jinja(style: Style, tokenizer: Tokenizer, thinking: bool) -> str:
    """`style` has the tokenizer's own BOS and EOS in it."""

    def space(before: StyleParts, after: StyleParts) -> str:
        texts = [part.replace(CONTENT, "a") for part in (*before[-1:], *after[:1])]
        return gap(tokenizer, *texts) if len(texts) == 2 else ""

    def terms(parts: StyleParts, content: str = "content") -> str:
        text = parts[0] + "".join(space((one,), (other,)) + other for one, other in itertools.pairwise(parts))
        before, found, after = text.partition(CONTENT)
        return " + ".join([literal(before)] * bool(before) + [content] * bool(found) + [literal(after)] * bool(after))

    def turn(before: StyleParts, parts: StyleParts, content: str = "content") -> str:
        return "{{ " + terms((space(before, parts) + parts[0], *parts[1:]), content) + " }}"

    def question(before: StyleParts, parts: StyleParts) -> str:
        return turn(before, parts) + (turn(parts, empty_thought) if style.reasons and not thinking else "")

    def answer_after(before: StyleParts) -> str:
        text = turn(before, style.assistant)
        if not tools:
            return text
        calls = "{% set calls = message.tool_calls %}{% set written %}" + tools.calls + "{% endset %}"
        return _branch({"message.tool_calls": calls + turn(before, style.call, "content + written")}, text)

    empty_thought, tools = (style.empty_thought,), style.tools
    start, end = style.thought
    offer = _branch({"tools": tools.offer}) if tools else ""
    opening = (
        '{% set system %}{{ messages[0]["content"] if messages[0]["role"] == "system" else '
        + (literal(style.default_system) + " }}" + offer + "{% endset %}")
        + (turn((), style.prefix) if style.prefix else "")
    )
    if style.system_in_question:
        with_system = "{% set content = " + terms(style.system, "system") + " + content %}"
        with_system += question(style.prefix, style.user)
    else:
        with_system = turn(style.prefix, style.system, "system") + question(style.system, style.user)
    asked = empty_thought if style.reasons and not thinking else style.user
    answer, thought = answer_after(asked), f"{literal(start)} + message.reasoning_content + {literal(end)}"
    if thinking:
        reasoning = _branch({"message.reasoning_content": "{% set content = " + thought + " + content %}"})
    else:
        reasoning = "{% set content = content.split(" + literal(end) + ')[-1].lstrip("\\n") %}'
    if style.reasons and thinking:
        lacks_it = " and ".join(f"{literal(each.strip())} not in content" for each in style.thought)
        reasoning += _branch({lacks_it: turn(asked, empty_thought)})
        if (after_it := answer_after(empty_thought)) != answer:  # by a space
            answer = _branch({lacks_it: after_it}, answer)
    roles = {
        "loop.first": _branch({"system": with_system}, question(style.prefix, style.user)),
        'message["role"] == "user"': question(style.assistant, (*style.separator, *style.user)),
    }
    if tools:
        # The results of one answer's calls make one turn.
        results = "{% set held.results = held.results + [content] %}" + _branch(
            {
                'loop.last or loop.nextitem["role"] != "tool"': "{% set content = held.results | join("
                + (literal(tools.between_results) + ") %}{% set held.results = [] %}")
                + question(style.call, (*style.separator, *style.result))
            }
        )
        opening, roles['message["role"] == "tool"'] = opening + "{% set held = namespace(results=[]) %}", results
    closing = _branch({"loop.last": "{{ eos_token }}"}) if style.ends_once else ""
    return (
        opening
        + '{% for message in messages if message["role"] != "system" %}{% set content = message["content"] or "" %}'
        + _branch(roles, reasoning + answer + closing)
        + "{% endfor %}"
    )


def _branch(cases: dict[str, str], otherwise: str = "") -> str:
    tests = "".join(f"{{% {'elif' if index else 'if'} {test} %}}{cases[test]}" for index, test in enumerate(cases))
    return tests + ("{% else %}" + otherwise if otherwise else "") + "{% endif %}"
