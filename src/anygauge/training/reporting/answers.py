"""eval_answers.jsonl: what the model wrote at the first evaluation, at the best and at the latest."""

import json
from typing import Any

from anygauge.checkpoint.run_folder import RunFolder
from anygauge.checkpoint.store import Progress
from anygauge.job.documents import json_lines
from anygauge.job.places import write_atomically
from anygauge.metrics.answer import Response

_FIELDS = {"step", *Response._fields}


def read_answers(run: RunFolder) -> list[dict[str, Any]]:
    return [line for _, line in json_lines(run.answers) if isinstance(line, dict) and line.keys() >= _FIELDS]


def write_answers(run: RunFolder, answers: dict[str, list[Response]], progress: Progress) -> None:
    lines = [line for line in read_answers(run) if line["step"] in {0, progress.best_step} - {progress.step}]
    lines += [{"step": progress.step, "source": name} | each._asdict() for name in answers for each in answers[name]]
    write_atomically(run.answers, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
