"""Sizes that depend on the input shapes, as expressions that can be evaluated, saved and lowered."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Iterable, Mapping, Sequence, Tuple, Union

import numpy as np

from .._base.errors import Refused

MOST_VALUES = 1 << 24  # of one size, where each must be looked at
_MOST_LENGTHS = 1 << 20  # of one axis, for a search to be complete
_MOST_COMBINATIONS = 1 << 16  # of several axes
_SAMPLED = 4096


def _to_integer(rounding: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: np.where(np.isfinite(value), rounding(value), 0).astype(np.int64)


def _as_in_math(logarithm: Callable[[float], float]) -> Callable[[Any], Any]:
    """NumPy's own may differ in the last bit."""
    return np.vectorize(lambda value: logarithm(value) if value > 0 else math.nan, otypes=[np.float64])


_OF_ONE_FLOAT: dict[str, Callable[..., Any]] = {
    "float": lambda value: np.asarray(value, np.float64),
    "sqrt": np.sqrt,
    "log": _as_in_math(math.log),
    "log2": _as_in_math(math.log2),
}
ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "*": np.multiply,
    "/": np.true_divide,
    "//": np.floor_divide,
    "%": np.mod,
    "**": np.float_power,
    "max": np.maximum,
    "min": np.minimum,
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    **_OF_ONE_FLOAT,
    **{name: _to_integer(rounding) for name, rounding in ROUNDINGS.items()},
}


@dataclass(frozen=True)
class Size:
    """`op` applied to `args`, which are sizes and numbers; or, with the op "axis", one named dynamic axis."""

    op: str
    args: tuple[Any, ...]

    @staticmethod
    def axis(name: str) -> Size:
        return Size("axis", (name,))

    @staticmethod
    def chain(op: str, operands: Iterable[Any]) -> Any:
        return functools.reduce(lambda left, right: Size(op, (left, right)), operands)

    @functools.cached_property
    def axes(self) -> frozenset[str]:
        if self.op == "axis":
            return frozenset(self.args)
        return frozenset().union(*(arg.axes for arg in self.args if isinstance(arg, Size)))

    def renamed(self, names: Mapping[str, str]) -> Size:
        if self.op == "axis":
            return Size.axis(names.get(self.args[0], self.args[0]))
        return Size(self.op, tuple(arg.renamed(names) if isinstance(arg, Size) else arg for arg in self.args))

    def __add__(self, other: Dim) -> Size:
        return self if other == 0 else Size("+", (self, other))

    def __mul__(self, other: Dim) -> Size:
        return self if other == 1 else Size("*", (self, other))

    def __sub__(self, other: Dim) -> Size:
        return self + other * -1

    def __rsub__(self, other: int) -> Size:
        return self * -1 + other

    def __floordiv__(self, other: Dim) -> Size:
        return self if other == 1 else Size("//", (self, other))

    def __rfloordiv__(self, other: int) -> Size:
        return Size("//", (other, self))

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        if self.op == "axis":
            return str(self.args[0])
        if self.op.isalnum() and self.op not in ("and", "or"):
            return f"{self.op}({', '.join(map(str, self.args))})"
        return f" {self.op} ".join(f"({a})" if isinstance(a, Size) and a.op != "axis" else str(a) for a in self.args)


Dim = Union[int, Size]
Shape = Tuple[Dim, ...]
Lengths = Dict[str, int]


def larger(a: Dim, b: Dim) -> Dim:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else Size("max", (a, b))


def smaller(a: Dim, b: Dim) -> Dim:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else Size("min", (a, b))


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + (b - 1)) // b


def axis_name(tensor_name: str, axis: int) -> str:
    return f"{tensor_name}.shape[{axis}]"


def evaluate(size: Any, lengths: Mapping[str, Any]) -> Any:
    """The value of a size or number, given each axis's length. Lengths may be arrays.

    A range may hold lengths that the model cannot take. Where they make a divisor 0, an integer result is 0.
    """
    if not isinstance(size, Size):
        return size
    if size.op == "axis":
        return lengths[size.args[0]]
    with np.errstate(all="ignore"):
        value = _FUNCTIONS[size.op](*(evaluate(arg, lengths) for arg in size.args))
    return value if value.ndim else value.item()


def all_hold(tests: Sequence[Size], lengths: Mapping[str, Any], count: int) -> Any:
    """Whether every test is true, at each of `count` points. A length is one number for all of them, or an array."""
    return np.all([np.broadcast_to(evaluate(test, lengths), count) for test in (True, *tests)], axis=0)


def is_float(size: Any) -> bool:
    if not isinstance(size, Size):
        return isinstance(size, float)
    return size.op in ("/", "**", *_OF_ONE_FLOAT) or (size.op not in ROUNDINGS and any(map(is_float, size.args)))


def to_lists(size: Any) -> Any:
    return [size.op, *map(to_lists, size.args)] if isinstance(size, Size) else size


def from_lists(saved: Any) -> Any:
    return Size(saved[0], tuple(map(from_lists, saved[1:]))) if isinstance(saved, list) else saved


@dataclass(frozen=True)
class Condition:
    """Something the model assumed of its input shapes at `where`. Each call checks it."""

    test: Size
    where: str


@dataclass
class AxisRanges:
    """The least and greatest length of each dynamic axis."""

    bounds: dict[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def greatest(self) -> dict[str, int]:
        return {name: most for name, (_, most) in self.bounds.items()}

    def grid(self, size: Size) -> tuple[dict[str, Any], bool]:
        """Lengths of the axes that `size` depends on, and whether those are all the combinations there are.

        Where there are too many, it gives a seeded sample, with the corners of the range.
        """
        names = sorted(size.axes)
        bounds = [self.bounds[name] for name in names]
        if math.prod(high - low + 1 for low, high in bounds) <= (_MOST_COMBINATIONS if names[1:] else _MOST_LENGTHS):
            spans = np.meshgrid(*(np.arange(low, high + 1) for low, high in bounds))
            return {name: span.ravel() for name, span in zip(names, spans)}, True
        low, high = np.array(bounds).T
        sample = np.random.default_rng(0).integers(low, high + 1, (_SAMPLED, len(names)))
        steps = np.arange(_SAMPLED // 4)[:, None]  # neighbours show every remainder
        turns = np.array([number + offset for number in _numbers(size) for offset in (-1, 0, 1)], np.int64)[:, None]
        runs = [np.clip(points, low, high) for points in (low + steps, high - steps, turns)]
        return dict(zip(names, np.concatenate([_corners(size, names, low, high), sample, *runs]).T)), False

    def extremes(self, size: Dim) -> tuple[int, int]:
        if not isinstance(size, Size):
            return size, size
        if size.op == "axis":
            return self.bounds[size.args[0]]
        values = evaluate(size, self.grid(size)[0])
        return np.min(values).item(), np.max(values).item()

    def values(self, size: Dim) -> Sequence[int]:
        """The values that `size` can take, in order. Where the range is only sampled, all between its extremes."""
        if not isinstance(size, Size):
            return [size]
        lengths, complete = self.grid(size)
        values: list[int] = np.unique(evaluate(size, lengths)).tolist()
        if complete:
            return values
        if values[-1] - values[0] >= MOST_VALUES:
            what = f"{size} runs from {values[0]:,} to {values[-1]:,}, and at most {MOST_VALUES:,} lengths are checked"
            raise Refused(what, "Narrow min_shapes and max_shapes, or compute the size with //.")
        return range(values[0], values[-1] + 1)


def _numbers(size: Any) -> list[int]:
    """The lengths that a size names, at which it may turn."""
    if isinstance(size, Size):
        return sorted({number for arg in size.args for number in _numbers(arg)})
    return [abs(size)] if isinstance(size, int) and abs(size) < 1 << 62 else []


def _corners(size: Size, names: Sequence[str], low: Any, high: Any) -> Any:
    """All, if they are few. Otherwise those where a size that only rises or falls with each axis is extreme."""
    if 1 << len(names) <= _SAMPLED:
        return np.array(list(itertools.product(*zip(low, high))))
    alone = np.eye(len(names), dtype=bool)
    at_the_top = evaluate(size, dict(zip(names, high)))
    rises = evaluate(size, dict(zip(names, np.where(alone, low, high).T))) <= at_the_top
    return np.where(np.vstack([alone, ~alone, rises, ~rises, rises | True, rises & False]), high, low)
