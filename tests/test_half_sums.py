"""The benchmark's simulation of TensorRT 8's half sums."""

import pytest
import torch
from torch import nn

import half_sums
from support import DEVICE, as_module, needs_half
from zoo_models import Trial

pytestmark = needs_half


def trial_of(model, x):
    return Trial(as_module(model), [x.to(DEVICE)], [[x.to(DEVICE)]])


@torch.no_grad()
def test_sums_that_half_can_hold_are_exact():
    model = nn.Sequential(nn.Conv2d(5, 4, (3, 2), stride=(2, 1), padding=1, dilation=(1, 2)), nn.Linear(6, 3))
    for parameter in model.parameters():
        parameter.copy_(torch.randint_like(parameter, -2, 3))
    trial = trial_of(model, torch.randint(-2, 3, (2, 5, 7, 6)).float())
    (got,), products = half_sums.simulated(trial, lambda _: True)
    assert torch.equal(got, model(*trial.sample))
    assert products == {"0": 2 * 4 * 4 * 6 * 30, "1": 2 * 4 * 4 * 3 * 6}


@pytest.mark.parametrize(("channels", "on_the_h200"), [(64, 9.4e-4), (512, 2.4e-3)])
@torch.no_grad()
def test_a_convolutions_error_is_the_one_that_was_measured(channels, on_the_h200):
    trial = trial_of(nn.Conv2d(channels, 64, 3, bias=False), torch.randn(1, channels, 14, 14).relu())
    (got,), want = half_sums.simulated(trial, lambda _: True)[0], trial.model(*trial.sample)
    assert float((got - want).norm() / want.norm()) == pytest.approx(on_the_h200, rel=0.15)


@torch.no_grad()
def test_only_the_long_sum_is_kept():
    trial = trial_of(nn.Sequential(nn.Linear(16, 2048), nn.ReLU(), nn.Linear(2048, 16)), torch.randn(32, 16))
    assert half_sums.submodules_to_keep(trial) == (["2"], 0.5)
