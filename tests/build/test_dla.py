"""The DLA arguments. No DLA has been at hand, so a stand-in records what the builder is told."""

import types
from unittest import mock

import pytest
from torch import nn

import torch2trt
from support import as_module, assert_matches_eager, convert, floats, layer_types, on_device, refusal
from torch2trt import _trt, trt
from torch2trt._build import definition, dla
from torch2trt._runtime import engine
from torch2trt._trt import quirks, weak_typing
from torch2trt._trt.dla import layers_on_it
from torch2trt.trt_module import engine_of

DLA, GPU = types.SimpleNamespace(name="DLA"), types.SimpleNamespace(name="GPU")
X = floats(1, 2, 4, 4)


@pytest.fixture
def model():
    return as_module(nn.Sequential(nn.Conv2d(2, 2, 1), nn.Sequential(nn.ReLU(), nn.Tanh()), nn.Sigmoid()))


@pytest.fixture
def config(monkeypatch):
    config, configure = mock.Mock(), dla.Placement.configure
    flags = types.SimpleNamespace(BuilderFlag=types.SimpleNamespace(GPU_FALLBACK="fallback"))
    monkeypatch.setattr(definition, "configure", lambda *_: config)
    monkeypatch.setattr(dla, "_trt", types.SimpleNamespace(library=lambda: flags))
    monkeypatch.setattr(quirks, "LACKS_DLA", False)
    monkeypatch.setattr(dla.Placement, "configure", lambda self, _, c: configure(self, mock.Mock(num_DLA_cores=2), c))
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
    monkeypatch.setattr(dla.Placement, "configure", lambda *_: None)
    loaded = torch2trt.TRTModule()
    loaded.load_state_dict(convert(model, X, default_device_type=DLA, dla_core=1, int8_mode=True).state_dict())
    runtime = mock.Mock()
    monkeypatch.setattr(engine, "_runtime", engine._runtime.__wrapped__)
    monkeypatch.setattr(_trt.library(), "Runtime", lambda logger: runtime)
    engine_of(loaded)._attempt()
    assert runtime.DLA_core == 1


def test_a_machine_with_none_says_so(model):
    if getattr(_trt.library().Builder(_trt.logger()), "num_DLA_cores", 0):
        pytest.skip("this machine has a DLA")
    assert "finds none on this machine" in refusal(model, X, default_device_type=DLA, fp16_mode=True)


@pytest.mark.parametrize(
    ("version", "has_support"),
    [("8.5.2.2", True), ("10.7.0.23", True), ("10.8.0.43", False), ("11.3.0", False), ("11.4.1.2", True)],
)
def test_a_tensorrt_that_supports_none_says_so(monkeypatch, version, has_support):
    monkeypatch.setattr(trt, "__version__", version)
    placement, builder, config = dla.Placement(DLA, {}, 1, False), mock.Mock(num_DLA_cores=2), mock.Mock()
    if has_support:
        placement.configure(builder, config)
        assert config.DLA_core == 1
    else:
        with pytest.raises(torch2trt.ConversionError, match=f"{version} supports none"):
            placement.configure(builder, config)


@pytest.mark.rtx
@pytest.mark.parametrize(("size", "windows"), [((7, 7), 1), ((56, 10), 2), ((1, 128), 3), ((13, 7), 0)])
def test_a_global_average_is_made_of_windows_that_it_can_run(monkeypatch, size, windows):
    monkeypatch.setattr(dla.Placement, "configure", lambda *_: None)
    model, options = nn.Sequential(nn.Conv2d(2, 2, 1), nn.AdaptiveAvgPool2d(1)), {"default_device_type": DLA}
    converted = assert_matches_eager(model, floats(1, 2, *size), fp16_mode=True, tolerance=4e-3, **options)
    kinds = layer_types(converted)
    assert (kinds.count("POOLING"), kinds.count("REDUCE")) == (windows, not windows)


@pytest.mark.parametrize(
    ("name", "offers", "is_left_alone"),
    [
        ("{ForeignNode[a aten.convolution.default #1 + b aten.relu.default #2...c aten.add.Tensor #3]}", "half", True),
        ("{ForeignNode[a aten.convolution.default #1...c aten.add.Tensor #3]}", "half int8", True),
        ("{ForeignNode[c aten.add.Tensor #3...d aten.where.self #13]}", "half float32", False),
        ("{ForeignNode[d aten.where.self #13]}", "half", False),
    ],
)
def test_the_selector_tells_its_subgraphs_from_compiled_regions(name, offers, is_left_alone):
    def choice(dtype):
        return types.SimpleNamespace(get_algorithm_io_info=lambda edge: types.SimpleNamespace(dtype=dtype))

    def layer(number, is_set=False):
        return types.SimpleNamespace(name=f"layer #{number}", is_set=is_set, can_run=number < 10)

    layers = [layer(1), layer(2), layer(3), layer(4, is_set=True), layer(13)]
    config = types.SimpleNamespace(
        default_device_type=DLA,
        is_device_type_set=lambda layer: layer.is_set,
        get_device_type=lambda layer: GPU,
        can_run_on_DLA=lambda layer: layer.can_run,
    )
    assert layers_on_it(config, types.SimpleNamespace(num_layers=5, get_layer=layers.__getitem__)) == layers[:3]
    dtypes = {"half": trt.float16, "int8": trt.int8, "float32": trt.float32}
    context = types.SimpleNamespace(name=name, num_inputs=1, num_outputs=1)
    choices = [choice(dtypes[offer]) for offer in offers.split()]
    assert weak_typing.is_on_a_dla(context, choices, {"1", "2", "3"}) == is_left_alone
