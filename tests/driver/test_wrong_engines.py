"""An engine that is known to be wrong is cured or raised. Faults are planted where a layer is in a lower precision."""

import re
from unittest import mock

import pytest
import torch
from torch import nn

import torch2trt
from support import Net, as_module, assert_same, checked_conversions, convert, floats, on_device, runner
from torch2trt import trt
from torch2trt._build import building
from torch2trt._build.int8 import placement
from torch2trt._driver import precautions, verification
from torch2trt._runtime.executor import Executor, NoReplay
from torch2trt.trt_module import engine_of, module_of

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def builds():
    with checked_conversions(), mock.patch.object(building, "built", wraps=building.built) as spy:
        yield spy


def chain(length):
    layers = [nn.Conv2d(8, 8, 1) for _ in range(length)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    return as_module(nn.Sequential(*layers))


def wrong_in_half(*submodules):
    def fault(net, y):
        return net.mul(y, -1.0) if y.dtype == torch.float16 and net.node.location.submodule in submodules else y

    return fault


def submodules_in_half(converted):
    layers = map(converted.network.get_layer, range(converted.network.num_layers))
    convolutions = [layer for layer in layers if torch2trt._trt.layer_type(layer) == "CONVOLUTION"]
    return [number for number, layer in enumerate(convolutions) if layer.get_output(0).dtype == trt.float16]


@pytest.mark.parametrize(
    ("length", "faulty", "kept"), [(4, ["2"], ["2"]), (8, ["0"], ["0"]), (8, ["1", "6"], ["1", "6", "7"])]
)
def test_only_the_layers_at_fault_leave_half_precision(plant, builds, length, faulty, kept):
    plant(aten.convolution.default, wrong_in_half(*faulty))
    model, x = chain(length), on_device(floats(1, 8, 8, 8))
    with pytest.warns(UserWarning, match=re.escape(f"With keep_float32={kept} it agrees")) as caught:
        converted = convert(model, x, fp16_mode=True, widen_sums=False)
    assert caught[0].filename.endswith("models.py") and builds.call_count <= 8
    assert submodules_in_half(converted) == [number for number in range(length) if str(number) not in kept]
    assert_same(runner(converted)(x), model(x).detach(), 2e-2)


def test_plain_float32_is_the_last_resort(plant):
    plant(aten.convolution.default, wrong_in_half("0", "1", "2"))
    model, x = chain(3), on_device(floats(1, 8, 8, 8))
    with pytest.warns(UserWarning, match="With fp16_mode=False it agrees"):
        converted = convert(model, x, fp16_mode=True, widen_sums=False)
    assert_same(runner(converted)(x), model(x).detach(), 1e-5)


@pytest.mark.parametrize("option", ["fp16_mode", "int8_mode"])
def test_what_float32_does_not_cure_is_raised_after_two_builds(plant, builds, option):
    plant(aten.convolution.default, lambda net, y: net.mul(y, -1.0))
    with pytest.raises(torch2trt.ConversionError, match=f"(?s)differs from eager.*no better with {option}=False"):
        convert(chain(3), floats(1, 8, 8, 8), **{option: True})
    assert builds.call_count == 2


def test_a_model_that_is_half_in_eager_is_raised_too(plant):
    plant(aten.neg.default, lambda net, y: net.mul(y, 2.0))
    with pytest.raises(torch2trt.ConversionError, match="differs from eager"):
        convert(torch.neg, floats(8, 8).half())


def test_values_too_small_for_half_are_cured(monkeypatch):
    monkeypatch.setattr(precautions, "with_safeguards", lambda request: request)  # which would foresee them
    model, x = chain(4), on_device(floats(1, 8, 8, 8))
    with torch.no_grad():
        for layer, gain in zip(model, (1e-3, 1e-3, 1e-3, 1)):
            layer.weight.mul_(gain), layer.bias.zero_()
    with pytest.warns(UserWarning, match="it agrees"):
        converted = convert(model, x, fp16_mode=True, widen_sums=False)
    assert_same(runner(converted)(x) * 1e9, model(x).detach() * 1e9, 5e-2)


@pytest.mark.rtx
def test_a_layer_for_which_int8_is_too_coarse_is_cured(monkeypatch):
    """One channel dwarfs the others, which share its step, and the third layer reads only those."""
    monkeypatch.setattr(placement, "_DEFAULT_TOLERANCE", 1)  # or calibration would leave that layer in floats
    model, x = chain(4), on_device(floats(4, 8, 8, 8))
    with torch.no_grad():
        model[1].bias[0], model[2].weight[:, 0] = 2000, 0
    with pytest.warns(UserWarning, match=r"With keep_float32=\[.*'2'.*\] it agrees"):
        converted = convert(model, x, int8_mode=True, int8_route="qdq")
    assert engine_of(converted).signature.precision == "int8"
    assert (runner(converted)(x) - model(x)).abs().mean() < 0.1 * model(x).abs().mean()


@pytest.mark.rtx
def test_int8_that_was_calibrated_on_zeros_is_compared_on_other_values():
    model, x = chain(3), on_device(torch.rand(4, 8, 8, 8))
    with pytest.warns(UserWarning, match="all the same|it agrees") as caught:
        converted = convert(model, torch.zeros_like(x), int8_mode=True, int8_route="qdq")
    assert "it agrees" in str(caught[-1].message)
    assert (runner(converted)(x) - model(x)).abs().mean() < 0.1 * model(x).abs().mean()


def no_graph(y):
    raise NoReplay


@pytest.mark.parametrize(("spoil", "is_replayable"), [(torch.clone, True), (torch.neg, False), (no_graph, True)])
def test_a_replay_that_differs_is_turned_off(monkeypatch, spoil, is_replayable):
    def calls(engine):
        return lambda given: runner(module_of(engine))(*given), lambda given: spoil(torch.sin(*given))

    monkeypatch.setattr(verification, "_plain_and_replayed", calls)
    assert engine_of(convert(torch.sin, floats(9))).signature.is_replayable == is_replayable


@pytest.mark.gpu
def test_a_real_replay_is_compared(monkeypatch):
    replays, true = [], Executor.replayed

    def replayed(self, arguments):
        replays.append(true(self, arguments))
        return replays[-1]

    monkeypatch.setattr(Executor, "replayed", replayed)
    x = on_device(floats(9))
    assert engine_of(convert(Net(torch.sin), x)).signature.is_replayable
    assert_same(replays, [x.sin()], 1e-5)
