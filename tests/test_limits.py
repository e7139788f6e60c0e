"""Numbers that are far too large or small get a message, and texts arrive as they were typed."""

import json
import shlex
import subprocess
from contextlib import suppress

import pytest
import support
import yaml

import anygauge
from anygauge import InputError, RunError, StopTraining, load_job
from anygauge.job.documents import yaml_text
from anygauge.job.load import job_yaml, parse_overrides
from anygauge.job.schema import KEYS, SECTIONS, Job
from anygauge.launch import supervisor

NEEDED = ["model.source=m", "data.train=d"]
CLUSTER = ["output=/data/run", "launch.device=cpu", "submit.image=image", "submit.volumes={/data: claim}"]
SCHEMA = Job.model_json_schema()


def types_of(key):
    def types(node):
        inner = [*node.get("anyOf", ()), *node.get("prefixItems", ())]
        inner += [node["items"]] if "items" in node else []
        own = "choice" if {"enum", "const", "format"} & node.keys() else node.get("type", "$ref" in node and "object")
        return {own}.union(*map(types, inner)) - {False, "null"}

    section, _, name = key.rpartition(".")
    return types((SCHEMA["$defs"][SECTIONS[section].__name__] if section else SCHEMA)["properties"][name])


NUMBERS = [key for key in KEYS if types_of(key) & {"integer", "number"}]
TEXTS = [key for key in KEYS if types_of(key) == {"string"} and key != "train.best_metric"]  # which names a metric
FROM_THE_LARGEST = ["1" + "0" * 400, "1e308", "1e300", "1e38", str(10**19), str(2**63 - 1), str(2**62 - 1)]
FROM_THE_LARGEST += [str(10**12), str(2**32), str(2**20), str(10**6)]
# What a key needs beside it to have an effect.
WITH = {
    "data.weights": ["data.train=[mock, mock]", "data.seq_len=8"],
    "train.batch_size": ["data.weights=1", "data.train=mock"],
    "train.ramp_start": ["train.ramp_examples=8"],
    "train.ramp_increment": ["train.ramp_start=1", "train.ramp_examples=8"],
    "train.ramp_examples": ["train.ramp_start=1"],
    "train.eval_every": ["data.val_size=2"],
    "train.eval_batches": ["data.val_size=2"],
    "train.test_batches": ["data.test_size=2", "train.steps=1"],
    "lora.rank": ["model.overrides.intermediate_size=1000000", "model.init=random"],
}


def stop_after_two_steps(line):
    if line["step"] >= 2:
        raise StopTraining


def first_that_loads(make_job, key, values, *others):
    """A list of one job, or of none if the schema refuses every value by name."""
    for value in values:
        value = f"{value},{value}" if key in ("optimizer.betas", "data.weights") else value
        try:
            return [make_job(*others, *WITH.get(key, []), f"{key}={value}")]
        except InputError as error:
            assert key.partition(".")[2] in str(error) or key in str(error)
    return []


def submit_and_train(make_job, key, values):
    """Any error but ours would reach a user as a traceback."""
    for job in first_that_loads(make_job, key, values, *CLUSTER):
        for to in ("slurm", "kubernetes"):
            with suppress(InputError):
                assert "anygauge" in anygauge.submit(job, to=to, dry_run=True)
    for job in [] if key.startswith("submit.") else first_that_loads(make_job, key, values):
        with suppress(InputError, RunError):
            assert anygauge.train(job, callbacks=[stop_after_two_steps], quiet=True).steps > 0


@pytest.mark.parametrize("key", NUMBERS)
def test_the_largest_number_that_a_key_takes_trains_or_gets_a_message(make_job, key):
    submit_and_train(make_job, key, FROM_THE_LARGEST)


@pytest.mark.thorough
@pytest.mark.parametrize("key", [key for key in NUMBERS if "number" in types_of(key)])
def test_so_does_the_smallest(make_job, key):
    submit_and_train(make_job, key, ["-1e308", "5e-324"])


@pytest.mark.thorough
@pytest.mark.parametrize("key", NUMBERS)
def test_it_is_planned_or_gets_a_message(make_job, key):
    for job in first_that_loads(make_job, key, FROM_THE_LARGEST):
        with suppress(InputError):
            assert anygauge.plan(job, hardware="H100", quiet=True).steps > 0


@pytest.mark.parametrize(
    "setting", ["lora.rank=10000000000000000000", "lora.alpha=1e308", "train.epochs=1e308", "launch.timeout=1e300"]
)
def test_a_number_out_of_range_is_refused_with_the_limit(setting):
    done = support.command("train", *NEEDED, setting)
    assert done.exit_code == 2 and f"{setting.partition('=')[0]} can't be" in done.stderr
    assert "at most" in done.stderr or "less than or equal to" in done.stderr


@pytest.mark.parametrize(
    "settings",
    [
        ["train.batch_size=1000000000", "data.weights=1"],
        ["train.batch_size=1000000000", "data.train=mock", "data.seq_len=8"],
        ["train.batch_size=1000000000", "train.ramp_start=1", "train.ramp_examples=10"],
        ["train.batch_size=1000000", "data.train=mock", "data.seq_len=512"],
    ],
)
def test_a_step_that_no_memory_holds_is_refused(make_job, tmp_path, settings):
    with pytest.raises(InputError, match=r"1,000,000 examples.*ower train\.batch_size"):
        anygauge.train(make_job(*settings))
    assert not (tmp_path / "run").exists()


def test_a_batch_size_above_the_number_of_rows_still_takes_them_all(make_job):
    assert anygauge.train(make_job("train.batch_size=1000000000")).steps == 1


def test_more_ranks_than_the_machine_can_hold_are_refused(make_job, monkeypatch):
    monkeypatch.setattr("anygauge.launch.start.allowed_cpus", lambda: {0, 1})
    monkeypatch.setattr(supervisor, "supervise", lambda *given: pytest.fail("it would start them"))
    with pytest.raises(InputError, match=r"launch\.procs is 1,000, and the limit here is \d"):
        anygauge.train(make_job("launch.procs=1000"))


def value_of(job, key):
    value = job.model_dump()
    for name in key.split("."):
        value = value[name]
    return value


GRPO = ["train.method=grpo", "grpo.rewards=pattern,model"]
OF_A_METHOD = {"grpo": GRPO, "distill": ["train.method=distill", "distill.teacher=a"]}
NO_FREE_TEXT = {"grpo.server"}  # it must be an address


@pytest.mark.parametrize(
    "key", [*sorted({*TEXTS} - NO_FREE_TEXT), "data.columns.output", "data.roles.user", "submit.env.NAME"]
)
def test_a_key_that_takes_text_takes_it_as_typed(key):
    for text in ["[INST] be nice", "[INST]", '{"role": "judge"}', "{name} is", "'a'", "a: b #c", "\x85a\u2028"]:
        job = load_job(None, [*NEEDED, *OF_A_METHOD.get(key.partition(".")[0], ()), f"{key}={text}"])
        assert value_of(job, key) == text


def test_lists_mappings_and_null_mean_what_they_did():
    def data(*settings):
        return load_job(None, [*NEEDED, *settings]).data

    assert data('data={system: "[INST] be nice"}').system == "[INST] be nice"
    assert data("data.system=a", "data.system=null").system is None
    assert data("data.system=  Be nice.\n").system == "  Be nice.\n"
    assert data("data.train = [a, b] ").train == ["a", "b"] and data("data.train=[ab]*.jsonl").train == "[ab]*.jsonl"
    assert parse_overrides("default_system=[INST] be nice") == {"default_system": "[INST] be nice"}  # LLaMA-Factory's
    with pytest.raises(InputError, match="not valid YAML"):
        data("data.train=[a.jsonl, b.jsonl")


ODD = [chr(code) for code in (*range(1, 0x21), *range(0x7F, 0xA1), 0x2028, 0x2029, 0xFEFF, 0xFFFE, 0xFFFF, 0x1F600)]
ODD_TEXT = "".join(f"{each}a {each}  b{each}{each}" for each in ODD)


def odd_job():
    job = load_job(None, [*NEEDED, *CLUSTER, f"data.system={ODD_TEXT}", f"submit.env.NOTE={ODD_TEXT}"])
    assert job.data.system == job.submit.env["NOTE"] == ODD_TEXT
    job.output, job.data.train = "/data/a\x85b \u2028", ["a\u2029 b"]
    return job


def assert_arrived(arguments, note):
    sent, arrived = odd_job(), load_job(None, arguments[arguments.index("train") + 1 :])
    assert (arrived.output, arrived.data, note) == (sent.output, sent.data, ODD_TEXT)


def test_any_character_reaches_slurms_ranks(tmp_path):
    (tmp_path / "srun").write_text(f'#!/bin/sh\nprintf "%s\\0" "$NOTE" "$@" > {shlex.quote(str(tmp_path))}/got\n')
    (tmp_path / "srun").chmod(0o755)
    (tmp_path / "script").write_bytes(anygauge.submit(odd_job(), to="slurm", dry_run=True).encode())
    subprocess.run(["/bin/bash", tmp_path / "script"], env={"PATH": str(tmp_path)}, check=True)
    note, *arguments, _ = (tmp_path / "got").read_bytes().decode().split("\0")
    assert_arrived(arguments, note)


@pytest.mark.parametrize("kind", ["indexed_job", "mpi_job"])
def test_any_character_reaches_a_pod(kind):
    job = odd_job()
    job.submit.kind = kind
    spec = yaml.safe_load(anygauge.submit(job, to="kubernetes", dry_run=True))["spec"]
    (container,) = (spec["mpiReplicaSpecs"]["Launcher"] if kind == "mpi_job" else spec)["template"]["spec"][
        "containers"
    ]
    assert_arrived(container["command"], container["env"][0]["value"])


def test_any_character_survives_job_yaml(tmp_path):
    (tmp_path / "job.yaml").write_bytes(job_yaml(odd_job()).encode())
    assert load_job(tmp_path / "job.yaml") == odd_job()
    assert all(yaml.safe_load(yaml_text({"a": f"b{each}c"})) == {"a": f"b{each}c"} for each in ODD)


@pytest.mark.parametrize("text", ["a\x85b", "a \u2028 b", "a\u2029"])
def test_only_line_feeds_and_returns_end_a_line_of_yaml(tmp_path, text):
    quoted = json.dumps(text, ensure_ascii=False)
    for value, encoding in ((text, "utf-8"), (quoted, "utf-8"), (quoted, "utf-16")):
        (tmp_path / "job.yaml").write_bytes(f"data:\n  system: {value}\n  seq_len: 8\n".encode(encoding))
        assert load_job(tmp_path / "job.yaml", NEEDED).data.system == text
    assert load_job(None, [*NEEDED, f"submit.env={{A: {quoted}}}"]).submit.env == {"A": text}


def test_a_line_separator_in_the_first_releases_job_yaml_reads_as_it_did(tmp_path):
    (tmp_path / "job.yaml").write_bytes(yaml.safe_dump({"data": {"system": "a\u2028b"}}, allow_unicode=True).encode())
    assert load_job(tmp_path / "job.yaml", NEEDED).data.system == "a\u2028b"
