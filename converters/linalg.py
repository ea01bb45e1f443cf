"""Inverses, determinants and linear systems of small matrices, by Gauss-Jordan elimination with partial pivoting.

No row is moved. Each step picks its pivot among the rows that have not had one yet.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, Sequence

import torch

from ._vocabulary import Dim, Net, Precision, Refused, Tensor, aten, converter
from .selection.argmax import by_reducing

_LARGEST = 16  # each column costs some thirty layers
_SINGULAR = "A matrix is singular, or too nearly so for float32,"
_KEPT_FOR_FLOAT64 = 2.0**-12  # of a pivot's terms. Rounding then changes it by about 0.03%


class _Eliminated(NamedTuple):
    """The first two have a [matrix, 1, 1] for each step."""

    pivots: list[Tensor]  # with the signs that moving the rows would give them
    rows: list[Tensor]
    rest: Tensor  # what has become of the columns to the right


def _eliminated(net: Net, matrices: Tensor, may_cancel: bool = True) -> _Eliminated:
    """Of [matrix, row, column], with at least as many columns as rows.

    A pivot whose terms cancel is 0 here, and 0 or rounding error in eager. Without `may_cancel` it fails the call.
    In float64 eager has digits left there, so one that nearly cancels may too.
    """
    count, size = matrices.shape[:2]
    if not isinstance(size, int) or size > _LARGEST:
        raise Refused(f"its matrices must have a fixed size of at most {_LARGEST}", "Move it out of the module.")
    net.env.assume_finite(net.node)  # which entries NaN reaches depends on the order of elimination
    places = net.as_indices(net.along(net.positions(size), 1, 3), size)
    is_free, pivots, rows = net.cast(True, torch.bool), [], []
    # The magnitudes of all that has been added up in each place. An entry that is within their rounding counts as 0,
    # so that a singular matrix is found out however TensorRT divides.
    rest, totals, lacks_digits = matrices, net.unary("ABS", matrices), net.cast(False, torch.bool)
    for _ in range(size):
        width, column = rest.shape[2] - 1, net.narrow(rest, 2, 0, 1)
        is_lost = net.lt(net.unary("ABS", column), net.mul(net.narrow(totals, 2, 0, 1), size * 2.0**-23))
        column = net.where(is_lost, 0.0, column)
        _, row = by_reducing(net, net.where(is_free, net.unary("ABS", column), -1.0), places, 1, True, False)
        pivot, is_chosen = net.gather(column, 1, row), net.eq(places, row)
        if net.node.is_exact:
            terms = net.best("MAX", net.narrow(totals, 2, 0, 1), [1], keepdim=True)
            is_near = net.lt(net.unary("ABS", pivot), net.mul(terms, _KEPT_FOR_FLOAT64))
            lacks_digits = net.logical("OR", lacks_digits, is_near)
        elif not may_cancel:
            has_terms = net.gt(net.narrow(totals, 2, 0, 1), 0.0)  # which is 0 in the rows that have had a pivot
            net.fail_where(net.logical("AND", net.eq(pivot, 0.0), has_terms), _SINGULAR)
        passed = net.sum(net.cast(net.logical("AND", is_free, net.lt(places, row)), torch.int32), [1], keepdim=True)
        is_odd = net.eq(net.divmod(passed, net.cast(2, torch.int32))[1], 1)
        pivots.append(net.where(is_odd, net.unary("NEG", pivot), pivot))
        rows.append(row)
        is_free = net.logical("AND", is_free, net.unary("NOT", is_chosen))
        if width != 0:
            rest, divisor = net.narrow(rest, 2, 1, width), net.where(net.eq(pivot, 0.0), 1.0, pivot)
            scaled = net.div(net.gather(rest, 1, net.expand(row, [count, 1, width])), divisor)
            taken = net.mul(column, scaled)
            rest = net.where(is_chosen, scaled, net.sub(rest, taken))
            totals = net.where(is_free, net.add(net.narrow(totals, 2, 1, width), net.unary("ABS", taken)), 0.0)
    if net.node.is_exact:
        _fail_for(net, lacks_digits)
    return _Eliminated(pivots, rows, rest)


def _fail_for(net: Net, lacks_digits: Tensor) -> None:
    """A determinant that cancels is small, so its error shows only with no other beside it, or through a pole."""
    if net.node.op is aten._linalg_det.default and net.node.origin not in net.env.safeguards.near_poles:
        lacks_digits = net.gt(net.best("MIN", net.cast(lacks_digits, torch.int32), [0], keepdim=True), 0)
    net.fail_where(lacks_digits, _SINGULAR)


def _stacked(net: Net, x: Tensor, batch: Sequence[Dim]) -> Tensor:
    return net.reshape(net.expand(x, [*batch, *x.shape[-2:]]), [math.prod(batch), *x.shape[-2:]])


def _solved(net: Net, a: Tensor, b: Tensor, batch: Sequence[Dim], check_errors: bool) -> tuple[Tensor, Tensor]:
    """The solutions, and the number of each matrix's first pivot that is 0, or else 0."""
    if 0 in (*batch, a.shape[-1]):
        return net.expand(net.cast(0, b.dtype), [*batch, *b.shape[-2:]]), net.expand(net.cast(0, torch.int32), batch)
    a, b = _stacked(net, a, batch), _stacked(net, b, batch)
    count, size, width = b.shape
    found = _eliminated(net, net.with_shape(net.concat([a, b], 2), [count, size, size + width]))
    info = net.cast(0, torch.int32)
    for number, pivot in reversed(list(enumerate(found.pivots, 1))):
        info = net.where(net.eq(pivot, 0.0), net.cast(number, torch.int32), info)
    if check_errors:
        net.fail_where(net.gt(info, 0), _SINGULAR)
    order = net.with_shape(net.concat(found.rows, 1), [count, size, 1])
    x = net.gather(found.rest, 1, net.expand(order, b.shape))
    x = x if check_errors else net.where(net.gt(info, 0), math.nan, x)
    return net.reshape(x, [*batch, size, width]), net.reshape(info, batch)


@converter(aten.linalg_inv_ex.default, precision=Precision.FLOAT32, uncast=(0,))
def inverse(net: Net, a: Tensor, check_errors: bool = False) -> Sequence[Tensor]:
    places = net.positions(a.shape[-1])
    return _solved(net, a, net.cast(net.eq(net.along(places, 0, 2), places), a.dtype), a.shape[:-2], check_errors)


@converter(aten._linalg_solve_ex.default, precision=Precision.FLOAT32, uncast=(0,))
def solve(net: Net, a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> list[Tensor | None]:
    def turned(x: Tensor) -> Tensor:
        return x if left else net.transpose(x, x.ndim - 2, x.ndim - 1)

    is_vector = len(net.result_shape) < a.ndim
    batch = a.shape[:-2] if is_vector else net.result_shape[:-2]
    x, info = _solved(net, turned(a), turned(net.reshape(b, [*b.shape, 1]) if is_vector else b), batch, check_errors)
    return [net.reshape(turned(x), net.result_shape), None, None, info if batch == a.shape[:-2] else None]


def _pivots(net: Net, a: Tensor, may_cancel: bool = True) -> list[Tensor]:
    if 0 in a.shape:
        return [net.expand(net.cast(1, a.dtype), a.shape[:-2])]
    found = _eliminated(net, _stacked(net, a, a.shape[:-2]), may_cancel)
    return [net.reshape(pivot, a.shape[:-2]) for pivot in found.pivots]


@converter(aten._linalg_det.default, precision=Precision.FLOAT32)
def determinant(net: Net, a: Tensor) -> list[Tensor | None]:
    return [functools.reduce(net.mul, _pivots(net, a)), None, None]


@converter(aten._linalg_slogdet.default, precision=Precision.FLOAT32)
def sign_and_logarithm(net: Net, a: Tensor) -> list[Tensor | None]:
    pivots = _pivots(net, a, may_cancel=False)  # rounding error has a sign, and a finite logarithm
    signs = (net.sub(net.cast(net.gt(x, 0.0), x.dtype), net.cast(net.lt(x, 0.0), x.dtype)) for x in pivots)
    logarithms = (net.unary("LOG", net.unary("ABS", x)) for x in pivots)
    return [functools.reduce(net.mul, signs), functools.reduce(net.add, logarithms), None, None]
