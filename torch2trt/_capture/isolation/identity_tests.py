"""Finds tests by `is` in the model's bytecode. No stand-in can answer those, or even see them."""

from __future__ import annotations

import dis
from types import CodeType
from typing import Sequence

from .model_code import instructions


def tests_truths_by_identity(code: CodeType) -> bool:
    steps = instructions(code) if any(type(one) is bool for one in code.co_consts) else []
    return any(_is_test(steps, place, truth) for place in range(len(steps)) for truth in (True, False))


def line_comparing_variables(code: CodeType) -> int | None:
    """The first with such as `a is b`, where the right side is no constant, global or attribute."""
    steps = instructions(code)
    for load, step in zip(steps, steps[1:]):
        if _is_by_identity(step) and load.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "BINARY_")):
            return [line for offset, line in dis.findlinestarts(code) if line and offset <= step.offset][-1]
    return None


def _is_by_identity(step: dis.Instruction) -> bool:
    return step.opname == "IS_OP" or step.argrepr in ("is", "is not")


def _is_test(steps: Sequence[dis.Instruction], place: int, truth: bool) -> bool:
    if steps[place].opname != "LOAD_CONST" or steps[place].argval is not truth:
        return False
    return _is_by_identity(steps[place + 1])
