"""`use_onnx`."""

import sys

import pytest
import torch
from torch import nn

import torch2trt
from support import (
    HAS_HALF,
    Net,
    as_module,
    assert_points_at,
    assert_same,
    convert,
    floats,
    needs_half,
    on_device,
    refusal,
    runner,
)
from torch2trt import _trt, tensorrt_converter

pytest.importorskip("onnx")


def test_nesting_names_dtypes_and_dynamic_shapes():
    def forward(x, rest, linear):
        y = linear(x) * rest["factor"]
        return {"y": y + rest["z"], "is_high": y > 0, "next": rest["count"] + 1, "nothing": None}

    def arguments(rows):
        return on_device([floats(rows, 4), {"z": floats(3), "factor": 2, "count": torch.tensor([rows])}])

    model = as_module(Net(forward, linear=nn.Linear(4, 3)))
    low, high = ([(rows, 4), {"z": (3,), "factor": None, "count": (1,)}] for rows in (1, 6))
    options = {"min_shapes": low, "max_shapes": high, "input_names": ["x", "count", "z"]}
    converted = convert(model, *arguments(2), use_onnx=True, **options)
    with torch.no_grad():
        for given in map(arguments, (1, 6)):
            assert_same(runner(converted)(*given), model(*given), 1e-5)


def test_no_converter_runs_and_writes_reach_the_caller():
    tensorrt_converter("torch.relu")(lambda ctx: pytest.fail("it ran"))
    x = on_device(floats(5))
    given = x.clone()
    assert_same(runner(convert(lambda x: torch.relu(x.neg_()), x, use_onnx=True))(given), (-x).relu(), 0)
    assert_same(given, -x, 0)


@needs_half
def test_half_precision_keeps_the_dtypes():
    model, x = as_module(nn.Linear(8, 8)), on_device(floats(2, 8))
    assert_same(runner(convert(model, x, use_onnx=True, fp16_mode=True))(x), model(x).detach(), 4e-3)


def test_the_model_is_left_as_it_was():
    model = as_module(nn.Sequential(nn.ReLU(), nn.Dropout()))
    model[0].train()
    torch2trt.torch2trt(model, [on_device(floats(3))], use_onnx=True)
    assert [module.training for module in model.modules()] == [False, True, False]


class Rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6))

    def forward(self, x, factor: int = 2):
        return self.body(x).reshape(x.shape[0], 2, 3) * factor


SAVED = {
    "traced": torch.jit.trace,
    "scripted": lambda model, _: torch.jit.script(model),
    "frozen": lambda model, _: torch.jit.freeze(torch.jit.script(model)),
    "method": lambda model, _: torch.jit.script(model).forward,
    "training": lambda model, _: torch.jit.script(model.body[0].train()),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("form", SAVED)
def test_torchscript_keeps_its_dynamic_sizes_and_its_mode(form):
    x = on_device(floats(2, 4))
    script = SAVED[form](as_module(Rows()), x)
    assert torch2trt.verify(script, torch2trt.torch2trt(script, [x], use_onnx=True, max_batch_size=3))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_what_the_tracer_would_lose_of_a_saved_program_is_refused():
    def verdict(model, **options):
        return torch2trt.check(model, [x], use_onnx=True, **options)

    model, x = as_module(Rows()), on_device(floats(2, 4))
    script = torch.jit.script(model)
    assert verdict(lambda x: script(x, x.shape[0]))
    assert "argument factor" in str(verdict(lambda x: script(x, x.shape[0]), max_batch_size=3))
    assert "weights that are not its own" in str(verdict(lambda x: model(x)))
    if HAS_HALF and _trt.is_strongly_typed():
        assert "cannot run in half" in str(verdict(script, fp16_mode=True))
    if torch.__version__ >= "2.5":
        program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows", max=3)}])
        assert verdict(program) and "exported program" in str(verdict(program, max_batch_size=3))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: x if x.sum() > 0 else -x, "would keep the branch"),
        (lambda x: x[x > 0], "length depends on values"),
        (torch.lgamma, "cannot export"),
        (lambda x: x.view(2, 2).det(), "cannot parse"),
    ],
)
def test_what_would_be_wrong_is_refused(model, reason):
    assert reason in refusal(model, floats(4), use_onnx=True)


def test_an_op_that_cannot_be_exported_is_blamed_and_not_the_package():
    message = refusal(lambda x: x.lgamma(), floats(4), use_onnx=True)
    assert "onnx package" not in message
    assert_points_at(message, "x.lgamma()")


def test_a_missing_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "pip install onnx" in refusal(nn.ReLU(), floats(4), use_onnx=True)


def test_a_broken_package_is_not_called_missing(monkeypatch, tmp_path):
    (tmp_path / "onnx.py").write_text("import its_own_protobuf")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnx")
    message = refusal(nn.ReLU(), floats(4), use_onnx=True)
    assert "onnx is installed" in message and "its_own_protobuf" in message
    assert "not installed" not in message
