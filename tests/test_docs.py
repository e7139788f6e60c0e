"""The manual's commands run, its links lead somewhere, and the job keys that it names exist."""

import re
import shlex
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import openpyxl
import pytest
import support
import yaml
from markdown_it import MarkdownIt
from support import ROOT, command

from anygauge.job.schema import KEYS, SECTIONS

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
TUTORIALS = {
    "docs/tutorial-fine-tuning.md": "examples/spreadsheet.yaml",
    "docs/tutorial-pretraining.md": "examples/pretrain.yaml",
}

# These install the package, or need llama.cpp, Ollama or a cluster. Every other command must run.
NOT_RUN = {
    "make demo",
    "make install",
    "make test",
    "source .venv/bin/activate",
    "llama-server --model runs/tutorial-served/model.gguf --jinja",
    "ollama create ferry --file runs/tutorial-served/Modelfile && ollama run ferry",
    "anygauge submit llama3_70b.pretrain --to slurm",
}
# These start with a section's name, and are files or modules.
NOT_KEYS = {"model.safetensors", "model.norm", "train.csv"}

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FEW_STEPS = 2
LLAMA_FACTORY_JOB = {
    "model_name_or_path": HUB_MODEL,
    "stage": "sft",
    "do_train": True,
    "finetuning_type": "lora",
    "dataset": "rows",
    "dataset_dir": ".",
    "template": "chatml",
    "max_steps": FEW_STEPS,
    "output_dir": "runs/migrated",
}


def tokens(page):
    for block in MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8")):
        yield block
        yield from block.children or ()


def code_blocks(page):
    return [(token.info, token.content) for token in tokens(page) if token.type == "fence"]


def shell_commands(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


def made_tiny(words, real_ranks):
    """A command that asks for more steps than its job file gets one more than the tiny job has."""
    words = [re.sub(r"^train\.steps=.*", f"train.steps={FEW_STEPS + 1}", word) for word in words]
    if not real_ranks:  # starting them takes longer than the rest of the page
        words = [re.sub(r"^launch\.procs=.*", "launch.procs=1", word) for word in words]
    if words[0] == "tune":
        return [*words, f"train.steps={FEW_STEPS}"]
    return [*words, "--max-tokens", "4"] if words[0] in ("chat", "generate") else words


@pytest.fixture
def clone(tmp_path, monkeypatch, model_folder):
    """A folder with tiny forms of the example jobs, and with the files that a reader brings."""
    monkeypatch.chdir(tmp_path)
    for file in shutil.copytree(ROOT / "examples", Path("examples")).glob("*.yaml"):
        job = yaml.safe_load(file.read_text())
        job["train"]["steps"] = FEW_STEPS
        if job["model"].get("init") == "random":
            job["data"] |= {"seq_len": 16, "val_size": 4, "test_size": 4}
        file.write_text(yaml.safe_dump(job))
    shutil.copytree(model_folder(), HUB_MODEL)  # a folder wins over the hub's model of the same name
    shutil.copytree(model_folder(), HUB_MODEL.replace("135M", "360M"))

    rows = support.chat_rows(12)
    workbook = openpyxl.Workbook()
    for cells in [rows[0].keys(), *(row.values() for row in rows)]:
        workbook.active.append(list(cells))
    workbook.save("faq.xlsx")
    Path("book.txt").write_text(" ".join(row["output"] for row in rows) * 4)
    support.write_rows(Path("rows.json"), rows)
    Path("llama3_lora_sft.yaml").write_text(yaml.safe_dump(LLAMA_FACTORY_JOB))


@pytest.mark.parametrize(
    ("page", "last_steps"),
    [
        ("README.md", {"faq": 2, "mine": 2, "python": 2, "pretrain": 2, "migrated": 2}),
        ("docs/tutorial-fine-tuning.md", {"tutorial": 2, "tutorial-slower": 2}),
        ("docs/tutorial-pretraining.md", {"pretrain": 3}),
        ("docs/tuning.md", {"ferry": 2}),
        ("docs/preferences.md", {"demo": 2, "dpo": 4, "dpo-merged": 4, "reward": 4}),
        ("docs/distillation.md", {"distill": 2}),
        ("docs/python.md", {"notebook": 1}),
    ],
)
def test_the_commands_of_a_page_run(page, last_steps, clone, pytestconfig):
    for language, text in code_blocks(page):
        assert language in ("sh", "python", "yaml", "json", ""), f"this test can't run {language}"
        if language == "python":
            exec(compile(text, page, "exec"), {})
        for words in shell_commands(text) if language == "sh" else ():
            if (line := " ".join(words)) not in NOT_RUN:
                assert words[0] == "anygauge", f"{line} is neither run nor listed in NOT_RUN"
                done = command(*made_tiny(words[1:], real_ranks=pytestconfig.getoption("--thorough")))
                assert done.exit_code == 0, f"{line}\n{done.output}"

    runs = [file.parent for file in Path("runs").glob("*/metrics.jsonl")]
    assert {run.name: support.metrics(run)[-1]["step"] for run in runs} == last_steps
    assert all(bool(support.metrics(run, "reward_margin")) == run.name.startswith(("dpo", "reward")) for run in runs)


def test_every_command_that_is_not_run_is_still_in_the_manual():
    scripts = [text for page in ("README.md", *TUTORIALS) for language, text in code_blocks(page) if language == "sh"]
    assert {" ".join(words) for text in scripts for words in shell_commands(text)} >= NOT_RUN


@pytest.mark.parametrize(("page", "job"), TUTORIALS.items())
def test_a_tutorial_shows_the_job_that_it_runs(page, job):
    (shown,) = (text for language, text in code_blocks(page) if language == "yaml")
    assert yaml.safe_load(shown) == yaml.safe_load((ROOT / job).read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    found = list(tokens(page))
    headings = (found[index + 1].content for index, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    url = urlsplit(link)
    target = (ROOT / page).parent / url.path if url.path else ROOT / page
    return bool(url.scheme) or (target.exists() and (not url.fragment or url.fragment in anchors(target)))


def links(page):
    return [link for token in tokens(page) if (link := token.attrGet("href") or token.attrGet("src"))]


def test_every_relative_link_and_anchor_resolves():
    assert [(page, link) for page in PAGES for link in links(page) if not leads_somewhere(link, page)] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - set(links("README.md")) == {"README.md"}


def test_every_job_key_that_is_named_exists():
    dotted = re.compile(rf"(?<![\w./-])(?:{'|'.join(SECTIONS)})\.\w+")
    spans = [(page, token.content) for page in PAGES for token in tokens(page) if token.type == "code_inline"]
    named = {(page, key) for page, span in spans for key in dotted.findall(span) if not key.endswith(".py")}
    assert ("docs/training.md", "train.batch_size") in named
    assert {(page, key) for page, key in named if key not in {*KEYS, *NOT_KEYS}} == set()
