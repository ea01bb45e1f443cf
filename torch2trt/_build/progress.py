"""Shows a long build's progress on one line of a terminal or a notebook, and stops the build if TensorRT can."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from typing import Any, Callable, Iterator, TextIO

from .. import _trt
from .._base import interrupts

_DELAY, _INTERVAL = 1.5, 0.25  # seconds
_USUAL_WIDTH = 100
_LINE = threading.Lock()  # of several builds at once, the first to want the line has it


class Progress:
    def __init__(self, model_name: str) -> None:
        self._model_name, self._start = model_name, time.monotonic()
        self._phases: dict[str, list[int]] = {}  # steps done, and in all
        self._monitor: Any = None  # TensorRT only borrows it

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Goes around the wait for the build. The thread is gone afterwards, or it would prevent CUDA graphs."""
        if not _is_watched(sys.stderr):
            yield
            return
        ended = threading.Event()
        thread = threading.Thread(target=self._draw, args=(sys.stderr, ended), name="torch2trt progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    @contextlib.contextmanager
    def monitoring(self, config: Any, is_interrupted: Callable[[], bool]) -> Iterator[None]:
        """Goes around the build itself."""
        if getattr(config, "progress_monitor", "absent") is not None:  # a custom converter may have set its own
            yield
            return
        self._monitor = config.progress_monitor = _monitor_class()(self._phases, is_interrupted)
        try:
            yield
        finally:
            config.progress_monitor = None

    def _status(self) -> str:
        seconds = time.monotonic() - self._start
        if seconds < _DELAY:
            return ""
        if interrupts.abandoned_jobs():
            return f"Waiting for TensorRT to end an interrupted build: {seconds:.0f} s"
        phases = [f"{name} {done}/{count}" for name, (done, count) in self._phases.copy().items()]
        del phases[1:-1]  # all of them would not fit on a line
        return ", ".join([f"Building {self._model_name}: {seconds:.0f} s", *phases])

    def _draw(self, stream: TextIO, ended: threading.Event) -> None:
        """Leaves the cursor at the start, so that other output replaces the line."""
        while not (self._status() and _LINE.acquire(blocking=False)):
            if ended.wait(_INTERVAL):
                return
        try:
            shown = ""
            while shown or not ended.is_set():
                if (text := "" if ended.is_set() else self._status()) != shown:
                    with contextlib.suppress(OSError, ValueError):  # a terminal that has gone must not spoil the build
                        width = _width(stream) - 1  # a line that wraps cannot be redrawn
                        stream.write(f"\r{text.ljust(len(shown))[:width]}\r")
                        stream.flush()
                shown = text
                ended.wait(_INTERVAL)
        finally:
            _LINE.release()


@functools.lru_cache(maxsize=None)
def _monitor_class() -> Any:
    class Monitor(_trt.library().IProgressMonitor):  # type: ignore[misc]
        """The builder may call it from several threads."""

        def __init__(self, phases: dict[str, list[int]], is_interrupted: Callable[[], bool]) -> None:
            super().__init__()
            self._phases, self._is_interrupted = phases, is_interrupted

        def phase_start(self, name: str, parent: str | None, count: int) -> None:
            self._phases[name] = [0, count]

        def step_complete(self, name: str, step: int) -> bool:
            if phase := self._phases.get(name):
                phase[0] = step + 1
            return not (interrupts.is_abandoned() or self._is_interrupted())

        def phase_finish(self, name: str) -> None:
            self._phases.pop(name, None)

    return Monitor


def _is_watched(stream: Any) -> bool:
    if any(kind.__module__.startswith("ipykernel.") for kind in type(stream).__mro__):
        return True
    try:
        return bool(stream.isatty()) and os.environ.get("TERM") != "dumb"
    except (AttributeError, OSError, ValueError):  # it may be None, closed, or a stand-in that can only write
        return False


def _width(stream: TextIO) -> int:
    try:
        return (os.get_terminal_size(stream.fileno()).columns if stream.isatty() else 0) or _USUAL_WIDTH
    except (AttributeError, OSError, ValueError):
        return _USUAL_WIDTH
