"""An argument means what its writer meant, or is refused by name."""

import inspect
import itertools
import logging
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import torch2trt
from support import DEVICE
from torch2trt._driver import pipeline
from torch2trt._driver.opening import opened
from torch2trt._ir.options import Options
from torch2trt._runtime import Engine

X = torch.ones(2, 3, device=DEVICE)
PARAMETERS = inspect.signature(torch2trt.torch2trt).parameters
FLAGS = [name for name, each in PARAMETERS.items() if each.annotation in ("bool", "bool | None")]
NUMBERS = [name for name, each in PARAMETERS.items() if each.annotation in ("int", "int | None")]


@pytest.fixture
def received(monkeypatch):
    """The arguments as the conversion gets them."""
    monkeypatch.setattr(pipeline, "convert", convert := mock.Mock(return_value=Engine()))

    def received(**options):
        torch2trt.torch2trt(torch.relu, [X], **options)
        return convert.call_args.args[2].keywords()

    return received


@pytest.mark.parametrize("name", FLAGS)
def test_a_flag_is_a_bool_or_what_programs_pass_for_one(name, received):
    for value in ("False", "True", "0", "no", "", b"", [], [False], (False,), 2, -1, 0.5, torch.half, np.zeros(2)):
        with pytest.raises(ValueError, match=f"{name} must be True"):
            received(**{name: value})
    for truth, kind in itertools.product([False, True], [bool, int, np.bool_, np.int64, np.array, torch.tensor]):
        assert received(**{name: kind(truth)})[name] is truth


@pytest.mark.parametrize("name", FLAGS)
def test_none_never_turns_off_what_is_on_by_default(name, received):
    if (default := PARAMETERS[name].default) is True:
        with pytest.raises(ValueError, match=f"{name} must be True or False, not None"):
            received(**{name: None})
    else:
        assert received(**{name: None})[name] is default


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_is_whole_and_in_range(name, received):
    for value in ("4", True, np.True_, 2.5, float("nan"), float("inf"), [4], (4,)):
        with pytest.raises(TypeError, match=f"{name} must be a whole number"):
            received(**{name: value})
    for value in (-1, 2**64):
        with pytest.raises(ValueError, match=f"{name} must be from"):
            received(**{name: value})
    for kind in (int, np.int32, np.uint8, torch.tensor):
        assert repr(received(**{name: kind(4)})[name]) == "4"


def test_values_that_nvidias_examples_pass(received):
    logger = torch2trt.trt.Logger
    assert received(max_workspace_size=1e9)["max_workspace_size"] == 10**9
    for level in (logger.VERBOSE, logger.INTERNAL_ERROR, logger.Severity.INFO, 2):
        assert received(log_level=level)["log_level"] is level
    assert received(int8_calib_algorithm=torch2trt.DEFAULT_CALIBRATION_ALGORITHM, device_types={})["dla_core"] == 0


@pytest.mark.parametrize(
    "name, value",
    [
        *[("log_level", value) for value in ("ERROR", logging.INFO, True, 1.0)],
        *[("int8_calib_cache", value) for value in (True, "", 1)],
        ("int8_calib_algorithm", "minmax"),
        ("device_types", ["DLA"]),
        ("target", ["sm_89"]),
        ("resize", None),
        ("int8_route", "QDQ"),
        *[("int8_tolerance", value) for value in ("1%", True, -0.1, 5, float("nan"))],
    ],
)
def test_other_arguments_of_the_wrong_kind(name, value, received):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        received(int8_mode=True, **{name: value})


@pytest.mark.parametrize("entry", [torch2trt.torch2trt, torch2trt.check, torch2trt.diagnose])
@pytest.mark.parametrize(
    "name, value", [("int8_calib_dataset", X), ("int8_calib_cache", Path("a.json")), ("int8_tolerance", 0)]
)
def test_calibration_needs_int8_mode(entry, name, value):
    with pytest.raises(ValueError, match=f"{name} has no effect without int8_mode=True"):
        entry(torch.relu, [X], **{name: value})


@pytest.mark.parametrize(
    "shapes",
    [
        {"max_shapes": [(8, 3)]},
        {"max_shapes": [(3, 3)]},
        {"max_shapes": [(2, 3)]},
        {"min_shapes": [(0, 3)]},
        {"min_shapes": [(2, 3)], "max_shapes": [(4, 3)]},
        {"min_shapes": [(1, 3)], "max_shapes": [(8, 9)]},
    ],
)
def test_max_batch_size_overrides_no_range(shapes):
    with pytest.raises(ValueError, match=r"max_batch_size=4 lets axis 0 range from 1 to 4, but m.._shapes has"):
        torch2trt.check(torch.relu, [X], max_batch_size=4, **shapes)


@pytest.mark.parametrize(
    "inputs, shapes, taken",
    [
        ([X], {"max_shapes": [(4, 3)]}, "float32[1..4, 3]"),
        ([X], {"min_shapes": [(1, 3)], "max_shapes": [(4, 9)]}, "float32[1..4, 3..9]"),
        ([X], {"max_shapes": [(2, 9)]}, "float32[1..4, 3..9]"),
        (torch2trt.ListDataset([[X], [X[:1]]]), {}, "float32[1..4, 3]"),
    ],
)
def test_max_batch_size_beside_shapes_that_agree(inputs, shapes, taken):
    with opened(torch.relu, inputs, Options(max_batch_size=4, **shapes), builds=False) as request:
        assert str(*request.ports) == taken


@pytest.mark.parametrize("shape", [{4, 3}, "43", b"\4\3", {4: 0, 3: 0}, (True, 3), (4.0, 3), itertools.count(), 4])
def test_what_is_no_shape(shape):
    with pytest.raises(ValueError, match="max_shapes must have a shape"):
        torch2trt.check(torch.relu, [X], max_shapes=[shape])


@pytest.mark.parametrize("kind", [list, torch.Size, np.array, torch.tensor])
def test_shapes_as_programs_hold_them(kind):
    assert torch2trt.check(torch.relu, [X], max_shapes=[kind([4, 3])])


@pytest.mark.parametrize("name", ["a\0b", "a\udcff", "é" * 513], ids=["NUL", "surrogate", "long"])
@pytest.mark.parametrize("side", ["input_names", "output_names"])
def test_a_name_that_tensorrt_would_change(name, side):
    with pytest.raises(ValueError, match=f"The name .* in {side}"):
        torch2trt.torch2trt(torch.relu, [X], **{side: [name]})


@pytest.mark.parametrize(
    "model, x, words",
    [
        (nn.Identity(), X.to(torch.float8_e5m2), "input_0 is float8_e5m2"),
        (nn.Linear(3, 3).bfloat16(), X, "BFloat16"),
        (nn.Identity(), X.cfloat().view(2, 3, *[1] * 6), "complex64 with 8 axes"),
        (nn.ReLU(), X.to_sparse(), "not dense"),
        (nn.ReLU(), X.view(2, 3, *[1] * 7), "with 9 axes"),
    ],
)
def test_check_gives_a_verdict_on_tensors_that_no_engine_takes(model, x, words):
    verdict = torch2trt.check(model.to(DEVICE), [x])
    assert not verdict and words in verdict.text


def test_the_record_has_the_functions_keywords_and_defaults():
    parameters = inspect.signature(torch2trt.torch2trt).parameters.values()
    assert Options().keywords() == {each.name: each.default for each in parameters if each.default is not each.empty}
