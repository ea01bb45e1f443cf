"""Shows what a long wait is for, on one line of a terminal or a notebook."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from typing import Any, Callable, Iterator, TextIO

_DELAY, _INTERVAL = 1.5, 0.25  # seconds
_USUAL_WIDTH = 100
_LINE = threading.Lock()  # of several builds at once, the first to want the line has it


@contextlib.contextmanager
def shown(status: Callable[[float], str]) -> Iterator[None]:
    """`status` is given the seconds so far. The thread is gone afterwards, or it would prevent CUDA graphs."""
    if not _is_watched(sys.stderr):
        yield
        return
    start, ended = time.monotonic(), threading.Event()

    def text() -> str:
        seconds = time.monotonic() - start
        return "" if seconds < _DELAY else status(seconds)

    thread = threading.Thread(target=_draw, args=(text, sys.stderr, ended), name="torch2trt progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _draw(status: Callable[[], str], stream: TextIO, ended: threading.Event) -> None:
    """Leaves the cursor at the start, so that other output replaces the line."""
    while not (status() and _LINE.acquire(blocking=False)):
        if ended.wait(_INTERVAL):
            return
    try:
        drawn = ""
        while drawn or not ended.is_set():
            if (text := "" if ended.is_set() else status()) != drawn:
                with contextlib.suppress(OSError, ValueError):  # a terminal that has gone must not spoil the build
                    width = _width(stream) - 1  # a line that wraps cannot be redrawn
                    stream.write(f"\r{text.ljust(len(drawn))[:width]}\r")
                    stream.flush()
            drawn = text
            ended.wait(_INTERVAL)
    finally:
        _LINE.release()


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
