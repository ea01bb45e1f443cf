"""The five reported failures, and proof that each test would catch its fault."""

from math import inf

import pytest
import torch
import torch.nn.functional as F

import default_settings
from failures import Resize, five_failures
from support import as_module, assert_matches_eager, assert_same, convert, on_device, runner

FAILURES = five_failures()
SQUARE = FAILURES["wrong coordinate rule"][1]


@pytest.mark.parametrize("name", FAILURES)
def test_matches_eager(name):
    model, x = FAILURES[name]
    exact = name == "nearest between transposes"
    assert_matches_eager(model, x, tolerance=0 if exact else 1e-5, relative=False)


def test_the_mask_is_not_blank():
    model, x = FAILURES["blank masks"]
    mask = runner(convert(model, torch.zeros_like(x)))(on_device(x))
    assert mask.dtype == torch.int64
    assert len(mask.unique()) >= 5


def test_aligned_corners_with_a_scale_factor():
    model = Resize(scale_factor=2, mode="bilinear", align_corners=True)
    assert_matches_eager(model, torch.randn(1, 3, 224, 224), relative=False)


@pytest.mark.parametrize(
    ("align_corners", "second_row"),
    [(False, [-0.0041, -0.0402, -0.1124, -0.1485]), (True, [0.0829, -0.0340, -0.1509, -0.2678])],
)
def test_the_reported_square(align_corners, second_row):
    converted = convert(Resize(scale_factor=2, mode="bilinear", align_corners=align_corners), torch.ones_like(SQUARE))
    assert runner(converted)(on_device(SQUARE))[0, 0, 1].tolist() == pytest.approx(second_row, abs=1e-4)


def test_default_settings_give_the_reported_wrong_square():
    default_settings.register()
    converted = convert(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), SQUARE, verify=False)
    second_row = runner(converted)(on_device(SQUARE))[0, 0, 1]
    assert second_row.tolist() == pytest.approx([0.2569, -0.1248, -0.5064, -0.5064], abs=1e-4)


@pytest.mark.parametrize("name", ["shifted masks", "refused outright", "blank masks"])
def test_default_settings_fail_the_comparison(name):
    default_settings.register()
    model, x = as_module(FAILURES[name][0]), on_device(FAILURES[name][1])
    got = runner(convert(model, x, verify=False))(x)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        assert_same(got, model(x), 1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_argmax_of_a_fully_masked_row(dtype):
    x = on_device(torch.tensor([[-inf, -inf, -inf], [-inf, -inf, 1.0]], dtype=dtype))
    assert runner(convert(lambda x: x.argmax(1), torch.ones_like(x)))(x).tolist() == [0, 2]
    default_settings.register()
    assert runner(convert(lambda x: x.argmax(1), torch.ones_like(x)))(x).tolist() == [-1, 2]
