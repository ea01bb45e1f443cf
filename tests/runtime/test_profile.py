"""`TRTModule.profile`, and how an engine's layers are traced back to submodules."""

import contextlib
import json
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from support import assert_same, convert, floats, on_device, scorer
from torch2trt import TRTModule, _trt, torch2trt, trt
from torch2trt._runtime import Engine, executor, profiling
from torch2trt._trt.layer_names import origin_of
from torch2trt.trt_module import engine_of, module_of

pytestmark = pytest.mark.filterwarnings("ignore:This engine is for TensorRT-RTX")
CONV, RELU, ADD = "body.0 aten.convolution.default #1", "body.1 aten.relu.default #2", "aten.add.Tensor #13"
UNNAMED = "(Unnamed Layer* 4) [Shuffle]"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU())
        self.heads = nn.ModuleDict({"2 x 2": nn.MaxPool2d(2)})

    def forward(self, x, *, seen):
        seen.add_(1)
        return self.heads["2 x 2"](self.body(x))


def arguments():
    return on_device(floats(1, 4, 4, 4)), on_device(torch.zeros(2))


@pytest.fixture(scope="module")
def converted():
    x, seen = arguments()
    return torch2trt(Model().to(x.device).eval(), {"x": x, "seen": seen})


@pytest.mark.parametrize(
    ("name", "submodules", "is_complete"),
    [
        (CONV, ["body.0"], True),
        (f"{CONV} + {RELU}", ["body.0", "body.1"], True),
        (f"{CONV} || {ADD}", ["body.0", ""], True),
        (f"PWN({RELU}, PWN({ADD}, {RELU}))", ["body.1", ""], True),
        (f"{CONV} + PWN(PWN({ADD}), output_0 #14)", ["body.0", ""], True),
        (f"Reformatting CopyNode for Input Tensor 0 to PWN({RELU})", ["body.1"], True),
        (f"{RELU}_output copy", ["body.1"], True),
        (f"reshape_before_{ADD}", [""], True),
        (f"shuffle_between_{CONV}_and_{RELU}", ["body.0", "body.1"], True),
        (f"{CONV}\x1e{RELU}\x1f{ADD}", ["body.0", "body.1", ""], True),
        (f"conv1_and_bn {ADD}", ["conv1_and_bn"], True),
        (f"{{ForeignNode[{RELU}]}}", ["body.1"], True),
        (f"{{ForeignNode[{CONV}...{ADD}]}}", ["body.0", ""], False),
        (f"{{ForeignNode[input_0 #1...{RELU}]}}", ["body.1"], False),
        (f"{CONV} + {UNNAMED}", ["body.0"], False),
        (UNNAMED, [], False),
        ("input_0 copy", [], False),
        ("__myl_MulAdd_myl0_1", [], False),
        ("/model/body/body.0/Conv + /model/body/body.1/Relu", [], False),
    ],
)
def test_tensorrts_names_are_traced(name, submodules, is_complete):
    origin = origin_of(name)
    assert (list(origin.submodules), origin.is_complete) == (submodules, is_complete)


def test_the_names_that_lowering_gives_are_traced(converted):
    layers = [converted.network.get_layer(index) for index in range(converted.network.num_layers)]
    assert {origin_of(layer.name)[:2] for layer in layers} >= {
        (("",), ("add",)),
        (("body.0",), ("convolution",)),
        (("body.1",), ("relu",)),
        (("heads.2 x 2",), ("max_pool2d_with_indices",)),
    }
    assert all(getattr(layer, "metadata", layer.name) == layer.name for layer in layers)


class TestWithAStandIn:
    """For the context and the inspector, on the CPU."""

    @pytest.fixture
    def module(self, converted, monkeypatch):
        class Context:
            output_names = tuple(port.name for port in engine_of(converted).signature.outputs)
            input_names = converted.input_names
            dtypes = dict.fromkeys([*input_names, *output_names], torch.float32)

            def __init__(self, engine, *_):
                self.engine, self.handle, self.runs = engine, SimpleNamespace(profiler=None), 0
                engine.contexts.append(weakref.ref(self))

            def set_shapes(self, shapes):
                return [((2,), torch.float32)] * 2

            def enqueue(self, addresses, stream):
                self.runs += 1
                is_slow = self.runs <= profiling._WARM_UP_RUNS or self.runs % 3 == 0
                for name, time in [(UNNAMED, 0.5), (f"{CONV} + {RELU}", 2), ("__myl_Add", 0.25), ("__myl_Add", 0.25)]:
                    self.handle.profiler.report_layer_time(name, time * (100 if is_slow else 1))
                self.handle.profiler.report_layer_time(f"{{ForeignNode[{RELU}...output_0 #9]}}", 1)

        details = json.dumps({"Layers": [{"Name": "__myl_Add", "Metadata": ADD}, {"Name": UNNAMED}]})
        engine = SimpleNamespace(
            contexts=[],
            profiling_verbosity=trt.ProfilingVerbosity.DETAILED,
            create_engine_inspector=lambda: SimpleNamespace(get_engine_information=lambda _: details),
        )
        engine.serialize, signature = bytes, replace(engine_of(converted).signature, limits={})
        module = module_of(Engine(engine, signature, device=torch.device("cpu")))
        monkeypatch.setattr(executor, "Context", Context)
        monkeypatch.setattr(_trt, "has_gpu", lambda: True)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
        monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: None, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", lambda: False, raising=False)
        return module

    def test_medians_are_listed_slowest_first(self, module):
        profile = module.profile(floats(1, 4, 4, 4), seen=torch.zeros(2))
        assert str(profile).splitlines()[:6] == [
            "       ms   share  submodule       operations",
            "   2.0000   50.0%  body.0, body.1  convolution, relu",
            "   1.0000   25.0%  body.1, ...     relu",
            f"   0.5000   12.5%  ?               {UNNAMED}",
            "   0.5000   12.5%  (model)         add",
            "   4.0000  in 4 layers, each the median of 25 runs",
        ]
        assert [line.split()[0] for line in repr(profile).splitlines()[6:]] == ["...", "?"]
        saved = json.loads(json.dumps(profile.to_dict()))
        assert saved == profile.to_dict()
        assert [layer["submodules"] for layer in saved["layers"]] == [[], ["body.0", "body.1"], [""], ["body.1"]]

    def test_the_module_and_the_inputs_are_left_alone(self, module):
        before, seen = dict(vars(module)), torch.full((2,), 7.0)
        module.profile(seen=seen, x=floats(1, 4, 4, 4))
        assert seen.tolist() == [7, 7]
        assert vars(module) == before
        assert [context() for context in module.engine.contexts] == [None]

    def test_wrong_inputs_are_named(self, module):
        with pytest.raises(ValueError, match=r"x has the shape \(3,\)"):
            module.profile(floats(3), seen=torch.zeros(2))


def test_an_empty_module_says_to_load_one():
    with pytest.raises(RuntimeError, match="load_state_dict"):
        TRTModule().profile(floats(1))


@pytest.mark.rtx
def test_a_gpu_is_asked_for():
    with pytest.raises(RuntimeError, match="A GPU is needed to time"):
        convert(nn.ReLU(), floats(2)).profile(floats(2))


@pytest.mark.gpu
class TestOnAGpu:
    def test_a_checkpoints_layers_have_the_models_names(self, converted):
        x, seen = arguments()
        profile = scorer.loaded(converted.state_dict()).profile(x, seen=seen)
        placed = {name for layer in profile.layers if layer.milliseconds for name in layer.submodules}
        assert {"body.0", "heads.2 x 2"} <= placed <= set(dict(Model().named_modules())), profile.to_dict()
        assert seen.tolist() == [0, 0]

    def test_a_module_in_use_keeps_its_context_and_its_graphs(self):
        module, inputs = scorer.loaded(scorer.built().state_dict()), scorer.arguments(3)
        module(*inputs)
        own = module._executor
        assert module.profile(*scorer.arguments(4)).milliseconds > 0
        assert (module._executor, own._context.handle.profiler, own._replays_by_default) == (own, None, True)
        assert_same(module(*inputs), scorer.model(*inputs), 1e-6)

    def test_an_engine_from_elsewhere(self):
        x, extra = scorer.arguments()
        module = TRTModule(scorer.built().engine.serialize(), ["x", "offset"])
        assert module.profile(x, extra["offset"]).milliseconds > 0
