"""Engines that torch2trt did not build."""

import contextlib
import ctypes
from types import SimpleNamespace

import pytest
import torch

from support import HAS_GPU, assert_same, floats
from support.scorer import loaded, saved_and_read
from torch2trt import TRTModule, _trt, trt
from torch2trt._runtime import Names
from torch2trt._runtime.foreign import HostExecutor, signature_of
from torch2trt.flattener import Flattener


class Reshaper:
    """Stands for an engine and its context, which give `y = x.reshape(size)` on the CPU."""

    names, num_io_tensors, active_optimization_profile, layout = ("x", "y", "size"), 3, 0, "LINEAR"

    def __init__(self):
        self.addresses, self.count = {}, 0

    def get_tensor_name(self, index):
        return self.names[index]

    def get_tensor_mode(self, name):
        return trt.TensorIOMode.OUTPUT if name == "y" else trt.TensorIOMode.INPUT

    def get_tensor_dtype(self, name):
        return trt.int32 if name == "size" else trt.float32

    def get_tensor_location(self, name):
        return trt.TensorLocation.HOST if name == "size" else trt.TensorLocation.DEVICE

    def get_tensor_format(self, name):
        return getattr(trt.TensorFormat, self.layout)

    def is_shape_inference_io(self, name):
        return name == "size"

    def get_tensor_profile_shape(self, name, profile):
        return (1,), (6,), (36,)

    def get_tensor_shape(self, name):
        if name != "y":
            return (-1,) if name == "x" else (2,)
        rows, columns = (ctypes.c_int32 * 2).from_address(self.addresses["size"])
        return (rows, columns) if rows * columns == self.count else (-1, -1)

    def create_execution_context(self):
        return self

    def set_input_shape(self, name, shape):
        (self.count,) = shape
        return name == "x"

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        return ctypes.memmove(self.addresses["y"], self.addresses["x"], 4 * self.count)


def assert_reshapes(call, device):
    for shape in (2, 3), (3, 2), (4, 6):
        x = floats(2 * shape[0] * shape[1]).to(device)[::2]
        for size in {"cpu", device}:
            assert_same(call(x, torch.tensor(shape, dtype=torch.int32, device=size)), x.reshape(shape), 0)
    with pytest.raises(ValueError, match=r"shape tensors hold \{'size': \[5, 5\]\}"):
        call(x, torch.tensor([5, 5], dtype=torch.int32))


def test_a_shape_tensor_is_read_on_each_call(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=1, synchronize=int))
    engine = Reshaper()
    executor = HostExecutor(engine, signature_of(engine, Names(["size", "x"])), torch.device("cpu"))
    assert_reshapes(lambda x, size: executor([size, x], None), "cpu")


def test_names_and_ranges_come_from_the_engine():
    signature = signature_of(Reshaper(), Names())
    assert [f"{port.name}: {port}" for port in signature.inputs] == ["x: float32[1..36]", "size: int32[2]"]


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ((["x"], None, None, None), r"has the inputs \['x', 'size'\].* input_names is \['x'\]"),
        ((None, ["z"], None, None), r"the outputs \['y'\].* output_names is \['z'\]"),
        ((None, None, Flattener([0], 1).dict(), None), "input_flattener has 1 tensors"),
        ((None, None, None, Flattener((0, 1), 2).dict()), "output_flattener has 2 tensors"),
    ],
)
def test_names_and_flatteners_must_fit_the_engine(given, text):
    with pytest.raises(ValueError, match=text):
        signature_of(Reshaper(), Names(*given))


@pytest.mark.parametrize(
    ("trait", "text"),
    [({"layout": "CHW4"}, "x has the format CHW4"), ({"has_implicit_batch_dimension": True}, "implicit batch")],
)
def test_memory_that_is_not_laid_out_as_torchs_is_refused(monkeypatch, trait, text):
    monkeypatch.setattr(_trt, "is_strongly_typed", lambda: False)
    engine = Reshaper()
    vars(engine).update(trait)
    with pytest.raises(ValueError, match=text):
        signature_of(engine, Names())


def build(define):
    builder = trt.Builder(_trt.logger())
    network, config = _trt.create_network(builder), builder.create_builder_config()
    profile = builder.create_optimization_profile()
    for name, layer in define(network, profile).items():
        layer.get_output(0).name = name
        network.mark_output(layer.get_output(0))
    config.add_optimization_profile(profile)
    _trt.leave_out_vendor_libraries(config)
    if not HAS_GPU:
        _trt.set_target(config, _trt.DEFAULT_TARGET)
    return builder.build_serialized_network(network, config)


def two_sizes(network, profile):
    a, b = (network.add_input(name, trt.float32, (-1, 3)) for name in "ab")
    for name in "ab":
        profile.set_shape(name, (0, 3), (2, 3), (8, 3))
    joined = network.add_concatenation([a, b])
    joined.axis = 0
    return {"joined": joined, "relu": network.add_activation(b, trt.ActivationType.RELU)}


def reshaping(network, profile):
    layer = network.add_shuffle(network.add_input("x", trt.float32, (-1,)))
    layer.set_input(1, network.add_input("size", trt.int32, (2,)))
    profile.set_shape("x", (1,), (6,), (36,))
    profile.set_shape_input("size", [1, 1], [2, 3], [6, 6])
    return {"y": layer}


@pytest.mark.rtx
@pytest.mark.parametrize("define", [two_sizes, reshaping])
def test_a_bare_engine_is_saved_unchanged(define):
    plan = build(define)
    assert loaded(saved_and_read(TRTModule(plan))).engine.serialize() == bytes(plan)


@pytest.mark.gpu
def test_several_inputs_and_outputs_bind_by_name():
    plan, runtime = build(two_sizes), trt.Runtime(_trt.logger())
    engine, names = runtime.deserialize_cuda_engine(plan), (["b", "a"], ["relu", "joined"])
    modules = [TRTModule(source, *names).cuda().eval() for source in (plan, engine, engine)]
    for module in [*modules, loaded(saved_and_read(modules[0]))]:
        for rows in (1, 8), (5, 2), (3, 0):
            a, b = (floats(count, 3).cuda() for count in rows)
            assert_same(module(b, a), (b.relu(), torch.cat([a, b])), 0)
        with pytest.raises(ValueError, match=r"a has the shape \(9, 3\), but the engine takes float32\[0..8, 3\]"):
            module(b, floats(9, 3).cuda())


@pytest.mark.gpu
def test_a_shape_tensor_on_a_gpu():
    assert_reshapes(TRTModule(build(reshaping), ["x", "size"]), "cuda")
