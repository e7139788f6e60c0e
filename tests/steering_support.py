"""Tiny pre-training runs on corpora whose windows can be told apart."""

import numpy as np
import pytest
import support

import anygauge


@pytest.fixture
def corpora(tmp_path):
    """Three of 50 windows of 8 tokens."""
    rng = np.random.default_rng(0)
    return [support.write_documents(tmp_path / name, [rng.integers(3, 20, 401)]) for name in "abc"]


@pytest.fixture
def make_run(make_job, corpora):
    def job(*settings, **options):
        mixture = [f"data.train=[{corpora[0]}, {corpora[1]}]", "data.weights=0.75,0.25", "data.seq_len=8"]
        return make_job(*mixture, "train.steps=8", "schedule.shape=constant", *settings, **options)

    return job


def stop_after(job, step, **options):
    def stop(line):
        if line["step"] == step:
            raise anygauge.StopTraining

    return anygauge.train(job, callbacks=[stop], quiet=True, **options).output


def windows_of(run, steps):
    """Each as its file's name and its first token's place."""
    found = (each for step in steps for each in anygauge.documents(run, step, quiet=True))
    return [(each["file"].rpartition("/")[2], each["start"]) for each in found]


def saved_steps(run):
    return sorted(int(path.name.removeprefix("step-")) for path in (run / "checkpoints").glob("step-*"))
