"""Tells a time limit, such as `time.time() - start > 2`, from the other uses of a clock.

An engine has no such limit, and gives what eager gives when it is on time. That is a result which the model may give
on any call, unlike one that depends on the hour or on the time since an earlier call.
"""

from __future__ import annotations

import numbers
import operator
import sys
from collections import Counter
from typing import Any, Sequence

from .model_code import model_stack

_MOST_READINGS = 256  # in one call. After those the clock runs, so that a loop which waits for it ends
_SIGNS = {operator.add: 1, operator.sub: -1}


class Timed(str):
    """Names the source of a number that is computed from the readings of one clock during one call."""

    call: object
    starts: float  # how many times it holds the time at which the call started. A duration has 0

    @staticmethod
    def of(source: str, call: object, starts: float) -> Timed:
        timed = Timed(source)
        timed.call, timed.starts = call, starts
        return timed

    def __reduce__(self) -> Any:
        return str, (str.__str__(self),)


class HeldClocks:
    """All but stand still during a call, since a trace or a trial is far slower than the model."""

    def __init__(self) -> None:
        self._call: object = None
        self._first: dict[str, float] = {}
        self._readings: Counter[str] = Counter()

    def read(self, value: float, source: str) -> tuple[float, str]:
        if (call := _current_call()) is not self._call:
            self._call, self._first, self._readings = call, {}, Counter()
        self._readings[source] += 1
        if self._readings[source] > _MOST_READINGS:
            return value, source
        microsecond = 1000 if isinstance(value, int) else 1e-6
        return self._first.setdefault(source, value) + self._readings[source] * microsecond, Timed.of(source, call, 1)


def _current_call() -> object:
    frames = model_stack(sys._getframe())
    return frames[-1].f_back if frames else None


class TimeLimit(str):
    """Names the source of a choice that depends only on how long the call has taken so far."""


def source_of(function: Any, operands: Sequence[tuple[Any, str | None]], first: str) -> str:
    """Of a function's result. Each operand comes with its source, if it is unknown, and `first` is the first such."""
    plain = str.__str__(first)
    if not isinstance(first, Timed):
        return plain if isinstance(first, TimeLimit) else first

    def fits(value: Any, source: str | None) -> bool:
        is_alike = isinstance(source, Timed) and source == first and source.call is _current_call()
        return is_alike if source else isinstance(value, numbers.Real)

    if len(operands) != 2 or not all(fits(*operand) for operand in operands):
        return plain
    (a, of_a), (b, of_b) = operands
    starts = [getattr(source, "starts", 0) for source in (of_a, of_b)]
    if function in _SIGNS:
        return Timed.of(first, first.call, starts[0] + _SIGNS[function] * starts[1])
    if function is operator.mul and not (of_a and of_b):
        return Timed.of(first, first.call, starts[0] * b if of_a else starts[1] * a)
    if function is operator.truediv and not of_b:
        return Timed.of(first, first.call, starts[0] / b)
    is_ordering = function in (operator.lt, operator.le, operator.gt, operator.ge)
    return TimeLimit(plain) if is_ordering and starts[0] == starts[1] else plain
