"""From the sympy expressions inside torch's symbolic numbers to `Size`."""

from __future__ import annotations

from typing import Any

import sympy

from ..._ir.sizes import Size

_OPS_BY_SYMPY_NAME = {
    name: op
    for op, names in {
        "+": "Add RoundedSum",
        "*": "Mul RoundedProduct",
        "/": "IntTrueDiv FloatTrueDiv RoundedQuotient",
        "//": "FloorDiv CleanDiv",
        "%": "Mod PythonMod RoundedRemainder",
        "**": "Pow PowByNatural FloatPow",
        "sqrt": "RoundedRoot",
        "log": "RoundedLog",
        "log2": "RoundedLog2",
        "max": "Max",
        "min": "Min",
        "==": "Equality",
        "!=": "Unequality",
        "<": "StrictLessThan",
        "<=": "LessThan",
        "and": "And",
        "or": "Or",
        "not": "Not",
        "float": "ToFloat",
        "floor": "floor FloorToInt",
        "ceil": "ceiling CeilToInt",
        "trunc": "TruncToInt",
        "round": "RoundToInt",
    }.items()
    for name in names.split()
}


class UnknownArithmetic(Exception):
    """A size was computed with a function that `Size` does not have."""


class Translation:
    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def define(self, symbol: Any, size: Size) -> None:
        self._known[symbol] = size

    def assertion(self, question: Any, answer: Any) -> Size:
        if answer is sympy.true or answer is sympy.false:
            test: Size = self.of(question if answer else sympy.Not(question))
            return test
        return Size("==", (self.of(question), self.of(answer)))

    def of(self, expr: Any) -> Any:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Number:
            return float(expr)
        if expr is sympy.true or expr is sympy.false:
            return bool(expr)
        if expr not in self._known:
            self._known[expr] = self._of_call(expr)
        return self._known[expr]

    def _of_call(self, expr: Any) -> Any:
        name = type(expr).__name__
        if name in ("StrictGreaterThan", "GreaterThan"):
            return self.of(expr.reversed)
        if name == "OpaqueUnaryFn_sqrt":
            return Size("**", (self.of(expr.args[0]), 0.5))
        if name not in _OPS_BY_SYMPY_NAME:
            raise UnknownArithmetic(f"{name} of a dynamic size is not supported")
        op, args = _OPS_BY_SYMPY_NAME[name], [self.of(arg) for arg in expr.args]
        if op == "**" and isinstance(args[1], int) and args[1] > 0:
            return Size.chain("*", args[:1] * args[1])
        return Size(op, tuple(args)) if len(args) == 1 else Size.chain(op, args)
