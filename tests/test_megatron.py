"""Megatron-LM's and MindSpeed's jobs: what they become, and that they train."""

import json
import math
import random
import shlex
from types import SimpleNamespace

import pytest
import support
import torch
import transformers
from launching import assert_equal_runs
from ranks import on_ranks
from support import SHARED, needs_shared, series

import anygauge
from anygauge import InputError, load_job
from anygauge.job.load import short_job_yaml
from anygauge.loader import read
from anygauge.models.spec import ModelSpec
from anygauge.optim.schedule import learning_rate
from anygauge.training.run.inputs import Inputs

SIZES = "--num-layers 4 --hidden-size 48 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 32"
MODEL = f"{SIZES} --padded-vocab-size 300 --mock-data --lr 1e-3 --micro-batch-size 2"
BASE = f"{MODEL} --train-iters 20"
LLAMA = (
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--attention-dropout 0 --hidden-dropout 0.0 --untie-embeddings-and-output-weights"
)
LATENT = "--multi-latent-attention --qk-layernorm --qk-head-dim 8 --qk-pos-emb-head-dim 4 --v-head-dim 8"
YAML = """\
language_model:
  num_layers: 4
  hidden_size: 48
  num_attention_heads: 4
  num_query_groups: 2
  hidden_dropout: 0.0
  attention_dropout: 0.0
  add_bias_linear: False
  gated_linear_unit: False
  activation_func: swiglu
  normalization: RMSNorm
model_parallel:
  tensor_model_parallel_size: 2
group_query_attention: False
swiglu: False
position_embedding_type: rope
untie_embeddings_and_output_weights: True
seq_length: 16
max_position_embeddings: 32
padded_vocab_size: 300
mock_data: True
lr: 1e-3
micro_batch_size: 2
train_iters: 20
"""


def flags(text, base=BASE):
    return load_job(None, shlex.split(f"{base} {text}"), dialect="megatron")


def changes(job):
    return "\n".join(job.origin.changes)


def spec(job):
    return ModelSpec.find(job.model, None).trained_as(job.train)


def assert_converts(job, tmp_path):
    (tmp_path / "native.yaml").write_text(short_job_yaml(job))
    assert load_job(tmp_path / "native.yaml") == job


def their_batches(run):
    """Megatron's batch size at each step, from its calculator and its count of iterations."""

    def size(taken):
        if not run.ramp or taken > run.ramp[2]:
            return run.batch
        start, increment, examples = run.ramp
        return start + int(taken / (examples / ((run.batch - start) // increment))) * increment

    steps = taken = 0
    while run.ramp and taken <= min(run.ramp[2], run.length):
        steps, taken = steps + 1, taken + size(taken)
    sizes = []
    for _ in range(steps + max(0, run.length - taken) // run.batch):
        sizes.append(size(sum(sizes)))
    return sizes


def their_rate(run, taken):
    if run.warmup > 0 and taken <= run.warmup:
        return run.start + (run.peak - run.start) * taken / run.warmup
    if run.style == "constant":
        return run.peak
    if taken > run.end:
        return run.floor
    if run.style == "inverse-square-root":
        return max(run.floor, run.peak * max(run.warmup, 1) ** 0.5 / max(taken, 1) ** 0.5)
    shape, done = run.style, (taken - run.warmup) / (run.end - run.warmup)
    if run.style == "WSD":
        shape, done = run.wsd_style, max(0, taken - (run.end - run.wsd)) / run.wsd
    left = {
        "linear": 1 - done,
        "cosine": (math.cos(math.pi * done) + 1) / 2,
        "exponential": 2 * 0.5**done - 1,
        "minus_sqrt": 1 - done**0.5,
    }
    return run.floor + left[shape] * (run.peak - run.floor)


def random_run(rng):
    run = SimpleNamespace(
        batch=rng.choice([4, 12]), peak=1e-3, start=rng.choice([0, 1e-4]), floor=rng.choice([0, 2e-4])
    )
    run.style = rng.choice(["constant", "linear", "cosine", "inverse-square-root", "WSD"])
    run.wsd_style = rng.choice(["linear", "cosine", "exponential", "minus_sqrt"])
    unit, each = rng.choice([("iters", run.batch), ("samples", 1)])
    length, end = (rng.randrange(120, 400) // each for _ in range(2))
    end = rng.choice([end, length])
    warmup, wsd, fraction = rng.choice([0, end // 4]), end // 3, rng.choice([None, 0.1, 0.013])
    run.ramp = rng.choice([None, (2, 2, rng.randrange(1, 500))]) if each == 1 else None
    run.length, run.end, run.wsd = length * each, end * each, wsd * each
    run.warmup = fraction * run.end if fraction else warmup * each
    words = [
        f"--global-batch-size {run.batch} --train-{unit} {length} --lr-warmup-init {run.start} --min-lr {run.floor}",
        f"--lr-decay-style {run.style} --lr-wsd-decay-style {run.wsd_style} --lr-wsd-decay-{unit} {wsd}",
        f"--lr-warmup-fraction {fraction}" if fraction else f"--lr-warmup-{unit} {warmup}",
        f"--lr-decay-{unit} {end}" * (end != length),
        "--rampup-batch-size {} {} {}".format(*run.ramp) if run.ramp else "",
    ]
    return run, " ".join(words)


class Windows(list):
    whole_epochs = False


def test_each_step_has_megatrons_batch_size_and_rate():
    rng = random.Random(0)
    for _ in range(200):
        run, words = random_run(rng)
        job = flags(words, MODEL)
        inputs = Inputs(job, None, None, None, SimpleNamespace(train=Windows(range(1000))), None)
        steps, sizes = range(1, inputs.steps + 1), their_batches(run)
        taken = inputs.order.examples_after
        assert [taken(step) - taken(step - 1) for step in steps] == sizes, words
        ours = [learning_rate(job.schedule, job.optimizer.lr, step, inputs.steps, taken) for step in steps]
        assert ours == pytest.approx([their_rate(run, sum(sizes[: step - 1])) for step in steps], rel=1e-9), words


def test_whole_steps_are_written_as_steps():
    job = flags("--global-batch-size 8 --train-samples 800 --lr-warmup-samples 80 --lr-decay-samples 400", MODEL)
    assert (job.train.steps, job.train.examples) == (100, None)
    assert job.schedule.model_dump(exclude_defaults=True) == {"shape": "linear", "warmup_steps": 10, "end_step": 50}
    assert flags("--lr-warmup-fraction 0.1 train.steps=50").schedule.warmup_steps == 5
    assert flags("--lr-warmup-fraction 0.01 schedule.warmup_steps=3").schedule.warmup_examples == 0


def test_absent_flags_take_megatrons_defaults(tmp_path):
    job = flags("--data-path corpus", BASE.replace("--mock-data", ""))
    optimizer, family = job.optimizer, spec(job).family
    assert (optimizer.weight_decay, optimizer.decay_norms, optimizer.clip_norm) == (0.01, False, 1)
    assert (job.train.seed, job.train.precision, job.data.val_size, job.data.test_size) == (1234, "fp32", 0.03, 0.001)
    assert (job.train.eval_every, job.train.eval_batches) == (1000, 100)
    assert (family.hidden_dropout, family.attention_dropout, family.intermediate_size) == (0.1, 0.1, 192)
    assert (family.hidden_act, family.has_position_table, family.tie_word_embeddings) == (
        "gelu_pytorch_tanh",
        True,
        True,
    )
    assert job.output in changes(job)
    assert_converts(job, tmp_path)


@pytest.mark.parametrize(
    ("more", "source", "config"),
    [
        (
            "",
            "llama",
            {"intermediate_size": 128, "num_key_value_heads": 4, "rms_norm_eps": 1e-5, "init_style": "megatron"},
        ),
        ("--num-query-groups 2", "llama", {"num_key_value_heads": 4}),
        ("--num-query-groups 2 --group-query-attention", "llama", {"num_key_value_heads": 2}),
        ("--add-qkv-bias --add-dense-bias", "llama", {"attention_bias": True, "mlp_bias": False}),
        ("model.overrides.hidden_size=96", "llama", {"intermediate_size": 256, "head_dim": 24}),
        ("--window-size 7,0", "mistral", {"sliding_window": 8}),
        ("--add-qkv-bias --rotary-base 1000000", "qwen2", {"rope_theta": 1e6}),
        ("--qk-layernorm --noop-layers 0,3", "qwen3", {"head_dim": 12, "num_hidden_layers": 2}),
        ("--qk-layernorm --num-experts 4", "qwen3_moe", {"norm_topk_prob": True, "moe_intermediate_size": 128}),
        (
            "--num-experts 4 --moe-router-pre-softmax --moe-layer-freq 2",
            "gpt",
            {"norm_topk_prob": False, "moe_layer_freq": [1, 0, 1, 0]},
        ),
        ("--rotary-percent 0.5", "gpt", {"partial_rotary_factor": 0.5, "gated_mlp": True, "qkv_bias": False}),
        ("model.overrides.hidden_dropout=0", "gpt", {"norm_type": "rms_norm"}),
        (LATENT, "deepseek_v3", {"first_k_dense_replace": 4, "q_lora_rank": 0, "rope_scaling": None}),
        (
            f"{LATENT} --num-experts 8 --moe-layer-freq ([0]*1+[1]*3) --moe-ffn-hidden-size 16 --mtp-num-layers 1 "
            "--moe-shared-expert-intermediate-size 32 --moe-router-num-groups 4 --moe-router-group-topk 1 "
            "--moe-router-score-function sigmoid --moe-router-enable-expert-bias",
            "deepseek_v3",
            {"first_k_dense_replace": 1, "n_shared_experts": 2, "n_group": 4, "routed_scaling_factor": 1},
        ),
    ],
)
def test_a_model_becomes_the_plainest_family_that_is_the_same(more, source, config, tmp_path):
    job = flags(f"{LLAMA} {more}")
    assert job.model.source == source
    assert {key: getattr(spec(job).family, key) for key in config} == config
    assert_converts(job, tmp_path)


@pytest.mark.parametrize(
    ("more", "scaling"),
    [
        ("--use-rope-scaling", {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 8192}),
        ("--rotary-seq-len-interpolation-factor 4", {"rope_type": "linear", "factor": 4}),
        ("--rope-scaling-type yarn --rope-scaling-factor 4", {"attention_factor": 1 + 0.1 * math.log(4)}),
        (f"{LATENT} --rotary-scaling-factor 40", {"rope_type": "yarn", "factor": 40, "mscale_all_dim": 1}),
    ],
)
def test_rope_is_stretched_as_asked(more, scaling):
    assert scaling.items() <= spec(flags(f"{LLAMA} {more}")).family.rope_scaling.model_dump().items()


def test_experts_are_balanced_only_as_asked():
    plain, balanced = (flags(f"{LLAMA} --num-experts 4 {more}") for more in ("", "--moe-aux-loss-coeff 0.01"))
    assert (plain.train.balance_loss_weight, plain.train.balance_bias_rate) == (0, 0)
    assert balanced.train.balance_loss_weight == 0.01
    assert balanced.train.routing_group_size == 2


@pytest.mark.parametrize(
    ("more", "parallel"),
    [
        ("--context-parallel-size 4", {"ring": 4}),
        ("--context-parallel-size 4 --attention-dropout 0.1", {"ulysses": 4}),
        ("--context-parallel-size 2 --context-parallel-algo ulysses_cp_algo", {"ulysses": 2}),
        (
            "--context-parallel-size 8 --cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 4",
            {"ulysses": 2, "ring": 4},
        ),
        (
            "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1",
            {"pipeline": 2, "pipeline_schedule": "interleaved", "stage_layers": [1, 1, 1, 1]},
        ),
        (
            "--pipeline-model-parallel-size 2 --decoder-last-pipeline-num-layers 1",
            {"pipeline": 2, "stage_layers": [3, 1]},
        ),
        ("--pipeline-model-parallel-size 2 --num-layer-list 1,3 parallel.pipeline=4", {"pipeline": 4}),
        ("--use-distributed-optimizer --recompute-granularity full", {"sharding": "optimizer", "recompute": "full"}),
    ],
)
def test_the_layout_carries_over(more, parallel):
    assert flags(f"{LLAMA} {more}").parallel.model_dump(exclude_defaults=True) == parallel


def test_without_a_global_size_the_batch_follows_the_jobs_own_layout():
    layout = f"{LLAMA} --tensor-model-parallel-size 2"
    assert flags(f"{layout} launch.procs=8 parallel.tensor=1").train.batch_size == 8
    assert flags(f"{layout} --num-experts 4 --expert-model-parallel-size 4").train.batch_size == 8
    assert "the fewest" in changes(flags(layout))
    assert flags(f"{layout} --global-batch-size 6 launch.procs=8").origin.rank_batch is None


def test_the_vocabulary_is_the_tokenizers_padded_by_the_jobs_own_tensor_size(tmp_path):
    def job(more):
        return flags(more, BASE.replace("--padded-vocab-size 300", "--tensor-model-parallel-size 2"))

    def size(more):
        return job(f"--make-vocab-size-divisible-by 1 parallel.tensor=1 {more}").model.overrides["vocab_size"]

    support.save_sentencepiece(tmp_path)
    (tmp_path / "vocab.json").write_text(json.dumps({str(number): number for number in range(41)}))
    pieces = f"--tokenizer-model {tmp_path}/tokenizer.model"
    assert size(f"--tokenizer-type Llama2Tokenizer {pieces}") == 326
    assert size(f"--tokenizer-type SentencePieceTokenizer {pieces} --vocab-extra-ids 10") == 340
    assert size(f"--tokenizer-type PretrainedFromHF --tokenizer-name-or-path {tmp_path}") == 326
    assert size(f"--vocab-file {tmp_path}/vocab.json") == 42
    assert size("--tokenizer-type NullTokenizer --vocab-size 100") == 102
    absent = job(f"--vocab-file {tmp_path}/absent.json")
    assert absent.model.overrides["vocab_size"] == 50432
    with pytest.raises(InputError, match="size is not known"):
        anygauge.train(absent)
    assert not job(f"--vocab-file {tmp_path}/absent.json model.tokenizer={tmp_path}").origin.lacks


def test_blends_and_splits(tmp_path):
    def data(more):
        return flags(more, BASE.replace("--mock-data", "")).data.model_dump(exclude_defaults=True, exclude={"seq_len"})

    (tmp_path / "blend.txt").write_text("\ufeff3 a\r\n1 b\r\n")
    (tmp_path / "splits.json").write_text(json.dumps({"train": "3 a 1 b", "valid": ["v"], "test": None}))
    blend = {"train": ["a", "b"], "weights": [3, 1]}
    assert data("--data-path 3 a 1 b 0 c --split '98, 2'") == blend | {"val_size": 0.02}
    assert data(f"--data-args-path {tmp_path}/blend.txt --split 1") == blend
    assert data(f"--per-split-data-args-path {tmp_path}/splits.json") == blend | {"val": "v"}
    assert data("--train-data-path a b --valid-data-path 1.0 v --test-data-path t") == {
        "train": ["a", "b"],
        "val": "v",
        "test": "t",
    }
    assert data("--data-path 3 a 1 b --split 100,0,0 --reset-attention-mask --reset-position-ids data.train=c") == {
        "train": "c",
        "attend_across_documents": False,
    }


def test_a_checkpoint_that_cannot_be_read_is_never_passed_over(tmp_path):
    assert not flags(f"--save {tmp_path}/run --load {tmp_path}/run/").origin.lacks
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("100")
    for more in (f"--load {tmp_path}", f"--load {tmp_path} --save {tmp_path}", f"--pretrained-checkpoint {tmp_path}/x"):
        with pytest.raises(InputError, match="Megatron's own format"):
            anygauge.train(flags(more))
    with pytest.raises(InputError, match="checkpoints can't be read"):
        flags(f"--load {tmp_path} --use-checkpoint-args", BASE.replace(SIZES, ""))
    assert not flags(f"--load {tmp_path} model.init=random").origin.lacks
    published = tmp_path / "published"
    published.mkdir()
    (published / "config.json").write_text("{}")
    for more in (f"--load {published}", f"--load {tmp_path} model.source={published}"):
        assert flags(more).model.model_dump(exclude_defaults=True) == {"source": str(published)}


def test_a_file_gives_the_same_job_however_it_is_saved(tmp_path, monkeypatch):
    clean, messy = tmp_path / "clean.yaml", tmp_path / "messy.yaml"
    clean.write_text(YAML)
    text = YAML.replace("1e-3", "'0.001'").replace("False", "false").replace("48", '"48"').replace("20", "${STEPS}")
    messy.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    monkeypatch.setenv("STEPS", "20")
    same = f"{LLAMA} --group-query-attention --num-query-groups=2 --tensor_model_parallel_size=2"
    assert load_job(clean) == load_job(messy) == flags(same)
    replaced = flags(f"--yaml-cfg {clean} --lr 5")
    assert replaced == load_job(clean)
    assert "--lr=5: passed over" in changes(replaced)


def test_an_unset_variable_stops_training_and_not_converting(tmp_path, monkeypatch):
    monkeypatch.delenv("NOWHERE", raising=False)
    (tmp_path / "job.yaml").write_text(YAML + "save: ${NOWHERE}/run\nseed: ${NOWHERE}\n")
    job = load_job(tmp_path / "job.yaml")
    assert job.output == "${NOWHERE}/run"
    with pytest.raises(InputError, match="NOWHERE, which is not set"):
        anygauge.train(job)


def test_fp8_becomes_the_precision():
    assert flags("--fp8-format hybrid --fp8-param-gather").train.precision == "fp8"


def test_all_that_is_refused_is_named_at_once_and_only_when_it_is_on():
    on = "--fp4-format e2m1 --position-embedding-type alibi --moe-expert-rank-capacity-factor 1 --optimizer sgd"
    with pytest.raises(InputError) as refusal:
        flags(f"{on} --weight-decy 0.1 --fp8-formt e4m3")
    for part in ("fp4_format=e2m1", "alibi", "dropping tokens", "sgd", "mean weight_decay?", "key fp8_formt"):
        assert part in str(refusal.value)
    assert flags("--fp8-margin 1 --optimizer adam --sgd-momentum 1 --no-masked-softmax-fusion") == flags("")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--data-path 1 a b", "weights for only some"),
        ("--rampup-batch-size 1 1", "needs a first size"),
        ("--lr-decay-style WSD", "WSD needs"),
        ("--split 0,1", "the first above 0"),
        (f"{LLAMA} --multi-latent-attention --softmax-type learnable", "differs in .*qk_norm"),
        (f"{LLAMA} --num-experts 4 --moe-layer-freq [1]*3", "each of the 4 layers"),
        (f"{LLAMA} --num-experts 4 --moe-layer-freq list(range(4))", "each of the 4 layers"),
        ("--context-parallel-size 4 --context-parallel-algo hybrid_cp_algo", "must divide"),
        ("--hidden-size wide", "hidden_size=wide"),
        ("train.batch_size=many", "train.batch_size can't be"),
    ],
)
def test_mistakes_are_named(more, message):
    with pytest.raises(InputError, match=message):
        flags(more)


@needs_shared
@pytest.mark.parametrize("name", ["gpt_config", "mindspeed_example", "mindspeed_example_2025-01"])
def test_published_files_convert(name, tmp_path):
    translation = read(SHARED / f"corpus/megatron/{name}.yaml", (), None, False)
    job = translation.job
    assert (translation.title, job.model.source) == ("Megatron-LM", "gpt" if name == "gpt_config" else "llama")
    assert_converts(job, tmp_path)
    job.model.tokenizer = None
    assert spec(job).config.depth == (24 if name == "gpt_config" else 4)


def random_documents(prefix):
    rng = random.Random(0)
    return support.write_documents(
        prefix, [[rng.randrange(20) for _ in range(rng.randrange(5, 90))] for _ in range(30)]
    )


def test_a_classic_gpt_trains_from_flags_and_opens_as_gpt2(tmp_path):
    more = f"--data-path {random_documents(tmp_path / 'corpus')} --split 9,1 --save {tmp_path}/run --log-interval 1"
    more += " --num-layers 1 --lr 2e-2 --global-batch-size 4 --train-samples 30 --rampup-batch-size 2 2 8"
    anygauge.train(
        flags(f"{more} --lr-warmup-samples 5 launch.device=cpu", MODEL.replace("--mock-data", "")), quiet=True
    )
    rates = [0, 0.4, 0.8, 0.96, 0.88, 0.72, 0.56, 0.4, 0.24]
    assert [rate for _, rate in series(tmp_path / "run", "lr")] == pytest.approx([2e-2 * each for each in rates])
    (_, before), (_, after) = series(tmp_path / "run", "eval_loss")
    assert after < before - 1
    assert transformers.AutoConfig.from_pretrained(tmp_path / "run/model").model_type == "gpt2"


def train_quietly(job):
    return anygauge.train(job, quiet=True).output


@needs_shared
def test_reference_job_003_trains_on_eight_ranks_as_on_one(tmp_path):
    support.save_sentencepiece(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 8}
    sizes |= {"num_key_value_heads": 4, "head_dim": 8, "vocab_size": 326, "max_position_embeddings": 64}
    smaller = {f"model.overrides.{key}": value for key, value in sizes.items()} | {
        "data.seq_len": 64,
        "data.train": SHARED / "data/megatron_indexed/tiny_text_document",
        "model.tokenizer": tmp_path / "tokenizer.model",
        "train.steps": 3,
        "train.precision": "fp32",
        "optimizer.lr": 1e-3,  # the file's own would move no weight by as much as the tolerance
        "launch.device": "cpu",
    }
    file = SHARED / "reference-jobs/003-mindspeed-long-context.yaml"
    job = load_job(file, smaller | {"output": tmp_path / "eight", "launch.procs": 8})
    layout = {"tensor": 2, "sequence": True, "ulysses": 2, "ring": 2}
    memory = {"sharding": "optimizer", "recompute": "selective", "offload_activations": True}
    assert job.parallel.model_dump(exclude_defaults=True) == layout | memory
    alone = {f"parallel.{key}": 1 for key in ("tensor", "ulysses", "ring")} | {"output": tmp_path / "one"}
    assert_equal_runs(on_ranks(8, train_quietly, job)[0], train_quietly(load_job(file, smaller | alone)))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "eight/model", dtype=torch.float32)
    assert type(model) is transformers.LlamaForCausalLM
