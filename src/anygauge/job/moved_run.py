"""The job.yaml of a run that was branched, rewound or set aside means the folder that it lies in, wherever that is."""

from pathlib import Path

from anygauge.job.documents import read_json_object
from anygauge.job.errors import InputError
from anygauge.job.run_inputs import RunInputs
from anygauge.job.schema import Job


def in_its_folder(job: Job, file: Path) -> Job:
    """Any other job keeps its `output`, and so does one in which the user has edited that."""
    folder = file.absolute().parent
    try:
        record = read_json_object(folder / "run.json") if file.name == "job.yaml" else {}
        is_steered = any(map(record.get, ("parent", "rewinds", "set_aside"))) and record["job"]["output"] == job.output
    except (InputError, KeyError, TypeError):  # no run's folder
        return job
    if not is_steered:
        return job
    if job.launch.groups > 1 and not folder.name.startswith("group-"):
        raise InputError(f"{folder} holds one group of a run, and can't go on under that name. Branch from it instead.")
    output = folder.parent if job.launch.groups > 1 else folder
    return RunInputs(folder).with_own(job.model_copy(update={"output": str(output)}))
