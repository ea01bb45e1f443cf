"""Makes unknown what a model reads from files and the environment. Any other reading is refused where it is made."""

from __future__ import annotations

import builtins
import contextlib
import functools
import glob
import io
import os
import queue
import sys
from pathlib import Path
from typing import Any, Iterator

import torch

from ..isolation.chance import Outside
from ..isolation.model_code import apart_from_model, diverted, running
from ..isolation.system_calls import asker, asker_of_a_variable, is_used, package_of
from .unknowns import Course, Unknown

_QUESTIONS: dict[Any, tuple[str, ...]] = {
    os.path: ("exists", "isfile", "isdir", "getsize", "getmtime"),
    Path: ("exists", "is_file", "is_dir", "stat"),
    os: ("listdir",),
    glob: ("glob",),
    queue.Queue: ("empty", "qsize"),
    torch.cuda.Event: ("elapsed_time",),
}


class Readings:
    def __init__(self, course: Course) -> None:
        self._course = course
        self._changing: set[str] = set()  # the variables to which a call gives a new value
        self._replaced: dict[str, str | None] = {}  # what this call's had before

    @contextlib.contextmanager
    def followed(self, is_first_call: bool) -> Iterator[None]:
        """What only the first call reads fills a cache. Every call's writes to the environment are undone."""
        questions = dict(_QUESTIONS)
        if psutil := sys.modules.get("psutil"):
            questions[psutil] = ("cpu_percent", "virtual_memory")
            questions[psutil.Process] = ("__init__", "cpu_percent", "memory_info", "memory_percent")
        readers: list[Any] = [
            *((owner, name, self._ask) for owner, names in questions.items() for name in names),
            *((module, "open", self._open) for module in (builtins, io)),
            (queue.Queue, "get", self._get),
            (type(os.environ), "__getitem__", self._variable),
        ]
        try:
            with diverted([(type(os.environ), "__setitem__", self._set), *([] if is_first_call else readers)]):
                yield
        finally:
            while self._replaced:
                key, value = self._replaced.popitem()
                if value is None:
                    os.environ.pop(key, None)
                else:
                    os.environ[key] = value

    def refuse(self, name: str, frame: Any = None) -> None:
        self._course.lose(Outside(f"what {name}() reads"))

    @contextlib.contextmanager
    def _found(self, name: str, is_read: bool) -> Iterator[None]:
        """What the model would do with a file that is missing now cannot be tried."""
        try:
            yield
        except OSError:
            if is_read:
                self.refuse(name)
            raise

    def _ask(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        name, frame = getattr(real, "__name__", ""), sys._getframe()
        with self._found(name, is_used(name, frame)):
            answer = apart_from_model(functools.partial(real, *args, **kwargs))
        if answer is None or not is_used(name, frame):
            return answer
        if not asker(frame):
            self.refuse(name)
        source = Outside(f"what {name}() reads")
        return self._course.text(answer, source) if type(answer) is str else Unknown(answer, source, self._course)

    def _open(self, real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_read = ("r" in mode or {"a", "+"} <= set(mode)) and is_used("open", sys._getframe())
        if is_read and ("b" in mode or not asker(sys._getframe())):
            self.refuse("open")
        with self._found("open", is_read):
            opened = real(file, mode, *args, **kwargs)
        if is_read:
            opened.read = functools.partial(self._ask, opened.read)
            opened.buffer.read1 = lambda size: self.refuse("open")  # by which lines are read
        return opened

    def _get(self, real: Any, *args: Any, **kwargs: Any) -> None:
        """On a forced branch the real one might wait for ever."""
        if is_used("get", sys._getframe()):
            self.refuse("get")

    def _set(self, real: Any, environment: Any, key: str, value: str) -> None:
        if self._replaced.setdefault(key, apart_from_model(environment.get, key)) != value:
            self._changing.add(key)
        apart_from_model(real, environment, key, value)

    def _variable(self, real: Any, environment: Any, key: str) -> str:
        """It is tried both set and not set."""
        try:
            value = apart_from_model(real, environment, key)
        except KeyError:
            value = None
        source = Outside(f"the environment variable {key}")
        if frame := asker_of_a_variable(sys._getframe()) or (key in self._changing and asker(sys._getframe())):
            self._course.readers.add((package_of(frame), source))
            is_required = running(frame).opname.startswith("BINARY")  # as in os.environ[key]
            if not is_required and self._course.flips(source, frame):
                value = "1" if value is None else None
            value = self._course.text(value, source) if isinstance(value, str) else value
        if value is None:
            raise KeyError(key)
        return value  # type: ignore[no-any-return]
