"""Rewrites a size in the few integer operations that TensorRT's shape tensors have."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, NamedTuple, Sequence

import numpy as np

from .._base.errors import Refused
from .._ir.dtypes import INT32
from .._ir.sizes import ROUNDINGS, AxisRanges, Dim, Size, evaluate, is_float, larger, smaller

_MOST_RUNS = 32
_MOST_STEPS = 64
_LARGEST_TABLE = 1 << 22
_LENGTH = Size.axis("length")


class _Run(NamedTuple):
    """Evenly spaced lengths at which a fraction is off by the same amount."""

    first: int
    last: int
    spacing: int
    error: int


def integer_form(size: Size, ranges: AxisRanges) -> Any:
    """One step of rewriting."""
    first, second = size.args[0], size.args[-1]
    if size.op == "%":
        return first - Size("//", (first, second)) * second
    if size.op == "!=":
        return Size("not", (Size("==", size.args),))
    if size.op == "<=":
        return Size("not", (Size("<", (second, first)),))
    if size.op in ROUNDINGS:
        return _rounded(size, ranges) if _fraction(first, 1) else _staircase(size, ranges)
    return size


def tabulated(size: Size, ranges: AxisRanges) -> tuple[Dim, Any]:
    """For a float that must be exact: a place in a table, and the table, which has each value that it can take."""
    parts = list(dict.fromkeys(_integer_parts(size)))
    bounds = [ranges.extremes(part) for part in parts]
    if math.prod(high - low + 1 for low, high in bounds) > _LARGEST_TABLE:
        raise Refused(f"{size} can take more than {_LARGEST_TABLE:,} values", "Narrow min_shapes and max_shapes.")
    place: Dim = 0
    for part, (low, high) in zip(parts, bounds):
        place = place * (high - low + 1) + (part - low)
    spans = np.meshgrid(*(np.arange(low, high + 1) for low, high in bounds), indexing="ij")
    lengths = {str(number): span.ravel() for number, span in enumerate(spans)}
    return place, evaluate(_substituted(size, dict(zip(parts, map(Size.axis, lengths)))), lengths)


def _staircase(size: Size, ranges: AxisRanges) -> Any:
    """A rounded root or logarithm of one length changes at few lengths, so it is a sum of steps."""
    length, *others = dict.fromkeys(_integer_parts(size.args[0]))
    if others:
        return size
    lengths = np.array(ranges.values(length))
    wanted = evaluate(_substituted(size, {length: _LENGTH}), {"length": lengths})
    rises = np.diff(wanted)
    steps = list(zip(lengths[1:][rises != 0].tolist(), rises[rises != 0].tolist()))
    if len(steps) > _MOST_STEPS:
        return size
    return sum((smaller(larger(length - (at - 1), 0), 1) * rise for at, rise in steps), int(wanted[0]))


def _rounded(size: Size, ranges: AxisRanges) -> Any:
    """Float arithmetic becomes a fraction, which is compared with it over the shape range and corrected.

    No fraction need match: 90 * 0.7 truncates to 62 in double, and 80 * 0.7 to 56.
    """
    length, *others = dict.fromkeys(_integer_parts(size.args[0]))
    if others:
        formula, grid = size, ranges.grid(size)[0]
    else:
        formula, grid = _substituted(size, {length: _LENGTH}), {"length": np.array(ranges.values(length))}
    wanted = evaluate(formula, grid)
    for largest_denominator in (64, 4096, INT32.max // (2 * int(np.abs(wanted).max()) + 2) or 1):
        top, bottom = _as_floor(formula, largest_denominator)
        errors = wanted - evaluate(top // bottom, grid)
        if max(np.abs(evaluate(part, grid)).max() for part in (top, bottom)) > INT32.max or (others and errors.any()):
            continue
        runs = [] if others else _runs(grid["length"][errors != 0].tolist(), errors[errors != 0].tolist())
        if len(runs) <= _MOST_RUNS:
            exact = sum(map(_correction, runs), top // bottom)
            # The builder cannot work out bounds through corrections.
            bounded = smaller(larger(exact, int(wanted.min())), int(wanted.max())) if runs else exact
            return _substituted(bounded, {_LENGTH: length})
    raise Refused(f"{size} rounds differently in an engine, which has only integers", "Compute it with //.")


def _integer_parts(size: Any) -> list[Size]:
    if not isinstance(size, Size):
        return []
    return [part for arg in size.args for part in _integer_parts(arg)] if is_float(size) else [size]


def _substituted(size: Any, new: dict[Size, Size]) -> Any:
    if not isinstance(size, Size):
        return size
    return new[size] if size in new else Size(size.op, tuple(_substituted(arg, new) for arg in size.args))


def _runs(lengths: Sequence[int], errors: Sequence[int]) -> list[_Run]:
    runs: list[_Run] = []
    for length, error in zip(lengths, errors):
        run = runs[-1] if runs else None
        if run and run.error == error and (run.first == run.last or length - run.last == run.spacing):
            runs[-1] = _Run(run.first, length, length - run.last, error)
        else:
            runs.append(_Run(length, length, 1, error))
    return runs


def _correction(run: _Run) -> Dim:
    offset = smaller(larger(_LENGTH - run.first, 0), run.last - run.first)
    gap = _LENGTH - (offset // run.spacing * run.spacing + run.first)
    return (1 - smaller(larger(gap, gap * -1), 1)) * run.error


def _as_floor(size: Size, largest_denominator: int) -> tuple[Any, Any]:
    fraction = _fraction(size.args[0], largest_denominator)
    assert fraction is not None
    top, bottom = fraction
    if size.op == "ceil":
        return top + bottom - 1, bottom
    return (top * 2 + bottom, bottom * 2) if size.op == "round" else fraction


def _fraction(size: Any, largest_denominator: int) -> tuple[Any, Any] | None:
    if isinstance(size, float):
        return Fraction(size).limit_denominator(largest_denominator).as_integer_ratio()
    if not is_float(size):
        return size, 1
    parts = [_fraction(arg, largest_denominator) for arg in size.args]
    if not (parts[0] and parts[-1]):
        return None
    (a, b), (c, d) = parts[0], parts[-1]
    if size.op == "**" and size.args[1] == -1:
        return b, a
    return {"float": (a, b), "*": (a * c, b * d), "/": (a * d, b * c), "+": (a * d + c * b, b * d)}.get(size.op)
