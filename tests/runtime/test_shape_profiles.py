"""One engine with several shape profiles, of which each call takes one."""

import contextlib
import copy
import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torch2trt
from support import Net, as_module, assert_same, convert, floats, on_device, runner
from torch2trt import TRTModule, _trt
from torch2trt._build.builder import configure
from torch2trt._driver.opening import opened
from torch2trt._ir.options import Options
from torch2trt._ir.ports import Input, Output
from torch2trt._ir.signature import Signature
from torch2trt._ir.structure import Structure
from torch2trt._runtime import Engine, context, executor, executor_for
from torch2trt.trt_module import engine_of

pytestmark = pytest.mark.filterwarnings("ignore:This engine is for")
RANGE = {"min_shapes": [(4, 2, 6), (4, 1)], "opt_shapes": [(5, 2, 6), (5, 1)], "max_shapes": [(8, 2, 9), (8, 1)]}
PROFILES = [[(1, 2, 3), (1, 1)], RANGE]


def inputs(batch, width):
    return on_device([floats(batch, 2, width), floats(batch, 1)])


@pytest.fixture(scope="module")
def model():
    return as_module(Net(lambda x, y, conv: conv(x).relu().sum(2) + y, conv=nn.Conv1d(2, 3, 1)))


@pytest.fixture(scope="module")
def converted(model):
    return convert(model, *inputs(1, 3), shape_profiles=PROFILES)


def test_each_call_takes_its_profile(model, converted):
    calls = [inputs(1, 3), inputs(8, 9), inputs(4, 6)]
    for run in map(runner, (converted, copy.deepcopy(converted))):
        for arguments in calls * 5:  # often enough for CUDA graphs
            assert_same(run(*arguments), model(*arguments).detach(), 1e-5)


def test_shapes_between_the_profiles_are_refused(converted):
    for arguments in inputs(2, 3), inputs(1, 6), [inputs(1, 3)[0], inputs(4, 6)[1]]:
        with pytest.raises(ValueError, match=r"No one shape profile .* float32\[1, 2, 3\] or float32\[4..8, 2, 6..9\]"):
            runner(converted)(*arguments)


def test_verify_tries_every_profile(model, converted):
    report = torch2trt.verify(model, converted)
    assert report and "max_shapes of profile 1" in str(report.to_dict()) and "profile 0" in str(report.to_dict())


def test_the_builder_and_the_check_after_it_get_every_profile(model):
    with opened(model, inputs(1, 3), Options(shape_profiles=PROFILES)) as request:
        builder = _trt.library().Builder(_trt.logger())
        assert configure(builder, request.ports, request.options).num_optimization_profiles == 2
    assert {(1, 2, 3), (5, 2, 6)} <= {tuple(run.inputs[0].shape) for run in request.captured.runs}


def test_a_checkpoint_keeps_the_profiles_in_a_format_that_earlier_releases_refuse(converted, tmp_path):
    converted.save(tmp_path / "model.pth")
    assert engine_of(TRTModule.load(tmp_path / "model.pth")).signature.inputs == engine_of(converted).signature.inputs
    assert converted.state_dict()["format_version"] == 6


def test_an_export_lists_the_profiles(converted, tmp_path):
    first = json.loads((converted.export(tmp_path) / "manifest.json").read_text())["inputs"][0]
    assert first["max_shape"] == [1, 2, 3] and first["shape"] == [-1, 2, -1]
    assert first["profiles"][1] == {"min_shape": [4, 2, 6], "opt_shape": [5, 2, 6], "max_shape": [8, 2, 9]}
    with pytest.raises(ValueError, match="several shape profiles"):
        converted.export(tmp_path / "repository", triton="model")
    assert not (tmp_path / "repository").exists()


@pytest.mark.gpu
def test_layers_are_timed_in_the_calls_profile(converted):
    assert converted.profile(*inputs(8, 9)).milliseconds > 0


def test_a_profile_may_start_at_no_rows():
    profiles = [[(9,)], {"min_shapes": [(0,)], "max_shapes": [(3,)]}]
    run = runner(convert(torch.relu, floats(2), shape_profiles=profiles))
    for x in on_device([floats(0), floats(1), floats(9)]):
        assert_same(run(x), x.relu(), 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape_profiles": []}, "must be a list of profiles"),
        ({"shape_profiles": [(2,), (4,)]}, r"shape_profiles\[0\] must have a shape in the place of each input"),
        ({"shape_profiles": [[(2,)], None]}, r"shape_profiles\[1\] must have a shape"),
        ({"shape_profiles": [[(1,)], [(4,)]]}, "in none of shape_profiles"),
        ({"shape_profiles": [[(2,)], [(0,)]]}, "needs at least 1"),
        ({"shape_profiles": [{"max_shapes": [(4,)]}]}, "must have min_shapes and max_shapes"),
        ({"shape_profiles": [{"min_shapes": [(4,)], "max_shapes": [(2,)]}]}, "not between"),
        ({"shape_profiles": [[(2,)]], "max_batch_size": 4}, "leave max_batch_size out"),
    ],
)
def test_wrong_profiles_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        convert(torch.relu, floats(2), **options)


class EngineOfTensorRT8:
    """As its headers say: the first context gets profile 0, and no two contexts may have the same one."""

    num_io_tensors, get_tensor_name = 0, None

    def __init__(self):
        self.contexts = []

    def serialize(self):
        return b"plan"

    def create_execution_context(self):
        def select(number, stream):
            if any(other.active_optimization_profile == number for other in self.contexts):
                raise RuntimeError("in use")
            made.active_optimization_profile = number

        made = SimpleNamespace(active_optimization_profile=-bool(self.contexts), set_optimization_profile_async=select)
        self.contexts.append(made)
        return made


def test_each_profile_has_a_context_and_a_second_module_one_copy_of_the_engine(monkeypatch):
    ranges = tuple(((length,),) * 3 for length in (1, 4, 9))
    ports = [Input("x", torch.float32, (1,), (1,), (9,), ranges)], [Output("y", torch.float32)]
    signature = Signature(*ports, Structure.from_schema([0]), Structure.from_schema(0))
    engine = Engine(EngineOfTensorRT8(), signature, device=torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0, synchronize=int))
    monkeypatch.setattr(context, "Engine", lambda _: Engine(EngineOfTensorRT8(), device=torch.device("cpu")))
    monkeypatch.setattr(executor.Executor, "__call__", lambda self, *_: (self.engine, self.share_context()))
    engines = []
    for run in executor_for(engine), executor_for(engine):
        used, contexts = zip(*(run([torch.ones(length)], None) for length in (9, 1, 4)))
        assert [each.active_optimization_profile for each in contexts] == [2, 0, 1]
        engines += set(used)
    assert len(engines) == 2 and engines[0] is engine.handle
