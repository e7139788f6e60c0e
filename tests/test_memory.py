"""What is alive at once, counted in bytes of tensors, and the `auto` choices that follow from it."""

import json
import subprocess
import sys

import numpy as np
import pytest
import support
import torch
from ranks import on_ranks
from safetensors.torch import save_file
from support import PeakBytes, load_ours, pack

import anygauge
from anygauge import InputError
from anygauge.job.schema import LoraSection, ModelSection, ParallelSection
from anygauge.job.train_keys import TrainSection
from anygauge.kernels import head_loss
from anygauge.losses.supervised import Supervised
from anygauge.memory import micro_batching
from anygauge.memory.evaluation_size import evaluation_tokens
from anygauge.memory.inventory import Inventories, ParameterInventory
from anygauge.memory.step_size import StepSize
from anygauge.memory.workload import MicroBatching, SettledWorkload, Workload
from anygauge.models.layers.costs import Kernels
from anygauge.models.spec import ModelSpec
from anygauge.parallel import offload
from anygauge.parallel.layout import Layout
from anygauge.parallel.placement import placed_parameters
from anygauge.training.engine import Engine
from anygauge.training.evaluation import score
from anygauge.training.graphs import bucket_of
from anygauge.training.reporting.reporter import Reporter
from anygauge.training.run.inputs import gather_inputs

WIDER = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 6, "head_dim": 32}
GIB = 2**30


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", {"dropout": 0.1}),
        ("qwen3", None),
        support.thorough("llama", None),
        support.thorough("qwen3", {"dropout": 0.1}),
    ],
)
def test_the_prediction_meets_the_real_peak_and_each_recomputation_lowers_it(model_folder, family, lora):
    packs = [pack([(ids, np.ones(len(ids), bool)) for ids, _ in support.random_examples([200, 312])])] * 2
    peaks = []
    for recompute in ("none", "selective", "full"):
        with PeakBytes() as counted:
            model = load_ours(model_folder(family), lora, init="random", overrides=WIDER)
            model.recompute = recompute
            support.stepper(model, packs)()
        assert 0.95 <= support.predicted_peak(model, packs) / counted.peak <= 1.1
        peaks.append(counted.peak)
    assert peaks[0] > 1.1 * peaks[1] > 1.3 * peaks[2]


@pytest.mark.parametrize(
    ("lora", "quantization", "precision"),
    [({}, "nf4", "fp32"), support.thorough(None, None, "fp8"), support.thorough({}, None, "fp8")],
)
def test_the_prediction_meets_weights_in_fewer_bits(model_folder, lora, quantization, precision):
    packs = [pack([(ids, np.ones(len(ids), bool)) for ids, _ in support.random_examples([64])])] * 2
    options = {"init": "random", "overrides": WIDER, "quantization": quantization, "train": {"precision": precision}}
    load_ours(model_folder(), lora, **options)  # bitsandbytes keeps tables that it makes on its first calls
    with PeakBytes() as counted:
        model = load_ours(model_folder(), lora, **options)
        counted.peak = 0  # drawing the weights takes more than this small step
        support.stepper(model, packs)()
    section = ModelSection(source=model_folder(), overrides=WIDER, quantization=quantization)
    spec = ModelSpec.find(section, None if lora is None else LoraSection())
    unallocated = spec.trained_as(TrainSection(precision=precision)).build()
    assert 0.95 <= support.predicted_peak(unallocated, packs) / counted.peak <= 1.1


@pytest.mark.parametrize("preset", ["tiny_deepseek_v3", "tiny_deepseek_v32", "tiny_mamba2"])
def test_the_prediction_meets_the_other_architectures(preset):
    packs = [pack([(ids, np.ones(len(ids), bool)) for ids, _ in support.random_examples([400, 624])])]
    with PeakBytes() as counted:
        model = load_ours(preset, init="random", train={})
        support.stepper(model, packs)()
    assert 0.95 <= support.predicted_peak(model, packs) / counted.peak <= 1.1


def test_logits_of_all_tokens_never_exist_at_once(monkeypatch):
    monkeypatch.setattr(head_loss, "chunk_tokens", lambda vocabulary, device: 64)
    hidden, weight = torch.randn(1024, 8, requires_grad=True), torch.randn(5000, 8)
    with PeakBytes() as counted:
        head_loss.head_loss(hidden, weight, torch.zeros(1024, dtype=torch.int64)).backward()
    assert counted.peak < 1.1 * 64 * 5000 * 4


LOAD_AND_MEASURE = """
import re, sys, support, torch
def kibibytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
support.load_ours(sys.argv[1], overrides={"num_hidden_layers": 1})
before = kibibytes("VmRSS")
model = support.load_ours(sys.argv[1])
print((kibibytes("VmHWM") - before) * 1024 / sum(parameter.nbytes for parameter in model.parameters()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("file", ["model.safetensors", support.thorough("pytorch_model.bin")])
def test_loading_holds_no_second_copy(model_folder, tmp_path, file):
    """By the process's resident size, which counts mapped pages of the file too."""
    shape = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 20}
    model = ModelSpec.find(ModelSection(source=model_folder(), overrides=shape), None)
    pieces = [piece for _, placement in placed_parameters(model.build()) for piece in placement.pieces]
    (torch.save if file.endswith(".bin") else save_file)({p.name: torch.ones(p.shape) for p in pieces}, tmp_path / file)
    (tmp_path / "config.json").write_text(json.dumps(model.config_json))
    command = [sys.executable, "-c", LOAD_AND_MEASURE, tmp_path]
    ratio = float(subprocess.run(command, cwd=support.ROOT / "tests", capture_output=True, check=True).stdout)
    (tmp_path / file).unlink()
    assert 0.8 < ratio < 1.3


def test_evaluation_takes_the_same_memory_for_10_and_1000_rows(make_job, model_folder, rows):
    model, peaks = load_ours(model_folder(), overrides={"num_hidden_layers": 1}), []
    for count in (10, 1000):
        support.write_rows(rows, support.chat_rows(1) * count)
        dataset = gather_inputs(make_job(), Reporter()).datasets.train
        with PeakBytes() as counted:
            assert score(Engine({0: model}, Supervised()), dataset, range(count), 2 * dataset.longest).rows == count
        peaks.append(counted.peak)
    assert peaks[0] == peaks[1]


def test_evaluation_is_held_to_the_size_that_memory_was_planned_for(make_job, model_folder, rows):
    support.write_rows(rows, support.chat_rows(64))
    model, datasets = load_ours(model_folder()), gather_inputs(make_job(), Reporter()).datasets
    step, cpu = StepSize.largest(datasets, 2, False), Kernels("cpu", 4, triton=False, flash=False)
    workload = Workload(
        ParameterInventory(model), Layout(stage_layers=(model.config.depth,)), cpu, step, ParallelSection()
    )
    batching, peaks = MicroBatching(16384, "none"), []
    for budget in (evaluation_tokens(workload, batching), batching.tokens):
        with PeakBytes() as counted:
            score(Engine({0: model}, Supervised()), datasets.train, range(64), budget)
        peaks.append(counted.peak)
    assert peaks[0] < sum(micro_batching.fullest_rank(SettledWorkload(workload, batching))) < peaks[1]
    assert evaluation_tokens(workload, batching) == step.tokens
    assert evaluation_tokens(workload, MicroBatching(10, "none")) == 10


def test_eval_takes_a_size_that_fits_unless_it_is_given_one(model_folder, rows, monkeypatch):
    support.write_rows(rows, support.chat_rows(64))
    settings, free = [f"data.val={rows}", "launch.device=cpu", "train.precision=fp32"], 500_000
    monkeypatch.setattr("anygauge.serving.evaluate.free_memory", lambda device: free)
    anygauge.evaluate(model_folder(), settings)  # the trials are done with before the model loads
    peaks, losses = [], []
    for more in ([], ["parallel.micro_batch_tokens=768"]):
        with PeakBytes() as counted:
            losses.append(anygauge.evaluate(model_folder(), settings + more)["rows.jsonl"].loss)
        peaks.append(counted.peak)
    assert peaks[0] < free < peaks[1] and losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize(
    ("tokens", "budget", "recompute", "asked", "kind", "padded"),
    [
        (1025, 16384, "none", {}, "cuda", True),
        (1025, 1100, "none", {}, "cuda", False),  # the padding would pass the budget
        (8193, 16384, "none", {}, "cuda", False),  # too large to be worth a graph
        (1025, 16384, "full", {}, "cuda", False),
        (1025, 16384, "none", {"cuda_graphs": False}, "cuda", False),
        (1025, 16384, "none", {}, "cpu", False),
    ],
)
def test_a_step_that_a_graph_may_pad_is_planned_at_its_padded_size(tokens, budget, recompute, asked, kind, padded):
    shape = {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 2, "vocab_size": 1000}
    inventory = ParameterInventory(
        ModelSpec.find(ModelSection(source="llama3_8b", init="random", overrides=shape), None).build()
    )
    kernels, step = Kernels(kind, 2, triton=True, flash=True), StepSize(1, tokens, tokens)
    workload = Workload(inventory, Layout(stage_layers=(2,)), kernels, step, ParallelSection(**asked))
    assert sum(bucket_of((tokens,))) > 1.2 * tokens
    assert SettledWorkload(workload, MicroBatching(budget, recompute)).tokens == (
        sum(bucket_of((tokens,))) if padded else tokens
    )


def parked_storages(job):
    """How many tensors go to the host in this rank's run, and how many of them lie in a weight's storage."""
    weights, parked, park = set(), [], offload._Parked.__init__

    def note_weights(module, inputs):
        own = (each for each in module.parameters(recurse=False) if not hasattr(each, "to_local"))
        weights.update(each.untyped_storage() for each in own)

    def note_parked(self, tensor):
        parked.append(tensor.untyped_storage() in weights)
        park(self, tensor)

    offload._Parked.__init__, offload._SMALLEST_BYTES = note_parked, 0
    torch.nn.modules.module.register_module_forward_pre_hook(note_weights)
    anygauge.train(job, quiet=True)
    return len(parked), sum(parked)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, "lora.rank=2"),
        (2, "parallel.sharding=full"),
        support.thorough(1, ""),
        support.thorough(2, "parallel.sharding=full lora.rank=2"),
    ],
)
def test_offloading_leaves_the_experts_weights_where_they_are(make_job, ranks, settings):
    job = make_job("train.steps=1", "parallel.offload_activations=true", *settings.split(), family="qwen3-moe")
    for tensors, weights in on_ranks(ranks, parked_storages, job):
        assert tensors > 0 and weights == 0


@pytest.fixture
def choose_for_7b(model_folder):
    shape = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}

    def choose(free, lora=True, longest=2048, quantization=None, **asked):
        section = ModelSection(
            source=model_folder("baichuan"), overrides=shape | {"vocab_size": 64000}, quantization=quantization
        )
        spec, layout = ModelSpec.find(section, LoraSection() if lora else None), Layout(stage_layers=(32,))
        inventory = Inventories(spec, spec.build()).of(layout)
        gpu, step = Kernels("cuda", 2, triton=True, flash=True), StepSize(2000, longest, 10**6)
        workload = Workload(inventory, layout, gpu, step, ParallelSection(**asked))
        return micro_batching.choose_micro_batching(workload, free * GIB)

    return choose


def test_auto_recomputes_only_as_much_as_memory_demands(choose_for_7b):
    choices = [choose_for_7b(free) for free in (139, 78, 39, 24, 20)]
    assert [choice.recompute for choice in choices] == ["none", "none", "none", "selective", "full"]
    assert choices[0].tokens > choices[1].tokens > choices[2].tokens >= 2048
    assert choose_for_7b(78, longest=32768).recompute == "full"
    assert choose_for_7b(39, micro_batch_tokens=16384) == MicroBatching(16384, "full")
    assert choose_for_7b(39, recompute="selective").tokens > choices[2].tokens


@pytest.mark.parametrize(("experts", "largest"), [(4, 768), (32, 3072), (256, 4096)])
def test_on_a_cpu_auto_gives_each_expert_enough_rows(model_folder, experts, largest):
    spec = ModelSpec.find(ModelSection(source=model_folder("qwen3-moe"), overrides={"num_experts": experts}), None)
    layout, cpu = Layout(stage_layers=(spec.config.depth,)), Kernels("cpu", 4, triton=False, flash=False)
    inventory = Inventories(spec, spec.build()).of(layout)
    workload = Workload(inventory, layout, cpu, StepSize(2000, 100, 10**5), ParallelSection())
    assert spec.family.num_experts_per_tok == 2
    assert micro_batching.choose_micro_batching(workload, 8 * GIB).tokens == largest


def test_auto_fits_7b_in_4_bits_on_an_8_gib_card(choose_for_7b):
    choice = choose_for_7b(7.5, quantization="nf4")  # the driver has the rest
    assert choice.recompute == "full" and choice.tokens >= 2048


def test_a_job_that_cannot_fit_is_refused_with_the_remedy(choose_for_7b):
    with pytest.raises(InputError, match=r"(?s)105.3 GiB for weights.*78.0 GiB free.*lora.rank"):
        choose_for_7b(78, lora=False)
    with pytest.raises(InputError, match=r"Lower data\.seq_len"):
        choose_for_7b(20, longest=131072)
    assert choose_for_7b(1, recompute="none", micro_batch_tokens=99) == MicroBatching(99, "none")


@pytest.mark.parametrize(
    ("free", "asked", "offered"),
    [
        (22, {}, ["lora.rank=16", "lora.rank=16 model.quantization=nf4"]),
        (14, {}, ["lora.rank=16 model.quantization=nf4"]),
        (10, {"recompute": "none"}, ["lora.rank=16 model.quantization=nf4 parallel.recompute=auto"]),
        (3, {}, []),
    ],
)
def test_the_refusal_offers_the_adapters_that_fit(choose_for_7b, free, asked, offered):
    with pytest.raises(InputError) as refusal:
        choose_for_7b(free, lora=False, **asked)
    assert [line.split("#")[0].strip() for line in str(refusal.value).splitlines() if "lora" in line] == offered
    for settings in offered:  # refused again if it does not fit
        choose_for_7b(free, quantization="nf4" if "nf4" in settings else None)
