"""Lets Ctrl-C end a build at once, though TensorRT may be unable to stop.

The builder releases the GIL, so it runs in a thread while the main one waits. After a Ctrl-C that thread is left to end
by itself, and its result is dropped.
"""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import ctypes
import queue
import sys
import threading
from concurrent import futures
from concurrent.futures import Future
from typing import Any, Callable, TypeVar

T = TypeVar("T")
_POLL = 0.1  # seconds. A signal that another thread receives does not wake the main one
_WAIT_AT_EXIT = 3  # seconds


class Job:
    """Work that the main thread can walk away from. In any other thread it is a plain call."""

    def __init__(self) -> None:
        self.is_abandoned = False
        self.is_quiet = threading.Event()  # it will run no more Python
        self._errands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def run(self, work: Callable[[], T], borrowed: object) -> T:
        """`borrowed` is what `work` points into. It stays alive until that ends."""
        if threading.current_thread() is not threading.main_thread():
            return work()
        outcome: Future[T] = Future()
        arguments = self._work, work, outcome, borrowed
        thread = threading.Thread(None, contextvars.copy_context().run, "torch2trt build", arguments, daemon=True)
        try:
            thread.start()
            while errand := self._next_errand():
                errand()
            thread.join()
        except BaseException:
            self.is_abandoned = True
            raise
        try:
            return outcome.result()
        finally:
            del outcome, arguments  # or an error and its traceback would keep the network in a cycle

    def ask_the_caller(self, function: Callable[[], T], otherwise: T) -> T:
        answer: Future[T] = Future()
        self._errands.put(lambda: answer.set_result(function()))
        while not self.is_abandoned:
            with contextlib.suppress(futures.TimeoutError):
                return answer.result(_POLL)
        return otherwise

    def _work(self, work: Callable[[], T], outcome: Future[T], borrowed: object) -> None:
        _jobs[threading.get_ident()] = self
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            del _jobs[threading.get_ident()], outcome, work, borrowed
            self._errands.put(None)
            self.is_quiet.set()

    def _next_errand(self) -> Callable[[], None] | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._errands.get(timeout=_POLL)


# Those that are running, by thread. Asked for its `Thread`, one of TensorRT's own would be listed for ever.
_jobs: dict[int, Job] = {}
_is_exiting = threading.Event()


def in_the_callers_thread(function: Callable[[], T], otherwise: T) -> T:
    """For a callback that runs the user's code, which may be tied to its thread. `otherwise` is for a Ctrl-C."""
    job = _jobs.get(threading.get_ident())
    return job.ask_the_caller(function, otherwise) if job else function()


def is_abandoned() -> bool:
    """Whether nobody waits for this thread's build any more. Callbacks ask first, so that none runs into the exit."""
    job = _jobs.get(threading.get_ident())
    if job is None or not job.is_abandoned:
        return False
    if _is_exiting.is_set():
        job.is_quiet.set()
        threading.Event().wait()  # Python would end this thread by unwinding it, which aborts inside TensorRT
    return True


def is_building() -> bool:
    return bool(_jobs)


def abandoned_jobs() -> list[Job]:
    return [job for job in _jobs.copy().values() if job.is_abandoned]


def wait_for_abandoned_builds() -> None:
    """They hold GPU memory, and would spoil another build's timings."""
    for job in abandoned_jobs():
        while not job.is_quiet.wait(_POLL):
            pass


@atexit.register
def _leave_builds_behind() -> None:
    _is_exiting.set()
    with contextlib.suppress(KeyboardInterrupt):
        for job in _jobs.copy().values():
            job.is_quiet.wait(_WAIT_AT_EXIT)
    if _jobs and sys.platform == "linux":
        # Once Python has finished, this exits with its status, before TensorRT's and CUDA's state is torn down.
        libc: Any = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
