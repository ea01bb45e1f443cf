"""The special functions, over far more of their ranges than torch's samples reach."""

import math

import pytest
import torch
from torch import special

from support import assert_matches_eager, assert_points_at, assert_same, convert, on_device, refusal, runner

SIZES = torch.cat([torch.logspace(-20, 20, 201), torch.linspace(0, 12, 1201), torch.tensor([math.inf, math.nan])])
NEAR_ONE = 1 - torch.logspace(-7.2, 0, 200)
FUNCTIONS = torch.erfc, special.erfcx, special.log_ndtr, special.i0e, torch.i0, torch.erfinv


def test_they_keep_their_digits_in_the_tails():
    x = on_device(torch.cat([SIZES, NEAR_ONE, -SIZES[SIZES != 0], -NEAR_ONE]))
    results = runner(convert(lambda x: [function(x) for function in FUNCTIONS], x))(x)
    for function, got in zip(FUNCTIONS, results):
        named = [{function.__name__: y} for y in (got, function(x))]
        torch.testing.assert_close(*named, rtol=3e-5, atol=1e-35, equal_nan=True)


def test_the_sign_of_zero_is_read_and_copied():
    x = on_device(torch.tensor([0.0, -0.0, 2.0, -math.inf]))
    signs, copied = runner(convert(lambda x: (x.signbit(), torch.copysign(x.flip(0), x)), x))(x)
    assert signs.tolist() == copied.signbit().tolist() == [False, True, False, True]
    assert copied.tolist() == [math.inf, -2.0, 0.0, 0.0]


SIGNED_NAN = torch.tensor([-4.0, math.nan, 9.0]).copysign(torch.tensor([-1.0, -1, 1]))


@pytest.mark.parametrize("model", [lambda x: x.signbit(), lambda x: torch.ones_like(x).copysign(x)])
def test_a_call_that_needs_the_sign_of_nan_fails(model):
    run = runner(convert(model, torch.ones(3)))
    with pytest.raises(ValueError, match="NaN"):
        run(on_device(SIGNED_NAN))


def test_the_sign_of_nan_that_the_model_makes_fails_the_call_at_its_line():
    run = runner(convert(lambda x: (-x.sqrt()).signbit(), torch.ones(3)))
    with pytest.raises(ValueError, match="sign of NaN") as caught:
        run(on_device(torch.tensor([1.0, -1, 4])))
    assert_points_at(str(caught.value), "signbit()")


def test_nan_passes_where_its_sign_is_known_or_not_needed():
    x = on_device(SIGNED_NAN)

    def model(y):
        return y.abs().sqrt().copysign(y), y[~y.isnan()].signbit(), y.nan_to_num(1).copysign(x)

    run = runner(convert(model, x))
    for y in (x, x.roll(-1)):
        assert_same(run(y), model(y), 1e-6)


def test_the_tangent_keeps_its_digits_at_the_poles():
    poles = (torch.tensor([-700.0, -3, -1, 0, 1, 40], dtype=torch.float64) + 0.5) * math.pi
    x = (poles[:, None] + torch.tensor([0, 6e-6, -1e-4, 1e-2, -0.12])).float()
    got = runner(convert(torch.tan, x))(on_device(x))
    torch.testing.assert_close(got.cpu().double(), x.double().tan(), rtol=1e-4, atol=0)


def test_a_constant_nan_is_not_taken_for_another_number():
    def model(x):
        fills = [x.masked_fill(x > 0, fill) for fill in (0.0, math.nan, 1.0)]
        return x >= 0.5, x == math.nan, x == 0.5, [x * number for number in (2.0, math.nan, 3.0)], fills

    assert_matches_eager(model, torch.tensor([[-1.0, 0.5, 2.0]]))


def test_a_slope_that_is_not_finite_is_refused():
    assert "slope is not finite" in refusal(torch.nn.LeakyReLU(math.nan), torch.randn(3))
