"""Finds a moment at which a CUDA graph can be captured without harm to other threads.

During a capture, a wait for the whole device fails in every thread. torch's own waits are held back until it is over.
Those of compiled code cannot be, so a capture starts only while every other thread sleeps.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any, Callable, Iterator

import torch

from .._base import interrupts

_TURN = threading.RLock()
_DEVICE_WAITS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")
# These packages' threads never touch the GPU.
_HARMLESS_PACKAGES = ("ipykernel", "IPython", "tqdm")
# These wait for the device by themselves, perhaps as soon as a frame wakes them.
_CUDA_PACKAGES = ("pycuda", "cupy", "numba.cuda", "jetson_utils", "jetson.utils", "vpi", "pyzed", "warp")
_LOOKS_ASLEEP, _MOST_LOOKS, _NAP_SECONDS = 3, 10, 2e-4


def let_a_capture_end() -> None:
    with _TURN:
        pass


@contextlib.contextmanager
def held_back() -> Iterator[bool]:
    """Gives whether a capture inside the block is safe."""
    if not _TURN.acquire(blocking=False):
        yield False
        return
    waits = {name: getattr(torch._C, name) for name in _DEVICE_WAITS if hasattr(torch._C, name)}
    try:
        vars(torch._C).update({name: _after_the_capture(wait) for name, wait in waits.items()})
        yield _are_out_of_the_way(_others())
    finally:
        vars(torch._C).update(waits)
        _TURN.release()


def _after_the_capture(wait: Callable[..., Any]) -> Callable[..., Any]:
    def held(*arguments: Any) -> Any:
        with _TURN:
            return wait(*arguments)

    return held


def _others() -> list[threading.Thread]:
    def package(thread: threading.Thread) -> str:
        return str(getattr(getattr(thread, "_target", None) or type(thread), "__module__", "")).partition(".")[0]

    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return [thread for thread in others if package(thread) not in _HARMLESS_PACKAGES]


def _are_out_of_the_way(threads: list[threading.Thread]) -> bool:
    if not threads:
        return True
    if interrupts.is_building() or any(name in sys.modules for name in _CUDA_PACKAGES):
        return False
    in_a_row = 0
    for _ in range(_MOST_LOOKS):
        time.sleep(_NAP_SECONDS)  # so that none merely waits for the GIL
        in_a_row = in_a_row + 1 if all(map(_is_asleep, threads)) else 0
        if in_a_row == _LOOKS_ASLEEP:  # a wait that began earlier may sleep too
            return all(frame.f_code.co_name != "synchronize" for frame in sys._current_frames().values())
    return False


def _is_asleep(thread: threading.Thread) -> bool:
    try:
        status = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
    except OSError:  # on Linux it has ended, though Python lists for ever one that it did not start
        return os.path.isdir("/proc/self/task")
    return status.rpartition(b")")[2].split()[0] == b"S"
