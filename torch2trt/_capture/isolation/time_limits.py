"""Tells a time limit, such as `time.time() - start > 2`, from the other uses of a clock.

An engine has no such limit, and gives what eager gives when it is on time. That is eager's result only if eager is far
from the limit, so each comparison says how long a time it allows.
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
    rate: float  # the most that it changes by if the call is held up for a second

    @staticmethod
    def of(source: str, call: object, starts: float, rate: float) -> Timed:
        timed = Timed(source)
        timed.call, timed.starts, timed.rate = call, starts, rate
        return timed

    def __reduce__(self) -> Any:
        return str, (str.__str__(self),)


class HeldClocks:
    """All but stand still during a call, since a trace or a trial is far slower than the model."""

    def __init__(self) -> None:
        self.longest = 0.0  # the real seconds between two readings of one call
        self._call: object = None
        self._first: dict[str, float] = {}
        self._readings: Counter[str] = Counter()

    def read(self, value: float, source: str) -> tuple[float, str]:
        if (call := _current_call()) is not self._call:
            self._call, self._first, self._readings = call, {}, Counter()
        self._readings[source] += 1
        first, second = self._first.setdefault(source, value), 10**9 if isinstance(value, int) else 1
        self.longest = max(self.longest, (value - first) / second)
        if self._readings[source] > _MOST_READINGS:
            return value, source
        microsecond = 1000 if isinstance(value, int) else 1e-6
        return first + self._readings[source] * microsecond, Timed.of(source, call, 1, second)


def _current_call() -> object:
    frames = model_stack(sys._getframe())
    return frames[-1].f_back if frames else None


class TimeLimit(str):
    """Names the source of a choice that depends only on how long the call has taken so far."""

    seconds: float  # for which the answer stays as it is at the call's start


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
    rates = [getattr(source, "rate", 0) for source in (of_a, of_b)]
    # Two readings that cancel are the ends of one duration. Durations add up.
    rate = max(rates) if all(starts) else sum(rates)
    if function in _SIGNS:
        return Timed.of(first, first.call, starts[0] + _SIGNS[function] * starts[1], rate)
    if function is operator.mul and not (of_a and of_b):
        return Timed.of(first, first.call, starts[0] * b if of_a else starts[1] * a, rate * abs(b if of_a else a))
    if function is operator.truediv and not of_b:
        return Timed.of(first, first.call, starts[0] / b, rate / abs(b))
    if function not in (operator.lt, operator.le, operator.gt, operator.ge) or starts[0] != starts[1] or not rate:
        return plain
    limit = TimeLimit(plain)
    limit.seconds = abs(a - b) / rate
    return limit
