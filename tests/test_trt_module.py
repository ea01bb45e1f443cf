"""Calling, saving and loading a converted module."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch2trt
from support import DEVICE, assert_same, convert, floats, on_device, runner
from torch2trt import TRTModule

pytestmark = pytest.mark.filterwarnings("ignore:This engine is for TensorRT-RTX")


def model(x, extra):
    scores = x * extra["gain"] + extra["offset"]
    return {"scores": scores, "best": (scores.argmax(1), None)}


def arguments(batch=2):
    return on_device([floats(batch, 5), {"offset": floats(batch, 5), "gain": 2}])


@pytest.fixture(scope="module")
def converted():
    return convert(model, *arguments(), max_batch_size=4, input_names=["x", "offset"], output_names=["label", "scores"])


def saved_and_read(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    # Torch 2.1 cannot read a bytearray, upstream's type for the engine, with weights_only.
    return torch.load(file, weights_only=torch.__version__ >= "2.6")


def loaded(state):
    module = TRTModule()
    module.load_state_dict(state)
    return module


@pytest.mark.parametrize(
    ("spoil", "error", "text"),
    [
        (lambda x, extra: [x], TypeError, "takes 2 positional argument"),
        (lambda x, extra: [x, x], ValueError, r"inputs\[1\] must be a dict"),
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


def test_a_checkpoint_has_upstreams_keys_and_a_format_version(converted):
    state = saved_and_read(converted)
    assert isinstance(state["engine"], bytearray)
    assert state["input_names"] == ["x", "offset"]
    assert state["output_names"] == ["label", "scores"]
    assert state["input_flattener"] == {"schema": [0, {"offset": 1, "gain": None}], "size": 2}
    assert state["output_flattener"] == {"schema": {"best": (0, None), "scores": 1}, "size": 2}
    assert state["format_version"] == 3


def test_a_round_trip_loses_nothing(converted):
    state = saved_and_read(converted)
    again = loaded(state)
    assert {**again.state_dict(), "engine": None} == {**state, "engine": None}
    assert again._signature == converted._signature


def test_format_1_is_read():
    state = convert(lambda x: x.argmax(1), floats(2, 5), max_batch_size=4).state_dict()
    shapes = {"min_shape": (1, 5), "opt_shape": (2, 5), "max_shape": (4, 5)}
    state["format_version"] = 1
    del state["routes"]
    state["signature"] = {
        "inputs": [{"name": "input_0", "dtype": "float32", **shapes}],
        "outputs": [{"name": "output_0", "dtype": "int64", "on_host": False}],
        "input_structure": ["list", [["tensor", 0]]],
        "output_structure": ["tensor", 0],
        "conditions": [[["!=", ["axis", "input_0.shape[0]"], 3], "in model.py line 7"]],
        "overflow_sites": [],
    }
    module = loaded(state)
    assert "input_0: float32[1..4, 5]" in repr(module)
    assert "output_0: int64" in repr(module)
    with pytest.raises(ValueError, match=r"model\.py line 7"):
        module._signature.check_shapes([(3, 5)])


def test_format_2_is_read():
    state = convert(lambda x, index: x[index], floats(2), torch.tensor([0])).state_dict()
    fixed = [{"min_shape": (n,), "opt_shape": (n,), "max_shape": (n,)} for n in (2, 1)]
    state["format_version"] = 2
    state["signature"] = {
        "inputs": [
            {"name": "input_0", "dtype": "float32", **fixed[0]},
            {"name": "input_1", "dtype": "int64", **fixed[1]},
        ],
        "outputs": [{"name": "output_0", "dtype": "float32", "on_host": False}],
        "input_structure": ["list", [["tensor", 0], ["tensor", 1]]],
        "output_structure": ["tensor", 0],
        "conditions": [],
        "overflow_sites": [],
        "index_sites": ["in model.py line 7"],
        "is_replayable": True,
    }
    signature, y = loaded(state)._signature, floats(1)
    assert signature.assemble({"output_0": y, "indices_out_of_range": torch.tensor([0])}, []) is y
    with pytest.raises(IndexError, match=r"model\.py line 7"):
        signature.assemble({"output_0": y, "indices_out_of_range": torch.tensor([1])}, [])


def test_routes_and_index_checks_are_saved():
    x, index = floats(1, 1, 3), torch.tensor([0])
    converted = convert(lambda x, index: nn.functional.interpolate(x, 7)[index], x, index)
    again = loaded(saved_and_read(converted))
    assert again.routes == converted.routes != ()
    assert again._signature.index_sites == converted._signature.index_sites != []


def test_a_newer_format_says_to_upgrade(converted):
    with pytest.raises(RuntimeError, match=r"format version 4.*Upgrade torch2trt"):
        loaded({**converted.state_dict(), "format_version": 4})


def test_the_original_models_checkpoint_is_not_taken_for_an_engine():
    with pytest.raises(RuntimeError, match=r'Missing key.*"engine"'):
        loaded(nn.Linear(1, 1).state_dict())


def test_a_checkpoint_nested_in_a_parent(converted):
    parent = nn.ModuleDict({"head": TRTModule(), "head_norm": nn.LayerNorm(5)})
    parent.load_state_dict(saved_and_read(nn.ModuleDict({"head": converted, "head_norm": nn.LayerNorm(5)})))
    assert parent.to(DEVICE).eval()["head"]._signature == converted._signature


def test_loading_imports_no_stage_of_conversion(converted, tmp_path):
    torch.save(converted.state_dict(), tmp_path / "model.pth")
    program = (
        "import sys, torch, torch2trt; torch2trt.TRTModule().load_state_dict(torch.load(sys.argv[1]));"
        "print([name for name in ('_capture', '_lower', 'converters') if f'torch2trt.{name}' in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "model.pth"], text=True) == "[]\n"


def test_an_empty_module_says_to_load_one():
    with pytest.raises(RuntimeError, match="load_state_dict"):
        TRTModule()(floats(1))


def test_reference_needs_the_network(converted):
    for module in (loaded(converted.state_dict()), convert(nn.ReLU(), floats(2), keep_network=False)):
        with pytest.raises(ValueError, match="keep_network=True"):
            torch2trt.reference(module)


@pytest.mark.gpu
class TestOnAGpu:
    def test_a_loaded_checkpoint_gives_eagers_result(self, converted):
        inputs = arguments(4)
        assert_same(loaded(saved_and_read(converted))(*inputs), model(*inputs), 1e-6)

    def test_a_checkpoint_with_only_upstreams_keys(self, converted):
        keys = ("engine", "input_names", "output_names", "input_flattener", "output_flattener")
        inputs = arguments(3)
        got = loaded({key: converted.state_dict()[key] for key in keys})(*inputs)
        assert_same(got["scores"], model(*inputs)["scores"], 1e-6)

    def test_an_engine_file(self, converted, tmp_path):
        (tmp_path / "model.engine").write_bytes(converted.engine.serialize())
        x, extra = arguments()
        module = TRTModule(str(tmp_path / "model.engine"), ["x", "offset"], ["scores"])
        assert_same(module(x, extra["offset"]), model(x, extra)["scores"], 1e-6)

    def test_a_damaged_engine_leaves_the_module_as_it_was(self, converted):
        state, inputs = converted.state_dict(), arguments()
        module = loaded(state)
        with pytest.raises(RuntimeError, match="cannot load this engine"):
            module.load_state_dict({**state, "engine": state["engine"][:100]})
        assert_same(module(*inputs), model(*inputs), 1e-6)

    def test_an_input_on_the_cpu(self, converted):
        x, extra = arguments()
        with pytest.raises(ValueError, match="x is on cpu"):
            converted(x.cpu(), extra)

    def test_strided_misaligned_and_expanded_inputs(self, converted):
        _, extra = arguments()
        for x in (floats(5, 2).cuda().t(), floats(11).cuda()[1:].view(2, 5), floats(5).cuda().expand(2, 5)):
            assert_same(converted(x, extra), model(x, extra), 1e-6)

    def test_threads_on_their_own_streams_keep_their_results(self, converted):
        def work(batch):
            with torch.cuda.stream(torch.cuda.Stream()):
                calls = [(inputs, converted(*inputs)) for inputs in (arguments(batch) for _ in range(50))]
                for inputs, got in calls:
                    assert_same(got, model(*inputs), 1e-6)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, [1, 2, 3, 4]))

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
