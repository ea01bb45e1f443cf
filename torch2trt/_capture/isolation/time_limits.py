"""Tells a time limit, such as `time.time() - start > 2`, from the other uses of a clock.

An engine has no such limit, and gives what eager gives when it is on time. That is eager's result only if eager keeps
the limit, so each comparison says how long a time it allows, and between which readings.
"""

from __future__ import annotations

import numbers
import operator
import sys
from collections import Counter
from typing import Any, Collection, Sequence

from ..._base.errors import Location
from .model_code import model_lines, model_stack

_MOST_READINGS = 256  # in one call. After those the clock runs, so that a loop which waits for it ends
_SIGNS = {operator.add: 1, operator.sub: -1}


class Timed(str):
    """Names the source of a number that is computed from the readings of one clock during one call."""

    call: object
    starts: float  # how many times it holds the time at which the call started. A duration has 0
    rate: float  # the most that it changes by if the call is held up for a second
    lines: frozenset[Location]  # that read the clock for it

    @staticmethod
    def of(source: str, call: object, starts: float, rate: float, lines: frozenset[Location]) -> Timed:
        timed = Timed(source)
        timed.call, timed.starts, timed.rate, timed.lines = call, starts, rate, lines
        return timed

    def __reduce__(self) -> Any:
        return str, (str.__str__(self),)


class HeldClocks:
    """All but stand still during a call, since a trace or a trial is far slower than the model."""

    def __init__(self, timed_lines: Collection[Location] = ()) -> None:
        self.longest = 0.0  # the real seconds between two readings of one call, on those lines
        self._timed_lines = timed_lines
        self._first_timed: dict[str, float] = {}
        self._call: object = None
        self._first: dict[str, float] = {}
        self._readings: Counter[str] = Counter()

    def read(self, value: float, source: str) -> tuple[float, str]:
        if (call := _current_call()) is not self._call:
            self._call, self._first, self._first_timed, self._readings = call, {}, {}, Counter()
        self._readings[source] += 1
        first, second = self._first.setdefault(source, value), 10**9 if isinstance(value, int) else 1
        lines = frozenset(model_lines(sys._getframe())[:1])
        if not lines.isdisjoint(self._timed_lines):
            self.longest = max(self.longest, (value - self._first_timed.setdefault(source, value)) / second)
        if self._readings[source] > _MOST_READINGS:
            return value, source
        microsecond = 1000 if isinstance(value, int) else 1e-6
        return first + self._readings[source] * microsecond, Timed.of(source, call, 1, second, lines)


def _current_call() -> object:
    frames = model_stack(sys._getframe())
    return frames[-1].f_back if frames else None


class TimeLimit(str):
    """Names the source of a choice that depends only on how long the call has taken so far."""

    seconds: float  # for which the answer stays as it is at the call's start
    lines: frozenset[Location]  # that read the clock for it

    def tighten(self, other: TimeLimit) -> None:
        """So that it stands for another comparison on its line too."""
        self.seconds, self.lines = min(self.seconds, other.seconds), self.lines | other.lines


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
    lines = frozenset(line for source in (of_a, of_b) for line in getattr(source, "lines", ()))
    if function in _SIGNS:
        return Timed.of(first, first.call, starts[0] + _SIGNS[function] * starts[1], rate, lines)
    if function is operator.mul and not (of_a and of_b):
        factor = b if of_a else a
        return Timed.of(first, first.call, sum(starts) * factor, rate * abs(factor), lines)
    if function is operator.truediv and not of_b:
        return Timed.of(first, first.call, starts[0] / b, rate / abs(b), lines)
    if function not in (operator.lt, operator.le, operator.gt, operator.ge) or starts[0] != starts[1] or not rate:
        return plain
    limit = TimeLimit(plain)
    limit.seconds, limit.lines = abs(a - b) / rate, lines
    return limit
