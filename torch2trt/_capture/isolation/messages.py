"""Follows text forward through the model's bytecode, to tell a log line from a key or a comparison."""

from __future__ import annotations

import dis
import re
import sys
from types import CodeType, FrameType

from ..rewiring import JUMPS, stack_effect
from .model_code import instructions, is_model_code, model_lines, model_stack, module_of, running

_SHOWS_TEXT = re.compile(
    r"p?print|echo|write\w*|debug|info|error|critical|exception|set_(description|postfix)\w*|add_text"
    r"|record_function|range_push|(\w*_)?(print|log|warn|warning|assert|check|require|ensure|expect)(_\w*)?"
)
_SAVES = re.compile(
    r"p?print|debug|info|warn(ing)?|error|log(_\w*)?|(im)?(save|write)\w*|imshow|tofile|dump"
    r"|add_(image|scalar|histogram)s?"
)
_PASSES_TEXT_ON = ("__repr__", "__format__", "__torch_function__", "handle_torch_function")
_ENDS_A_STATEMENT = ("POP_TOP", "BEFORE_WITH", "SETUP_WITH")
_TO_THE_CALLER = ("RETURN_VALUE", "YIELD_VALUE")
_LEAVES_NO_RESULT = ("POP_", "STORE_", "DELETE_", "JUMP_", "END_", "RAISE_", *_ENDS_A_STATEMENT, *_TO_THE_CALLER)
_REARRANGES = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4, "DUP_TOP": 1, "DUP_TOP_TWO": 2, "FOR_ITER": 1}
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


def goes_only_into_a_message(frame: FrameType) -> bool:
    """Whether what this frame is computing ends in a `raise`, or in a statement that prints, logs or asserts.

    Whatever is computed from it is followed too. Any use that is not understood counts against it.
    """
    return _last_holder(frame, _SHOWS_TEXT) is not None


def saving_frame(frame: FrameType) -> FrameType | None:
    """The same for an array, which may go to a file too. It gives the frame that does that."""
    return _last_holder(frame, _SAVES)


def _last_holder(frame: FrameType, callees: re.Pattern[str]) -> FrameType | None:
    for one in model_stack(frame):
        if is_model_code(one.f_globals):
            ends = _ends(one.f_code, instructions(one.f_code).index(running(one)), callees)
            if ends != {"returned"}:
                return None if ends else one
    return None


def uses_a_tensors_text(frame: FrameType) -> bool:
    """Whether the model asks for it for more than a message. torch's own code asks only for its errors."""
    others = (one for one in model_stack(frame) if not module_of(one).startswith("torch2trt."))
    asker = next((one for one in others if one.f_code.co_name not in _PASSES_TEXT_ON), None)
    if asker is None or module_of(asker).partition(".")[0] == "torch":
        return False
    return bool(model_lines(frame)) and not goes_only_into_a_message(frame)


def _ends(code: CodeType, start: int, callees: re.Pattern[str]) -> set[str]:
    """What becomes of an instruction's result, apart from messages: it is "returned", or otherwise "used"."""
    steps, ends = instructions(code), set()
    places = {step.offset: place for place, step in enumerate(steps)}
    start += steps[start].opname == "PRECALL"  # which may make the call by itself
    pending, seen = [(start + 1, 0)], set()  # each instruction, with how much lies above the text on the stack
    while pending:
        place, above = state = pending.pop()
        if state in seen:
            continue
        seen.add(state)
        step, name = steps[place], steps[place].opname
        if name.startswith(_LEAVES_NO_RESULT) and above < _taken(step):
            if name == "STORE_FAST":
                pending += _loads(steps, step.argval)
            elif name in _TO_THE_CALLER:
                ends.add("returned")
            elif name != "RAISE_VARARGS" and not (name in _ENDS_A_STATEMENT and _calls(steps, place - 1, callees)):
                ends.add("used")
        elif name == "SWAP":
            pending.append((place + 1, {0: step.argval - 1, step.argval - 1: 0}.get(above, above)))
        elif above < (step.argval if name == "COPY" else _REARRANGES.get(name, name.startswith("UNPACK"))):
            ends.add("used")
        elif name == "LIST_APPEND" and not above:
            pending.append((place + 1, step.argval - 1))
        elif not name.startswith(("RETURN_", "RAISE_", "RERAISE")):
            if step.opcode in JUMPS:
                pending.append((places[step.argval], max(above + stack_effect(step, True), 0)))
            if not name.startswith(_ALWAYS_JUMPS):
                pending.append((place + 1, max(above + stack_effect(step), 0)))
    return ends


def _taken(step: dis.Instruction) -> int:
    return max(-stack_effect(step), step.opname.startswith((*_ENDS_A_STATEMENT, *_TO_THE_CALLER, "STORE_")))


def _loads(steps: list[dis.Instruction], variable: str) -> list[tuple[int, int]]:
    """From Python 3.13, one instruction may load two variables."""
    found = []
    for place, step in enumerate(steps):
        if "LOAD_FAST" in step.opname and "CLEAR" not in step.opname:
            names = step.argval[::-1] if isinstance(step.argval, tuple) else (step.argval,)
            found += [(place + 1, above) for above, name in enumerate(names) if name == variable]
    return found


def _calls(steps: list[dis.Instruction], call: int, callees: re.Pattern[str]) -> bool:
    """Whether this calls a function with such a name, as `logger.info(...)` does and `info.append(...)` does not."""
    if not steps[call].opname.startswith("CALL"):
        return False
    depth, place = 0, call + 1
    while depth < 1 and place:  # back to where the expression starts
        place -= 1
        depth += stack_effect(steps[place]) - (steps[place].opname == "JUMP_FORWARD")  # only one arm of a choice runs
    callee, depth, bottom = "", 0, 1 + _starts_with_null(steps[place])
    for step in steps[place:call]:
        is_first = not callee and step.opname.startswith("LOAD_")
        if is_first or (step.opname in ("LOAD_ATTR", "LOAD_METHOD") and depth <= bottom):
            callee = str(step.argval)
        depth += stack_effect(step) - (step.opname == "JUMP_FORWARD")
    return bool(callees.fullmatch(callee))


def _starts_with_null(step: dis.Instruction) -> bool:
    """Python 3.11 and 3.12 put one below what is called."""
    return sys.version_info < (3, 13) and (step.opname == "PUSH_NULL" or stack_effect(step) == 2)
