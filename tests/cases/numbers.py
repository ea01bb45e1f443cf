"""Functions and divisions, at the values where a plain formula goes wrong."""

from math import inf, nan

import torch
import torch.nn.functional as F
from torch import nn

from support import floats

from .table import BYTES, LARGE, case, integers, module_case, settled

EDGES = torch.tensor([-inf, -1e30, -3.0, -2.5, -1, -0.5, -0.0, 0.0, 0.5, 1, 1.5, 2, 2.5, 3, 1e30, inf, nan])
FINITE = torch.tensor([-7.0, -5, -0.3, -0.1, 0.0, 0.1, 0.3, 1, 5, 6, 360, 12345.678])


@case(floats(4, 9))
def trigonometry(x):
    return (
        [f(x / 2.01) for f in (torch.tan, torch.asin, torch.acos, torch.atanh)],
        x.atan(),
        x.sinh(),
        x.cosh(),
        x.asinh(),
        (x + 3.1).acosh(),
    )


@case(floats(4, 9) * 1e-3, floats(4, 9) * 0.2)
def near_zero(tiny, small):
    return [f(x) / x for f in (torch.expm1, torch.log1p) for x in (tiny, small)]


@case(2.0 ** torch.arange(-30, 30), 10.0 ** torch.arange(0, 11))
def logarithms_of_powers_are_whole(twos, tens):
    return twos.log2().floor().int(), tens.log10().floor().int()


@case(EDGES)
def roundings_and_signs(x):
    return x.round(), x.trunc(), x.frac(), x.sign(), x.fmax(x.flip(0)), x.fmin(x.flip(0))


@case(torch.tensor([0.0, -0.0, 2, -2]))
def signs_of_zeros(x):
    """Beside a selection, TensorRT 8 gives these to its graph compiler."""
    kin = x.abs(), -x, x * -1, x.abs().sqrt(), x[:, None].norm(inf, 1), x[:, None].norm(-1, 1), x.hypot(x)
    return [torch.where(x < 1, 1 / y, y) for y in kin]


@case(EDGES[:, None], EDGES[None])
def functions_of_two_edge_values(a, b):
    return a.pow(b), a.atan2(b), a.hypot(b)


@case(floats(3, 4), integers(3, 4, low=-6, high=7), torch.arange(20.0))
def powers(x, whole, exponents):
    return x**5, x**-2, x**0, x.abs() ** -0.5, 3**x, whole**3, (2**exponents).int()


@case(FINITE[:, None], torch.cat([FINITE, torch.tensor([inf, -inf, nan])])[None], tolerance=0)
def float_remainders_are_exact(a, b):
    return a % b, a.fmod(b), a // b, a % 0.1, a % 4, a // 8


@case(integers(5, 8), BYTES)
def integer_remainders(x, small):
    return x.fmod(7), x.fmod(-7), 100 % (x.abs() + 1), small % 7, small // 3


@case(LARGE, LARGE.flip(1), BYTES)
def bitwise(a, b, small):
    return a & b, a | b, a ^ b, ~a, a & 0xFF, small ^ 85, ~small


module_case(
    "exponential_units",
    nn.Sequential(settled(nn.PReLU(3)), nn.ELU(0.7), nn.Mish(), nn.SELU(), nn.CELU(2)),
    floats(2, 3, 5),
)


@case(floats(3, 8) * 20)
def softplus_and_its_threshold(x):
    return F.softplus(x), F.softplus(x, 2, 3), F.logsigmoid(x), F.softsign(x)


@case(floats(2, 4, 3), floats(2, 5, 3))
def distances_and_the_rest(a, b):
    return (
        torch.cdist(a, b),
        F.pdist(a[0], 1),
        a.exp2(),
        (a * 8).round().div(8).round(decimals=1),
        a.div(b[:, :4], rounding_mode="trunc"),
    )


@case(floats(7), tolerance=1e-4)
def special_functions(x):
    tails = x.erfc(), torch.special.erfcx(x), torch.special.log_ndtr(x), (x / 3).erfinv()
    bessels = x.i0(), torch.special.i0e(x), torch.special.modified_bessel_i0(x)
    return tails, bessels, x.signbit(), x.copysign(x.flip(0)), x.copysign(-1.0), x.angle()


@case(floats(2, 12), tolerance=1e-4)
def spectrum(x):
    return torch.fft.rfft(x).abs()


@case(floats(5), also=[[floats(5) + 2], [floats(5) - 2]])
def branch_on_a_value(x):
    return x.exp() if x.sum() > 0 else -x
