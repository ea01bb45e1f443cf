"""The special functions, over far more of their ranges than torch's samples reach."""

import math

import torch
from torch import special

from support import convert, on_device, runner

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
