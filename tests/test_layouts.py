"""Every layout against one process: the first weights exactly, then each step's loss and every gradient."""

import itertools
import json
import math
import shutil

import pytest
import support
import torch
from ranks import assemble, on_ranks, train_and_record
from support import assert_near_or_zero, series, thorough

import anygauge

STEPS = 3
KINDS = ("replicate", "shard", "tensor", "ulysses", "ring", "pipeline")
DEEP = ["model.init=random", "model.overrides.num_hidden_layers=5", "model.overrides.initializer_range=0.15"]
LORA = ["lora.rank=3", "lora.extra_modules=q_norm,model.norm"]
BALANCED = ["train.balance_bias_rate=0.02", "train.balance_loss_weight=0.1"]
AS_IN_MEGATRON = ["train.forced_routing=random", "train.mindspeed_seq_aux_weight=0.1", "train.loss_group_size=2"]
AS_IN_MEGATRON += ["train.routing_group_size=2"]
# The last step of each has one row, which leaves other data ranks, and most context ranks, nothing to train.
JOBS = {
    "tied, q/k norm": ("qwen3", DEEP),
    "biases": ("llama-biases", []),
    "LoRA": ("qwen3", [*LORA, "model.overrides.attention_bias=true", *DEEP]),
    "LoRA on W_pack": ("baichuan", ["lora.rank=3", "lora.extra_modules=embed_tokens"]),
    "sliding window": ("mistral", []),
    "documents": ("llama-tied", ["data.seq_len=45", "data.attend_across_documents=false"]),
    "DPO": ("llama-tied", ["data.mode=pairs"]),
    "DPO, LoRA": ("qwen3-moe", ["data.mode=pairs", "lora.rank=3"]),
    "Qwen3-MoE": ("qwen3-moe", ["train.balance_loss_weight=0.1"]),
    "DeepSeek-V3": ("deepseek-v3", BALANCED),
    "dropped tokens": ("deepseek-v3", [*BALANCED, "train.expert_capacity_factor=0.9", "train.mtp_weight=0.3"]),
    "Gemma 4, dropped tokens": ("gemma4-moe", ["train.expert_capacity_factor=0.9"]),
    "forced routing": ("deepseek-v3", [*BALANCED, "train.forced_routing=true", "train.mtp_weight=0.3"]),
    "random routing": ("deepseek-v3", [*BALANCED, *AS_IN_MEGATRON, "train.mtp_weight=0.3"]),
    "DeepSeek-V3.2": ("deepseek-v32", [*BALANCED, "train.mtp_weight=0.3"]),
    "V3.2, warm-up": ("deepseek-v32", ["train.indexer=warmup"]),
    "V3.2, LoRA": ("deepseek-v32", ["lora.rank=3", "lora.extra_modules=gate", "train.balance_loss_weight=0.1"]),
    "GLM-5": ("glm5", [*BALANCED, "train.mtp_weight=0.3"]),
    "GLM-5, warm-up": ("glm5", ["train.indexer=warmup"]),
    "Mamba-2": ("mamba2", []),
    "Mamba-2, groups": ("mamba2-groups", []),
    "Mamba-2, LoRA": ("mamba2", ["lora.rank=3", "lora.targets=in_proj,out_proj"]),
}
# One for each kind of layer that only the later families have.
LATER = ("gemma2", "gemma4-small", "gemma4-moe", "gpt-oss", "qwen3.5-moe", "qwen3-next", "nemotron-latent", "granite4")
LATER += ("olmo3", "phi4-mini", "ministral3", "glm4-moe", "qwen3.5-vision", "longcat")
for _family in LATER:
    # In heads as tiny as these, Gated DeltaNet's norm would magnify the rounding.
    _settings = ["model.overrides.rms_norm_eps=1e-2"] * _family.startswith("qwen")
    # At the usual rate, this deep model grows a rounding error tenfold in each step, even in one process.
    _settings += ["optimizer.lr=1e-3"] * (_family == "gemma4-small")
    JOBS |= {_family: (_family, _settings), f"{_family}, LoRA": (_family, [*_settings, "lora.rank=3"])}
LOADS = ("expert_load_max", "expert_load_min")
REWARDS = ("reward_margin", "reward_accuracy")
# What a job logs at each step, beside the loss, the gradient's norm and the tokens.
MEASURES = {
    "DPO": REWARDS,
    "DPO, LoRA": (*REWARDS, *LOADS),
    "Qwen3-MoE": ("balance_loss", *LOADS),
    "DeepSeek-V3": ("balance_loss", *LOADS),
    "dropped tokens": ("balance_loss", "mtp_loss", *LOADS),
    "forced routing": ("balance_loss", "mtp_loss", *LOADS),
    "random routing": ("balance_loss", "seq_aux_loss", "mtp_loss", *LOADS),
    "DeepSeek-V3.2": ("balance_loss", "indexer_loss", "mtp_loss", *LOADS),
    "V3.2, warm-up": ("indexer_loss", *LOADS),
    "GLM-5": ("balance_loss", "indexer_loss", "mtp_loss", *LOADS),
    "GLM-5, warm-up": ("indexer_loss", *LOADS),
    "V3.2, LoRA": ("balance_loss", *LOADS),
}
ROUTED = ("gemma4-moe", "gpt-oss", "qwen3.5-moe", "qwen3-next", "nemotron-latent", "granite4", "glm4-moe", "longcat")
MEASURES |= {name: LOADS for name, (family, _) in JOBS.items() if family in ROUTED}


def assert_same_metrics(name, output, expected_output):
    """A metric that both runs lack would compare equal, so each must be there at every step that should have it."""
    own = ("loss", "grad_norm", "tokens", *MEASURES.get(name, ()))
    steps = {key: [] for keys in MEASURES.values() for key in keys}
    steps |= {key: list(range(1, STEPS + 1)) for key in own} | {"eval_loss": [0, STEPS]}
    for key, due in steps.items():
        ours, theirs = series(output, key), series(expected_output, key)
        assert [step for step, _ in ours] == [step for step, _ in theirs] == due, key
        if key not in REWARDS:  # the first step's are only rounding; test_preferences compares the later margins
            assert dict(ours) == pytest.approx(dict(theirs), rel=1e-4), key


@pytest.fixture(scope="module")
def train(model_folder, tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("layouts"), itertools.count()
    rows = support.write_rows(folder / "rows.jsonl", support.chat_rows(13))
    texts = support.write_rows(folder / "texts.jsonl", [{"text": row["output"]} for row in support.chat_rows(90)])
    pairs = support.write_rows(folder / "pairs.jsonl", support.pair_rows(13))

    def run(name, ranks, *layout):
        family, settings = JOBS[name]
        data = texts if name == "documents" else pairs if name.startswith("DPO") else rows
        common = [f"model.source={model_folder(family)}", f"data.train={data}"]
        common += ["data.val_size=2", "train.batch_size=5", f"train.steps={STEPS}", "train.precision=fp32"]
        # With a tiny eps, Adam would blow the rounding of near-zero gradients up into whole steps.
        common += ["optimizer.lr=1e-2", "optimizer.eps=1e-3", "optimizer.weight_decay=0.1", "launch.device=cpu"]
        job = anygauge.load_job(None, [*common, *settings, *layout, f"output={folder / str(next(numbers))}"])
        return job.output, on_ranks(ranks, train_and_record, job)

    return run


@pytest.fixture(scope="module")
def check(train):
    alone = {}

    def compare(name, **layout):
        if name not in alone:
            alone[name] = train(name, 1)
        ranks = math.prod(layout.get(kind, 1) for kind in KINDS)
        settings = [f"parallel.{key}={value}" for key, value in ({"micro_batch_tokens": 60} | layout).items()]
        (output, recorded), (expected_output, expected) = train(name, ranks, *settings), alone[name]
        torch.testing.assert_close(assemble(recorded, 0, "weights"), assemble(expected, 0, "weights"), rtol=0, atol=0)
        for step in range(STEPS):
            assert_near_or_zero(assemble(recorded, step, "gradients"), assemble(expected, step, "gradients"))
        assert_same_metrics(name, output, expected_output)
        assert_near_or_zero(*(support.saved_tensors(f"{each}/model") for each in (output, expected_output)))
        return json.loads((support.Path(output) / "ranks.json").read_text()), output

    return compare


@pytest.mark.parametrize("key", ["grad_norm", "eval_loss"])
def test_a_metric_that_both_runs_lack_fails_the_comparisons(train, key):
    output, _ = train("biases", 1)
    file = support.Path(output) / "metrics.jsonl"
    file.write_text(file.read_text().replace(f'"{key}"', '"renamed"'))
    with pytest.raises(AssertionError, match=key):
        assert_same_metrics("biases", output, output)
    with pytest.raises(AssertionError, match=key):
        support.assert_same_run(output, output)


@pytest.mark.parametrize("name", [thorough("tied, q/k norm"), "biases", thorough("LoRA")])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_alone(check, kind, name):
    check(name, **{kind: 2})


@pytest.mark.parametrize(
    ("kinds", "name"),
    [
        thorough(kinds, name) if (index + 3 * turn) % 6 else (kinds, name)
        for index, kinds in enumerate(itertools.combinations(KINDS, 2))
        for turn, name in enumerate(("tied, q/k norm", "LoRA"))
    ],
    ids=str,
)
def test_each_pair(check, kinds, name):
    other_settings = {"sequence": True, "sharding": "full"} if name == "LoRA" else {}
    check(name, **dict.fromkeys(kinds, 2), **other_settings)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("DPO", {"tensor": 2, "sequence": True, "ring": 2}),
        ("DPO, LoRA", {"shard": 2, "pipeline": 2, "expert": 2}),
        thorough("DPO", {"replicate": 2, "pipeline": 2, "pipeline_schedule": "zero_bubble"}),
        thorough("DPO", {"shard": 2, "ulysses": 2, "sharding": "full"}),
        thorough("DPO, LoRA", {"tensor": 2, "ulysses": 2, "recompute": "full"}),
        thorough("DPO, LoRA", {"shard": 3, "sharding": "full", "offload_optimizer": True}),
    ],
    ids=str,
)
def test_preferences(check, train, name, layout):
    _, output = check(name, **layout)
    first, *later = (margin for _, margin in series(output, "reward_margin"))
    assert abs(first) < 1e-6  # only rounding, before the model has moved
    assert later == pytest.approx([margin for _, margin in series(train(name, 1)[0], "reward_margin")[1:]], rel=1e-4)


@pytest.mark.parametrize("name", [thorough("tied, q/k norm"), thorough("LoRA"), thorough("documents")])
def test_tensor_x_ulysses_x_ring_on_8_ranks(check, name):
    check(name, tensor=2, sequence=True, ulysses=2, ring=2, recompute="full", offload_activations=True)


@pytest.mark.parametrize(
    ("name", "schedule"),
    [("tied, q/k norm", "zero_bubble"), thorough("LoRA", "interleaved"), thorough("biases", "1f1b")],
)
def test_shard_x_tensor_x_pipeline_on_8_ranks(check, name, schedule):
    check(
        name, shard=2, tensor=2, sequence=name != "LoRA", pipeline=2, pipeline_schedule=schedule, recompute="selective"
    )


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("biases", {"tensor": 2, "sequence": True, "recompute": "selective"}),
        thorough("LoRA on W_pack", {"tensor": 4, "sequence": True}),
        ("LoRA on W_pack", {"tensor": 2, "shard": 2}),
        ("LoRA on W_pack", {"shard": 4, "sharding": "full", "recompute": "full"}),
        ("tied, q/k norm", {"shard": 3, "sharding": "full", "recompute": "selective"}),
        thorough("tied, q/k norm", {"shard": 2, "replicate": 2, "sharding": "full"}),
        ("tied, q/k norm", {"offload_optimizer": True}),
        thorough("LoRA", {"shard": 2, "tensor": 2, "offload_optimizer": True}),
        thorough("tied, q/k norm", {"ulysses": 4}),
        thorough("tied, q/k norm", {"ring": 3}),
        ("sliding window", {"ring": 4}),
        thorough("sliding window", {"ulysses": 2, "ring": 2}),
        ("documents", {"ring": 2, "shard": 2}),
        ("tied, q/k norm", {"pipeline": 3, "stage_layers": "1,3,1"}),
        ("tied, q/k norm", {"pipeline": 2, "pipeline_schedule": "interleaved", "stage_layers": "2,1,1,1"}),
        ("tied, q/k norm", {"pipeline": 2, "pipeline_schedule": "zero_bubble", "recompute": "full"}),
        ("tied, q/k norm", {"pipeline": 2, "pipeline_schedule": "zero_bubble", "shard": 2, "sharding": "full"}),
        thorough("biases", {"pipeline": 2, "pipeline_schedule": "zero_bubble", "replicate": 2}),
        thorough("LoRA", {"pipeline": 2, "pipeline_schedule": "zero_bubble", "ring": 2}),
    ],
    ids=str,
)
def test_particular_layouts(check, name, layout):
    check(name, **layout)


NEWER = [name for name, (family, _) in JOBS.items() if family.startswith(("deepseek", "qwen3-moe", "mamba2"))]
NEWER = [name for name in NEWER if name not in ("forced routing", "random routing", "dropped tokens")]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        thorough("DeepSeek-V3.2", {"tensor": 2, "sequence": True, "ring": 2, "expert": 2, "recompute": "full"}),
        thorough("DeepSeek-V3.2", {"tensor": 2, "sequence": True, "ulysses": 2, "ring": 2, "expert": 4}),
        thorough("DeepSeek-V3.2", {"shard": 2, "tensor": 2, "pipeline": 2, "expert": 4, "recompute": "selective"}),
        ("DeepSeek-V3.2", {"shard": 2, "pipeline": 2, "pipeline_schedule": "zero_bubble", "expert": 2}),
        thorough("DeepSeek-V3", {"shard": 2, "ring": 2, "expert": 2, "sharding": "full", "recompute": "full"}),
        ("DeepSeek-V3", {"tensor": 2, "recompute": "selective", "offload_activations": True}),
        ("forced routing", {"tensor": 2, "sequence": True, "ring": 2, "expert": 4, "recompute": "full"}),
        thorough("forced routing", {"shard": 2, "pipeline": 2, "expert": 2}),
        ("random routing", {"tensor": 2, "sequence": True, "ring": 2, "expert": 4, "recompute": "full"}),
        thorough("random routing", {"shard": 2, "pipeline": 2, "expert": 2}),
        ("longcat", {"tensor": 2, "sequence": True, "ring": 2, "expert": 4, "recompute": "full"}),
        ("dropped tokens", {"tensor": 2, "sequence": True, "ring": 2, "expert": 4, "recompute": "full"}),
        thorough("dropped tokens", {"ulysses": 2, "pipeline": 2}),
        thorough("Gemma 4, dropped tokens", {"shard": 2, "expert": 2}),
        ("V3.2, warm-up", {"pipeline": 2, "ring": 2}),
        ("GLM-5", {"tensor": 2, "sequence": True, "ring": 2, "expert": 2, "recompute": "full"}),
        thorough("GLM-5", {"pipeline": 2, "ulysses": 2, "offload_activations": True}),
        thorough("GLM-5, warm-up", {"pipeline": 2, "recompute": "full"}),
        thorough("V3.2, LoRA", {"tensor": 2, "shard": 2, "expert": 2, "sharding": "full"}),
        ("Qwen3-MoE", {"replicate": 2, "ulysses": 2, "expert": 2, "offload_optimizer": True}),
        thorough("Mamba-2", {"tensor": 2, "sequence": True, "ulysses": 2, "ring": 2, "recompute": "full"}),
        ("Mamba-2", {"shard": 2, "pipeline": 2}),
        ("Mamba-2, groups", {"tensor": 4}),
        ("Mamba-2, groups", {"ring": 2}),
        ("Mamba-2, LoRA", {"tensor": 2, "shard": 2, "sharding": "full"}),
    ],
    ids=str,
)
def test_the_other_architectures(check, name, layout):
    check(name, **layout)


@pytest.mark.parametrize("name", [thorough("DeepSeek-V3.2"), "Mamba-2"])
def test_the_other_architectures_resume_on_another_layout(train, name):
    output, _ = train(
        name,
        2,
        "parallel.tensor=2",
        "parallel.expert=" + ("1" if "Mamba" in name else "2"),
        "checkpoint.every=1",
        "checkpoint.keep=3",
    )
    expected, folder = support.saved_tensors(f"{output}/model"), support.Path(output)
    for later in ("model", "checkpoints/step-000002", "checkpoints/step-000003"):
        shutil.rmtree(folder / later)
    job = anygauge.load_job(folder / "job.yaml", ["parallel.tensor=1", "parallel.expert=1", "parallel.shard=3"])
    assert len(on_ranks(3, train_and_record, job)[0]) == 2
    assert_near_or_zero(support.saved_tensors(folder / "model"), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("name", NEWER)
@pytest.mark.parametrize("kinds", [*itertools.combinations(KINDS, 1), *itertools.combinations(KINDS, 2)], ids="-".join)
def test_each_kind_and_pair_on_the_other_architectures(check, kinds, name):
    layout = dict.fromkeys(kinds, 2) | ({"sequence": True, "sharding": "full"} if name in NEWER[::2] else {})
    check(name, **layout)
    if "Mamba" not in name and set(kinds) - {"replicate", "pipeline"}:
        check(name, **layout, expert=2)


LATER_LAYOUTS = [
    {"tensor": 2, "sequence": True, "ring": 2, "recompute": "selective"},
    {"tensor": 2, "shard": 2, "sharding": "full", "recompute": "full"},
    {"ulysses": 2, "pipeline": 2},
]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (name, layout) if (index + 4 * turn) % 11 == 1 else thorough(name, layout)
        for index, family in enumerate(LATER)
        for turn, layout in enumerate(LATER_LAYOUTS)
        for name in [f"{family}, LoRA" if (index + turn) % 3 == 0 else family]
    ],
    ids=str,
)
def test_the_later_families(check, name, layout):
    family = JOBS[name][0]
    if family == "gemma4-small" and "pipeline" in layout:
        layout = {"ulysses": 2}  # its layers share keys and embeddings, so it refuses a pipeline
    check(name, **layout, **{"expert": 2} if family in ROUTED and "sequence" not in layout else {})


def test_ranks_json_shows_what_each_rank_stores_and_processes(check):
    (alone,), _ = check("biases")
    ranks, output = check("biases", shard=2, ring=2)
    assert [rank["rank"] for rank in ranks] == [0, 1, 2, 3]
    assert sum(rank["parameters"] for rank in ranks) == alone["parameters"]
    assert (
        sum(rank["tokens"] for rank in ranks) == alone["tokens"] == sum(count for _, count in series(output, "tokens"))
    )
