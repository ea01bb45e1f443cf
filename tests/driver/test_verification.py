"""The check of each new engine against eager. With no GPU, the evaluator stands in for the engine."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import (
    Net,
    assert_points_at,
    assert_same,
    checked_conversions,
    computes_in_half,
    convert,
    floats,
    layer_types,
    needs_half,
    on_device,
    runner,
)
from torch2trt._build import building
from torch2trt._lower.net import Net as Layers
from torch2trt._trt.weak_typing import UnsafeInHalf

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def verifying():
    with checked_conversions():
        yield


def reversed_along(axis):
    return lambda net, y: net.take(y, axis, net.sub(y.shape[axis] - 1, net.positions(y.shape[axis])))


def test_wrong_floats_are_an_error_even_for_a_constant_sample(plant):
    plant(aten.relu.default, reversed_along(1))
    with pytest.raises(torch2trt.ConversionError, match=r"(?s)differs from eager.*output_1 is off by") as caught:
        convert(lambda x: (x, x.relu()), torch.ones(2, 5))
    assert_points_at(str(caught.value), "x.relu()")


def test_wrong_labels_are_counted(plant):
    plant(aten.relu.default, reversed_along(1))
    with pytest.raises(torch2trt.ConversionError, match=r"differs in \d+ of 40 values, where near-ties explain 0"):
        convert(lambda x: x.relu().argmax(1), floats(40, 6))


def test_a_fault_that_needs_another_shape_is_found(plant):
    plant(aten.relu.default, reversed_along(0))
    with pytest.raises(torch2trt.ConversionError, match=r"on max_shapes, \(4, 5\)"):
        convert(torch.relu, floats(1, 5), max_batch_size=4)


def test_a_wrong_write_to_an_input_is_found(plant):
    plant(aten.relu.default, reversed_along(1))
    with pytest.raises(torch2trt.ConversionError, match="input_0_after is off"):
        convert(lambda x: x.relu_().sum(), floats(2, 5))


def test_a_wrong_count_is_found(plant):
    plant(aten.relu.default, lambda net, y: net.sub(y, 1))
    with pytest.raises(torch2trt.ConversionError, match=r"is float32\[\d+\], where eager gives float32\[\d+\]"):
        convert(lambda x: x[x.relu() > 0.5], floats(40))


def test_the_switch(plant):
    plant(aten.relu.default, reversed_along(0))
    x = on_device(floats(5))
    assert_same(runner(convert(torch.relu, x, verify=False))(x), x.relu().flip(0), 0)


def test_a_faulty_resize_layer_is_replaced(monkeypatch):
    def forward(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    x, true = on_device(floats(1, 2, 5, 6)), Layers.resize
    assert "RESIZE" in layer_types(convert(forward, x))  # the probes pass
    monkeypatch.setattr(Layers, "resize", lambda net, *given: reversed_along(3)(net, true(net, *given)))
    with pytest.warns(UserWarning, match="With resize='exact-layers' it agrees"):
        converted = convert(forward, x)
    assert_same(runner(converted)(x), forward(x), 1e-5)


def test_a_cure_does_not_go_back_to_a_half_precision_that_failed(monkeypatch):
    def build(builder, network, *rest):
        in_half.append(computes_in_half(network))
        if in_half[-1]:
            raise UnsafeInHalf("it can build these layers only in half precision")
        return true_build(builder, network, *rest)

    model, x = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Upsample(scale_factor=2)), floats(1, 2, 5, 6)
    for fp16_mode in (True, False):  # the probes pass
        convert(model, x, fp16_mode=fp16_mode)
    in_half, true_build, true_resize = [], building.build, Layers.resize
    monkeypatch.setattr(building, "build", build)
    monkeypatch.setattr(Layers, "resize", lambda net, *given: reversed_along(3)(net, true_resize(net, *given)))
    with pytest.warns(UserWarning, match="without fp16_mode|it agrees"):
        convert(model, x, fp16_mode=True)
    assert in_half == [True] * 3 + [False] * 2  # two have fences


def slightly_off(net, y):
    return net.mul(y, 1 + 2.0**-21)


def roughly(x):
    return F.leaky_relu(x.abs())


SENSITIVE = {
    "a tie of two ways to one number": lambda x: torch.stack([x.abs(), roughly(x)]).argmax(0),
    "cancellation": lambda x: (roughly(x) - x.abs()) * 1e6,
    "a count at a threshold": lambda x: x[roughly(x) > x.abs()],
    "two counts at a threshold": lambda x: (lambda y: y[:, None] * y)(x[roughly(x) > x.abs()]),
    "an index at a cliff": lambda x: x[((roughly(x) - x.abs()) * 1e7).clamp(0, 1).long()],
    "the order of ties": lambda x: x.round().relu().topk(5).indices,
    "the order of ties in a sort": lambda x: x.round().relu().argsort(),
    "the edge of a domain": lambda x: (x.abs() - roughly(x)).sqrt(),
    "two writes to one place": lambda x: x.scatter(0, (x > 0).long(), x * 2),
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_what_rounding_or_eager_leaves_open_passes(name, plant):
    plant(aten.leaky_relu.default, slightly_off)
    assert convert(SENSITIVE[name], floats(30)).engine


def test_nan_is_compared_place_for_place_and_hides_nothing(plant):
    assert convert(lambda x: -x.log(), floats(30)).engine
    plant(aten.neg.default, lambda net, y: net.mul(y, 2.0))
    with pytest.raises(torch2trt.ConversionError, match="output_0 is off by"):
        convert(lambda x: -x.log(), floats(30))
    plant(aten.abs.default, lambda net, y: net.sub(y, 1.0))
    with pytest.raises(torch2trt.ConversionError, match=r"output_0 differs in \d+ of 30 values"):
        convert(lambda x: x.abs().sqrt().isnan(), floats(30))


def test_ties_hide_no_wrong_index(plant):
    plant(aten.relu.default, reversed_along(0))
    with pytest.raises(torch2trt.ConversionError, match="output_0 differs in"):
        convert(lambda x: x.round().relu().topk(5).indices, floats(30))


def test_an_engine_that_raises_on_its_own_sample_is_a_failure(plant):
    plant(aten.abs.default, lambda net, y: net.add(y, 9))
    with pytest.raises(torch2trt.ConversionError, match=r"(?s)on the sample.*raises IndexError where eager does not"):
        convert(lambda x, places: x[places.abs()], floats(5), torch.ones(3, dtype=torch.long))


def test_a_deep_model_passes_in_half():
    layers = [layer for _ in range(8) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())]
    model = Net(lambda x, body: (body(x), body(x).argmax(1)), body=nn.Sequential(*layers))
    assert convert(model, floats(1, 8, 12, 12), fp16_mode=True).engine


@pytest.mark.parametrize("fp16_mode", [False, pytest.param(True, marks=needs_half)])
def test_the_onnx_route_is_checked_too(fp16_mode):
    pytest.importorskip("onnx")

    class Misexported(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.relu())
        symbolic = staticmethod(lambda graph, x: graph.op("Neg", x))

    x, options = on_device(floats(3, 4)), {"use_onnx": True, "fp16_mode": fp16_mode}
    linear = nn.Linear(4, 4)
    assert convert(nn.Sequential(linear, nn.ReLU()), x, **options).engine
    faulty = Net(lambda x, linear: Misexported.apply(linear(x)), linear=linear)
    with pytest.raises(torch2trt.ConversionError, match="differs from eager"):
        convert(faulty, x, **options)
    assert not torch2trt.verify(faulty, convert(faulty, x, verify=False, **options))
