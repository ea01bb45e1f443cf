"""Python rejects a traced size in places where it takes an int. A model that catches the error goes another way."""

from __future__ import annotations

import contextlib
import sys
from types import CodeType, FrameType
from typing import Any, Iterator

from ..._base.errors import Location, Problem
from ..isolation.model_code import instructions, is_deliberate
from ..locations import is_installed
from ..rehearsal.runs import Rehearsal, Run
from .translation import UnknownArithmetic

_ADVICE = "A dynamic size is not a Python int while it is traced. Compute this with arithmetic, or fix the axis."


@contextlib.contextmanager
def errors_noted(rehearsal: Rehearsal, in_libraries: bool) -> Iterator[dict[Location, Exception]]:
    """Those that reach a function that may catch them, of the user's or of a library that the model calls."""
    codes = (code for code, _ in rehearsal.sandbox.python_run() if in_libraries or not is_installed(code.co_filename))
    watched = {(code.co_filename, code.co_firstlineno) for code in codes if _may_catch(code)}  # as are their copies
    errors: dict[Location, Exception] = {}

    def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
        on_line = debugger and debugger(frame, event, argument)
        if debugger:
            sys.settrace(on_call)  # coverage.py puts itself back

        def on_event(frame: FrameType, event: Any, argument: Any) -> Any:
            error = argument[1] if event == "exception" else None
            # `Disguise` sees to sizes as keys.
            if isinstance(error, (TypeError, UnknownArithmetic)) and "unhashable" not in str(error):
                errors.setdefault(Location(frame.f_code.co_filename, frame.f_lineno), error)
            if on_line:
                on_line(frame, event, argument)
            return on_event

        return on_event if (frame.f_code.co_filename, frame.f_code.co_firstlineno) in watched else on_line

    vars(on_call)["debugger"] = debugger = sys.gettrace()
    sys.settrace(on_call if watched else debugger)
    try:
        yield errors
    finally:
        sys.settrace(debugger)


@contextlib.contextmanager
def unnoted() -> Iterator[None]:
    """Inside `errors_noted`, for torch's own work, which watching would make several times slower."""
    on_call = sys.gettrace()
    sys.settrace(getattr(on_call, "debugger", on_call))
    try:
        yield
    finally:
        sys.settrace(on_call)


def not_in_eager(errors: dict[Location, Exception], rehearsal: Rehearsal, sample: Run) -> list[Problem]:
    """A problem for each of a trace's errors that eager does not raise on the same line."""
    errors = {line: error for line, error in errors.items() if not is_deliberate(error)}
    if not errors:
        return []
    with errors_noted(rehearsal, in_libraries=True) as usual:
        rehearsal.perform(Run(sample.label, sample.inputs, sample.lengths, is_sample=True))
    what = "This raises only while it is traced, and the model catches it ({}: {})."
    unusual = {line: error for line, error in errors.items() if line not in usual}
    return [Problem(what.format(type(error).__name__, error), line, _ADVICE) for line, error in unusual.items()]


def _may_catch(code: CodeType) -> bool:
    """A `with` block has a handler too. It is left out unless it may be `suppress`, since watching slows a trace."""
    names = [step.opname for step in instructions(code)]
    has_try = "SETUP_FINALLY" in names or names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START")
    return has_try or "suppress" in code.co_names
