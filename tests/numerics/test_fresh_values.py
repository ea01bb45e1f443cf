"""The random values on which a model is rehearsed, and its engine checked, are like the sample's."""

import pytest
import torch

from support import on_device
from torch2trt._capture.inputs import fresh_values

SCALES = torch.tensor([1.0, 50.0, 0.01])


def fresh(sample, shape=None):
    return fresh_values([on_device(sample)], [sample.shape if shape is None else shape])[0].cpu()


@pytest.mark.parametrize(("axis", "shape"), [(1, (2, 3, 40, 50)), (3, (2, 40, 50, 3)), (1, (4000, 3))])
def test_each_channel_keeps_its_spread_and_its_range(axis, shape):
    sample = (torch.randn(shape).movedim(axis, -1) * SCALES + SCALES).movedim(-1, axis)
    values = fresh(sample, (shape[0] * 2, *shape[1:]))
    for got, want in zip(values.unbind(axis), sample.unbind(axis)):
        assert float(got.std()) == pytest.approx(float(want.std()), rel=0.05)
        assert float(got.mean()) == pytest.approx(float(want.mean()), rel=0.1)
        assert want.min() <= got.min() < got.max() <= want.max()


def test_tied_values_are_drawn_without_ties():
    values = fresh(torch.randint(3, (1, 2, 8, 8)).float())
    assert len(values.unique()) == values.numel()


def test_only_finite_values_are_drawn():
    sample = torch.rand(1, 2, 8, 8) + 5
    sample[0, 0, :3], sample[0, 1] = torch.nan, -torch.inf
    values = fresh(sample)
    assert 5 <= values.min() < values.max() <= 6


def test_the_widest_range_stays_finite():
    assert fresh(torch.tensor([-3.4e38, 3.4e38]), (100,)).isfinite().all()


@pytest.mark.parametrize("value", [0.0, 1.0, torch.nan])
def test_a_constant_sample_gives_values_from_0_to_1(value):
    values = fresh(torch.full((2, 3, 8, 8), value))
    assert 0 <= values.min() < 0.1 < 0.9 < values.max() <= 1


@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (1, 3, 0, 8), (1, 5, 2, 2)])
def test_any_shape_can_be_drawn(shape):
    assert fresh(torch.randn(2, 3, 8, 8), shape).shape == shape
