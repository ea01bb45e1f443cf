"""CUDA's driver, for what torch does not offer, or offers too slowly for every call."""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from ctypes import byref, c_void_p
from typing import Any

_NON_BLOCKING = 1


@functools.lru_cache(maxsize=None)
def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def kernel(source: str, name: str) -> c_void_p:
    """The driver compiles the PTX. The result belongs to the current device."""
    module, function = c_void_p(), c_void_p()
    call("cuModuleLoadData", byref(module), source.encode())
    call("cuModuleGetFunction", byref(function), module, name.encode())
    return function


class OwnStream:
    """torch's streams come from a small pool, so one of those may also be some other thread's."""

    def __init__(self) -> None:
        self.handle = c_void_p()
        call("cuStreamCreate", byref(self.handle), _NON_BLOCKING)
        self.address = self.handle.value or 0
        weakref.finalize(self, library().cuStreamDestroy_v2, self.handle).atexit = False
