"""The tokens of the rows that KTO, reward models and the methods that sample take."""

import datetime
from dataclasses import replace

from anygauge.data.formats.conversation import Conversation
from anygauge.data.formats.prompts import Prompt
from anygauge.data.templates.jinja import Jinja
from anygauge.data.templates.rendering import Renderer
from anygauge.data.templates.template import Example, RowEncoder, Template
from anygauge.data.templates.tokenizer import Encoded


class LabelledLayout(RowEncoder):
    """Only the last answer trains. Its note is whether it is good."""

    def __init__(self, each: list[RowEncoder], are_good: list[bool]) -> None:
        self._each, self._are_good, self.texts = each, are_good, [text for one in each for text in one.texts]
        self.omits_text = any(each.omits_text for each in self._each)
        self.switches_thinking_on = any(each.switches_thinking_on for each in self._each)

    def example(self, encoded: list[Encoded], seq_len: int) -> Example:
        return self.examples(encoded, seq_len)[0]

    def examples(self, encoded: list[Encoded], seq_len: int) -> list[Example]:
        rest = iter(encoded)
        found = (each.example([next(rest) for _ in each.texts], seq_len) for each in self._each)
        return [replace(each, note=is_good) for each, is_good in zip(found, self._are_good, strict=True)]


class PromptLayout(RowEncoder):
    """The prompt as it is served, and then the row's own answer, if any, for the task metrics."""

    def __init__(self, prompt: Prompt, ids: list[int], end: int) -> None:
        self._prompt, self._ids, self._end = prompt, ids, end
        self.texts = [prompt.expected or ""]

    def example(self, encoded: list[Encoded], seq_len: int) -> Example:
        answer, prompt = [*encoded[0].ids[:seq_len], self._end], self._prompt
        messages = [(each.role, each.content) for each in prompt.conversation]
        note = {"prompt": prompt.given, "messages": messages, "expected": prompt.expected, "columns": prompt.columns}
        trained = [False] * len(self._ids) + [True] * len(answer)
        return Example(self._ids + answer, trained, len(self._ids), split=len(self._ids), note=note)


class WholeChats:
    """A reward model reads all that the chat template writes, as transformers' `apply_chat_template` gives it."""

    def __init__(self, template: Template) -> None:
        variables = template.tokenizer.template_variables | {"eos_token": template.eos_token}
        jinja = Jinja(template.jinja, template.date or datetime.date.today())
        self._renderer = Renderer(jinja, variables, with_tools=False).fitted()

    def text(self, conversation: Conversation) -> str:
        return self._renderer.render(conversation)


class RankedLayout(RowEncoder):
    """Nothing is cut. A pair that is too long is left out, as a cut could take all that tells its answers apart."""

    def __init__(self, texts: list[str], opening: list[int]) -> None:
        self.texts, self._opening = texts, opening

    def example(self, encoded: list[Encoded], seq_len: int) -> Example:
        chosen, rejected = (self._opening + each.ids for each in encoded)
        longest = max(len(chosen), len(rejected))
        trained = [place == len(ids) - 1 for ids in (chosen, rejected) for place in range(len(ids))]
        return Example(chosen + rejected, trained, longest, split=len(chosen))
