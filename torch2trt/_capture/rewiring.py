"""Makes chosen Python functions call stand-ins in the place of builtins, for the length of a `with` block.

No namespace changes. A function gets a copy of its code, in which a builtin that is about to be called is a constant.
So `isinstance(x, int)`, `dtype=float` and `class Index(int)` still get the real type, in every thread.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import gc
import math
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any, Iterable, Iterator, Mapping, Sequence

from .patching import patched

_IS_BYTECODE_KNOWN = sys.version_info < (3, 15)
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")
_PUSH_NOTHING = ("POP_", "NOP", "EXTENDED_ARG", "PRECALL")
_MARK = "rewired by torch2trt"  # the last constant of each copy
JUMPS = {*dis.hasjrel, *dis.hasjabs}


@contextlib.contextmanager
def calls_rewired(code_run: Iterable[tuple[CodeType, dict[str, Any]]], stand_ins: Mapping[Any, Any]) -> Iterator[None]:
    """Each code comes with its globals. `stand_ins` is by the real function, of `builtins` or `math`."""
    code_run = list(code_run) if _IS_BYTECODE_KNOWN else []
    rewirer = _Rewirer(stand_ins, [code for code, _ in code_run])
    copies = {id(code): (rewirer.copy(code, namespace), namespace) for code, namespace in code_run}
    copies = {key: pair for key, pair in copies.items() if id(pair[0]) != key}  # with none, the heap is not searched
    found = [(function, *copies[id(function.__code__)]) for function in _functions_with(copies)]
    try:
        with patched((one, "__code__", code) for one, code, namespace in found if one.__globals__ is namespace):
            yield
    finally:
        for function in _functions_with(rewirer.originals):  # closures that were made meanwhile
            function.__code__ = rewirer.originals[id(function.__code__)][0]


def is_rewired(code: CodeType) -> bool:
    return bool(code.co_consts) and code.co_consts[-1] is _MARK


def _functions_with(code_ids: Mapping[int, object]) -> list[FunctionType]:
    everything = gc.get_objects() if code_ids else []
    return [one for one in everything if type(one) is FunctionType and id(one.__code__) in code_ids]


class _Rewirer:
    def __init__(self, stand_ins: Mapping[Any, Any], codes: Sequence[CodeType]) -> None:
        self.originals: dict[int, tuple[CodeType, CodeType]] = {}  # by a copy's id, which it keeps by being held
        self._stand_ins = {id(real): stand_in for real, stand_in in stand_ins.items()}
        self._math = ModuleType("math")
        vars(self._math).update({name: self._stand_ins.get(id(one), one) for name, one in vars(math).items()})
        steps = (step for code in codes for step in dis.get_instructions(code))
        self._assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")}

    def copy(self, code: CodeType, namespace: dict[str, Any]) -> CodeType:
        constants = [self.copy(one, namespace) if type(one) is CodeType else one for one in code.co_consts]
        steps, raw = list(dis.get_instructions(code)), bytearray(code.co_code)
        for place, step in enumerate(steps):
            if step.opname != "LOAD_GLOBAL" or step.argval in self._assigned:
                continue
            real = namespace.get(step.argval, vars(builtins).get(step.argval))
            stand_in = self._stand_in(real, steps, place)
            start = step.offset - 2 * (steps[place - 1].opname == "EXTENDED_ARG")
            room = steps[place + 1].offset - start
            load = _constant_load(len(constants), with_null=stack_effect(step) == 2)
            if stand_in and len(load) <= room:
                raw[start : start + room] = load + bytes([dis.opmap["NOP"], 0]) * ((room - len(load)) // 2)
                constants.append(stand_in)
        if list(map(id, constants)) == list(map(id, code.co_consts)):
            return code
        made = code.replace(co_code=bytes(raw), co_consts=(*constants, _MARK))
        self.originals[id(made)] = code, made
        return made

    def _stand_in(self, real: object, steps: Sequence[dis.Instruction], place: int) -> Any:
        following = next(step for step in steps[place + 1 :] if step.opname != "EXTENDED_ARG")
        if following.opname in _ATTRIBUTE_READS:
            is_followed = real is math and id(vars(math).get(following.argval)) in self._stand_ins
            return self._math if is_followed else None
        return self._stand_ins[id(real)] if id(real) in self._stand_ins and _is_called(steps, place) else None


def _is_called(steps: Sequence[dis.Instruction], place: int) -> bool:
    """Whether the first instruction that reaches down the stack to what this one loads is a call of it."""
    depth = loaded = stack_effect(steps[place])
    resume = 0
    for step in steps[place + 1 :]:
        if step.offset < resume:
            continue
        if depth == loaded and step.opname in ("DUP_TOP", "COPY", "UNPACK_SEQUENCE"):
            return False
        jumps = step.opcode in JUMPS and step.argval > step.offset  # either way ends at the same depth
        resume = step.argval if jumps else 0
        depth += stack_effect(step, jumps)
        if depth < loaded or (depth == loaded and not step.opname.startswith(_PUSH_NOTHING)):
            return depth == 1 and step.opname.startswith("CALL") and "INTRINSIC" not in step.opname
    return False


def stack_effect(step: dis.Instruction, jumps: bool = False) -> int:
    return dis.stack_effect(step.opcode, step.arg, jump=jumps)


def _constant_load(index: int, with_null: bool) -> bytes:
    """From Python 3.11, what is to be called has a null beside it: below at first, and above from 3.13."""
    prefix = [dis.opmap["EXTENDED_ARG"], index >> 8] if index > 255 else []
    load, null = [*prefix, dis.opmap["LOAD_CONST"], index & 255], [dis.opmap["PUSH_NULL"], 0] if with_null else []
    return bytes(load + null if sys.version_info >= (3, 13) else null + load)
