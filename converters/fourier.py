"""Fourier transforms, as matrix products with short tables.

A long length is split into factors (Cooley and Tukey). A long prime or a dynamic one becomes a convolution, which
transforms of a power of two compute (Bluestein). Only the forward transform is built: the inverse is its conjugate,
of the conjugate.
"""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

import torch

from torch2trt._ir.fourier_ops import FFT_OF_PARTS, FINITE_PART, TO_REAL

from ._vocabulary import Dim, Net, Precision, Refused, Tensor, axis_of, converter, smaller
from .matmul import plain_product
from .padding import padded_along

_LONGEST_UNSPLIT = 128
_LONGEST_TABLE = 512  # up to here, a table takes no more multiplications than a convolution's transforms
_LONGEST_DYNAMIC = 1 << 23  # float32 must count the steps of a turn, of which a chirp has twice as many


class Parts(NamedTuple):
    real: Tensor
    imag: Tensor | None  # None for 0

    def each(self, function: Callable[[Tensor], Tensor]) -> Parts:
        return Parts(function(self.real), self.imag and function(self.imag))


@converter(FFT_OF_PARTS, precision=Precision.FLOAT32)
def fft(net: Net, real: Tensor, imag: Tensor | None, kind: str, length: Dim, dim: int, norm: str) -> list[Tensor]:
    axis, is_inverse = axis_of(real, dim), kind.startswith("i")
    terms, count = length // 2 + 1 if kind in TO_REAL else length, net.result_shape[axis]
    terms = real.shape[axis] if net.is_at_most(real.shape[axis], terms) else _least(net, terms, real.shape[axis])
    x = Parts(real, imag).each(lambda part: net.transpose(net.narrow(part, axis, 0, terms), axis, part.ndim - 1))
    batch = x.real.shape[:-1]
    x = x.each(lambda part: net.reshape(part, [math.prod(batch), terms]))
    if kind in TO_REAL:  # the other terms stand for their mirror images too
        weights = net.where(_is_own_mirror(net, terms, length), 1.0, 2.0)
        x = x.each(lambda part: net.mul(part, weights))
    y = _transformed(net, _conjugate(net, x) if is_inverse else x, length, count)
    assert y.imag
    if imag is None:  # rounding must not turn an angle of pi into -pi
        y = Parts(y.real, net.where(_is_own_mirror(net, count, length), 0.0, y.imag))
    y = _conjugate(net, y) if is_inverse else y
    if norm == "ortho" or is_inverse == (norm == "backward"):
        size = net.cast(length, torch.float32)
        y = y.each(lambda part: net.div(part, net.unary("SQRT", size) if norm == "ortho" else size))
    return [net.transpose(net.reshape(part, [*batch, count]), axis, len(batch)) for part in y if part]


@converter(FINITE_PART)
def finite_part(net: Net, part: Tensor, other: Tensor) -> Tensor:
    if net.meets_non_finite():
        is_faulty = net.logical("OR", net.is_beyond(part), net.is_beyond(other))
        net.fail_where(is_faulty, "Complex arithmetic or a Fourier transform meets NaN or an infinity")
    return part


def _least(net: Net, a: Dim, b: Dim) -> Dim:
    return a if net.is_at_most(a, b) else smaller(a, b)


def _is_own_mirror(net: Net, count: Dim, length: Dim) -> Tensor:
    places = net.positions(count)
    return net.logical("OR", net.eq(places, 0), net.eq(net.add(places, places), length))


def _conjugate(net: Net, x: Parts) -> Parts:
    return Parts(x.real, x.imag and net.unary("NEG", x.imag))


def _times(net: Net, a: Parts, b: Parts, product: Callable[[Tensor, Tensor], Tensor]) -> Parts:
    assert b.imag
    real, imag = product(a.real, b.real), product(a.real, b.imag)
    if a.imag is None:
        return Parts(real, imag)
    return Parts(net.sub(real, product(a.imag, b.imag)), net.add(imag, product(a.imag, b.real)))


def _transformed(net: Net, rows: Parts, length: Dim, count: Dim) -> Parts:
    """The first `count` terms of each row's spectrum. A row that is shorter than `length` ends with zeros."""
    terms = rows.real.shape[1]
    if isinstance(length, int) and length > _LONGEST_UNSPLIT:
        factor = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        if factor > 1:
            spectra = _by_factors(net, _filled(net, rows, length), factor, length // factor)
            return spectra.each(lambda part: net.narrow(part, 1, 0, count))
    if net.extremes(length)[1] > _LONGEST_TABLE:
        return _by_convolution(net, rows, length, count)
    table = _turns(net, net.along(net.positions(terms), 0, 2), net.positions(count), length)
    return _times(net, rows, table, lambda a, b: plain_product(net, a, b, None))


def _filled(net: Net, rows: Parts, length: int) -> Parts:
    terms = rows.real.shape[1]
    if terms == length:
        return rows
    return rows.each(lambda x: net.with_shape(padded_along(net, x, 1, 0, length - terms), [x.shape[0], length]))


def _by_factors(net: Net, rows: Parts, height: int, width: int) -> Parts:
    """Each row is laid out as a grid, which is transformed down its columns and then along its rows."""
    count = rows.real.shape[0]

    def turned(x: Parts, sides: tuple[int, int], shape: list[Dim]) -> Parts:
        return x.each(lambda part: net.reshape(net.transpose(net.reshape(part, [count, *sides]), 1, 2), shape))

    x = _transformed(net, turned(rows, (height, width), [count * width, height]), height, height)
    twiddles = _turns(net, net.along(net.positions(width), 0, 2), net.positions(height), height * width)
    x = _times(net, x.each(lambda part: net.reshape(part, [count, width, height])), twiddles, net.mul)
    x = _transformed(net, turned(x, (width, height), [count * height, width]), width, width)
    return turned(x, (height, width), [count, height * width])


def _by_convolution(net: Net, rows: Parts, length: Dim, count: Dim) -> Parts:
    """Since 2jk = j² + k² - (k - j)², a transform is a convolution with a chirp, between two products with one."""
    terms = rows.real.shape[1]
    most_terms, most_count = (net.extremes(n)[1] for n in (terms, count))
    size = 1 << (most_terms + most_count - 2).bit_length()

    def chirp(places: Tensor) -> Parts:
        return _turns(net, places, places, length * 2)

    offsets = torch.arange(size, dtype=torch.int32, device="cpu")[None]
    kernel = _conjugate(net, chirp(net.constant(torch.where(offsets < most_count, offsets, size - offsets))))
    if kernel.imag and kernel.imag.constant is not None:
        assert kernel.real.constant is not None
        whole = torch.complex(kernel.real.constant.double(), kernel.imag.constant.double())
        response = _constant(net, torch.fft.fft(whole, norm="forward"))
    else:
        response = _transformed(net, kernel, size, size).each(lambda part: net.mul(part, 1 / size))
    x = _transformed(net, _filled(net, _times(net, rows, chirp(net.positions(terms)), net.mul), size), size, size)
    x = _conjugate(net, _transformed(net, _conjugate(net, _times(net, x, response, net.mul)), size, size))
    return _times(net, x.each(lambda part: net.narrow(part, 1, 0, count)), chirp(net.positions(count)), net.mul)


def _constant(net: Net, z: torch.Tensor) -> Parts:
    return Parts(net.constant(z.real.float()), net.constant(z.imag.float()))


def _turns(net: Net, a: Tensor, b: Tensor, steps: Dim) -> Parts:
    """exp(-2πi ab / steps), for integers from 0. Whole turns are taken off exactly, so no angle is large."""
    if a.constant is not None and b.constant is not None and isinstance(steps, int):
        angles = (a.constant.long() * b.constant % steps).double() * (-2 * math.pi / steps)
        return _constant(net, torch.complex(angles.cos(), angles.sin()))
    rest, whole = _product_modulo(net, a, b, steps), net.cast(steps, torch.int32)
    nearest = net.where(net.gt(net.add(rest, rest), whole), net.sub(rest, whole), rest)
    angle = net.mul(net.div(net.cast(nearest, torch.float32), net.cast(whole, torch.float32)), -2 * math.pi)
    return Parts(net.unary("COS", angle), net.unary("SIN", angle))


def _product_modulo(net: Net, a: Tensor, b: Tensor, modulus: Dim) -> Tensor:
    """By the digits of `b`, so that nothing leaves int32."""
    most = net.extremes(modulus)[1]
    if most > 2 * _LONGEST_DYNAMIC:
        raise Refused(f"a transform of a dynamic length may have up to {_LONGEST_DYNAMIC:,} terms")
    divisor, base = net.cast(modulus, torch.int32), 1 << (30 - most.bit_length())

    def product(digits: Tensor, largest: float) -> Tensor:
        if largest < base:
            return net.divmod(net.mul(reduced, digits), divisor)[1]
        high, low = net.divmod(digits, net.cast(base, torch.int32))
        return net.divmod(net.add(net.mul(product(high, largest // base), base), net.mul(reduced, low)), divisor)[1]

    reduced = net.divmod(a, divisor)[1]
    return product(b, b.limit)
