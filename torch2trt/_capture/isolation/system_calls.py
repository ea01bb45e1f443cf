"""Shows where a model acts on what is outside the process, or reads from it, just before it does."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import sys
from types import FrameType
from typing import Any, Callable, Iterator

from ..locations import is_installed
from . import scratch
from .messages import goes_only_into_a_message
from .model_code import SHARED, instructions, is_library, is_model_code, model_lines, model_stack, module_of, running

Handler = Callable[[str, FrameType], None]  # is given the function's name, and the frame that calls or runs it
_OPEN = open
_SYSTEM_EFFECTS = {
    *scratch.FILE_CHANGES,
    *("open", "write", "pwrite", "system", "fork", "posix_spawn", "kill", "killpg", "_exit", "putenv", "unsetenv"),
}
_EFFECT = re.compile(r"write|save|send|publish|^(connect|execute.*|commit|ioctl|fork_exec|start_\w+_thread)$")
_READ = re.compile(
    "(p|im)?read(line|lines|into|all|1|v)?|recv.*|fetch(one|many|all)|execute|grab|retrieve|ioctl|input|fromfile"
    "|l?stat|access|listdir|scandir|system|getloadavg|waitKey"
)
CLOCKS = [f"{name}{unit}" for name in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")]
CALENDARS, TODAY = ("localtime", "gmtime", "strftime", "ctime", "asctime"), ("now", "utcnow", "today")
_TIME_TELLERS = {*CLOCKS, *CALENDARS, *TODAY}
_HARMLESS_OWNERS = ("builtins", "_io", "_csv", "torch", "numpy")
_HAND_OVERS = {  # to another thread or process, or to code that writes natively
    ("queue", "put"),
    ("multiprocessing.queues", "put"),
    ("concurrent.futures.thread", "submit"),
    ("concurrent.futures.process", "submit"),
    ("torch.serialization", "save"),
    ("h5py._hl.files", "make_fid"),
}
_RECEIPTS = {
    *(("queue", name) for name in ("get", "empty", "qsize")),
    ("h5py._hl.files", "make_fid"),
    ("torch.cuda.streams", "elapsed_time"),
}
_WATCHED_NAMES = {"__getitem__", *(name for _, name in _HAND_OVERS | _RECEIPTS)}
_READS_SOURCE = ("linecache", "tokenize", "inspect", "logging", "torch._dynamo")
_GO_BETWEENS = ("torch2trt", "os", "pathlib", "collections")
_FILLS_AN_OBJECT = re.compile("read|load|recv|ioctl|refresh|merge_from")


@contextlib.contextmanager
def watched(
    on_read: Handler, on_effect: Handler = lambda name, frame: None, on_call: Callable[..., None] | None = None
) -> Iterator[None]:
    """Python drops a profiler that raises. So a fault in the watching is raised only at the end, and it goes on."""
    faults: list[Exception] = []

    def watch(frame: FrameType, event: str, function: Any) -> None:
        try:
            notice(frame, event, function)
        except Exception as fault:  # the handlers' own verdicts are no `Exception`
            faults.append(fault)

    def notice(frame: FrameType, event: str, function: Any) -> None:
        if on_call and event in ("call", "c_call"):
            on_call(frame, function if event == "c_call" else None)  # Python 3.12 gives what a generator is thrown
        if event == "c_call":
            name, is_open = function.__name__, function is _OPEN
            if _tells_the_time(function) and answers_the_model(frame) and not goes_only_into_a_message(frame):
                on_read(name, frame)  # the library keeps it where no stand-in could be put
            if not (is_open or name in _SYSTEM_EFFECTS or _may_matter(name)) or frame.f_globals is vars(scratch):
                return
            acts = module_of(frame) != "tokenize" and (is_open or _has_effect(function))
            reads = is_open or bool(
                _READ.fullmatch(name) and not isinstance(function.__self__, (io.StringIO, io.BytesIO))
            )
        elif event == "call" and (name := frame.f_code.co_name) in _WATCHED_NAMES:
            acts, reads = (module_of(frame), name) in _HAND_OVERS, (module_of(frame), name) in _RECEIPTS
            if frame.f_globals is vars(os) and asker_of_a_variable(frame):
                name, reads = "getenv", True
        else:
            return
        if acts:
            on_effect(name, frame)
        if reads and is_used(name, frame):
            on_read(name, frame)

    profiler: Any = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(profiler if callable(profiler) else None)
        if profiler and not callable(profiler):  # cProfile's
            profiler.enable()
    if faults:
        raise faults[0]


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Inside `watched`, for torch's own work, which watching would make several times slower."""
    watch = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(watch)


def asker(frame: FrameType) -> FrameType | None:
    """The model's frame that gets the answer as it is, with no library between."""
    first = _first_asker(frame)
    return first if first and is_model_code(first.f_globals) else None


def asker_of_a_variable(frame: FrameType) -> FrameType | None:
    """The user's frame, or that of a library that answers it. An installed model's are settings, like torch's flags."""
    first, lines = _first_asker(frame), model_lines(frame)
    is_for_the_user = first and lines and not is_installed(lines[0].file)
    return first if first and is_for_the_user and (is_model_code(first.f_globals) or answers_the_model(first)) else None


def answers_the_model(frame: FrameType) -> bool:
    """Whether it is a library's, in a call whose result the model uses. A progress bar's state is opaque anyway."""
    return is_library(frame.f_globals) and package_of(frame) not in SHARED and is_used("", frame)


def package_of(frame: FrameType) -> str:
    return module_of(frame).partition(".")[0]


def _first_asker(frame: FrameType) -> FrameType | None:
    return next((one for one in model_stack(frame) if package_of(one) not in _GO_BETWEENS), None)


def is_used(name: str, frame: FrameType) -> bool:
    """Whether the model can learn what is read. A call whose result it drops, such as `savefig`, reads for itself."""
    for one in model_stack(frame):
        if module_of(one).startswith(_READS_SOURCE):
            return False
        if not is_model_code(one.f_globals):
            name = name if module_of(one).startswith("torch2trt.") else one.f_code.co_name
        elif (after := _next_step(one)) != "RETURN_VALUE":
            return after != "POP_TOP" or bool(_FILLS_AN_OBJECT.search(name))
    return bool(model_stack(frame))


def _next_step(frame: FrameType) -> str:
    step = running(frame, 1)
    offset = step.argval if step.opname == "JUMP_FORWARD" else step.offset
    return next(one.opname for one in instructions(frame.f_code) if one.offset == offset)


@functools.lru_cache(maxsize=None)
def _may_matter(name: str) -> bool:
    return bool(name.startswith("exec") or _EFFECT.search(name) or _READ.fullmatch(name))


def _tells_the_time(function: Any) -> bool:
    """A date's own `time()` and `strftime()` do not."""
    return function.__name__ in _TIME_TELLERS and (function.__module__ == "time" or isinstance(function.__self__, type))


def _has_effect(function: Any) -> bool:
    module = function.__module__ or type(function.__self__).__module__
    if module == os.name:
        return function.__name__ in _SYSTEM_EFFECTS or function.__name__.startswith("exec")
    if not _EFFECT.search(function.__name__):
        return False
    is_unbound = function.__self__ is None and function.__module__ is None  # as OpenCV's are
    return is_unbound or not (module.partition(".")[0] in _HARMLESS_OWNERS or isinstance(function.__self__, io.IOBase))
