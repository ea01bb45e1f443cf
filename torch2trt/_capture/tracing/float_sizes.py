"""Keeps the model's float arithmetic on sizes in Python's order.

torch hands it to sympy, whose algebra knows no rounding. It makes h * (224 / w) into 224 * h * w**-1, and h * 0.7 * 10
into 7.0 * h, and the floors of those differ from Python's.
"""

from __future__ import annotations

import contextvars
import math
import operator
from typing import Any, Callable, TypeVar

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SymNode  # type: ignore[attr-defined]

T = TypeVar("T")


class _Rounded(sympy.Function):  # type: ignore[misc]
    """One operation in double, of which sympy may know only the sign."""

    is_real = True
    operation: Any
    _torch_handler_name: str  # how torch bounds it, as it does before a remainder

    @classmethod
    def eval(cls, a: Any, b: Any) -> Any:
        return sympy.Float(cls.operation(float(a), float(b))) if a.is_Number and b.is_Number else None

    def _eval_is_extended_positive(self) -> Any:
        return self.operation(*self.args).is_extended_positive

    def _eval_is_extended_nonnegative(self) -> Any:
        return self.operation(*self.args).is_extended_nonnegative


class RoundedSum(_Rounded):
    operation, _torch_handler_name = operator.add, "add"


class RoundedProduct(_Rounded):
    operation, _torch_handler_name = operator.mul, "mul"


class RoundedQuotient(_Rounded):
    operation, _torch_handler_name = operator.truediv, "truediv"


class RoundedRemainder(_Rounded):
    operation, _torch_handler_name = operator.mod, "mod"


class _OfOne(sympy.Function):  # type: ignore[misc]
    """One of `math`'s functions, in double."""

    is_real = True
    operation: Any

    @classmethod
    def eval(cls, a: Any) -> Any:
        return sympy.Float(cls.operation(float(a))) if a.is_Number else None


class RoundedRoot(_OfOne):
    operation = math.sqrt


class RoundedLog(_OfOne):
    operation = math.log


class RoundedLog2(_OfOne):
    operation = math.log2


def applied(function: Any, x: Any, traced: float) -> torch.SymFloat:
    form = next(form for form in _OfOne.__subclasses__() if form.operation is function)
    return torch.SymFloat(SymNode(form(x.node.expr), x.node.shape_env, float, traced))


_FORMS = {
    "add": lambda a, b: RoundedSum(*_number_first(a, b)),
    "sub": lambda a, b: RoundedSum(*_number_first(a, -b)),
    "mul": lambda a, b: RoundedProduct(*_number_first(a, b)),
    "truediv": lambda a, b: a / b if _is_a_power_of_two(b) else RoundedQuotient(a, b),
}


_may_reorder = contextvars.ContextVar("may_reorder", default=False)


def reordering(function: Callable[[], T]) -> T:
    """Calls it with the arithmetic left to sympy, as version 1.0.0 did."""
    context = contextvars.copy_context()
    context.run(_may_reorder.set, True)
    return context.run(function)


def in_pythons_order(is_the_models: Callable[[Any], bool]) -> list[tuple[Any, str, Any]]:
    """Replacements for `patched`. torch's own functions keep the algebra, by which they prove lengths equal."""

    def keeping(form: Any, original: Any) -> Any:
        def method(a: Any, b: Any) -> Any:
            result = original(a, b)
            if result.pytype is float and is_the_models(a):
                result._expr = form(a.expr, b.expr)
            return result

        return method

    def remainder(a: Any, b: Any, original: Any = SymNode.mod) -> Any:
        """torch would first bound both sides, which it cannot do for a root or a logarithm."""
        if float not in (a.pytype, b.pytype) or not is_the_models(a):
            return original(a, b)
        return SymNode(RoundedRemainder(a.expr, b.expr), a.shape_env, float, a.hint % b.hint)

    kept = [(SymNode, name, keeping(form, getattr(SymNode, name))) for name, form in _FORMS.items()]
    return [] if _may_reorder.get() else [*kept, (SymNode, "mod", remainder)]


def _is_a_power_of_two(number: Any) -> bool:
    """To divide by one rounds nothing, and saved calibrations have sympy's form in their digests."""
    return bool(number.is_Number and math.frexp(float(number))[0] == 0.5)


def _number_first(a: Any, b: Any) -> tuple[Any, Any]:
    """The order changes no value. sympy's is the one that saved calibrations have in their digests."""
    return (b, a) if b.is_Number else (a, b)
