"""Finds `is True` and `is False` in the model's bytecode. No stand-in can answer those, or even see them."""

from __future__ import annotations

import dis
from types import CodeType
from typing import Sequence

from .model_code import instructions


def tests_truths_by_identity(code: CodeType) -> bool:
    steps = instructions(code) if any(type(one) is bool for one in code.co_consts) else []
    return any(_is_test(steps, place, truth) for place in range(len(steps)) for truth in (True, False))


def _is_test(steps: Sequence[dis.Instruction], place: int, truth: bool) -> bool:
    if steps[place].opname != "LOAD_CONST" or steps[place].argval is not truth:
        return False
    return steps[place + 1].opname == "IS_OP" or steps[place + 1].argrepr in ("is", "is not")
