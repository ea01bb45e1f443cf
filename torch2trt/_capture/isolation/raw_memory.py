"""Objects that keep bare numbers, which cannot be marked and followed as Python's own are."""

from __future__ import annotations

import array
import copy
import ctypes
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

RAW_KINDS = (bytearray, array.array, ctypes._SimpleCData, ctypes.Array, ctypes.Structure, SynchronizedBase)


class RawMemory:
    def __init__(self, item: Any, name: str) -> None:
        self.name = name
        self._item = item.get_obj() if isinstance(item, SynchronizedBase) else item
        self._saved = copy.copy(self._item) if isinstance(item, (bytearray, array.array)) else bytes(self._item)

    def has_changed(self) -> bool:
        return bytes(self._item) != bytes(self._saved)

    def restore(self) -> None:
        if not self.has_changed():
            return
        if isinstance(self._saved, bytes):
            ctypes.memmove(ctypes.addressof(self._item), self._saved, len(self._saved))
        else:
            self._item[:] = self._saved
