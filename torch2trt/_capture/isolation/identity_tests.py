"""Finds `is None` and `is True` in the model's bytecode. No stand-in can answer those, or even see them."""

from __future__ import annotations

import dis
from types import CodeType, FrameType
from typing import Sequence

from .model_code import instructions, is_model_code, model_stack, running

_PASSES_ON = ("COPY", "DUP_TOP", "NOP")


def tests_truths_by_identity(code: CodeType) -> bool:
    steps = instructions(code) if any(type(one) is bool for one in code.co_consts) else []
    return any(_is_test(steps, place, truth) for place in range(len(steps)) for truth in (True, False))


def is_tested_for_none(frame: FrameType) -> bool:
    """Whether the result of what the model is calling meets `is None`: at once, under a name, or in a caller."""
    for one in (one for one in model_stack(frame) if is_model_code(one.f_globals)):
        steps = instructions(one.f_code)
        start = steps.index(running(one)) + 1
        start += steps[start - 1].opname == "PRECALL"
        while steps[start].opname in _PASSES_ON:
            start += 1
        uses = [start, *_after_loads(steps, steps[start])]
        if any(_is_test(steps, place, None) for place in uses):
            return True
        if not any(steps[place].opname == "RETURN_VALUE" for place in uses):
            return False
    return False


def _after_loads(steps: Sequence[dis.Instruction], step: dis.Instruction) -> list[int]:
    """Of the variable that this step stores, if it does. From Python 3.13, one instruction may name two."""
    if not step.opname.startswith("STORE_"):
        return []
    name = _names(step)[0]
    return [place + 1 for place, one in enumerate(steps) if "LOAD_" in one.opname and _names(one)[-1:] == (name,)]


def _names(step: dis.Instruction) -> tuple[object, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _is_test(steps: Sequence[dis.Instruction], place: int, constant: bool | None) -> bool:
    step = steps[place]
    if step.opname.endswith("_NONE"):
        return constant is None
    if step.opname != "LOAD_CONST" or step.argval is not constant:
        return False
    return steps[place + 1].opname == "IS_OP" or steps[place + 1].argrepr in ("is", "is not")
