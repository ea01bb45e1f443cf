"""Finds the line of the user's model that is running."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import sysconfig
import traceback
from types import FrameType
from typing import Any, Callable, Iterable, Sequence

import numpy
import torch

from .._base.errors import Location

_LIBRARIES = (
    *(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, numpy)),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<__array_function__",
)
_STANDARD_LIBRARY = (os.path.dirname(functools.__file__) + os.sep, sysconfig.get_path("platstdlib") + os.sep, "<frozen")
_MODULE_CALL = torch.nn.Module._call_impl.__name__


def call_model(model: Callable[..., Any], arguments: Any) -> Any:
    """Every run of the model goes through here, which marks where its part of the stack begins."""
    return model(**arguments) if isinstance(arguments, dict) else model(*arguments)


def run_at(locate: Callable[[], Location], function: Callable[..., Any], *args: Any) -> Any:
    """Runs a step of a saved program, which has no frame of its own but remembers its line."""
    return function(*args)


def recorded_location(lines: Sequence[tuple[str, str]], submodule: str) -> Location:
    """`lines` are the files and numbers of a stack, innermost first. It may be from another machine."""
    own = [(file, line) for file, line in lines if _is_users(file) and "-packages/torch/" not in file]
    file, line = (*own, *lines, ("", "0"))[0]
    return Location(file, int(line), submodule)


def submodule_names(model: object) -> dict[int, str]:
    """By each module's id. A function has none."""
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    return {id(module): name for name, module in modules}


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def is_standard(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and not is_installed(file)


@functools.lru_cache(maxsize=1024)
def _is_users(file: str) -> bool:
    return not (file.startswith(_LIBRARIES) or is_standard(file))


class Locator:
    def __init__(self, model: object) -> None:
        self._names = submodule_names(model)

    def here(self) -> Location:
        return self._innermost(traceback.walk_stack(sys._getframe()))

    def of_error(self, error: BaseException) -> Location:
        return self._innermost(reversed(list(traceback.walk_tb(error.__traceback__))))

    def _innermost(self, stack: Iterable[tuple[FrameType, int]]) -> Location:
        frames = list(itertools.takewhile(lambda item: item[0].f_code is not call_model.__code__, stack))
        calls = (frame.f_locals.get("self") for frame, _ in frames if frame.f_code.co_name == _MODULE_CALL)
        submodule = next((self._names[id(module)] for module in calls if id(module) in self._names), "")
        for frame, _ in frames:
            if frame.f_code is run_at.__code__:
                step = frame.f_locals["locate"]()
                return Location(step.file, step.line, ".".join(filter(None, (submodule, step.submodule))))
        # A model made only of torch's own modules has no line of the user's, so torch's forward stands in.
        own = [item for item in frames if _is_users(item[0].f_code.co_filename)]
        for frame, line in own or [item for item in frames if item[0].f_code.co_name == "forward"]:
            return Location(frame.f_code.co_filename, line, submodule)
        return Location(submodule=submodule)
