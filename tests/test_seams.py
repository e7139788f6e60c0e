"""An optimizer that the package has never heard of trains rightly on several layouts."""

from dataclasses import replace

import numpy as np
import pytest
import support
import torch
from ranks import assemble, on_ranks, train_and_record
from support import assert_near_or_zero

from anygauge.optim import OPTIMIZERS, Optimizer
from anygauge.parallel.mesh import ALONE

pytestmark = pytest.mark.usefixtures("fp32_cpu")

MOMENTUM = 0.9


class SGD(Optimizer):
    roles = ("velocity",)

    def apply(self, gradients, update):
        if not update.skip:
            for weight, gradient, state in zip(self.weights(), gradients, self.states, strict=True):
                weight.sub_(state["velocity"].mul_(MOMENTUM).add_(gradient / update.divisor), alpha=update.lr)


def train_with_sgd(job):
    OPTIMIZERS["adamw"] = SGD
    return train_and_record(job)


def test_a_new_optimizer_equals_pytorch_s_and_resumes_on_another_layout(make_job, tmp_path):
    settings = ["schedule.shape=constant", "optimizer.clip_norm=0", "optimizer.lr=0.1"]
    first = on_ranks(2, train_with_sgd, make_job(*settings, "train.steps=2", "parallel.tensor=2"))
    second = on_ranks(2, train_with_sgd, make_job(*settings, "train.steps=4", "parallel.shard=2"))
    weights = assemble(first, 0, "weights")
    optimizer = torch.optim.SGD(weights.values(), lr=0.1, momentum=MOMENTUM)
    for recorded in (first, second):
        for step in range(2):
            for name, gradient in assemble(recorded, step, "gradients").items():
                weights[name].grad = gradient
            optimizer.step()
    assert_near_or_zero(support.saved_tensors(tmp_path / "run" / "model"), weights, 1e-6)


def test_a_loss_s_own_values_for_each_token_stay_with_their_targets():
    whole = support.pack(support.random_examples([9, 20, 5])).whole
    whole = replace(whole, by_token={"advantage": whole.targets.astype(np.float32) / 2})
    halves = np.random.default_rng(0).permutation(len(whole.tokens)).reshape(2, -1)
    for half in halves:
        pack = replace(whole, places=half[None]).share(ALONE)
        assert len(pack.targets) and torch.equal(pack.extras["advantage"], pack.targets / 2)
