"""Makes a dynamic size pass for the number that it is in eager, where Python asks for its class, its text or its hash.

A comparison of sizes gives a real bool, if the model may test that with `is`, or gives it to torch as a flag.
No guard would show a branch on any of those, and a replay finds only one that is taken at a named shape.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from types import CodeType, FrameType
from typing import Any, Callable, ContextManager, Sequence

import torch

from ..._base.errors import Location
from ..isolation.identity_tests import tests_truths_by_identity
from ..isolation.messages import goes_only_into_a_message
from ..isolation.model_code import is_model_code, model_stack, module_of, running
from ..isolation.opaque import MEMOISED
from ..locations import is_installed
from ..patching import patched
from .symbols import Symbols, frozen

PLAIN_KINDS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_KNOWS_SYMBOLS = ("torch", "torch2trt", "sympy")
_GO_BETWEENS = ("abc", "functools", "copy", "dataclasses", "enum", "typing", "collections")


class Disguise:
    def __init__(self, symbols: Symbols, locate: Callable[[], Location], code_run: Sequence[CodeType]) -> None:
        self.hashed_at: Location | None = None  # which raised, though the model may have caught that
        self._symbols, self._locate = symbols, locate
        self._files_with_is = {code.co_filename for code in code_run if tests_truths_by_identity(code)}

    def worn(self) -> ContextManager[None]:
        ways: list[Any] = [
            *((kind, "__getattribute__", self._attribute) for kind in PLAIN_KINDS),
            *((kind, name, self._text) for kind in PLAIN_KINDS for name in ("__repr__", "__str__", "__format__")),
            *((torch.SymInt, name, self._number) for name in ("__int__", "__index__")),
            *((kind, "__hash__", self._hash) for kind in PLAIN_KINDS),
        ]
        if self._files_with_is or self._symbols.decides_truths:
            ways += [(kind, name, self._truth) for kind in (torch.SymInt, torch.SymFloat) for name in _COMPARISONS]
        return patched((kind, name, self._method(getattr(kind, name) or _unhashable, way)) for kind, name, way in ways)

    def _method(self, real: Any, way: Callable[..., Any]) -> Callable[..., Any]:
        def method(number: Any, *args: Any) -> Any:
            if self._symbols.is_inside_torch or not (frame := _asker(sys._getframe(1))):
                return real(number, *args)
            return way(functools.partial(real, number, *args), frame, number, *args)

        return method

    def _attribute(self, real: Callable[[], Any], frame: FrameType, number: Any, name: str) -> Any:
        """`isinstance` falls back on `__class__`."""
        kind = PLAIN_KINDS[type(number)]
        if name == "__class__":
            return kind
        is_lacking = hasattr(kind, name) and not hasattr(type(number), name)
        return getattr(_plain(number), name) if is_lacking else real()

    def _text(self, real: Callable[[], str], frame: FrameType, number: Any, *form: str) -> str:
        with self._symbols.questions_set_aside() if goes_only_into_a_message(frame) else contextlib.nullcontext():
            return format(_plain(number), *form)

    def _number(self, real: Callable[[], int], frame: FrameType, number: Any) -> int:
        """As in `"%d" % n`."""
        step = running(frame)
        is_shown = (step.opname == "BINARY_MODULO" or step.argrepr == "%") and goes_only_into_a_message(frame)
        with self._symbols.questions_set_aside() if is_shown else contextlib.nullcontext():
            return real()

    def _truth(self, real: Callable[[], Any], frame: FrameType, *operands: Any) -> Any:
        """A bool leaves a guard, which arithmetic can do without. A library's `is` counts only in its own file."""
        truth, files = real(), self._files_with_is
        may_be_tested = frame.f_code.co_filename in files or not all(map(is_installed, files))
        is_needed = may_be_tested or self._symbols.decides_truths
        is_an_operand = running(frame, 1).opname.startswith(("BINARY_", "INPLACE_"))
        return bool(truth) if type(truth) is torch.SymBool and is_needed and not is_an_operand else truth

    def _hash(self, real: Callable[[], int], frame: FrameType, number: Any) -> int:
        try:
            return real()
        except TypeError:
            if not _tries_its_cache(frame):
                self.hashed_at = self.hashed_at or self._locate()
            raise


def _asker(frame: FrameType) -> FrameType | None:
    """None for code that is written for symbolic numbers, and for what is no part of the model's call."""
    while module_of(frame).partition(".")[0] in _GO_BETWEENS and frame.f_back:
        frame = frame.f_back
    if module_of(frame).partition(".")[0] in _KNOWS_SYMBOLS:
        return None
    return frame if any(is_model_code(one.f_globals) for one in model_stack(frame)) else None


def _unhashable(number: Any) -> int:
    """As Python does for torch 2.1's, whose `__hash__` is None."""
    raise TypeError(f"unhashable type: {type(number).__name__!r}")


def _plain(number: Any) -> Any:
    return bool(number) if type(number) is torch.SymBool else frozen(number)


def _tries_its_cache(frame: FrameType) -> bool:
    """Code such as einops's calls the same function without its `lru_cache`, if a size cannot be a key."""
    names = frame.f_code.co_names
    named = list(map(frame.f_globals.get, names))
    wrapped = [one.__wrapped__ for one in named if type(one) is MEMOISED]
    has_plain_call = any("__wrapped__" in names or any(one is other for other in named) for one in wrapped)
    return has_plain_call and "CALL" in running(frame).opname
