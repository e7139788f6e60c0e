"""Axolotl's YAML. Its tokens are worked out here with transformers' tokenizers, by the rules in its source."""

import json
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import sentencepiece
import support
import torch
import trl
import yaml
from support import command, series
from transformers import AutoTokenizer, get_cosine_schedule_with_warmup

import anygauge
from anygauge.optim.schedule import learning_rate
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

pytestmark = pytest.mark.usefixtures("fp32_cpu")

ALPACA = {"path": "rows.jsonl", "type": "alpaca"}
QWEN3 = Path(trl.__file__).with_name("chat_templates").joinpath("qwen3.jinja").read_text()
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_job(**keys):
    usual = {"base_model": "some/model", "datasets": [ALPACA], "learning_rate": 1e-3, "output_dir": "out"}
    Path("job.yml").write_text(yaml.safe_dump(usual | {"micro_batch_size": 2, "special_tokens": None} | keys))
    return "job.yml"


def job_with(*overrides, **keys):
    return anygauge.load_job(write_job(**keys), overrides)


def dumped(**keys):
    """Each example's ids, and those of them that train."""
    done = command("prepare", write_job(**keys), "--dump", "dump.jsonl")
    assert done.exit_code == 0, done.stderr
    lines = map(json.loads, Path("dump.jsonl").read_text().splitlines())
    return [
        (line["ids"], [each for each, on in zip(line["ids"], line["trained"], strict=True) if on]) for line in lines
    ]


def test_alpaca_rows_are_tokenized_in_two_parts_and_long_ones_are_dropped(model_folder, tmp_path):
    rows = [
        row | {"input": "river" * (place % 2), "system": "unread"} for place, row in enumerate(support.chat_rows(10))
    ]
    support.write_rows(Path("rows.jsonl"), rows)
    (tmp_path / "pieces").mkdir()
    support.save_sentencepiece(tmp_path / "pieces", add_bos_token=True)
    pieces, expected = sentencepiece.SentencePieceProcessor("pieces/tokenizer.model"), []
    for row in rows[:8]:
        more = ", paired with an input that provides further context" * bool(row["input"])
        prompt = f"Below is an instruction that describes a task{more}. Write a response that appropriately completes "
        prompt += f"the request.\n\n### Instruction:\n{row['instruction']}\n\n"
        prompt += f"### Input:\n{row['input']}\n\n" * bool(row["input"]) + "### Response:\n"
        answer = pieces.encode(row["output"], add_eos=True)
        expected.append((pieces.encode(prompt, add_bos=True) + answer, answer))
    limit = sorted(len(ids) for ids, _ in expected)[5]
    keys = {"base_model": str(model_folder()), "tokenizer_config": "pieces", "sequence_len": limit}
    keys["datasets"] = [ALPACA | {"split": "train[:80%]"}]
    assert dumped(**keys) == [each for each in expected if len(each[0]) <= limit] != expected
    assert [ids for ids, _ in dumped(**keys, excess_length_strategy="truncate")] == [ids[:limit] for ids, _ in expected]


def test_a_named_template_trains_each_answer_and_its_end_token(model_folder):
    turns = [("human", "red"), ("bot", "blue"), ("human", "stone"), ("bot", "small river")]
    support.write_rows(Path("rows.jsonl"), [{"talk": [{"who": who, "said": text} for who, text in turns]}])
    dataset = {"path": "rows.jsonl", "type": "chat_template", "field_messages": "talk", "roles": {"assistant": ["bot"]}}
    dataset["message_property_mappings"] = {"role": "who", "content": "said"}
    ((ids, trained),) = dumped(base_model=str(model_folder()), datasets=[dataset], chat_template="chatml")
    tokenizer, roles = AutoTokenizer.from_pretrained(model_folder()), {"human": "user", "bot": "assistant"}
    assert ids == tokenizer.encode("".join(f"<|im_start|>{roles[who]}\n{text}<|im_end|>\n" for who, text in turns))
    assert tokenizer.decode(trained) == "blue<|im_end|>small river<|im_end|>"


@pytest.mark.parametrize(
    ("name", "markers", "prompt"),
    [
        ("gemma3", ["<end_of_turn>"], "<start_of_turn>user\ns\n\nq<end_of_turn>\n<start_of_turn>model\n"),
        ("phi_3", ["<|end|>"], "<|system|>\ns<|end|>\n<|user|>\nq <|end|>\n<|assistant|>\n"),
        ("gemma4", ["<turn|>"], "<|turn>system\ns<turn|>\n<|turn>user\nq<turn|>\n<|turn>model\n"),
        ("llama3", ["<|eot_id|>"], "(system)\n\ns<|eot_id|>(user)\n\nq<|eot_id|>(assistant)\n\n"),
    ],
    ids=lambda value: str(value)[:6],
)
def test_the_other_named_templates(model_folder, name, markers, prompt):
    turns = zip(("system", "user", "assistant"), ("s", "q ", "a"), strict=True)
    support.write_rows(Path("rows.jsonl"), [{"messages": [{"role": role, "content": text} for role, text in turns]}])
    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.save_pretrained("words")
    keys = {"base_model": str(model_folder()), "tokenizer_config": "words", "chat_template": name}
    keys["datasets"] = [ALPACA | {"type": "chat_template"}]
    assert "may not learn to stop" in command("prepare", write_job(**keys)).output
    assert [tokenizer.decode(trained) for _, trained in dumped(**keys)] == ["a"]
    ((ids, trained),) = dumped(**keys, eot_tokens=markers)
    prompt = prompt.replace("(", "<|start_header_id|>").replace(")", "<|end_header_id|>")
    assert tokenizer.decode(ids).removesuffix("\n") == f"<|endoftext|>{prompt}a{markers[0]}"
    assert tokenizer.decode(trained) == f"a{markers[0]}"
    keys["datasets"][0]["drop_system_message"] = True
    assert "\ns" in tokenizer.decode(ids) and "\ns" not in tokenizer.decode(dumped(**keys)[0][0])


def test_a_chat_stays_one_row_and_labels_that_slip_are_warned_of(model_folder):
    turns = ["red", "blue", "stone", "<think>\nkept\n</think>\n\nriver"]
    chat = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(turns)]
    support.write_rows(Path("rows.jsonl"), [{"messages": chat}])
    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    keys = {"base_model": str(model_folder()), "datasets": [ALPACA | {"type": "chat_template"}]}
    ((ids, trained),) = dumped(**keys, chat_template="qwen3")
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(chat, chat_template=QWEN3, tokenize=False)
    assert tokenizer.decode(trained) == "blue<|im_end|>kept\n</think>\n\nriver<|im_end|>"
    assert "wrong tokens" not in command("prepare", "job.yml").output
    support.write_rows(Path("rows.jsonl"), [{"messages": chat[2:] * 2}])
    assert "wrong tokens" in command("prepare", "job.yml").output


@pytest.mark.parametrize(
    ("keys", "steps", "warmup"),
    [
        ({"num_epochs": 3, "warmup_ratio": 0.1}, 152, 15),  # 101 rows are 50.5 steps
        ({"warmup_ratio": 0.03}, 51, 2),
        ({"warmup_ratio": 0.5, "warmup_steps": 0}, 51, 0),
        ({"num_epochs": 100}, 5050, 100),
        ({"num_epochs": 2.5, "warmup_ratio": 0.1, "sample_packing": True, "sequence_len": 3}, 125, 12),
    ],
)
def test_steps_and_the_warm_up_are_rounded_its_way(model_folder, keys, steps, warmup):
    support.write_rows(Path("rows.jsonl"), [{"text": "red"}] * 101)
    job = job_with(base_model=str(model_folder()), datasets=[ALPACA | {"type": "completion"}], **keys)
    assert gather_inputs(job, Reporter()).steps == steps
    theirs = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)], 1), warmup, steps).lr_lambdas[0]
    rates = [learning_rate(job.schedule, 1, step + 1, steps) for step in range(steps)]
    assert rates == pytest.approx(list(map(theirs, range(steps))))


def test_a_micro_batch_is_one_pack_where_the_kernel_allows_and_each_rank_weighs_the_same():
    keys = {"sample_packing": True, "micro_batch_size": 4, "gradient_accumulation_steps": 3}
    jobs = [job_with("launch.procs=2", **keys, **more) for more in ({"flash_attention": True}, {})]
    steps = [(job.data.pack_factor, job.train.batch_size, job.train.loss_group_size) for job in jobs]
    assert steps == [(4, 6, 3), (1, 24, 12)] and job_with(**keys).train.loss_group_size is None


def test_what_makes_it_another_run_is_marked():
    def marked(**keys):
        return [each.partition("=")[0] for each in job_with(**keys).origin.changes if "ANOTHER RUN" in each]

    assert marked(val_set_size=0.1, warmup_ratio=0.1, optimizer="adamw_8bit", sample_packing=True) == []
    assert marked(val_set_size=0.1, shuffle_merged_datasets=False) == ["val_set_size"]
    assert marked(datasets=[ALPACA | {"type": "sharegpt", "conversation": "llama3"}]) == ["datasets[0]: type"]


def test_a_job_trains_resumes_and_saves_its_end_token(model_folder):
    support.write_rows(Path("rows.jsonl"), support.chat_rows(12))
    keys = LORA | {"base_model": str(model_folder()), "sample_packing": True, "sequence_len": 400, "val_set_size": 2}
    keys |= {"special_tokens": {"eos_token": "<|endoftext|>", "pad_token": "<pad>"}, "bf16": False, "logging_steps": 1}
    keys |= {"lr_scheduler": "constant", "evals_per_epoch": 2, "micro_batch_size": 1}
    assert command("train", write_job(**keys, max_steps=2)).exit_code == 0
    assert "Resuming after step 2" in command("train", write_job(**keys, max_steps=4)).stdout
    assert [step for step, _ in series("out")] == [1, 2, 3, 4]
    assert AutoTokenizer.from_pretrained("out/model").eos_token == "<|endoftext|>"
    refused = command("prepare", write_job(**keys | {"special_tokens": {"eos_token": "<nowhere>"}}))
    assert refused.exit_code == 2 and "has no token '<nowhere>'" in refused.stderr


def test_its_defaults_and_its_batch():
    job = job_with("launch.procs=8", gradient_accumulation_steps=3, context_parallel_size=2, tensor_parallel_size=2)
    assert (job.train.batch_size, job.train.epochs, job.data.seq_len, job.lora) == (12, 1, 512, None)
    assert (job.schedule.shape, job.schedule.warmup_ratio, job.checkpoint.every) == ("cosine", 0.03, "epoch")
    job = job_with(batch_size=7, num_epochs=2, saves_per_epoch=2, warmup_steps=1, cosine_min_lr_ratio=0.1)
    assert (job.train.batch_size, job.checkpoint.every, job.schedule.warmup_steps) == (6, 0.25, 2)
    assert job.schedule.min_lr == pytest.approx(1e-4)
    types = [job_with(**keys).train.precision for keys in ({}, {"bf16": True}, {"fp16": True}, {"bf16": False})]
    assert types == ["auto", "bf16", "fp16", "fp32"]


def test_what_trains():
    pattern = r"model.language_model.layers.[\d]+.(mlp|self_attn).(up|q|o)_proj"
    lora = job_with(**LORA | {"lora_target_linear": None, "lora_target_modules": pattern, "peft_use_rslora": True}).lora
    assert (lora.targets, lora.alpha, lora.dropout) == (["q_proj", "o_proj", "up_proj"], 16, 0)
    assert job_with(**LORA, load_in_4bit=True).model.quantization == "nf4"
    (faster,) = job_with(**LORA, loraplus_lr_ratio=16).optimizer.param_groups
    assert faster.lr_scale == 16 and fnmatchcase("model.layers.0.mlp.up_proj.lora_B.weight", *faster.match)
    trained, frozen = job_with(
        unfrozen_parameters=["^lm_head.weight$", "model.layers.[12].mlp.*"]
    ).optimizer.param_groups
    names = ["lm_head.weight", "model.layers.2.mlp.up_proj.weight", "model.layers.12.mlp.up_proj.weight"]
    assert [name for name in names if any(fnmatchcase(name, each) for each in trained.match)] == names[
        :2
    ] and frozen.frozen


def test_its_methods_are_trls():
    pairs = [{"path": "a/b", "type": "chat_template.default", "field_messages": "conversation"}]
    job = job_with(rl="dpo", rl_beta=0.3, datasets=pairs, **LORA, lora_dropout=0.1)
    assert (job.train.method, job.train.dpo_beta, job.lora.dropout) == ("dpo", 0.3, 0)
    sampling = {"num_generations": 2, "reward_funcs": ["mine.short"], "beta": 0.01, "loss_type": "dr_grpo"}
    job = job_with(rl="grpo", trl=sampling, datasets=[{"path": "a/b"}])
    assert (job.train.batch_size, job.grpo.rewards, job.grpo.kl_weight) == (1, ["short"], 0.01)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"load_in_8bit": True, "load_in_4bit": True}, "both 4 and 8 bits"),
        ({"rl": "ebft"}, "rl=ebft: it is not supported"),
        ({"plugins": ["mine.Plugin"]}, "mine.Plugin is not supported"),
        ({"datasets": [ALPACA, {"path": "a/b", "type": "chat_template"}]}, "different templates"),
        ({"datasets": [ALPACA | {"type": "mine.load"}]}, r"datasets\[0\]: type=mine.load"),
        ({"datasets": [ALPACA | {"type": {"format": "{instruction}"}}]}, r"datasets\[0\]: type="),
        ({"datasets": [ALPACA | {"type": "chat_template", "train_on_eos": "last"}]}, "other end tokens"),
        ({"num_train_epochs": 5}, "Axolotl does not read it. Write num_epochs"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_would_be_another_run_is_refused(keys, message):
    with pytest.raises(anygauge.InputError, match=message):
        job_with(**keys)
