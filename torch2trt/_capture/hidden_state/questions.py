"""What Python asks about the inputs' values, and about the counts that follow from them.

Capture follows the questions of the first call. One that only a later call asks, as with a threshold that a flag
chooses, may have either answer for other inputs. So it is a choice, like one by an unknown number.
"""

from __future__ import annotations

import operator
import sys
from types import FunctionType
from typing import Any, Callable, ClassVar

import numpy
import torch

from ..._base.trees import leaves, map_leaves
from ..isolation.messages import is_only_saved, uses_a_tensors_text
from ..isolation.model_code import is_model_code, model_lines, model_stack
from .unknowns import Copied, Course

_TRUTHS = ("__bool__", "__contains__", "is_nonzero", "equal", "allclose")
_VALUES = ("item", "tolist")
_SIZES = ("shape", "size", "numel")
_CASTS = ("__int__", "__float__")
_COPIES = ("numpy", "__array__")
_TEXTS = ("__repr__", "__format__")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class Questions:
    def __init__(self, course: Course, source: Callable[[], str], has_stand_ins: bool) -> None:
        self.are_usual = True  # until the first call is over
        self._course, self._source, self._has_stand_ins = course, source, has_stand_ins
        self._usual: set[int] = set()

    def followed(self, name: str, args: Any, result: Any) -> Any:
        """The result of one of torch's functions, in a form that tells what Python asks of it."""
        if name not in (*_TRUTHS, *_VALUES, *_SIZES, *_CASTS, *_COPIES, *_TEXTS):
            return result
        lineage, tensors = self._course.lineage, leaves(torch.Tensor, args)
        if not any(map(lineage.is_counted if name in _SIZES else lineage.is_from_inputs, tensors)):
            return result
        if name in (*_COPIES, *_TEXTS):
            return self._outside_torch(name, result)
        if name in (*_VALUES, *_CASTS):
            self.need_stand_ins()
        if name in _CASTS:
            return result

        def follow(part: Any, subject: Any) -> Any:
            if isinstance(part, (list, torch.Size)):
                return type(part)([follow(item, (subject, place)) for place, item in enumerate(part)])
            return self.about(subject, part)

        return follow(result, (name, repr(map_leaves(torch.Tensor, lineage.describe, args))))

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

    def need_stand_ins(self) -> None:
        """The real `int`, `float` and `math` give plain numbers, so the search starts again with others."""
        if not self._has_stand_ins:
            self._course.lose(self._source())

    def _outside_torch(self, name: str, copy: Any) -> Any:
        """A tensor's text, or its values in NumPy. The trace has judged those of the first call."""
        frame = sys._getframe()
        is_used = uses_a_tensors_text(frame) if name in _TEXTS else not is_only_saved(frame)
        if not is_used or self._is_usual(hash(model_lines(frame))):
            return copy
        if name != "numpy":  # Python and NumPy take only the real thing from the others
            self._course.lose(self._source())
        return self._course.unknown(copy, Copied(self._source())) if self._course.is_running else copy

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

    def through(self, function: Callable[..., Any], *operands: Any) -> Any:
        subject = function.__name__, *(one.subject if isinstance(one, Read) else repr(one) for one in operands)
        values = (one.plain if isinstance(one, Read) else one for one in operands)
        return self.questions.about(subject, function(*values))

    def __bool__(self) -> Any:
        return self.through(bool, self)

    def __round__(self, digits: Any = None, /) -> Any:
        return self.through(round, self, digits)

    def __hash__(self) -> int:
        return hash(self.plain)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.kind, (self.plain,)

    def __int__(self) -> Any:
        self.questions.need_stand_ins()
        return int(self.plain)

    def __float__(self) -> Any:
        self.questions.need_stand_ins()
        return float(self.plain)


class _ReadInt(numpy.int64, Read):
    """It is no `int`, whose value a float would read without asking, as in `0.5 * count`. torch takes NumPy's too."""

    kind = int
    __array_priority__ = -1.0  # NumPy's scalars leave arithmetic to it, and its arrays do not

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return int

    @property
    def numerator(self) -> Any:
        """For `statistics`, whose own loops over it must not be answered both ways."""
        return self.plain

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__index__(), name)

    def __repr__(self) -> str:
        return repr(self.plain)


class _ReadFloat(Read, float):
    kind = float


def _operator(function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: Read, *others: Any) -> Any:
        others = tuple(
            one.item() if isinstance(one, numpy.generic) and not isinstance(one, Read) else one for one in others
        )
        if not all(issubclass(type(other), (int, float, Read)) for other in others):
            return NotImplemented
        return self.through(function, *((*others, self) if is_reflected else (self, *others)))

    return method


for _name in (*_ARITHMETIC, "lt", "le", "eq", "ne", "gt", "ge", "neg", "abs"):
    setattr(Read, f"__{_name}__", _operator(getattr(operator, _name)))
for _name in _ARITHMETIC:
    setattr(Read, f"__r{_name}__", _operator(getattr(operator, _name), is_reflected=True))
# NumPy crashes on a scalar whose first base is not its own, so the order of the bases cannot give Read precedence.
for _name, _method in vars(Read).items():
    if isinstance(_method, FunctionType):
        setattr(_ReadInt, _name, _method)
