"""For the tests of half precision's range."""

import torch
from torch import nn

from torch2trt import _trt

from .assertions import runner
from .models import as_module


def stack(*gains):
    """Convolutions and ReLUs, each of which about multiplies its input's magnitude by its gain."""
    layers = []
    for gain in gains:
        layers += [nn.Conv2d(3, 3, 3, padding=1), nn.ReLU()]
        nn.init.normal_(layers[-2].weight, std=gain * (2 / 27) ** 0.5)
    return as_module(nn.Sequential(*layers[:-1]))


def assert_near_eager(converted, model, *inputs):
    with torch.no_grad():
        got, want = runner(converted)(*inputs).float(), model(*inputs).float()
    assert want.isfinite().all()
    assert (got - want).abs().max() <= 0.01 * want.abs().max()


def convolution_types(converted):
    layers = map(converted.network.get_layer, range(converted.network.num_layers))
    convolutions = [layer for layer in layers if _trt.layer_type(layer) == "CONVOLUTION"]
    return [layer.get_input(0).dtype if _trt.is_strongly_typed() else layer.precision for layer in convolutions]
