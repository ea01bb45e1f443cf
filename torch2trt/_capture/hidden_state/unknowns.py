"""Numbers that differ from call to call. They compute as usual, and tell of each use that is made of them."""

from __future__ import annotations

import datetime
import math
import numbers
import operator
import sys
import threading
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Callable, Collection, Tuple

import numpy
import torch

from ..._base.trees import leaves, map_leaves
from ..isolation.chance import Outside
from ..isolation.model_code import is_model_code, model_stack, running
from ..isolation.system_calls import package_of
from ..isolation.time_limits import source_of
from .lineage import Influence, Lineage, Reaches
from .savers import Savers

Choice = Tuple[int, int, str, int]  # a code object's id, an instruction in it, a source, and how often it came before
Line = Tuple[CodeType, int]
_TIMES = (datetime.date, datetime.timedelta, time.struct_time)
_FOLLOWED = (numbers.Number, numpy.ndarray, numpy.generic, bytes, uuid.UUID, *_TIMES)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_BITWISE = ("lshift", "rshift", "and", "or", "xor")


class Lost(Reaches):
    """An unknown became a plain value, or went to code that takes only those."""


class Copied(str):
    """The source of a tensor's values in NumPy, where a mask may make a shape unknown too."""

    tensor: torch.Tensor


@dataclass
class Course:
    """The choices that one call makes by unknown numbers. Those in `flipped` go the other way."""

    lineage: Lineage
    flipped: Collection[Choice] = ()
    choices: dict[Choice, Influence] = field(default_factory=dict)
    spelt: dict[Line, tuple[str, ...]] = field(default_factory=dict)  # what to write for the unknowns on a line
    written: dict[Line, Influence] = field(default_factory=dict)  # the lines that make text of one
    thread: int | None = None  # the one that is making the call. To others an unknown is only its value
    savers: Savers = field(default_factory=Savers)
    readers: set[tuple[str, str]] = field(default_factory=set)  # each package, and a variable that it has read
    _counts: Counter[Any] = field(default_factory=Counter)

    @property
    def is_running(self) -> bool:
        return self.thread == threading.get_ident()

    def follows(self, source: str, frame: FrameType) -> bool:
        """Whether an unknown's text is unknown to it too."""
        return is_model_code(frame.f_globals) or (package_of(frame), source) in self.readers

    def start(self, flipped: Collection[Choice], spelt: dict[Line, tuple[str, ...]]) -> None:
        self.flipped, self.spelt, self.choices, self.written, self._counts = flipped, spelt, {}, {}, Counter()
        self.savers.start()

    def flips(self, source: str, frame: FrameType) -> bool:
        if not self.is_running:
            return False
        site = id(frame.f_code), frame.f_lasti, source
        choice = (*site, self._counts[site])
        self._counts[site] += 1
        self.choices[choice] = self.lineage.placed(Influence(source))
        return choice in self.flipped

    def spelling(self, source: str) -> str:
        """Other digits to write for an unknown, if this call is to try any. They show whether the text matters."""
        frames = model_stack(sys._getframe()) if self.is_running else []
        line = next(((one.f_code, one.f_lineno) for one in frames if self.follows(source, one)), None)
        if line is None:
            return ""
        self.written.setdefault(line, self.lineage.placed(Influence(source)))
        self._counts[line] += 1
        numbers = self.spelt.get(line, ("",))
        return numbers[(self._counts[line] - 1) % len(numbers)]

    def lose(self, source: str) -> None:
        """It becomes a plain value, whose uses cannot be seen."""
        if self.is_running:
            raise Lost(self.lineage.placed(Influence(source)))

    def text(self, value: str, source: str) -> str:
        text = Text(value)
        text.source, text.course = source, self
        return text if self.is_running else value

    def unknown(self, value: Any, source: str) -> Any:
        if type(plain := value._value if type(value) is Unknown else value) is str:
            return self.text(plain, source)
        if type(value) is not Unknown and not can_be_unknown(value) and not isinstance(source, Outside):
            self.lose(source)
        return value if type(value) is Unknown else Unknown(value, source, self)


def can_be_unknown(value: object) -> bool:
    return isinstance(value, _FOLLOWED)


def computed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function on the values of the unknowns among its arguments. Its result is as unknown."""
    found: list[Unknown] = []

    def known(leaf: Any) -> Any:
        found.append(leaf)
        return leaf._value

    operands = [(one._value, one._source) if type(one) is Unknown else (one, None) for one in args]
    args, kwargs = map_leaves(Unknown, known, (args, kwargs))
    if not found or not found[0]._course.is_running:
        return function(*args, **kwargs)
    source, course = source_of(function, operands, found[0]._source), found[0]._course
    influence = course.lineage.placed(Influence(source))
    try:
        with course.lineage.under(influence):
            result = function(*args, **kwargs)
    except ValueError as error:
        if not (views := [one for one in found if isinstance(one._source, Copied)]) or "read-only" not in str(error):
            raise
        for view in views:  # the write is left out, since nothing may depend on these values
            course.lineage.mark(view._source.tensor, influence)  # type: ignore[attr-defined]
        result = views[0]._value
    tensors = leaves(torch.Tensor, result)
    for tensor in tensors:  # it may be a view
        course.lineage.mark(tensor, influence)
    return result if tensors or result is None or result is NotImplemented else Unknown(result, source, course)


class Unknown:
    """It is no `int`, since Python would then read its value without asking."""

    __slots__ = ("_course", "_source", "_value")

    def __init__(self, value: Any, source: str, course: Course) -> None:
        self._value, self._source, self._course = value, source, course

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._value, name)
        is_fixed = name in ("dtype", "ndim") or (name == "shape" and not isinstance(self._source, Copied))
        return value if is_fixed else Unknown(value, self._source, self._course)

    def __bool__(self) -> bool:
        return bool(self._value) != self._course.flips(self._source, sys._getframe(1))

    def __format__(self, form: str) -> str:
        return self._course.text(self._course.spelling(self._source) or format(self._value, form), self._source)

    def __str__(self) -> str:
        return self._course.text(self._course.spelling(self._source) or str(self._value), self._source)

    def __repr__(self) -> str:
        return self._course.spelling(self._source) or repr(self._value)

    def __iter__(self) -> Any:
        return (Unknown(item, self._source, self._course) for item in iter(self._value))

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(type(target) is not Unknown for target in kwargs.get("out", ())):
            self._course.lose(self._source)
        return computed(getattr(function, method), *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return computed(function, *args, **(kwargs or {}))

    def _shown(self) -> Any:
        """For what makes text of numbers alone."""
        digits = self._course.spelling(self._source) if isinstance(self._value, numbers.Number) else ""
        return self._value if not digits else int(digits) if digits.isdigit() else float(digits)


class Text(str):
    """Shows an unknown. It is a real string to the libraries that take it, and unknown to the model's own tests."""

    __slots__ = ("course", "source")
    course: Course
    source: str

    def __int__(self) -> int:
        self.course.lose(self.source)
        return int(str.__str__(self))

    def __float__(self) -> float:
        self.course.lose(self.source)
        return float(str.__str__(self))

    def __format__(self, form: str) -> str:
        return self.course.text(self.course.spelling(self.source) or str.__format__(self, form), self.source)

    def __hash__(self) -> int:
        """A lookup cannot be answered both ways. The constants of `text in {...}` are tried as spellings."""
        frame = sys._getframe(1)
        if self.course.is_running and self.course.follows(self.source, frame) and not _is_key_to_keep(frame):
            is_in_constants = (
                running(frame).opname in ("CONTAINS_OP", "COMPARE_OP") and running(frame, -1).opname == "LOAD_CONST"
            )
            if not is_in_constants:
                self.course.lose(self.source)
            elif isinstance(self.source, Outside) and type(members := running(frame, -1).argval) is frozenset:
                # What is read has no spellings. With a member's hash it is compared, and that goes both ways.
                return hash(plain if (plain := str.__str__(self)) in members else min(members, key=repr))
        return str.__hash__(self)

    def __radd__(self, other: str) -> str:
        return self.course.text(other + str.__str__(self), self.source)

    def __reduce__(self) -> Any:
        return str, (str.__str__(self),)


def _on_text(name: str) -> Any:
    def method(self: Text, *args: Any, **kwargs: Any) -> Any:
        plain, frame = str.__str__(self), sys._getframe(1)
        answer = getattr(plain, name)(*args, **kwargs)
        if answer is NotImplemented or not self.course.follows(self.source, frame):
            return answer
        if type(answer) is bool:
            return answer != self.course.flips(self.source, frame)
        if type(answer) is not str:
            self.course.lose(self.source)
        return self.course.text(answer, self.source) if type(answer) is str else answer

    return method


def _forward(function: Callable[..., Any]) -> Any:
    return lambda *args, **kwargs: computed(function, *args, **kwargs)


def _reflected(function: Callable[..., Any]) -> Any:
    return lambda right, left: computed(function, left, right)


def _in_place(function: Callable[..., Any]) -> Any:
    """What else is unknown is left as it is, and gets a new value."""
    return lambda self, other: computed(function, self, other) if isinstance(self._source, Copied) else NotImplemented


def _comparison(function: Callable[..., Any]) -> Any:
    def compare(self: Unknown, other: Any) -> Any:
        answer = computed(function, self, other)
        if type(answer) is not Unknown or not isinstance(answer._value, (bool, numpy.bool_)):
            return answer
        return answer._value != self._course.flips(answer._source, sys._getframe(1))

    return compare


def _conversion(function: Callable[..., Any], may_be_key: bool) -> Any:
    def convert(self: Unknown, *args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(1)
        if running(frame).opname == "BINARY_MODULO" or running(frame).argrepr == "%":
            return function(self._shown())  # as in "%d" % n
        plain = function(self._value, *args, **kwargs)
        is_saved = function is numpy.array and self._course.is_running and self._course.savers.only_get(frame)
        if not (may_be_key and _is_key_to_keep(frame)) and not is_saved:
            self._course.lose(self._source)
        return plain

    return convert


def _is_key_to_keep(frame: FrameType) -> bool:
    """It only says where to keep something."""
    return running(frame).opname in ("STORE_SUBSCR", "BUILD_MAP")


def _define_operators() -> None:
    methods: dict[str, Any] = {}
    function: Any
    for name in (*_ARITHMETIC, *_BITWISE):
        function = getattr(operator, f"__{name}__")
        methods[name], methods[f"r{name}"] = _forward(function), _reflected(function)
        methods[f"i{name}"] = _in_place(getattr(operator, f"__i{name}__"))
    for name in ["lt", "le", "eq", "ne", "gt", "ge"]:
        methods[name] = _comparison(getattr(operator, name))
    for name in ["neg", "pos", "abs", "invert", "getitem", "setitem"]:
        methods[name] = _forward(getattr(operator, name))
    for name, function in {"round": round, "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}.items():
        methods[name] = _forward(function)
    methods["call"] = _forward(lambda function, *args, **kwargs: function(*args, **kwargs))
    methods["divmod"], methods["rdivmod"] = _forward(divmod), _reflected(divmod)
    for name, function in {"int": int, "float": float, "complex": complex, "array": numpy.array}.items():
        methods[name] = _conversion(function, False)
    methods["index"], methods["hash"] = _conversion(operator.index, True), _conversion(hash, True)
    for name, method in methods.items():
        setattr(Unknown, f"__{name}__", method)
    for name in ["lt", "le", "eq", "ne", "gt", "ge", "contains", "getitem", "add"]:
        setattr(Text, f"__{name}__", _on_text(f"__{name}__"))
    tests = ["startswith", "endswith", "split", "splitlines", "find", "count"]
    for name in [*tests, "strip", "lower", "upper", "replace", "zfill"]:
        setattr(Text, name, _on_text(name))


_define_operators()
