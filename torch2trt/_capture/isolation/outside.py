"""Keeps calls that are not real, with fake tensors or forced branches, from acting outside the process."""

from __future__ import annotations

import builtins
import contextlib
import io
import logging
import os
import re
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from types import FrameType
from typing import Any, Callable, Iterator

import torch

from ..._base.errors import Location
from ..locations import call_model
from ..patching import patched
from .model_code import is_model_code

_FILE_CHANGES = ("remove", "unlink", "rename", "replace", "mkdir", "rmdir", "truncate", "chmod", "link", "symlink")
_OPEN = open
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_SYSTEM_CALLS = {*_FILE_CHANGES, "open", "write", "pwrite", "system", "fork", "posix_spawn", "kill", "killpg", "_exit"}
_NATIVE_EFFECT = re.compile("write|save|send|publish|^(connect|execute.*|commit|ioctl|fork_exec|start_\\w+_thread)$")
_HARMLESS_OWNERS = ("builtins", "_io", "torch", "numpy")
_HAND_OVERS = {  # to another thread or process, or to code that writes natively
    ("queue", "put"),
    ("multiprocessing.queues", "put"),
    ("concurrent.futures.thread", "submit"),
    ("concurrent.futures.process", "submit"),
    ("torch.serialization", "save"),
    ("h5py._hl.files", "make_fid"),
}


class Escapes(BaseException):
    """Stops a call just before it acts. It is no `Exception`, which the model might catch."""

    def __init__(self, function: str, location: Location) -> None:
        super().__init__(function)
        self.location = location


@contextlib.contextmanager
def files_spared() -> Iterator[None]:
    """What the model writes in this thread goes to a scratch folder, and what it prints or logs goes nowhere."""
    thread = threading.get_ident()

    def diverted(real: Any, substitute: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and _model_lines(sys._getframe(1)):
                return substitute(real, *args, **kwargs)
            return real(*args, **kwargs)

        return call

    with tempfile.TemporaryDirectory() as folder:
        scratch = _Scratch(folder)
        substitutes: list[tuple[Any, str, Callable[..., Any]]] = [
            *((module, "open", scratch.open) for module in (builtins, io)),
            (os, "open", scratch.open_descriptor),
            *((os, name, _skip) for name in _FILE_CHANGES),
            # Up to Python 3.10, pathlib keeps the real functions.
            (Path, "open", lambda real, *args, **kwargs: open(*args, **kwargs)),  # noqa: SIM115
            *((Path, name, _skip) for name in ("mkdir", "unlink", "rename", "replace")),
            *((shutil, name, _skip) for name in ("rmtree", "move", "copy", "copy2", "copyfile", "copytree")),
            (torch, "save", _skip),
            (builtins, "print", _print),
            (logging.Logger, "handle", _skip),  # a handler that opens its file now would keep the scratch one
        ]
        if hasattr(cv2 := sys.modules.get("cv2"), "imwrite"):
            substitutes.append((cv2, "imwrite", _skip))
        with patched((owner, name, diverted(getattr(owner, name), how)) for owner, name, how in substitutes):
            yield


class _Scratch:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._copies: dict[str, str] = {}

    def open(self, real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not isinstance(file, int):
            file = self._path(file, bool(set(mode) & set("wax+")), "r" in mode)
        return real(file, mode, *args, **kwargs)

    def open_descriptor(self, real: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        return real(self._path(path, bool(flags & _WRITING_FLAGS), not flags & os.O_CREAT), flags, *args, **kwargs)

    def _path(self, given: Any, is_written: bool, must_exist: bool) -> Any:
        path = os.path.abspath(os.fsdecode(given))
        if is_written and path not in self._copies:
            self._copies[path] = os.path.join(self._folder, str(len(self._copies)))
            if must_exist and os.path.exists(path):
                with io.FileIO(path) as source, io.FileIO(self._copies[path], "w") as copy:
                    copy.write(source.readall() if os.path.isfile(path) else b"")
        return self._copies.get(path, given)


class Effects:
    """Any effect that `files_spared` cannot divert is allowed only on the lines where a real call has one."""

    def __init__(self) -> None:
        self._usual: set[tuple[Location, ...]] = set()
        self._is_forced = False

    @contextlib.contextmanager
    def watched(self, is_forced: bool) -> Iterator[None]:
        self._is_forced = is_forced
        profiler: Any = sys.getprofile()
        sys.setprofile(self._watch)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if profiler and not callable(profiler):  # cProfile's
                profiler.enable()

    def _watch(self, frame: FrameType, event: str, function: Any) -> None:
        if (
            event == "c_call"
            and _has_effect(function)
            and frame.f_globals.get("__name__") not in (__name__, "tokenize")
        ):
            name = function.__name__
        elif event == "call" and (frame.f_globals.get("__name__"), frame.f_code.co_name) in _HAND_OVERS:
            name = frame.f_code.co_name
        else:
            return
        lines = _model_lines(frame)
        if not self._is_forced:
            self._usual.add(lines)
        elif lines and lines not in self._usual:
            raise Escapes(name, lines[0])


def _print(real: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(kwargs.get("file"), io.StringIO) and kwargs["file"] not in (sys.stdout, sys.stderr):
        real(*args, **kwargs)


def _skip(real: Any, *args: Any, **kwargs: Any) -> bool:
    return True


def _has_effect(function: Any) -> bool:
    if function is _OPEN:  # under a name of its own, as in tarfile
        return True
    module = function.__module__ or type(function.__self__).__module__
    if module == os.name:
        return function.__name__ in _SYSTEM_CALLS or function.__name__.startswith("exec")
    if not _NATIVE_EFFECT.search(function.__name__):
        return False
    is_unbound = function.__self__ is None and function.__module__ is None  # as OpenCV's are
    return is_unbound or not (module.partition(".")[0] in _HARMLESS_OWNERS or isinstance(function.__self__, io.IOBase))


def _model_lines(frame: FrameType | None) -> tuple[Location, ...]:
    """That led here, innermost first. None did to what an import writes, or what a notebook does to show text."""
    lines: list[Location] = []
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith(("importlib", "ipykernel")):
        if frame.f_code is call_model.__code__:
            return tuple(lines)
        if is_model_code(frame.f_globals):
            lines.append(Location(frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return ()
