"""How far a float that an engine computes from whole numbers may be from Python's double.

For other values a near-tie is an accident. Whole numbers land right on a threshold, as 3 / 10 * 100 does on 30, and
rounding then decides the comparison. So each such float has a slack, within which a comparison fails the call.
"""

from __future__ import annotations

import functools
import operator
from fractions import Fraction
from typing import Any, Callable, Collection, NamedTuple

import numpy
import torch

from .._ir.dtypes import LARGEST_EXACT

TIED = "Rounding decides this comparison, and an engine rounds otherwise than Python. Compare whole numbers"
CANCELLED = (
    "Python's numbers cancel here, and an engine has too few digits for that. Subtract the whole numbers, or the "
    "tensors, before anything else"
)
_ROUNDING = 2.0**-21
_MOST_SHARE, _HARMLESS = 4e-3, 1e-4  # of slack, which is some ten times the real error
_LARGE = 2**16  # beyond an image's side
_MOST_PARTS = 1000  # of a threshold that is taken for a fraction
# Below these, quarters give quarters with no rounding. Only sums and products are sure to, so the others get less room.
_EXACT_TERMS, _EXACT_OTHERS = 2.0**20, 2.0**10


class Estimate(NamedTuple):
    value: torch.Tensor
    slack: torch.Tensor | None = None  # None if it is known to be exact

    @staticmethod
    def rounded(value: torch.Tensor, is_rounded: bool = True) -> Estimate:
        return Estimate(value, value.abs() * _ROUNDING if is_rounded else None)


def slack_as_float(x: torch.Tensor) -> torch.Tensor | None:
    """What float32 takes from an integer or a float64."""
    if x.dtype == torch.float64:
        return slack_of(x.float(), float)
    return None if x.is_floating_point() else (x.float().abs() * _ROUNDING).masked_fill(x.abs() <= LARGEST_EXACT, 0)


def has_lost_digits(number: Estimate, sources: Collection[torch.Tensor], role: str) -> torch.Tensor:
    """As a "term", a "factor" or a "divisor".

    A sum of small whole numbers' shares, such as a letterbox's margin, has only any float32 sum's rounding.
    """
    assert number.slack is not None
    is_lost = number.slack > (number.value.abs() * _MOST_SHARE).clamp(min=_HARMLESS if role == "term" else 0)
    if role == "divisor" or not sources or any(x.dtype == torch.float64 for x in sources):
        return is_lost
    return is_lost & functools.reduce(operator.or_, ((x.abs() > _LARGE).to(is_lost.device) for x in sources))


def is_rounded(number: Any) -> bool:
    """Whether float32 lacks a plain number."""
    return type(number) is float and float(numpy.float32(number)) != number


def slack_of(result: torch.Tensor, function: Callable[..., Any], *operands: Estimate) -> torch.Tensor | None:
    """Its own rounding, and what the slack of each operand does to it."""
    if not result.is_floating_point():
        return None
    values = [one.value for one in operands]
    is_exact = result.abs() < (
        _EXACT_TERMS if function in (operator.add, operator.sub, operator.mul) else _EXACT_OTHERS
    )
    for x in filter(torch.is_floating_point, (*values, result)):
        is_exact = is_exact & ((x * 4).floor() == x * 4)
    slack = (result.abs() * _ROUNDING).masked_fill(is_exact, 0)
    for place, (x, own) in enumerate(operands):
        if own is not None:
            moved = function(*values[:place], x + own, *values[place + 1 :])
            slack = slack + torch.where(own > 0, (moved - result).abs() + result.abs() * _ROUNDING, own)
    return slack


def are_tied(a: Estimate, b: Estimate) -> torch.Tensor | None:
    slacks = [one.slack for one in (a, b) if one.slack is not None]
    return (a.value - b.value).abs() < sum(slacks[1:], slacks[0]) if slacks else None


def cross_products(x: torch.Tensor, y: torch.Tensor, threshold: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """They compare as `x / y` and the threshold do. 7 / 10 >= 0.7 holds in Python, and they need no rounding for it."""
    if type(threshold) not in (int, float) or not abs(threshold) < _MOST_PARTS:
        return None
    top, bottom = Fraction(threshold).limit_denominator(_MOST_PARTS).as_integer_ratio()
    return (torch.where(y < 0, -x, x) * bottom, y.abs() * top) if top / bottom == threshold else None
