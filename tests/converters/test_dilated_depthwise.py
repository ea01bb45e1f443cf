"""Dilated depthwise convolutions, which are rewritten for TensorRT 8 and must keep eager's result."""

import pytest
import torch
from torch import nn

from support import Net, assert_matches_eager, floats, layer_types
from torch2trt import _trt
from torch2trt._trt import quirks

IN_HALF = {"fp16_mode": True, "tolerance": 1e-2}


@pytest.fixture(autouse=True)
def as_on_tensorrt_8(monkeypatch):
    monkeypatch.setattr(quirks, "DILATES_SLOWLY", True)


def layers_of(converted, kind):
    """With each one's class, so that its settings can be read."""
    layers = [converted.network.get_layer(n) for n, found in enumerate(layer_types(converted)) if found == kind.upper()]
    for layer in layers:
        layer.__class__ = getattr(_trt.library(), f"I{kind}Layer")
    return layers


def dilations(converted):
    return [tuple(layer.dilation_nd) for layer in layers_of(converted, "Convolution")]


def depthwise(channels, kernel_size=5, dilation=2, padding=4, **options):
    return nn.Conv2d(channels, channels, kernel_size, dilation=dilation, padding=padding, groups=channels, **options)


def inverted_residual(x, widen, spread, gate, narrow):
    y = torch.nn.functional.hardswish(spread(widen(x).relu()))
    return x + narrow(y * gate(y.mean((2, 3), keepdim=True)).sigmoid())


def block():
    pointwise = {"widen": nn.Conv2d(2, 8, 1), "gate": nn.Conv2d(8, 8, 1), "narrow": nn.Conv2d(8, 2, 1)}
    return Net(inverted_residual, spread=depthwise(8), **pointwise)


@pytest.mark.parametrize("options", [{}, {"min_shapes": [(1, 2, 6, 10)], "max_shapes": [(3, 2, 6, 10)]}], ids=len)
def test_a_run_of_dilated_blocks_moves_its_pixels_twice_and_where_channels_are_few(options):
    also = [[floats(n, 2, 6, 10) + torch.arange(n).view(n, 1, 1, 1)] for n in ((1, 3) if options else (2,))]
    converted = assert_matches_eager(
        nn.Sequential(block(), block()), floats(2, 2, 6, 10), also=also, **options, **IN_HALF
    )
    assert set(dilations(converted)) == {(1, 1)}
    moved = [layer.get_input(0).shape for layer in layers_of(converted, "Shuffle") if layer.first_transpose[1] == 3]
    assert [tuple(shape)[1:] for shape in moved] == [(2, 3, 2, 5, 2), (2, 2, 2, 3, 5)]


def test_whatever_reads_the_subimages_gets_eagers_values():
    def forward(x, uneven, spread, near):
        y = spread(x)
        kept_apart = y * x, y * x[:, :1], y + x[:1, :, :1, :1], 2 / (y.sigmoid() + 1), spread(y), uneven(y)
        averages = y.mean((-1, -2)), nn.functional.adaptive_avg_pool2d(y, 1), y.mean(2), y.mean((1, 2, 3))
        return y, *kept_apart, *averages, y + x[:1], y + x[..., :1], y + x[0], y * x[:, None, :1, :1, :1], near(y)

    members = {"uneven": depthwise(4, (5, 3), (3, 1), (3, 2)), "spread": depthwise(4), "near": nn.Conv2d(4, 2, 3)}
    converted = assert_matches_eager(Net(forward, **members), floats(2, 4, 12, 10), **IN_HALF)
    assert set(dilations(converted)) == {(1, 1)}


def test_other_dilated_convolutions_stay():
    others = nn.ModuleList(
        [
            depthwise(4, padding=3),
            depthwise(4, stride=2),
            depthwise(4, dilation=4),
            depthwise(4, 3),
            nn.Conv2d(4, 4, 5, dilation=2),
        ]
    )
    model = Net(lambda x, others: [other(x) for other in others], others=others)
    converted = assert_matches_eager(model, floats(1, 4, 12, 10), **IN_HALF)
    assert (1, 1) not in dilations(converted)
