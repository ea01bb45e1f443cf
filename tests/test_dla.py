"""The DLA arguments. No DLA has been at hand, so a stand-in records what the builder is told."""

import types
from unittest import mock

import pytest
from torch import nn

import torch2trt
from support import as_module, convert, floats, on_device, refusal
from torch2trt import _definition, _dla, _tensorrt
from torch2trt._runtime import plan

DLA, GPU = types.SimpleNamespace(name="DLA"), types.SimpleNamespace(name="GPU")
X = floats(1, 2, 4, 4)


@pytest.fixture
def model():
    return as_module(nn.Sequential(nn.Conv2d(2, 2, 1), nn.Sequential(nn.ReLU(), nn.Tanh()), nn.Sigmoid()))


@pytest.fixture
def config(monkeypatch):
    config, configure = mock.Mock(), _dla.Placement.configure
    flags = types.SimpleNamespace(BuilderFlag=types.SimpleNamespace(GPU_FALLBACK="fallback"))
    monkeypatch.setattr(_definition, "configure", lambda *_: config)
    monkeypatch.setattr(_dla, "_tensorrt", types.SimpleNamespace(library=lambda: flags))
    monkeypatch.setattr(_dla.Placement, "configure", lambda self, _, c: configure(self, mock.Mock(num_DLA_cores=2), c))
    return config


def test_the_builder_is_told(model, config):
    config.set_device_type = lambda layer, device_type: placed.setdefault(layer.name.split()[0], device_type)
    placed, options = {}, {"device_types": {model[1]: GPU, model[1][1]: DLA}, "fp16_mode": True, "dla_core": 1}
    assert torch2trt.check(model, [on_device(X)], default_device_type=DLA, **options)
    assert (config.default_device_type, config.DLA_core, placed) == (DLA, 1, {"1.0": GPU, "1.1": DLA})
    config.set_flag.assert_called_once_with("fallback")


def test_no_fallback_and_a_warning_for_float32(model, config):
    with pytest.warns(UserWarning, match="cannot compute in float32"):
        assert torch2trt.check(model, [on_device(X)], default_device_type=DLA, gpu_fallback=False)
    config.set_flag.assert_not_called()


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"default_device_type": DLA, "max_batch_size": 2}, ValueError, "only fixed shapes"),
        ({"default_device_type": DLA, "dla_core": 2}, ValueError, "the cores 0 to 1"),
        ({"default_device_type": "DLA"}, TypeError, "must be trt.DeviceType"),
        ({"device_types": {nn.ReLU(): DLA}}, ValueError, r"submodules of the model, unlike \['ReLU'\]"),
    ],
)
def test_bad_arguments(model, config, options, error, text):
    with pytest.raises(error, match=text):
        convert(model, X, fp16_mode=True, **options)


@pytest.mark.rtx
@pytest.mark.filterwarnings("ignore:This engine is for TensorRT-RTX")
def test_a_checkpoint_runs_on_the_core_that_it_was_converted_for(model, monkeypatch):
    monkeypatch.setattr(_dla.Placement, "configure", lambda *_: None)
    loaded = torch2trt.TRTModule()
    loaded.load_state_dict(convert(model, X, default_device_type=DLA, dla_core=1, int8_mode=True).state_dict())
    runtime = mock.Mock()
    monkeypatch.setattr(plan, "_runtime", plan._runtime.__wrapped__)
    monkeypatch.setattr(_tensorrt.library(), "Runtime", lambda logger: runtime)
    loaded.engine._deserialised()
    assert runtime.DLA_core == 1


def test_a_machine_with_none_says_so(model):
    if getattr(_tensorrt.library().Builder(_tensorrt.logger()), "num_DLA_cores", 0):
        pytest.skip("this machine has a DLA")
    assert "finds none on this machine" in refusal(model, X, default_device_type=DLA, fp16_mode=True)
