"""Keeps calls that are not real, with fake tensors or forced branches, from acting outside the process."""

from __future__ import annotations

import builtins
import contextlib
import io
import logging
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, Callable, Iterator

import torch

from .model_code import apart_from_model, diverted

FILE_CHANGES = ("remove", "unlink", "rename", "replace", "mkdir", "rmdir", "truncate", "chmod", "link", "symlink")
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT


@contextlib.contextmanager
def files_spared() -> Iterator[None]:
    """What the model writes in this thread goes to a scratch folder, and what it prints or logs goes nowhere."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = _Scratch(folder)
        substitutes: list[tuple[Any, str, Callable[..., Any]]] = [
            *((module, "open", scratch.open) for module in (builtins, io)),
            (os, "open", scratch.open_descriptor),
            *((os, name, _skip) for name in FILE_CHANGES),
            # Up to Python 3.10, pathlib keeps the real functions.
            (Path, "open", lambda real, *args, **kwargs: open(*args, **kwargs)),  # noqa: SIM115
            *((Path, name, _skip) for name in ("mkdir", "unlink", "rename", "replace")),
            *((shutil, name, _skip) for name in ("rmtree", "move", "copy", "copy2", "copyfile", "copytree")),
            (torch, "save", _skip),
            (builtins, "print", _print),
            (warnings, "showwarning", _skip),
            (logging.Logger, "handle", _skip),  # a handler that opens its file now would keep the scratch one
        ]
        if hasattr(cv2 := sys.modules.get("cv2"), "imwrite"):
            substitutes.append((cv2, "imwrite", _skip))
        with diverted(substitutes):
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
            if must_exist:
                apart_from_model(_copy, path, self._copies[path])
        return self._copies.get(path, given)


def _copy(path: str, target: str) -> None:
    if os.path.exists(path):
        Path(target).write_bytes(Path(path).read_bytes() if os.path.isfile(path) else b"")


def _print(real: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(kwargs.get("file"), io.StringIO) and kwargs["file"] not in (sys.stdout, sys.stderr):
        real(*args, **kwargs)


def _skip(real: Any, *args: Any, **kwargs: Any) -> bool:
    return True
