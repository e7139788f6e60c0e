"""Tiny models, tokenizers and rows, and the transformers side of each comparison."""

import io
import json
import random
import weakref
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
from later_families import LATER_FAMILIES, MULTIMODAL
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

from anygauge.cli.app import app
from anygauge.data import packing
from anygauge.data.datasets.indexed import write_indexed
from anygauge.data.examples import as_segment
from anygauge.job.optimizer_keys import OptimizerSection
from anygauge.job.schema import LoraSection, ModelSection, ParallelSection
from anygauge.job.train_keys import TrainSection
from anygauge.losses.supervised import Supervised
from anygauge.memory.inventory import ParameterInventory
from anygauge.memory.rank_memory import fullest_rank
from anygauge.memory.step_size import StepSize
from anygauge.memory.workload import MicroBatching, SettledWorkload, Workload
from anygauge.models.layers.costs import Kernels
from anygauge.models.objective import LossContext
from anygauge.models.pack import Batch
from anygauge.models.spec import ModelSpec
from anygauge.models.weights.starting import StartingWeights
from anygauge.optim.adamw import AdamW
from anygauge.parallel.layout import Layout
from anygauge.parallel.placement import trained_parameters
from anygauge.training.engine import Engine
from anygauge.training.step import train_step

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real data sets in ../shared")


def command(*arguments, **options):
    """Runs `anygauge` in this process."""
    return CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False, **options)


def thorough(*values):
    """A case that only `--thorough` runs, because another case covers its code."""
    return pytest.param(*values, marks=pytest.mark.thorough)


CHAT_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["red", "green", "blue", "stone", "river", "cloud", "seven", "small", "quick", "under", "north", "bread"]
VOCABULARY = 331  # odd, and larger than the tokenizer, as real ones often are

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
MIXTURE = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 12}
GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "first_k_dense_replace": 1}
DEEPSEEK = MIXTURE | LATENT | GROUPS | {"num_key_value_heads": 4}
INDEXER = {"index_n_heads": 24, "index_head_dim": 12, "index_topk": 6}  # with few heads, scores would tie at 0
MAMBA = {"num_heads": 8, "head_dim": 8, "state_size": 12, "chunk_size": 16}
FAMILIES = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama2": ("llama", {"num_key_value_heads": 4, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "llama3": ("llama", {"head_dim": 16, "rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 32}}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True, "rope_theta": 1e6}),
    "qwen3-yarn": (
        "qwen3",
        {"head_dim": 16, "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
    ),
    "baichuan": ("llama", {"num_key_value_heads": 4, "pad_token_id": 0}),
    "qwen3-moe": ("qwen3_moe", MIXTURE | {"num_experts": 8, "norm_topk_prob": True}),
    "qwen3-moe-mixed": ("qwen3_moe", MIXTURE | {"num_experts": 6, "mlp_only_layers": [1], "moe_intermediate_size": 10}),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}}),
    "deepseek-v3-direct": (
        "deepseek_v3",
        DEEPSEEK
        | {"q_lora_rank": None, "rope_interleave": False, "v_head_dim": 24, "norm_topk_prob": False}
        | {"n_group": 1, "topk_group": 1, "n_shared_experts": 2, "rms_norm_eps": 1e-2},
    ),
    "deepseek-v32": (
        "deepseek_v32",
        DEEPSEEK | INDEXER | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "mamba2": ("mamba2", MAMBA | {"n_groups": 1, "tie_word_embeddings": True}),
    "mamba2-groups": ("mamba2", MAMBA | {"n_groups": 2, "use_bias": True, "time_step_limit": [0.4, 0.9]}),
} | LATER_FAMILIES


def sentence(rng, low, high):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def chat_rows(count, seed=0):
    rng = random.Random(seed)
    return [{"instruction": sentence(rng, 1, 5), "output": sentence(rng, 1, 12)} for _ in range(count)]


def pair_rows(count, seed=0):
    rng = random.Random(seed)
    return [
        {"prompt": sentence(rng, 1, 5), "chosen": sentence(rng, 1, 7), "rejected": sentence(rng, 1, 7)}
        for _ in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_documents(prefix, contents, vocabulary=300):
    with write_indexed(prefix.with_suffix(".idx"), vocabulary) as writer:
        for ids in contents:
            writer.add(ids)
            writer.end_document()
    return prefix


def _corpus():
    rng = random.Random(0)
    return [sentence(rng, 3, 9) + ".\n\nuser assistant system" for _ in range(100)]


def save_tokenizer(folder, chat_template=CHAT_TEMPLATE, **config):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=325,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": chat_template}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings | config))
    return folder


def save_sentencepiece(folder, **config):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_corpus()),
        model_writer=model,
        vocab_size=325,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    named = {
        key: {"__type": "AddedToken", "content": text} for key, text in (("bos_token", "<s>"), ("eos_token", "</s>"))
    }
    remote = {"auto_map": {"AutoTokenizer": ["tokenization_baichuan.BaiChuanTokenizer", None]}}
    settings = {"tokenizer_class": "BaiChuanTokenizer", "add_bos_token": False, "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | remote | settings | config))
    return folder


def reference_model(family):
    """Every weight is distinct, norms and biases too, so that no swap of two names can pass."""
    from transformers import AutoConfig

    model_type, changes = FAMILIES[family]
    keys = changes | {"text_config": SHAPE | changes["text_config"]} if "text_config" in changes else SHAPE | changes
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(keys)))
    model = auto_class(model_type).from_config(config, **PLAIN)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # A norm whose new weight is zero adds one itself.
            is_gain = ("norm" in name and (parameter.any() or name.endswith("bias"))) or name.endswith("scale")
            parameter.normal_(1.0 if is_gain else 0.0, 0.15, generator=generator)
            if model_type.startswith("gemma4") and name.endswith("k_norm.weight"):
                parameter /= len(parameter) ** 0.5  # as in the published weights: nothing else scales the scores
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "layer_scalar")):
                buffer.normal_(0.0 if "bias" in name else 0.8, 0.1, generator=generator)
    return model


def auto_class(model_type):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if model_type in MULTIMODAL else AutoModelForCausalLM


def with_packed_qkv(tensors):
    packed = {name: tensor for name, tensor in tensors.items() if not name.endswith(("k_proj.weight", "v_proj.weight"))}
    for name in [name for name in packed if "q_proj" in name]:
        parts = [tensors[name.replace("q_proj", part)] for part in ("q_proj", "k_proj", "v_proj")]
        packed[name.replace("q_proj", "W_pack")] = torch.cat(parts)
        del packed[name]
    return packed


def save_model(family, folder):
    model = reference_model(family)
    if family != "baichuan":
        model.save_pretrained(folder)
        return save_tokenizer(folder)
    tensors = with_packed_qkv(model.state_dict()) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    torch.save(tensors, folder / "pytorch_model.bin")
    config = {key: value for key, value in SHAPE.items() if key != "num_key_value_heads"}
    remote = {"auto_map": {"AutoModelForCausalLM": "modeling_baichuan.BaiChuanForCausalLM"}}
    (folder / "config.json").write_text(json.dumps(config | remote | {"model_type": "baichuan", "pad_token_id": 0}))
    (folder / "modeling_baichuan.py").write_text("raise SystemExit('remote code ran')")
    return save_sentencepiece(folder)


def load_reference(folder, adapter=None, trainable=False):
    from peft import PeftModel
    from transformers import PreTrainedConfig

    maker = auto_class(PreTrainedConfig.get_config_dict(folder)[0]["model_type"])
    model, report = maker.from_pretrained(folder, **PLAIN, output_loading_info=True)
    assert not any(report.values()), report
    return model if adapter is None else PeftModel.from_pretrained(model, adapter, is_trainable=trainable)


def load_ours(folder, lora=None, device="cpu", dtype=torch.float32, seed=0, train=None, **section):
    spec = ModelSpec.find(ModelSection(source=folder, **section), None if lora is None else LoraSection(**lora))
    spec = spec if train is None else spec.trained_as(TrainSection(**train))
    model = spec.build()
    weights = StartingWeights(spec, model, seed)
    model.allocate(torch.device(device), dtype)
    weights.load(model)
    return model


def randomise_adapters(model):
    """A new adapter's B is zero, which would hide every error in A's gradient."""
    generator = torch.Generator().manual_seed(2)
    for name, parameter in model.named_parameters():
        if "lora_b" in name.lower():
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * 0.05)
    return model


def random_examples(lengths, seed=0):
    rng = np.random.default_rng(seed)
    examples = [(rng.integers(0, 24, size, dtype=np.uint32), np.arange(size) >= max(1, size // 3)) for size in lengths]
    examples[0][0][0] = SHAPE["pad_token_id"]
    return examples


def pack(examples):
    return packing.pack([as_segment(example) for example in examples])


def accumulate_gradients(model, packs, loss_scale=1.0):
    trained, tokens = sum(len(each.targets) for each in packs), sum(each.real_tokens for each in packs)
    terms = [LossContext(model.objective, loss_scale / trained, loss_scale / tokens) for _ in packs]
    return Engine({0: model}, Supervised()).accumulate_gradients(packs, terms) / trained


def stepper(model, packs):
    """A function that takes update number `update`."""
    engine, optimizer = Engine({0: model}, Supervised()), AdamW(model, OptimizerSection())
    batch = Batch(packs, sum(len(each.targets) for each in packs), sum(each.real_tokens for each in packs))
    return lambda update=1: train_step(engine, optimizer, batch, 1e-3, update, 1.0)


@torch.no_grad()
def our_logits(model, examples):
    packed = pack(examples).to(model.device)
    return model.logits(model.hidden_states(packed.tokens, packed.positions, packed)).cpu()


def as_tensor(ids):
    return torch.tensor(np.asarray(ids, dtype=np.int64))


@torch.no_grad()
def reference_logits(model, examples):
    return torch.cat([model(input_ids=as_tensor(ids)[None]).logits[0] for ids, _ in examples])


def reference_loss(model, examples):
    """The plain way: one padded batch, and transformers' own loss. LongRoPE would go by the batch's longest row."""
    if len(examples) > 1 and "longrope" in str(getattr(model.config, "rope_parameters", None)):
        counts = [trained[1:].sum() for _, trained in examples]
        return sum(reference_loss(model, [each]) * n for each, n in zip(examples, counts, strict=True)) / sum(counts)
    pad = torch.nn.utils.rnn.pad_sequence
    ids = [as_tensor(tokens) for tokens, _ in examples]
    labels = [row.masked_fill(~torch.tensor(trained), -100) for row, (_, trained) in zip(ids, examples, strict=True)]
    mask = pad([torch.ones_like(row) for row in ids], True)
    return model(input_ids=pad(ids, True), attention_mask=mask, labels=pad(labels, True, -100)).loss


def our_gradients(model):
    return {
        piece.name: gradient.float().cpu().clone()
        for parameter, placement in trained_parameters(model)
        for piece, gradient in placement.split(parameter.grad)
    }


def trained_by_logical_name(model):
    def logical(name):
        return name.removeprefix("base_model.model.").replace(".modules_to_save", "").replace(".default", "")

    return {logical(name): parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def reference_gradients(model):
    """transformers gives the indexer and the towers none, and holds a layer's experts in three dimensions."""
    gradients, model_type = {}, model.config.model_type
    for name, each in trained_by_logical_name(model).items():
        if ".indexer." in name or (model_type in MULTIMODAL and not name.startswith(("model.language_", "lm_head"))):
            continue
        gradient = each.grad.mT if model_type == "gpt_oss" and each.ndim == 3 else each.grad
        name = name.replace(".mlp.experts", ".block_sparse_moe.experts") if model_type == "mixtral" else name
        gradients[name] = gradient.flatten(0, -2) if ".experts." in name else gradient
    return gradients


def assert_near(ours, theirs, tolerance=1e-4, what=""):
    """The largest difference, relative to the largest value."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            assert_near(ours[name], theirs[name], tolerance, name)
        return
    ours, theirs = ours.detach().double().cpu(), theirs.detach().double().cpu()
    assert ours.shape == theirs.shape and theirs.abs().max() > 0, what
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    assert error <= tolerance, f"{what}: {error:.2e}"


def assert_near_or_zero(ours, theirs, tolerance=1e-4):
    """For tensors of which some are exactly zero: the gradient of LoRA's A while B is, or an idle expert's B."""
    zeros = {name for name in theirs if not theirs[name].any()}
    assert len(zeros) < len(theirs) and not any(ours[name].any() for name in zeros)
    assert_near(*({name: each[name] for name in each if name not in zeros} for each in (ours, theirs)), tolerance)


def metrics(run, key="loss"):
    lines = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if key in line]


def series(run, key="loss"):
    return [(line["step"], line[key]) for line in metrics(run, key)]


def saved_tensors(folder, stem=""):
    tensors = {
        name: tensor for file in Path(folder).glob(f"{stem}*.safetensors") for name, tensor in load_file(file).items()
    }
    assert tensors
    return {name.removeprefix("base_model.model."): tensor.clone() for name, tensor in tensors.items()}


def assert_same_run(one, other):
    """Every figure but the timings. Those that the job calls for must be there, or two runs without them would pass."""
    job = json.loads((Path(one) / "run.json").read_text())["job"]
    called_for = {
        "eval_loss": job["data"]["val"] or job["data"]["val_size"],
        "test_loss": job["data"]["test"] or job["data"]["test_size"],
        "loss_scale": job["train"]["precision"] == "fp16",
    }
    expected = {"loss", "grad_norm", "lr", "tokens", *(key for key, wanted in called_for.items() if wanted)}
    logged = {key for run in (one, other) for line in metrics(run, "step") for key in line}
    assert expected <= logged, expected - logged
    for key in logged - {"time", "tokens_per_second", "mfu", "peak_memory_bytes", "data_wait_seconds"}:
        assert series(one, key) == series(other, key), key
    torch.testing.assert_close(saved_tensors(Path(one) / "model"), saved_tensors(Path(other) / "model"), rtol=0, atol=0)


def snapshot(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def predicted_peak(model, packs, triton=False):
    """Of `stepper(model, packs)` in fp32 on a CPU, for packs of one size."""
    tokens, longest = len(packs[0].tokens), max(packs[0].lengths)
    step = StepSize(len(packs) * len(packs[0].lengths), longest, len(packs) * tokens)
    layout, kernels = Layout(stage_layers=(model.config.depth,)), Kernels("cpu", 4, triton, flash=False)
    workload = Workload(ParameterInventory(model), layout, kernels, step, ParallelSection())
    return sum(fullest_rank(SettledWorkload(workload, MicroBatching(tokens, model.recompute))))


class PeakBytes(TorchDispatchMode):
    """Counts the storage of every tensor that is made inside it, for as long as that lives."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        given = {id(each.untyped_storage()) for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)}
        result = operation(*args, **(kwargs or {}))
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, torch.Tensor)):
            if id(storage) not in given and id(storage) not in self.live and storage.device.type != "meta":
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result
