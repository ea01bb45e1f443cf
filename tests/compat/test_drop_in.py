"""The imports and names that programs written for NVIDIA's torch2trt rely on."""

import importlib
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import torch2trt
from support import Net, assert_matches_eager, assert_same, convert, floats, layer_types
from torch2trt import Flatten, Flattener, Unflatten, trt
from torch2trt.module_test import MODULE_TESTS, add_module_test
from torch2trt.utils import trt_network_to_dot_graph
from torch2trt.version_utils import Version

NAMES = """
    trt torch np torch2trt TRTModule tensorrt_converter Dataset ListDataset TensorBatchDataset DatasetCalibrator
    DEFAULT_CALIBRATION_ALGORITHM Flattener Flatten Unflatten get_arg add_missing_trt_tensors broadcast_trt_tensors trt_
    add_trt_constant check_torch_dtype torch_dim_to_trt_axes torch_dim_resolve_negative set_layer_precision
    torch_dtype_to_trt torch_dtype_from_trt torch_device_to_trt torch_device_from_trt trt_int_dtype trt_num_inputs
    trt_num_outputs default_input_names default_output_names trt_version torch_version CONVERTERS ConversionContext
    get_conversion_context use_shape_wrapping IntWrapper SizeWrapper make_int_wrapper make_size_wrapper
"""
SUBMODULES = """
    dataset dataset_calibrator flattener flatten_module trt_module misc_utils version_utils converters utils module_test
"""
IN_A_NEW_PROCESS = """
import sys, torch, torch2trt
from torch2trt.torch2trt import TRTModule, tensorrt_converter
from torch2trt import dataset, flatten_module, misc_utils, module_test, utils, version_utils

torch2trt.aten_converter(torch.ops.aten.relu.default)(lambda net, x: x)
heavy = ("tensorrt", "torch2trt._capture", "torch2trt._lower", "torch2trt.converters")
assert not [name for name in sys.modules if name.startswith(heavy)]
assert torch2trt.torch2trt.__name__ == "torch2trt" and callable(torch2trt.torch2trt)
import torch2trt.converters
from torch2trt._ir.registry import find_converter
print(find_converter(torch.ops.aten.relu.default).function.__name__)
"""


@pytest.mark.parametrize("module", ["torch2trt", "torch2trt.torch2trt", "torch2trt.converters"])
def test_star_imports(module):
    names = {}
    exec(f"from {module} import *", names)
    assert set(NAMES.split()) <= set(names)
    assert (names["torch2trt"], names["np"], names["trt"]) == (torch2trt.torch2trt, np, trt)
    assert module == "torch2trt.torch2trt" or (names["nn"], names["math"]) == (nn, math)


@pytest.mark.parametrize("name", SUBMODULES.split())
def test_submodules_are_attributes(name):
    assert getattr(torch2trt, name) is importlib.import_module(f"torch2trt.{name}")


def test_importing_is_light_and_an_early_converter_still_wins():
    assert subprocess.check_output([sys.executable, "-c", IN_A_NEW_PROCESS], text=True) == "users_op\n"


def test_internals_that_cannot_work_say_why():
    with pytest.raises(NotImplementedError, match="cannot be made by hand"):
        torch2trt.ConversionContext(network=None)
    with pytest.raises(ImportError, match="take no ctx"):
        from torch2trt.converters import convert_relu  # noqa: F401
    with pytest.raises(RuntimeError, match="only inside a @tensorrt_converter"):
        _ = torch2trt.make_size_wrapper([1, 2])._trt


def test_versions_compare_by_number():
    version = Version("10.3.0")
    assert "8.6" < version <= "10.3" and version == "10.3" and (version != "10.3") is False
    assert (version.major, version.minor) == (10, 3)
    assert "8.5" <= torch2trt.trt_version() < "100" and torch2trt.torch_version() >= "2.0"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32, torch.int8, torch.uint8, torch.bool])
def test_dtypes_go_both_ways(dtype):
    assert torch2trt.torch_dtype_from_trt(torch2trt.torch_dtype_to_trt(dtype)) == dtype


def test_int64_is_what_this_tensorrt_has():
    carrier = torch2trt.torch_dtype_from_trt(torch2trt.torch_dtype_to_trt(torch.int64))
    assert carrier == torch.from_numpy(np.zeros(1, torch2trt.trt_int_dtype())).dtype


def test_devices_go_both_ways():
    assert torch2trt.torch_device_to_trt(torch.device("cuda:1")) == trt.TensorLocation.DEVICE
    assert torch2trt.torch_device_from_trt(trt.TensorLocation.HOST) == torch.device("cpu")
    with pytest.raises(TypeError, match="meta"):
        torch2trt.torch_device_to_trt(torch.device("meta"))


def test_small_helpers():
    assert torch2trt.torch_dim_to_trt_axes(torch2trt.torch_dim_resolve_negative((0, -1), 4)) == 0b1001
    assert torch2trt.default_input_names(2) + torch2trt.default_output_names(1) == ["input_0", "input_1", "output_0"]
    with pytest.raises(TypeError, match=r"torch\.float32.*torch\.int64"):
        torch2trt.check_torch_dtype(floats(1), torch.arange(1))


def test_module_tests_are_recorded():
    def make():
        return nn.ReLU()

    for enabled in (True, False):
        assert add_module_test(torch.float32, "cuda", [(1, 3)], enabled=enabled, fp16_mode=True)(make) is make
    recorded = MODULE_TESTS.pop()
    assert (recorded.module_fn, recorded.torch2trt_kwargs, MODULE_TESTS) == (make, {"fp16_mode": True}, [])


def test_flatten_and_unflatten_undo_each_other():
    model = Net(lambda x, extra: {"top": x.argmax(1), "sum": (x + extra["y"],)})
    inputs = [floats(2, 3), {"y": floats(2, 3)}]
    flatteners = Flattener.from_value(inputs), Flattener.from_value(model(*inputs))
    flat, tensors = Flatten(model, *flatteners), flatteners[0].flatten(inputs)
    assert_same(flat(tensors), [inputs[0] + inputs[1]["y"], inputs[0].argmax(1)], 0)
    assert_same(Unflatten(flat, *flatteners)(*inputs), model(*inputs), 0)
    assert_matches_eager(flat, *tensors)


def test_unflatten_takes_a_bare_result_whole():
    x = floats(2, 3)
    assert Unflatten(nn.Identity(), None, Flattener({"y": 0}, 1))(x)["y"] is x


def test_a_drawing_has_every_layer_and_edge():
    pytest.importorskip("graphviz")
    converted = convert(lambda x: x.relu() + x, floats(2, 3), input_names=["camera:0"])
    lines = [line.strip() for line in trt_network_to_dot_graph(converted.network).body]
    assert 'input0 [label="camera:0"]' in lines
    assert sum(line.startswith("layer") and "->" not in line for line in lines) == len(layer_types(converted))
    edges = {line.split(" [")[0] for line in lines if "->" in line}
    assert edges == {"input0 -> layer0", "input0 -> layer1", "layer0 -> layer1", "layer1 -> output0"}
