import pytest
import torch
import torch.nn.functional as F

from cases import CASE_NAMES, CASES
from support import assert_matches_eager, assert_points_at, floats, layer_types, refusal
from torch2trt.converters.selection import argmax


@pytest.mark.parametrize("name", CASE_NAMES)
def test_matches_eager(name):
    case = CASES[name]
    assert_matches_eager(case.model, *case.inputs, **case.options)


REFUSED = {
    "can step over an input": lambda x: F.max_pool2d(x[..., :2], (1, 2), 1, (0, 1), 3),
    "exponent must be a number": lambda x: x.long() ** x.long(),
    "outside its operand": lambda x: x.flatten()[:4].as_strided((3,), (5,)),
    "float8_e5m2": lambda x: x.to(torch.float8_e5m2).float(),
    "random numbers": lambda x: x + torch.rand_like(x),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_form_that_would_be_wrong_is_refused_at_its_line(reason):
    message = refusal(REFUSED[reason], floats(1, 1, 5, 5))
    assert reason in message.split("\n")[2]
    assert_points_at(message, reason)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda x: x[..., :: x.shape[3]], "step depends on a dynamic size"),
        (lambda x: F.max_pool2d(x, 4).squeeze(3), "drops an axis only when"),
    ],
)
def test_a_form_that_is_wrong_somewhere_in_the_shape_range_is_refused(model, reason):
    shapes = {"min_shapes": [(1, 1, 10, 4)], "max_shapes": [(1, 1, 10, 100)]}
    assert reason in refusal(model, floats(1, 1, 10, 10), **shapes)


def test_an_argmax_of_many_scores_is_scanned_in_strips(monkeypatch):
    monkeypatch.setattr(argmax, "_MOST_SCANNED", 2 * 5 * 3 * 6)
    x = floats(2, 5, 11, 6).round().masked_fill(torch.rand(2, 5, 11, 6) < 0.05, torch.nan)
    converted = assert_matches_eager(lambda x: (x.argmax(1), x.min(1)), x, tolerance=0)
    assert "REDUCE" not in layer_types(converted)
