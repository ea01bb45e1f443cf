"""Finds the Python code that a model runs, since the globals and closures of that code are the model's state too."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import sysconfig
from types import FrameType
from typing import Any, Callable, Iterator, Mapping

from ..locations import call_model

_NEVER = ("torch", "torch2trt", "numpy")
_STANDARD_LIBRARY = (os.path.dirname(functools.__file__) + os.sep, sysconfig.get_path("platstdlib") + os.sep)
_SIGNS_OF_TORCH = ("torch", "nn", "Tensor")


class ControlFlow(BaseException):
    """Stops a call such as `torch.cond`. Under a dispatch mode it would fail, and go on failing for the caller."""


def is_model_code(namespace: Mapping[str, Any]) -> bool:
    """The user's modules and installed ones that use torch, but not those that a `print` or a logger goes through."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__") or ""
    if name.partition(".")[0] in _NEVER or name in sys.builtin_module_names:
        return False
    if "site-packages" in file or "dist-packages" in file:
        return any(sign in namespace for sign in _SIGNS_OF_TORCH)
    return not file.startswith(_STANDARD_LIBRARY)


@contextlib.contextmanager
def first_calls_shown(show: Callable[[FrameType], None]) -> Iterator[None]:
    """Shows each function of the model's just before it first runs in this thread."""
    seen: dict[int, object] = {}

    def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
        if id(frame.f_code) not in seen:
            if _is_control_flow(frame):
                if not isinstance(frame.f_locals.get("pred"), bool):  # which is only Python's `if`
                    raise ControlFlow(f"torch.{frame.f_code.co_name}")
            elif not is_model_code(frame.f_globals):
                seen[id(frame.f_code)] = frame.f_code
            elif _is_for_the_model(frame):
                seen[id(frame.f_code)] = frame.f_code
                show(frame)
        if debugger is None:
            return None
        on_line = debugger(frame, event, argument)
        sys.settrace(on_call)  # coverage.py puts itself back
        return on_line

    debugger = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(debugger)


def apart_from_model(function: Callable[..., Any], *args: Any) -> Any:
    """Calls code of the user's that is no part of the model, so that what it stores is kept."""
    return function(*args)


def _is_control_flow(frame: FrameType) -> bool:
    is_operator = str(frame.f_globals.get("__name__")).startswith("torch._higher_order_ops.")
    return (
        is_operator and frame.f_back is not None and is_model_code(frame.f_back.f_globals) and _is_for_the_model(frame)
    )


def _is_for_the_model(frame: FrameType | None) -> bool:
    """What an import does, such as to fill a registry, happens once and must stay."""
    while frame is not None and frame.f_code.co_name != "<module>" and frame.f_code is not apart_from_model.__code__:
        if frame.f_code is call_model.__code__:
            return True
        frame = frame.f_back
    return False
