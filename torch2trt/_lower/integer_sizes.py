"""Rewrites a size in the few integer operations that TensorRT's shape tensors have."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

from .._sizes import ROUNDINGS, Size, is_float


def integer_form(size: Size) -> Any:
    """One step of rewriting. Float arithmetic becomes a fraction, so the caller must compare the values."""
    first, second = size.args[0], size.args[-1]
    if size.op == "%":
        return first - Size("//", (first, second)) * second
    if size.op == "!=":
        return Size("not", (Size("==", size.args),))
    if size.op == "<=":
        return Size("not", (Size("<", (second, first)),))
    if size.op in ROUNDINGS and (fraction := _fraction(first)):
        top, bottom = fraction
        if size.op == "ceil":
            top = top + bottom - 1
        if size.op == "round":
            top, bottom = top * 2 + bottom, bottom * 2
        return Size("//", (top, bottom))
    return size


def _fraction(size: Any) -> tuple[Any, Any] | None:
    if isinstance(size, float):
        return Fraction(size).limit_denominator(4096).as_integer_ratio()
    if not is_float(size):
        return size, 1
    parts = [_fraction(arg) for arg in size.args]
    if not (parts[0] and parts[-1]):
        return None
    (a, b), (c, d) = parts[0], parts[-1]
    if size.op == "**" and size.args[1] == -1:
        return b, a
    return {"float": (a, b), "*": (a * c, b * d), "/": (a * d, b * c), "+": (a * d + c * b, b * d)}.get(size.op)
