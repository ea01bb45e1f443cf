"""Calling and copying a converted module."""

import copy
import pickle
import re

import pytest
import torch
from test_foreign_engines import Reshaper
from torch import nn

import torch2trt
from support import DEVICE, HAS_GPU, assert_matches_eager, assert_same, convert, floats, on_device, runner
from support.scorer import UPSTREAM_04_KEYS, arguments, built, loaded, model
from torch2trt import TRTModule
from torch2trt.trt_module import engine_of

pytestmark = pytest.mark.filterwarnings("ignore:This engine is for TensorRT-RTX")


@pytest.fixture(scope="module")
def converted():
    return built()


@pytest.mark.parametrize(
    ("spoil", "error", "text"),
    [
        (lambda x, extra: [x], TypeError, r"takes 2 positional .* x: float32\[1..4, 5\], offset: float32"),
        (lambda x, extra: [x, x], ValueError, r"inputs\[1\] must be a dict .* offset: float32"),
        (lambda x, extra: [x, {**extra, "gain": 3}], ValueError, "was 2 at conversion"),
        (lambda x, extra: [x.tolist(), extra], TypeError, "x must be a tensor"),
        (lambda x, extra: [x.half(), extra], TypeError, r"x is float16, but the engine takes float32\[1..4, 5\]"),
        (lambda x, extra: [x[:, :4], extra], ValueError, r"x has the shape \(2, 4\)"),
        (lambda x, extra: [x.repeat(3, 1), extra], ValueError, r"x has the shape \(6, 5\)"),
    ],
)
def test_wrong_inputs_are_named_by_the_engine_and_the_evaluator(converted, spoil, error, text):
    for call in (runner(converted), torch2trt.reference(converted)):
        with pytest.raises(error, match=text):
            call(*spoil(*arguments()))
        good = arguments(3)
        assert_same(call(*good), model(*good), 1e-6)


def test_empty_inputs():
    assert_matches_eager(lambda x, none: (torch.cat([x, none]), none.relu()), floats(2, 3), floats(0, 3))


def test_the_int64_check_can_be_switched_off(without_int64, monkeypatch):
    converted = convert(lambda n: n * n, torch.tensor([1, 2]))
    call, small = runner(converted), on_device(torch.tensor([3, -4]))
    too_large = [on_device(torch.tensor([3, value])) for value in (2**31, 2**20)]  # as an input, and as a result
    for n in too_large:
        with pytest.raises(OverflowError):
            call(n)
    converted.check_int64 = False
    monkeypatch.setattr(torch2trt._ir.signature, "beyond_int32", None)  # it would wait for the GPU
    assert_same(call(small), small * small, 0)
    assert [int(call(n)[0]) for n in too_large] == [9, 9]


@pytest.mark.parametrize("engine", [7, nn.ReLU(), torch.zeros(3)], ids=lambda engine: type(engine).__name__)
def test_what_is_not_an_engine_is_refused(engine):
    with pytest.raises(TypeError, match=f"must be an ICudaEngine.* not a {type(engine).__name__}"):
        TRTModule(engine)


def without_size(module):
    """A loaded engine may serialise to another length."""
    return re.sub(r"engine: [\d.]+ .B", "engine: SIZE", repr(module))


class TestRepr:
    def test_of_a_converted_module_and_its_checkpoint(self, converted):
        state = converted.state_dict()
        for module in (converted, loaded(state)):
            assert without_size(module).startswith(
                "TRTModule(\n"
                "  input x: float32[1..4, 5]\n"
                "  input offset: float32[1..4, 5]\n"
                "  output label: int64[x.shape[0]]\n"
                "  output scores: float32[x.shape[0], 5]\n"
                "  precision: float32\n"
                "  engine: SIZE, for TensorRT"
            )
        assert f"engine: {len(state['engine']) / 1000:.1f} kB" in repr(module)

    @pytest.mark.rtx
    def test_written_inputs_and_lengths_that_depend_on_values(self):
        converted = convert(lambda x: (x.relu_().nonzero(), x > 1), floats(3), input_names=["x"])
        assert repr(converted).splitlines()[1:5] == [
            "  input x: float32[3], finite, written in place",
            "  output output_0: int64[?, 1]",
            "  output output_1: bool[3]",
            "  precision: float32",
        ]

    @pytest.mark.rtx
    @pytest.mark.parametrize(("option", "precision"), [("fp16_mode", "half"), ("int8_mode", "int8")])
    def test_the_precision_is_saved(self, option, precision):
        converted = convert(nn.Conv2d(4, 4, 1), floats(1, 4, 4, 4), **{option: True})
        assert f"precision: {precision}\n" in repr(loaded(converted.state_dict()))

    def test_of_upstreams_checkpoint(self, converted):
        state = converted.state_dict()
        lines = repr(loaded({key: state[key] for key in UPSTREAM_04_KEYS})).splitlines()
        assert lines[1] == ("  input x: float32[1..4, 5]" if HAS_GPU else "  input x")
        assert lines[4] == ("  output scores: float32[?, 5]" if HAS_GPU else "  output scores")
        assert lines[5:] == ["  precision: not recorded", f"  engine: {len(state['engine']) / 1000:.1f} kB", ")"]

    def test_an_engine_from_elsewhere_is_serialised_once_even_if_it_cannot_be_called(self):
        engine, calls = Reshaper(), []
        engine.layout, engine.serialize = "CHW4", lambda: calls.append(1) or bytes(2_500_000)
        engine.get_tensor_shape = {"x": (-1,), "size": (2,), "y": (-1, 3)}.get
        module = TRTModule(engine)
        assert (
            str(module)
            == repr(module)
            == (
                "TRTModule(\n  input x: float32[1..36]\n  input size: int32[2]\n  output y: float32[?, 3]\n"
                "  precision: not recorded\n  engine: 2.5 MB\n)"
            )
        )
        assert len(calls) == 1
        engine.serialize = lambda: None
        module.engine = engine
        assert "engine: of unknown size" in repr(module)

    def test_of_an_empty_module(self):
        assert repr(TRTModule()) == "TRTModule(no engine)"


def pickled(module):
    return pickle.loads(pickle.dumps(module))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
class TestCopies:
    def test_of_a_parent(self, converted, duplicate, monkeypatch):
        monkeypatch.setattr(converted, "check_int64", False)
        inputs = arguments(3)
        runner(converted)(*inputs)
        parent = nn.ModuleDict({"head": converted, "same": converted, "norm": nn.LayerNorm(5)})
        twins = duplicate(parent).to(DEVICE).eval()
        twin = twins["head"]
        assert twin is twins["same"] is not converted
        assert (engine_of(twin).signature, twin.check_int64) == (engine_of(converted).signature, False)
        assert without_size(twin) == without_size(converted)
        assert twin.state_dict()["output_flattener"] == converted.state_dict()["output_flattener"]
        twin.input_names.append("other")
        assert converted.input_names == ["x", "offset"]
        assert (twin.network is None) == (duplicate is pickled)
        for module in (twin, converted) if twin.network is not None else (converted,):
            assert_same(torch2trt.reference(module)(*inputs), model(*inputs), 1e-6)

    def test_of_an_empty_module(self, converted, duplicate):
        twin = duplicate(TRTModule())
        assert twin.engine is None
        twin.load_state_dict(converted.state_dict())
        assert engine_of(twin).signature == engine_of(converted).signature

    @pytest.mark.gpu
    def test_run_beside_the_original(self, converted, duplicate):
        converted(*arguments())
        twin = duplicate(converted)
        for batch, module in enumerate([twin, converted] * 2, 1):
            inputs = arguments(batch)
            assert_same(module(*inputs), model(*inputs), 1e-6)
        assert twin._executor._context.handle is not converted._executor._context.handle


def test_an_empty_module_says_to_load_one():
    with pytest.raises(RuntimeError, match="load_state_dict"):
        TRTModule()(floats(1))


def test_reference_needs_the_network(converted):
    for module in (loaded(converted.state_dict()), convert(nn.ReLU(), floats(2), keep_network=False)):
        with pytest.raises(ValueError, match="keep_network=True"):
            torch2trt.reference(module)


@pytest.mark.gpu
class TestOnAGpu:
    def test_an_input_on_the_cpu(self, converted):
        x, extra = arguments()
        with pytest.raises(ValueError, match="x is on cpu"):
            converted(x.cpu(), extra)

    def test_strided_misaligned_and_expanded_inputs(self, converted):
        _, extra = arguments()
        for x in (floats(5, 2).cuda().t(), floats(11).cuda()[1:].view(2, 5), floats(5).cuda().expand(2, 5)):
            assert_same(converted(x, extra), model(x, extra), 1e-6)

    def test_moving_and_casting_change_nothing(self, converted):
        module, inputs = loaded(converted.state_dict()), arguments()
        assert module.cuda().eval().half().cpu().train() is module
        assert_same(module(*inputs), model(*inputs), 1e-6)

    def test_profiling(self, converted):
        module, inputs = loaded(converted.state_dict()), arguments()
        module.enable_profiling()
        profiler = module.context.profiler
        module.enable_profiling()
        assert module.context.profiler is profiler
        assert isinstance(profiler, torch2trt.trt.Profiler)
        assert_same(module(*inputs), model(*inputs), 1e-6)

    def test_a_context_of_the_callers(self, converted):
        module, inputs = loaded(converted.state_dict()), arguments()
        module.context = context = module.engine.create_execution_context()
        assert_same(module(*inputs), model(*inputs), 1e-6)
        assert module.context is context

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_a_module_stays_on_its_gpu(self, converted):
        state, inputs = converted.state_dict(), arguments()
        module = loaded(state)
        with torch.cuda.device(1):
            module.load_state_dict(state)
            for each in (module, copy.deepcopy(module)):
                assert_same(each(*inputs), model(*inputs), 1e-6)
            assert torch.cuda.current_device() == 1
            with pytest.raises(ValueError, match="x is on cuda:1, but the engine is on cuda:0"):
                module(*arguments())

    def test_a_result_that_the_model_moves_to_the_cpu(self):
        x = floats(2, 5).cuda()
        assert_same(convert(lambda x: x.argmax(1).cpu(), torch.ones_like(x))(x), x.argmax(1).cpu(), 0)


@pytest.mark.rtx
class TestWithoutAGpu:
    def test_calling_says_that_a_gpu_is_needed(self, converted):
        for module in (converted, loaded(converted.state_dict())):
            with pytest.raises(RuntimeError, match=r"A GPU is needed.*torch2trt.reference"):
                module(*arguments())

    def test_saving_says_what_the_engine_is_for(self, converted):
        for save in (converted.state_dict, converted.engine.serialize):
            with pytest.warns(UserWarning, match=r"TensorRT-RTX .* on sm_86. It will not load on a Jetson"):
                save()
        assert "sm_86, not for a Jetson" in repr(converted)

    @pytest.mark.parametrize("target", ["sm_89", "8.9", 89])
    def test_the_target_is_chosen(self, target):
        assert convert(nn.ReLU(), floats(2), target=target).state_dict()["target"] == "sm_89"

    def test_a_jetson_is_not_a_target(self):
        with pytest.raises(ValueError, match=r"Choose one of sm_75.*Jetson"):
            convert(nn.ReLU(), floats(2), target="sm_87")
