"""LLaMA-Factory's later families and methods, its Megatron back end, and its v1 files."""

import json
from pathlib import Path

import pytest
import support
import tokenizers
import yaml
from test_chats import CONVERSATION, template_in
from test_llamafactory import job_with, project, write_info  # noqa: F401
from test_templates import encode
from transformers import AutoTokenizer

import anygauge
from anygauge.data.formats.conversation import Message
from anygauge.data.templates.styles import STYLES

pytestmark = pytest.mark.usefixtures("fp32_cpu")


def test_megatrons_ranks_that_share_an_example_do_not_multiply_the_batch():
    layout = {"tensor_model_parallel_size": 4, "pipeline_model_parallel_size": 2, "per_device_train_batch_size": 3}
    assert [job_with(f"launch.procs={ranks}", **layout).train.batch_size for ranks in (8, 32)] == [3, 12]
    assert job_with(expert_model_parallel_size=2, per_device_train_batch_size=3).train.batch_size == 6


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "target"),
    [("qwen3-moe", "all"), ("qwen3-moe", "q_proj,down_proj"), ("deepseek-v3", "all"), ("gpt-oss", "all")],
)
def test_lora_reaches_the_experts_where_peft_does(model_folder, family, target):
    import peft

    model = support.load_reference(model_folder(family))
    linear = {name.rpartition(".")[2] for name, each in model.named_modules() if "Linear" in type(each).__name__}
    names = sorted(linear - {"lm_head"}) if target == "all" else target.split(",")
    theirs = peft.get_peft_model(model, peft.LoraConfig(target_modules=names)).state_dict()
    job = job_with(model_name_or_path=str(model_folder(family)), lora_target=target, max_steps=1, template="default")
    result = anygauge.train(job, quiet=True)

    def adapted(names):
        modules = (name.partition(".lora_")[0].split(".") for name in names if ".lora_" in name)
        return {"experts" if "experts" in parts else parts[-1] for parts in modules}

    assert adapted(peft.load_peft_weights(str(result.model))) == adapted(theirs)
    again = anygauge.train(
        job_with(
            "output=again",
            f"model.source={job.model.source}",
            adapter_name_or_path="out",
            max_steps=1,
            template="default",
        ),
        quiet=True,
    )
    assert peft.load_peft_weights(str(again.model)).keys() == peft.load_peft_weights(str(result.model)).keys()


def test_a_dense_models_run_records_what_it_always_did(model_folder):
    result = anygauge.train(job_with(model_name_or_path=str(model_folder()), max_steps=1), quiet=True)
    assert yaml.safe_load((result.output / "job.yaml").read_text())["lora"]["experts"] == "all"


def test_a_run_that_adapted_the_experts_goes_on_with_them(model_folder):
    given = {"model_name_or_path": str(model_folder("qwen3-moe")), "template": "default"}
    anygauge.train(job_with("lora.experts=all", max_steps=1, **given), quiet=True)
    result = anygauge.train(job_with(max_steps=2, **given), quiet=True)
    assert result.steps == 2
    assert yaml.safe_load((result.output / "job.yaml").read_text())["lora"]["experts"] == "all"


def test_a_spare_column_in_the_registry_is_not_read():
    write_info(rows={"file_name": "rows.json", "columns": {"prompt": "instruction", "response": "output", "id": "n"}})
    assert "n" not in job_with().data.columns.values()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"stage": "dpo", "pref_loss": "simpo"}, {"method": "simpo", "simpo_beta": 0.1, "simpo_gamma": 0.5}),
        ({"stage": "dpo", "pref_loss": "orpo", "pref_beta": 0.3}, {"method": "orpo", "orpo_beta": 0.3}),
        ({"stage": "rm"}, {"method": "reward"}),
        ({"use_dft_loss": True}, {"loss": "dft"}),
        ({"stage": "dpo", "use_dft_loss": True}, {"loss": None}),
        ({"stage": "kto", "kto_rejected_weight": 2}, {"method": "kto", "kto_weights": (1, 2)}),
        ({"early_stopping_steps": 2, "val_size": 3, "eval_strategy": "epoch"}, {"patience": 2}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_its_methods(keys, expected):
    write_info(rows={"file_name": "rows.json", "ranking": keys.get("stage") in ("dpo", "rm")})
    assert job_with(**keys).train.model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(("count", "layer"), [(1, 1), (-1, 0)])
def test_freeze_tuning_changes_only_the_named_layers(model_folder, count, layer):
    keys = {"finetuning_type": "freeze", "freeze_trainable_layers": count, "freeze_trainable_modules": "mlp"}
    job = job_with(model_name_or_path=str(model_folder()), max_steps=1, freeze_extra_modules="lm_head", **keys)
    before, after = map(support.saved_tensors, (model_folder(), anygauge.train(job, quiet=True).model))
    mlp = {f"model.layers.{layer}.mlp.{name}_proj.weight" for name in ("gate", "up", "down")}
    assert {name for name in before if not before[name].equal(after[name])} == {*mlp, "lm_head.weight"}


def test_a_v1_file(model_folder):
    Path("sets.yaml").write_text(yaml.safe_dump({"a": {"path": "data/rows.json", "source": "local", "size": 6}}))
    keys = {"model": str(model_folder()), "train_dataset": "sets.yaml", "output_dir": "out", "micro_batch_size": 2}
    keys |= {"peft_config": {"name": "lora", "r": 4}, "quant_config": None, "dist_config": {"name": "fsdp2"}}
    Path("v1.yaml").write_text(yaml.safe_dump(keys | {"bf16": False, "num_train_epochs": 1}))
    job = anygauge.load_job("v1.yaml")
    assert job == anygauge.load_job("v1.yaml", dialect="llamafactory")
    assert (job.lora.rank, job.lora.alpha, job.lora.dropout, job.optimizer.weight_decay) == (4, 16, 0.05, 0.01)
    assert support.series(anygauge.train(job, quiet=True).output, "lr") == [(1, 1e-4), (2, 1e-4), (3, 1e-4)]


def test_v1_trains_each_answer_by_itself_and_all_that_follows_its_prompt(model_folder):
    chat = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(support.WORDS[:4])]
    support.write_rows(Path("rows.jsonl"), [{"messages": chat}, {"instruction": "a", "input": "b", "output": "c"}])
    Path("v1.yaml").write_text(yaml.safe_dump({"model": str(model_folder()), "train_dataset": "rows.jsonl"}))
    assert support.command("prepare", "v1.yaml", "--dump", "dump").exit_code == 0
    tokenizer, expected = AutoTokenizer.from_pretrained(model_folder()), []
    for each in (chat[:2], chat, [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "c"}]):
        ids = tokenizer.apply_chat_template(each, return_dict=False)
        prompt = len(tokenizer.apply_chat_template(each[:-1], add_generation_prompt=True, return_dict=False))
        expected.append({"ids": ids, "trained": [place >= prompt for place in range(len(ids))]})
    assert list(map(json.loads, Path("dump").read_text().splitlines())) == expected
    words = ["batching_strategy=dynamic_padding_free", "micro_batch_size=4", "global_batch_size=8"]
    job = anygauge.load_job("v1.yaml", words)
    assert (job.data.example_len, job.data.pack_bins, job.train.batch_size) == (4 * 2048, 1, 2)


@pytest.fixture(scope="module")
def markers(tmp_path_factory):
    folder = support.save_tokenizer(tmp_path_factory.mktemp("markers"), eos_token="<|endoftext|>")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens([token for style in STYLES.values() for token in style.needs])
    backend.save(str(folder / "tokenizer.json"))
    return folder


FINAL = "<|channel|>analysis<|message|><|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("name", "prompt", "answer"),
    [
        ("gemma3", "$<start_of_turn>user\ns\n\nq<end_of_turn>\n<start_of_turn>model\n", "a<end_of_turn>\n"),
        ("gemma2", "$<start_of_turn>user\ns\n\nq<end_of_turn>\n<start_of_turn>model\n", "a<end_of_turn>\n$"),
        (
            "gemma4n",
            "$<|turn>system\n<|think|>s<turn|>\n<|turn>user\nq<turn|>\n<|turn>model\n",
            "<|channel>thought\n<channel|>a<turn|>\n",
        ),
        ("glm4", "[gMASK]<sop><|system|>\ns<|user|>\nq<|assistant|>", "\na$"),
        ("glm4_7", "[gMASK]<sop><|system|>\ns<|user|>\nq<|assistant|>", "</think>\na$"),
        (
            "gpt_oss",
            "<|start|>system<|message|>s<|end|><|start|>user<|message|>q<|end|><|start|>assistant",
            f"{FINAL}a$",
        ),
        ("phi", "<|system|>\ns<|end|>\n<|user|>\nq<|end|>\n<|assistant|>\n", "a<|end|>\n"),
        ("olmo", "$s<|user|>\nq<|assistant|>\n", "a$"),
    ],
    ids=lambda value: value[:8],
)
def test_the_templates_of_later_families(markers, name, prompt, answer):
    template = template_in(markers, job_with(template=name).data.template, system="s")
    example = encode(template, [Message("user", "q"), Message("assistant", "a")])
    start = example.trained.index(True)
    texts = [
        template.tokenizer.decode(ids).replace("<|endoftext|>", "$")
        for ids in (example.ids[:start], example.ids[start:])
    ]
    assert texts == [prompt, answer] and all(example.trained[start:])


def test_qwen3_5_writes_each_argument_of_a_call_apart(markers):
    template = template_in(markers, "qwen3_5_nothink")
    text = template.tokenizer.decode(encode(template, CONVERSATION).ids)
    assert "<function=add>\n<parameter=b>\n[2, 3]\n</parameter>\n<parameter=c>\né\n</parameter>\n</function>" in text
    assert json.loads(text.partition("<tools>\n")[2].partition("\n</tools>")[0])["name"] == "add"
