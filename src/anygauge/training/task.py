"""Has a model answer held-out rows, and scores what it wrote.

A row's prompt is its own tokens up to its last answer, so the model is asked exactly as it was trained.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from anygauge.data.datasets.packs import Packs
from anygauge.data.datasets.prompts import Prompts
from anygauge.data.examples import Examples
from anygauge.data.formats.conversation import Message
from anygauge.data.order import Indices
from anygauge.data.templates.template import Template
from anygauge.generation import sampler
from anygauge.job.errors import InputError, RunError
from anygauge.job.schema import Job
from anygauge.metrics.answer import Metric, Response
from anygauge.models.language_model import LanguageModel
from anygauge.models.pack import UNTRAINED
from anygauge.models.spec import ModelSpec
from anygauge.parallel.world import World
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.model_folder import stop_ids

_FEWEST_ANSWER_TOKENS = 32
_QUESTION = "anygauge asks"


class Question(NamedTuple):
    prompt: list[int]
    answer: list[int]  # without its stop token


def questions(dataset: Examples, rows: Sequence[int] | Indices, stops: list[int], limit: int | None) -> list[Question]:
    """Of a pair, the chosen answer. Plain texts are left out, and so are answers that were cut or lie past `limit`."""
    found = []
    for row in rows:
        inputs, targets, *_ = dataset.segments(int(row))[0]
        trains = np.append(False, targets != UNTRAINED)
        start = np.flatnonzero(trains[1:] > trains[:-1])[-1]
        ends = np.flatnonzero(np.isin(targets[start:], stops))
        if start and len(ends) and (limit is None or start + 1 < limit):
            found.append(Question(inputs[: start + 1].tolist(), targets[start : start + ends[0]].tolist()))
    return found


def written_text(ids: list[int], template: Template, stops: list[int]) -> str:
    """Without the stop token, and what the template puts before every answer."""
    text = template.tokenizer.decode(ids[:-1] if ids and ids[-1] in stops else ids)
    return text.removeprefix(template.before_answer)


@dataclass(frozen=True)
class Task:
    metrics: dict[str, Metric]
    template: Template
    stops: list[int]
    max_positions: int | None
    max_tokens: int | None

    @classmethod
    def of(
        cls, job: Job, metrics: dict[str, Metric], spec: ModelSpec, template: Template | None, sets: list[Examples]
    ) -> Self:
        """Refuses data that has no answers to score, and a function that fails on a right answer."""
        for each in sets:
            if job.data.train_on == "all" or isinstance(each, Packs):
                key = "data.mode=packs" if isinstance(each, Packs) else "data.train_on=all"
                raise InputError(f"With {key}, train.metrics can't tell where an answer starts. Leave one of them out.")
            if isinstance(each, Prompts):
                each.check_answers("train.metrics")
            if not each.has_conversations:
                raise InputError(
                    f"train.metrics needs questions and answers, and {each.name} was read as plain text. If it is a "
                    "table, name its columns, as in 'data.columns={instruction: text, output: label}'."
                )
        assert template is not None
        task = cls(metrics, template, stop_ids(spec, template), spec.config.max_positions, job.train.max_answer_tokens)
        for each in sets:
            asked = (one for row in range(len(each)) for one in questions(each, [row], task.stops, task.max_positions))
            if (first := next(asked, None)) is None:
                raise InputError(f"train.metrics has nothing to score in {each.name}: data.seq_len cuts every answer.")
            try:
                task.scores([task._as_text(first, first.answer)])
            except RunError as error:
                raise InputError(str(error)) from None
        return task

    def answers(
        self,
        model: LanguageModel,
        dataset: Examples,
        rows: Sequence[int] | Indices,
        reporter: Reporter,
        world: World | None = None,
        stop: Callable[[], bool] = lambda: False,
    ) -> list[Response]:
        """Greedy ones. Every rank calls it, and gets the same. When `stop` turns true, some are missing."""
        asked, data, world = questions(dataset, rows, self.stops, self.max_positions), model.mesh.data, world or World()
        if not asked:
            return []
        most = self.max_tokens or max(_FEWEST_ANSWER_TOKENS, *(2 * len(each.answer) for each in asked))
        sharers = world.local_size if model.device.type == "cpu" else 1
        fitting = sampler.batch_that_fits(model, max(len(each.prompt) for each in asked) + most, sharers)
        own, written, done = range(data.rank, len(asked), data.size), defaultdict[int, list[int]](list), 0
        prompts, sampling = [asked[index].prompt for index in own], sampler.Sampling(most, stop_ids=self.stops)
        tokens = sampler.stream(model, prompts, sampling, own, batch_size=min(world.gather(fitting)), stop=stop)
        for token in tokens:
            written[own[token.prompt]].append(token.id)
            if token.is_last and (done := done + 1) < len(own):
                text = f"Answering {dataset.name}: {done * data.size:,} of {len(asked):,} rows"
                reporter.working(text, done / len(own))
        reporter.working("", 1)
        everyones = {index: ids for each in world.gather(written) for index, ids in each.items()}
        return [self._as_text(asked[index], everyones[index]) for index in sorted(everyones)]

    def scores(self, answers: Sequence[Response]) -> dict[str, float]:
        """By the metric's name, with a part of it after a slash."""
        if not answers:
            return dict.fromkeys(self.metrics, float("nan"))
        figures = ((name, *each) for name, metric in self.metrics.items() for each in metric(answers).items())
        return {f"{name}/{part}" if part else name: value for name, part, value in figures}

    def scores_by_source(self, answers: dict[str, list[Response]]) -> dict[str, float]:
        """Those of all together and, if there are several sources, of each."""
        figures = self.scores([answer for each in answers.values() for answer in each])
        for source, own in answers.items() if len(answers) > 1 else ():
            figures |= {f"{name}/{source}": value for name, value in self.scores(own).items() if name in self.metrics}
        return figures

    def _as_text(self, question: Question, written: list[int]) -> Response:
        def final(prompt: list[int], ids: list[int]) -> str:
            return self.template.after_reasoning(prompt, written_text(ids, self.template, self.stops))

        prompt, (before, _, after) = self.template.tokenizer.decode(question.prompt), self._around_a_question
        prompt = prompt.removesuffix(after).removeprefix(before) if prompt.startswith(before) else prompt
        return Response(prompt, final(question.prompt, written), final([], question.answer))

    @cached_property
    def _around_a_question(self) -> tuple[str, str, str]:
        return self.template.tokenizer.decode(self.template.prompt([Message("user", _QUESTION)])).partition(_QUESTION)
