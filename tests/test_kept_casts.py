"""Without FSDP2, a step casts each trained weight to the compute type once, if memory allows."""

import json
from dataclasses import replace

import pytest
import support
import torch
from support import PeakBytes, load_ours, pack, random_examples
from test_memory import GIB, WIDER
from test_out_of_memory import limit_memory
from torch.utils._python_dispatch import TorchDispatchMode

import anygauge
from anygauge.job.schema import LoraSection, ModelSection, ParallelSection
from anygauge.kernels.linear import casts
from anygauge.losses.supervised import Supervised
from anygauge.memory.inventory import Inventories, ParameterInventory
from anygauge.memory.micro_batching import USABLE_SHARE, choose
from anygauge.memory.rank_memory import fullest_rank
from anygauge.memory.step_size import StepSize
from anygauge.memory.workload import MicroBatching, SettledWorkload, Workload
from anygauge.models.layers.costs import Kernels
from anygauge.models.objective import LossContext
from anygauge.models.spec import ModelSpec
from anygauge.parallel.layout import Layout
from anygauge.training.engine import Engine


class CastsOf(TorchDispatchMode):
    def __init__(self, weight):
        super().__init__()
        self.address, self.count = weight.data_ptr(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += operation is torch.ops.aten._to_copy.default and args[0].data_ptr() == self.address
        return operation(*args, **(kwargs or {}))


def gradients_of(model, packs, casts_once):
    engine = Engine({0: model}, Supervised())
    engine.casts_once = casts_once
    model.zero_grad()
    engine.accumulate_gradients(packs, [LossContext(model.objective, 1.0, 1.0)] * len(packs))
    return [each.grad for each in model.parameters()]


@pytest.mark.parametrize(("family", "name"), [("llama", "gate_up.weight"), ("qwen3-moe", "experts.down.weight")])
def test_a_weight_is_cast_once_a_step_and_no_bit_changes(model_folder, family, name):
    model = load_ours(model_folder(family), dtype=torch.bfloat16)
    packs = [pack(random_examples([length])) for length in (9, 14, 5)]
    weight = next(each for own, each in model.named_parameters() if own.endswith(name))
    for _ in range(2):
        with CastsOf(weight) as each_time:
            expected = gradients_of(model, packs, False)
        with CastsOf(weight) as once:
            found = gradients_of(model, packs, True)
        assert (each_time.count, once.count) == (6, 1)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        weight.data.mul_(2)  # the next step must see this


def test_only_whole_parameters_are_kept():
    weight = torch.nn.Parameter(torch.randn(4, 6))
    with casts.keeping_casts(), torch.no_grad():
        for each in (weight, weight.unflatten(0, (2, 2)), weight.T, weight[1:], weight * 2):
            assert casts.cast_weight(each, torch.bfloat16).equal(each.bfloat16())
        assert len(casts._kept) == 1


def test_the_prediction_counts_the_copies(model_folder):
    packs, real, predicted = [pack(random_examples([64]))] * 2, [], []
    for casts_once in (False, True):
        model = load_ours(model_folder(), init="random", overrides=WIDER, dtype=torch.bfloat16)
        with PeakBytes() as counted:
            gradients_of(model, packs, casts_once)
        layout, kernels = Layout(stage_layers=(model.config.depth,)), Kernels("cpu", 2, triton=False, flash=False)
        workload = Workload(ParameterInventory(model), layout, kernels, StepSize(2, 64, 128), ParallelSection())
        real.append(counted.peak)
        predicted.append(sum(fullest_rank(SettledWorkload(workload, MicroBatching(64, "none", casts_once=casts_once)))))
    assert 1 <= (predicted[1] - predicted[0]) / (real[1] - real[0]) <= 1.1


def test_auto_keeps_them_only_with_memory_that_is_left_over():
    def workload(lora=None, size=2, examples=64, **layout):
        spec = ModelSpec.find(ModelSection(source="llama3_8b", init="random", overrides={"num_hidden_layers": 4}), lora)
        layout, gpu = Layout(stage_layers=(4,), **layout), Kernels("cuda", size, triton=True, flash=True)
        inventory = Inventories(spec, spec.build()).of(layout)
        return Workload(inventory, layout, gpu, StepSize(examples, 2048, examples * 2048), ParallelSection())

    roomy = choose(workload(), 139 * GIB)
    tight = choose(workload(), int(sum(roomy.peak) / USABLE_SHARE) - 100)
    assert roomy.batching.casts_once and tight.batching == replace(roomy.batching, casts_once=False)
    for other in (workload(LoraSection()), workload(size=4), workload(shard=2), workload(examples=8)):
        assert not choose(other, 139 * GIB).batching.casts_once


def test_they_go_first_when_memory_runs_out(make_job, monkeypatch, capsys):
    monkeypatch.setattr("anygauge.devices.device.native_precisions", lambda device: ("fp32", "bf16"))
    roomy = anygauge.train(make_job("train.precision=bf16", output="roomy"), quiet=True).output
    limit_memory(monkeypatch, lambda model, pack: casts._kept is not None)
    run = anygauge.train(make_job("train.precision=bf16")).output
    assert "Trying again with no 16-bit copy of the weights" in capsys.readouterr().out
    chosen = [json.loads((each / "run.json").read_text())["choices"]["micro_batching"] for each in (roomy, run)]
    assert chosen[0]["casts_once"] and chosen[1] == chosen[0] | {"casts_once": False}
    support.assert_same_run(run, roomy)
