"""What Python asks about the inputs' values, and about the counts that follow from them.

Capture follows the questions of the first call. One that only a later call asks, as with a threshold that a flag
chooses, may have either answer for other inputs. So it is a choice, like one by an unknown number.
"""

from __future__ import annotations

import itertools
import math
import operator
import sys
from types import FrameType, FunctionType, ModuleType
from typing import Any, Callable, ClassVar

import numpy
import torch

from ..._base.trees import leaves, map_leaves
from ..isolation.messages import goes_only_into_a_message, uses_a_tensors_text
from ..isolation.model_code import instructions, is_model_code, model_lines, model_stack, module_of
from .savers import read_only
from .unknowns import Copied, Course, computed

_TRUTHS = ("__bool__", "__contains__", "is_nonzero", "equal", "allclose")
_VALUES = ("item", "tolist")
_SIZES = ("shape", "size", "numel")
_CASTS = ("__int__", "__float__")
_PARTS = ("__iter__", "unbind", "split", "chunk", "tolist", "__len__")  # Python counts them
_COPIES = ("numpy", "__array__", "__dlpack__")
_NUMBERS = (int, float, numpy.generic)
_TEXTS = ("__repr__", "__format__")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")


class Questions:
    def __init__(self, course: Course, source: Callable[[], str], has_stand_ins: bool) -> None:
        self.are_usual = True  # until the first call is over
        self._course, self._source, self._has_stand_ins = course, source, has_stand_ins
        self._usual: set[int] = set()

    def followed(self, name: str, args: Any, result: Any) -> Any:
        """The result of one of torch's functions, in a form that tells what Python asks of it."""
        if name not in (*_TRUTHS, *_VALUES, *_SIZES, *_PARTS, *_CASTS, *_COPIES, *_TEXTS):
            return result
        lineage, tensors = self._course.lineage, leaves(torch.Tensor, args)
        if name in _PARTS and any(map(lineage.is_counted, tensors)):
            self.note_plain_use()
        if name in _PARTS and name not in _VALUES:
            return result
        if not any(map(lineage.is_counted if name in _SIZES else lineage.is_from_inputs, tensors)):
            return result
        if name in (*_COPIES, *_TEXTS):
            return self._outside_torch(name, tensors[0], result)
        if name in (*_VALUES, *_CASTS) or (name in _SIZES and not self.are_usual):
            self.need_stand_ins()
        if name in _CASTS:
            return result
        subject = name, repr(map_leaves(torch.Tensor, lineage.describe, args))
        if name in _VALUES and not self._is_usual(hash(subject)) and self._course.is_running:
            return map_leaves((int, float), self._unknown, result)  # compiled code would read a real one unseen

        def follow(part: Any, subject: Any) -> Any:
            if isinstance(part, (list, torch.Size)):
                return type(part)([follow(item, (subject, place)) for place, item in enumerate(part)])
            return self.about(subject, part)

        return follow(result, subject)

    def about(self, subject: Any, value: Any) -> Any:
        if type(value) is bool:
            return self._answer(hash(subject), value)
        if type(value) not in (int, float) or not self._course.is_running:
            return value
        if type(value) is int and value.bit_length() > 63:
            return self._course.unknown(value, self._source())
        number: Any = (_ReadInt if type(value) is int else _ReadFloat)(value)
        number.plain, number.subject, number.questions = value, hash(subject), self
        return number

    def calculated(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The result for numbers from the inputs, which is another such."""
        subject = function.__name__, repr(map_leaves(Read, lambda number: (number.subject,), (args, kwargs)))
        args, kwargs = map_leaves(Read, lambda number: number.plain, (args, kwargs))
        result = computed(function, *args, **kwargs)
        if result is None:  # so it has written somewhere
            self.note_plain_use()
        if leaves(numpy.ndarray, result) and self._is_new_use():
            return map_leaves(numpy.ndarray, self._unknown, result)
        places = itertools.count()
        return map_leaves(_NUMBERS, lambda part: self.about((subject, next(places)), _as_pythons(part)), result)

    def given_to_torch(self, arguments: Any) -> Any:
        """A number that only a later call gives it may be any other, where it happens to change nothing."""
        if not leaves(Read, arguments):
            return arguments
        is_new = self._is_new_use()
        return map_leaves(Read, lambda number: self._unknown(number.plain) if is_new else number.plain, arguments)

    def note_plain_use(self) -> None:
        """As in `range(count)`, whose turns cannot be tried."""
        if self._is_new_use():
            self._course.lose(self._source())

    def note_call(self, frame: FrameType, compiled: Any) -> None:
        """Compiled code reads a float without asking. `math` has a stand-in, if it is a global of the model's."""
        if compiled and compiled.__self__ is math and not module_of(frame).startswith("torch"):
            named = map(frame.f_globals.get, frame.f_code.co_names if is_model_code(frame.f_globals) else ())
            gets_one = any(one is math or one is compiled for one in named)  # once this code is known
            if not gets_one and leaves(_ReadFloat, list(frame.f_locals.values())):
                self.note_plain_use()
        elif _is_an_extensions(compiled) and is_model_code(frame.f_globals) and leaves(_ReadFloat, _operands(frame)):
            self.note_plain_use()

    def text(self, digits: str) -> str:
        return self._course.text(digits, self._source()) if self._is_new_use() else digits

    def need_stand_ins(self) -> None:
        """The real `int`, `float` and `math` give plain numbers, so the search starts again with others."""
        if not self._has_stand_ins:
            self._course.lose(self._source())

    def _is_new_use(self) -> bool:
        """Whether the line that runs is more than a message, and is none that the trace has judged."""
        lines = model_lines(frame := sys._getframe()) if self._course.is_running else ()
        return bool(lines) and not self._is_usual(hash(("use", lines))) and not goes_only_into_a_message(frame)

    def _unknown(self, value: Any) -> Any:
        return self._course.unknown(value, self._source())

    def _outside_torch(self, name: str, tensor: torch.Tensor, copy: Any) -> Any:
        """A tensor's text, or its values in NumPy. The trace has judged those of the first call."""
        frame = sys._getframe()
        if not self._course.is_running or self._is_usual(hash(model_lines(frame))):
            return copy
        if not (uses_a_tensors_text(frame) if name in _TEXTS else not self._course.savers.only_get(frame)):
            return read_only(copy)
        if name != "numpy":  # Python and NumPy take only the real thing from the others
            self._course.lose(self._source())
        source = Copied(self._source())
        source.tensor = tensor
        return self._course.unknown(read_only(copy), source)

    def _is_usual(self, question: int) -> bool:
        if self.are_usual:
            self._usual.add(question)
        return question in self._usual

    def _answer(self, question: int, truth: bool) -> bool:
        if self._is_usual(question):
            return truth
        frame = next((one for one in model_stack(sys._getframe()) if is_model_code(one.f_globals)), None)
        return truth != (frame is not None and self._course.flips(self._source(), frame))


class Read:
    """A number from the inputs. It is a real one to torch and to libraries."""

    kind: ClassVar[Any]
    plain: Any
    subject: int  # how it was computed
    questions: Questions

    def through(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.questions.calculated(function, *args, **kwargs)

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            self.questions.note_plain_use()
        return self.through(getattr(function, method), *args, **kwargs)

    def __repr__(self) -> str:
        return self.questions.text(repr(self.plain))

    def __str__(self) -> str:
        return self.questions.text(str(self.plain))

    def __format__(self, form: str) -> str:
        return self.questions.text(format(self.plain, form))

    def __bool__(self) -> Any:
        return self.through(bool, self)

    def __round__(self, digits: Any = None, /) -> Any:
        return self.through(round, self, digits)

    def __hash__(self) -> int:
        self.questions.note_plain_use()
        return hash(self.plain)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.kind, (self.plain,)

    def __int__(self) -> Any:
        self.questions.need_stand_ins()
        self.questions.note_plain_use()
        return int(self.plain)

    def __float__(self) -> Any:
        self.questions.need_stand_ins()
        self.questions.note_plain_use()
        return float(self.plain)


class _ReadInt(numpy.int64, Read):
    """It is no `int`, whose value a float would read without asking, as in `0.5 * count`. torch takes NumPy's too."""

    kind = int

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return int

    @property
    def numerator(self) -> Any:
        """For `fractions`, whose own loops over it must not be answered both ways."""
        return self.__index__()

    def __index__(self) -> Any:
        self.questions.note_plain_use()
        return self.plain

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__index__(), name)


class _ReadFloat(Read, float):
    kind = float

    def conjugate(self) -> Any:
        return self

    real = property(conjugate)

    def hex(self) -> str:
        return self.questions.text(float.hex(self))

    def is_integer(self) -> Any:
        return self.through(float.is_integer, self)

    def as_integer_ratio(self) -> Any:
        return self.through(float.as_integer_ratio, self)


def _is_an_extensions(compiled: Any) -> bool:
    is_a_function = compiled is not None and (compiled.__self__ is None or isinstance(compiled.__self__, ModuleType))
    return is_a_function and str(compiled.__module__).partition(".")[0] not in ("builtins", "torch")


def _operands(frame: FrameType) -> list[Any]:
    """The variables that the running call names, and their neighbours in its statement."""
    steps = [step for step in instructions(frame.f_code) if step.offset < frame.f_lasti]
    own = itertools.takewhile(lambda step: not step.opname.startswith(("STORE", "POP_TOP")), reversed(steps))
    names = leaves(str, [step.argval for step in own if "FAST" in step.opname or "DEREF" in step.opname])
    return list(map(frame.f_locals.get, names))


def _as_pythons(number: Any) -> Any:
    return number.item() if isinstance(number, numpy.generic) else number


def _operator(function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: Read, *others: Any) -> Any:
        others = tuple(
            one.item() if isinstance(one, numpy.generic) and not isinstance(one, Read) else one for one in others
        )
        if not all(issubclass(type(other), (int, float, Read)) for other in others):
            return NotImplemented
        return self.through(function, *((*others, self) if is_reflected else (self, *others)))

    return method


for _name in (*_ARITHMETIC, "lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs", "invert"):
    setattr(Read, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
Read.__rdivmod__ = _operator(divmod, is_reflected=True)  # type: ignore[attr-defined]
for _function in (divmod, math.floor, math.ceil, math.trunc):
    setattr(Read, f"__{_function.__name__}__", _operator(_function))
for _name in _ARITHMETIC:
    setattr(Read, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), is_reflected=True))
# NumPy crashes on a scalar whose first base is not its own, so the order of the bases cannot give Read precedence.
for _name, _method in vars(Read).items():
    if isinstance(_method, FunctionType):
        setattr(_ReadInt, _name, _method)
