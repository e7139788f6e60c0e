"""What a pre-training job starts from: the data that `plan` and `submit` name, a recipe's layout, a bare tokenizer."""

import json

import pytest
import support
import tokenizers
from support import command, thorough

import anygauge
from anygauge import InputError
from anygauge.data.templates.tokenizer import load_tokenizer
from anygauge.models.source import Source
from anygauge.submission.needs import train_arguments


@pytest.mark.parametrize("words", [["plan", "--hardware", "H100"], ["submit", "--to", "slurm", "--dry-run"]])
def test_the_data_is_named_and_a_long_job_on_mock_gets_a_warning(words):
    def said(*settings):
        done = command(*words, "llama3_8b.pretrain", *settings)
        assert done.exit_code == 0, done.output
        return " ".join(done.output.split())

    warning = "Warning: The job trains for 1,000,000,000,000 tokens on `mock`"
    assert "mock (random tokens)" in (short := said()) and "Warning" not in short
    assert warning in said("train.tokens=1T")
    real = said("train.tokens=1T", "data.train=[/data/web, /data/code]", "data.weights=3,1")
    assert "75% /data/web, 25% /data/code" in real and "Warning" not in real


def test_a_submitted_job_keeps_its_phases_skips_and_tokens():
    settings = ["data.train=[a, b]", "data.phases={after_step: 9, weights: [0, 1]}", "train.skip_steps=3,7-9"]
    job = anygauge.load_job("llama3_8b.pretrain", [*settings, "train.tokens=2B", "output=/data/run"])
    assert anygauge.load_job(None, train_arguments(job, False)) == job and job.train.steps is None


@pytest.mark.parametrize(
    "name",
    [
        "llama3_70b.pretrain",
        "llama3_70b.finetune",
        *(
            thorough(f"{model}.{kind}")
            for model in ("deepseek_v3", "deepseek_v32")
            for kind in ("pretrain", "finetune")
        ),
        *(
            thorough(f"{model}.{kind}")
            for model in ("baichuan_7b", "llama3_8b", "mamba2_370m", "qwen3_600m")
            for kind in ("pretrain", "finetune")
        ),
    ],
)
def test_a_recipes_layout_is_as_fast_as_the_best_that_the_search_finds(name):
    job = anygauge.load_job(name, {"model.source": name.partition(".")[0], "model.init": "random"})
    plan = anygauge.plan(job, hardware="H100", search=True, quiet=True)
    assert plan.fits and plan.estimated_step_seconds <= 1.03 * plan.search[0].estimated_step_seconds


def bare_tokenizer(folder, special, template=None):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([" ".join(support.WORDS)] * 3, 300, special_tokens=special, show_progress=False)
    if template:
        ids = [(token, tokenizer.token_to_id(token)) for token in special]
        tokenizer._tokenizer.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=ids)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


@pytest.mark.parametrize(
    ("special", "template", "named"),
    [
        (["<pad>", "<|im_end|>", "<|endoftext|>"], None, {"eos_token": "<|endoftext|>"}),
        (["<unk>", "<s>", "</s>"], "<s> $A", {"bos_token": "<s>", "eos_token": "</s>"}),
        (["<fin>"], None, {"eos_token": "<fin>"}),
        (["<unk>"], None, {}),
        (["<one>", "<other>"], None, {}),
    ],
)
def test_a_bare_tokenizers_end_token_is_found_only_where_it_is_evident(tmp_path, special, template, named):
    assert load_tokenizer(Source.of_tokenizer(str(bare_tokenizer(tmp_path / "own", special, template)))).named == named


@pytest.mark.parametrize(("special", "settings"), [(["<pad>", "<eos>"], []), (["<a>", "<b>"], ["data.eos_token=<b>"])])
def test_a_bare_tokenizer_pretrains_a_model_that_transformers_opens(make_job, tmp_path, special, settings):
    from transformers import AutoTokenizer

    file = bare_tokenizer(tmp_path / "own", special)
    texts = support.write_rows(tmp_path / "texts.jsonl", [{"text": "red stone"}] * 20)
    keys = ["model.init=random", f"model.tokenizer={file}", f"data.train={texts}", "data.seq_len=8", "train.steps=1"]
    if settings:
        with pytest.raises(InputError, match=r"Set data\.eos_token"):
            anygauge.train(make_job(*keys))
    result = anygauge.train(make_job(*keys, *settings), quiet=True)
    theirs = AutoTokenizer.from_pretrained(result.model)
    assert theirs.eos_token_id == json.loads((result.model / "config.json").read_text())["eos_token_id"] == 1
    assert [*theirs.encode("red stone"), 1] in [
        each["ids"] for each in anygauge.documents(result.output, 1, quiet=True)
    ]
