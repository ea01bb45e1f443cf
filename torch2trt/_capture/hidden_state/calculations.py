"""Stand-ins for `int`, `float`, `math`, `json` and NumPy's statistics, which pass an unknown number on as unknown.

Python makes the real ones return plain numbers, whose uses cannot be seen.
"""

from __future__ import annotations

import functools
import json
import math
import statistics
from collections import deque
from types import CodeType, GeneratorType, ModuleType
from typing import Any, Callable, Iterable

import numpy
import torch

from ..._base.trees import leaves, map_leaves
from ..isolation.holders import Global, Holder
from ..isolation.model_code import instructions
from .questions import Read
from .unknowns import Text, Unknown, computed

_STATISTICS = ("mean", "median", "std", "var", "sum", "min", "max", "average", "percentile", "quantile", "round")
_PURE = {
    math: [name for name, value in vars(math).items() if callable(value) and not name.startswith("_")],
    statistics: ["mean", "fmean", "median", "stdev", "pstdev", "variance", "pvariance"],
    numpy: [*_STATISTICS, "nanmean", "clip", "diff", "array", "asarray"],
}


def follow_calculations(holders: Iterable[Holder], code: Iterable[CodeType]) -> None:
    """Among the globals that the model's code names."""
    kinds = {name: kind for name, kind in _KINDS.items() if not any(_tests_identity(one, name) for one in code)}
    for holder in holders:
        if isinstance(holder, Global):
            name = holder.variable
            stand_in = _STAND_INS.get(id(holder.saved[name])) if holder.saved else kinds.get(name)
            if stand_in is not None:
                holder.put(name, stand_in)


def _tests_identity(code: CodeType, name: str) -> bool:
    """As in `type(x) is int`, which no stand-in can pass."""
    steps = instructions(code) if name in code.co_names else []
    return any(
        step.argval == name and (after.opname == "IS_OP" or after.argval in ("is", "is not"))
        for step, after in zip(steps, steps[1:])
    )


def _calculation(real: Callable[..., Any]) -> Callable[..., Any]:
    def calculate(*args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:  # which would be left with plain numbers
            return real(*args, **kwargs)
        args = tuple(list(one) if type(one) is deque or isinstance(one, GeneratorType) else one for one in args)
        if numbers := leaves(Read, (args, kwargs)):
            return numbers[0].through(real, *args, **kwargs)
        return computed(real, *args, **kwargs)

    return calculate


def _member(module: ModuleType, name: str) -> Any:
    """NumPy's other functions would read a number from the inputs without asking."""
    real = getattr(module, name)
    if real is numpy.linalg:
        return _module_like(real, {})
    if module not in (numpy, numpy.linalg) or not callable(real) or isinstance(real, (type, numpy.ufunc)):
        return real

    def calculate(*args: Any, **kwargs: Any) -> Any:
        numbers = leaves(Read, (args, kwargs))
        return numbers[0].through(real, *args, **kwargs) if numbers else real(*args, **kwargs)

    return calculate


def _module_like(module: ModuleType, members: dict[str, Any]) -> ModuleType:
    stand_in = ModuleType(module.__name__)
    vars(stand_in).update(members, __getattr__=functools.partial(_member, module))
    return stand_in


def _text(real: Callable[..., Any]) -> Callable[..., Any]:
    def write(tree: Any, *args: Any, **kwargs: Any) -> Any:
        shown = map_leaves(Unknown, Unknown._shown, tree)
        return real(map_leaves(Read, lambda number: number.plain, shown), *args, **kwargs)

    return write


class _Kind:
    """Stands for a class of numbers, also in `isinstance` and as NumPy's dtype."""

    def __init__(self, real: type) -> None:
        self._real, self.dtype = real, numpy.dtype(real)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            number = args[0].item() if type(args[0]) is torch.Tensor else args[0]
            if isinstance(number, Read):
                return number.through(self._real, number)
        args = tuple(Unknown(str(one), one.source, one.course) if type(one) is Text else one for one in args)
        return computed(self._real, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __instancecheck__(self, item: object) -> bool:
        return isinstance(item, self._real)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._real

    def __hash__(self) -> int:
        return hash(self._real)


def _stand_ins() -> dict[int, Any]:
    """By the id of each real function and module."""
    functions = {
        module: {name: _calculation(getattr(module, name)) for name in names} for module, names in _PURE.items()
    }
    functions[json] = {"dump": _text(json.dump), "dumps": _text(json.dumps)}
    found: dict[int, Any] = {}
    for module, members in functions.items():
        found.update({id(getattr(module, name)): member for name, member in members.items()})
        found[id(module)] = _module_like(module, members)
    return found


_KINDS = {"int": _Kind(int), "float": _Kind(float)}
_STAND_INS = _stand_ins()
