"""Rewrites around a resize, which must keep eager's result."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cases.table import settled
from support import Net, assert_matches_eager, floats, layer_types
from torch2trt._base.trees import leaves


def resized_shapes(converted):
    layers = [converted.network.get_layer(index) for index in range(converted.network.num_layers)]
    return [tuple(y.get_output(0).shape) for y, kind in zip(layers, layer_types(converted)) if kind == "RESIZE"]


def pooled_branch(x, mode="bilinear"):
    return F.interpolate(x.mean((2, 3), keepdim=True), x.shape[2:], mode=mode)


def test_a_resize_of_one_pixel_is_a_broadcast():
    def forward(x):
        broadcast = x * pooled_branch(x), pooled_branch(x, "nearest") - x, x + pooled_branch(x, "bicubic")
        return *broadcast, pooled_branch(x) * 2, pooled_branch(x) + x[..., :1]

    assert resized_shapes(assert_matches_eager(forward, floats(2, 3, 5, 7))) == [(2, 3, 5, 7)] * 2


@pytest.mark.parametrize("dynamic", [{}, {"min_shapes": [(1, 3, 1, 1)], "max_shapes": [(3, 3, 9, 9)]}], ids=len)
def test_a_joined_broadcast_becomes_a_bias(dynamic):
    def forward(x, project):
        return project(torch.cat([x, pooled_branch(x), x[:, :2] * 2], 1))

    model = Net(forward, project=nn.Sequential(nn.Conv2d(8, 4, 1), settled(nn.BatchNorm2d(4)), nn.ReLU()))
    also = [[floats(1, 3, 1, 1)], [floats(3, 3, 9, 2)]] if dynamic else []
    converted = assert_matches_eager(model, floats(2, 3, 5, 7), also=also, **dynamic)
    assert converted.routes == ()
    assert layer_types(converted).count("CONVOLUTION") == 2


def test_a_pointwise_convolution_goes_before_an_enlargement():
    def forward(x, fewer):
        return [fewer(F.interpolate(x, (10, 14), mode=mode)) for mode in ("nearest", "bilinear", "bicubic")]

    converted = assert_matches_eager(Net(forward, fewer=nn.Conv2d(6, 2, 1)), floats(1, 6, 5, 7))
    assert resized_shapes(converted) == [(1, 2, 10, 14)] * 3


def test_other_convolutions_stay_after_it():
    def forward(x, others, fewer):
        shared = F.interpolate(x, (10, 14))
        joined = others[1](torch.cat([x[:, :3], pooled_branch(x[:, 3:])], 1))
        stacked = fewer(torch.cat([x, pooled_branch(x)], 2))
        return [other(F.interpolate(x, (10, 14))) for other in others], shared, fewer(shared), joined, stacked

    forms = [{"out_channels": 9}, {"kernel_size": 3}, {"padding": 1}, {"stride": 2}, {"groups": 2}]
    others = nn.ModuleList(nn.Conv2d(6, **{"out_channels": 2, "kernel_size": 1, **form}) for form in forms)
    converted = assert_matches_eager(Net(forward, others=others, fewer=nn.Conv2d(6, 2, 1)), floats(1, 6, 5, 7))
    assert sorted(resized_shapes(converted)) == [(1, 3, 5, 7), (1, 6, 5, 7), *[(1, 6, 10, 14)] * 6]


def test_walking_a_tree_keeps_no_weight_alive():
    weight = torch.ones(3)
    reference = weakref.ref(weight)
    gc.disable()
    try:
        assert len(leaves(torch.Tensor, {"weights": [weight]})) == 1
        del weight
        assert reference() is None
    finally:
        gc.enable()
