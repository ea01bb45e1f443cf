"""Finds the Python code that a model runs, since the globals and closures of that code are the model's state too."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any, Callable, ContextManager, Dict, Iterable, Iterator, Mapping, Tuple

from ..._base.errors import Location
from ..locations import call_model, is_installed, is_standard
from ..patching import substituted

_CONTROL_FLOW_ADVICE = "Write it with Python's if, or as a loop of a fixed length."
STATE_ADVICE = (
    "Only tensors of a fixed shape are kept between calls. If one starts as None, call the model once first."
    "\nKeep anything else in such a tensor, pass it in as an input, or leave it outside the converted module."
)
# Their objects belong to the whole process, or to what is outside it, and must not be wound back.
SHARED = ("threading", "queue", "multiprocessing", "asyncio", "concurrent", "socket", "io", "_io", "tqdm")
_NEVER = ("torch", "torch2trt", "numpy")
_NOT_THE_MODELS = ("importlib", "ipykernel")
_VALIDATORS = ("torch.nn.", "torch.distributions.")
_SIGNS_OF_TORCH = ("torch", "nn", "Tensor")
Helpers = Dict[int, Tuple[CodeType, Dict[str, Any]]]  # installed code that the model calls, with its globals


class Stopped(BaseException):
    """Ends an eager run, with what is wrong and advice. It is no `Exception`, which the model might catch."""


def is_model_code(namespace: Mapping[str, Any]) -> bool:
    """The user's modules and installed ones that use torch, but not those that a `print` or a logger goes through."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__") or ""
    if name.partition(".")[0] in _NEVER or name in sys.builtin_module_names:
        return False
    return any(sign in namespace for sign in _SIGNS_OF_TORCH) if is_installed(file) else not is_standard(file)


def is_library(namespace: Mapping[str, Any]) -> bool:
    """An installed module that uses no torch."""
    is_never = str(namespace.get("__name__")).partition(".")[0] in _NEVER
    return is_installed(namespace.get("__file__") or "") and not is_never and not is_model_code(namespace)


def model_stack(frame: FrameType | None) -> list[FrameType]:
    """The frames from this one out to the model's call. None for an import, or what a notebook does to show text."""
    frames: list[FrameType] = []
    while frame and frame.f_code is not apart_from_model.__code__ and not module_of(frame).startswith(_NOT_THE_MODELS):
        if frame.f_code is call_model.__code__:
            return frames
        frames.append(frame)
        frame = frame.f_back
    return []


def model_lines(frame: FrameType) -> tuple[Location, ...]:
    """That led here, innermost first."""
    own = (one for one in model_stack(frame) if is_model_code(one.f_globals))
    return tuple(Location(one.f_code.co_filename, one.f_lineno) for one in own)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@functools.lru_cache(maxsize=256)
def instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def running(frame: FrameType, ahead: int = 0) -> dis.Instruction:
    """The frame's instruction, or a neighbour of it."""
    steps = instructions(frame.f_code)
    return steps[sum(step.offset <= frame.f_lasti for step in steps) - 1 + ahead]


def is_deliberate(error: BaseException | None) -> bool:
    """Whether the model raised it, or had torch validate something for it. What an op raises is not."""
    last, is_from_an_op = error and error.__traceback__, False
    while last:
        frame = last.tb_frame
        is_validating = module_of(frame) in ("torch", "torch.overrides") or module_of(frame).startswith(_VALIDATORS)
        is_ours = module_of(frame).startswith("torch2trt.")
        is_from_an_op = not is_model_code(frame.f_globals) and (is_from_an_op or not (is_validating or is_ours))
        if not last.tb_next:
            raises = dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
            return raises and not is_from_an_op and (not is_ours or frame.f_code.co_name == "raise_for_script")
        last = last.tb_next
    return False


def diverted(substitutes: Iterable[tuple[Any, str, Callable[..., Any]]]) -> ContextManager[None]:
    """Like `substituted`, but only for the calls that the model's code leads to."""

    def either(substitute: Callable[..., Any], real: Any, /, *args: Any, **kwargs: Any) -> Any:
        return substitute(real, *args, **kwargs) if model_lines(sys._getframe()) else real(*args, **kwargs)

    return substituted((owner, name, functools.partial(either, how)) for owner, name, how in substitutes)


@contextlib.contextmanager
def first_calls_shown(
    show: Callable[[FrameType], None], helpers: Helpers, show_helper: Callable[[FrameType], bool]
) -> Iterator[None]:
    """Shows each function of the model's just before it first runs in this thread, and fills in `helpers`.

    A helper is shown for as long as `show_helper` asks for that.
    """
    seen: dict[int, object] = {}

    def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
        if id(frame.f_code) not in seen:
            if _is_control_flow(frame):
                if not isinstance(frame.f_locals.get("pred"), bool):  # which is only Python's `if`
                    raise Stopped(f"torch.{frame.f_code.co_name} is not supported", _CONTROL_FLOW_ADVICE)
            elif not is_model_code(frame.f_globals):
                seen[id(frame.f_code)] = frame.f_code
                if _is_helper(frame, helpers):
                    helpers[id(frame.f_code)] = frame.f_code, frame.f_globals
                    if show_helper(frame):
                        del seen[id(frame.f_code)]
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
    """Calls code that is no part of the model, so that what it does is real and is kept."""
    return function(*args)


def _is_helper(frame: FrameType, helpers: Helpers) -> bool:
    if not is_installed(frame.f_code.co_filename) or module_of(frame).partition(".")[0] in _NEVER or not frame.f_back:
        return False
    return id(frame.f_back.f_code) in helpers or is_model_code(frame.f_back.f_globals)


def _is_control_flow(frame: FrameType) -> bool:
    """Such as `torch.cond`. Under a dispatch mode it would fail, and go on failing for the caller."""
    is_operator = module_of(frame).startswith("torch._higher_order_ops.")
    is_operator &= not module_of(frame).endswith(".wrap")  # which only calls, as for an exported `with no_grad()`
    return bool(is_operator and frame.f_back and is_model_code(frame.f_back.f_globals) and _is_for_the_model(frame))


def _is_for_the_model(frame: FrameType) -> bool:
    """What a module's body does, such as to fill a registry, happens once and must stay."""
    names = [one.f_code.co_name for one in model_stack(frame)]
    return bool(names) and "<module>" not in names
