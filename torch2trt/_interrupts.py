"""Keeps Ctrl-C from being lost in a build, and lets any thread know of it."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from typing import Any, Callable, Iterator


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], bool]]:
    """Raises what the handler of a Ctrl-C raised when the block ends. Gives a function that says whether it will.

    During a build Python runs only in TensorRT's callbacks, such as the logger, whose exceptions TensorRT drops.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    raised: list[BaseException] = []

    def handle(number: int, frame: Any) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            raised.append(error)

    signal.signal(signal.SIGINT, handle)
    try:
        with _arrivals() as has_arrived:
            # Only Python's own handler is known to raise before it has run.
            yield lambda: bool(raised) or (handler is signal.default_int_handler and has_arrived())
    finally:
        if signal.getsignal(signal.SIGINT) is handle:  # a handler may put another in its place
            signal.signal(signal.SIGINT, handler)
        if raised:
            raise raised.pop(0)


@contextlib.contextmanager
def _arrivals() -> Iterator[Callable[[], bool]]:
    """A handler waits for the main thread to run Python, but the signal's number goes to the wakeup file at once."""
    if sys.platform == "win32":
        yield lambda: False
        return
    reader, writer = os.pipe()
    numbers = bytearray()

    def has_arrived() -> bool:
        with contextlib.suppress(BlockingIOError):
            numbers.extend(os.read(reader, 256))
        return signal.SIGINT in numbers

    for end in (reader, writer):
        os.set_blocking(end, False)
    previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    try:
        if previous != -1:  # an event loop needs it
            signal.set_wakeup_fd(previous)
        yield has_arrived
    finally:
        if previous == -1:
            signal.set_wakeup_fd(-1)
        os.close(reader)
        os.close(writer)
