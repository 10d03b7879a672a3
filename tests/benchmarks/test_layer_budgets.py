"""A sample of the budgets of ordinary layers at real sizes. `python -m benchmarks.counts` has them all."""

import dataclasses

import pytest

from benchmarks.counts.layers import BUDGETS, costs_of

pytestmark = pytest.mark.cuda

SAMPLE = [
    *["unet-block", "instance-norm", "global-pool", "max-pool-whole-plane", "mean-over-tokens", "mobile-block"],
    *["argmax-vocabulary", "softmax-vocabulary", "attention-head-512", "lstm-batch-1", "lstm-batch-32"],
]


@pytest.fixture(autouse=True)
def skip_emulated_arithmetic(emulator):
    emulator.count_only = True


@pytest.mark.parametrize("name", SAMPLE)
def test_a_layer_is_within_its_budget(name):
    assert costs_of(BUDGETS[name]).misses == []


def test_each_limit_can_be_missed():
    budget = dataclasses.replace(BUDGETS["global-pool"], launches=1, moved_mb=1, weights_mb=0, blocks=10_000)
    over_launches, over_moved, over_weights, too_few_blocks = costs_of(budget).misses
    assert (over_launches, over_moved, over_weights) == ("over 1 launches", "over 1 MB moved", "over 0 MB of weights")
    assert too_few_blocks.startswith("row_kernel on ")
