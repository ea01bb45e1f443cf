"""Tells which of some tensors have been written to since a first look, with no copy of them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
from ctypes import c_uint64, c_void_p
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np
import torch

from . import cuda

SOURCE = Path(__file__).with_name("checksum.ptx")
_THREADS, _WORD, _WORDS_PER_ROW = 256, 8, 8192


class HostChecksums:
    def __init__(self, memory: Sequence[torch.Tensor]) -> None:
        """`memory` are flat tensors of bytes."""
        self._memory = memory
        self._first = self._latest = self._sums()

    def mark(self) -> None:
        """No write is ever under way here."""

    def start(self) -> None:
        self._latest = self._sums()

    def changed(self) -> set[int]:
        return {number for number, now in enumerate(self._latest) if now != self._first[number]}

    def _sums(self) -> list[bytes]:
        return [hashlib.sha256(x.numpy().data).digest() for x in self._memory]


class DeviceChecksums:
    """One kernel reads them all, on a stream of its own, and writes its sums to host memory."""

    def __init__(self, memory: Sequence[torch.Tensor]) -> None:
        """`memory` are flat tensors of bytes on one GPU, not all empty. They must stay where they are."""
        self._device = memory[0].device
        rows = [(number, *row) for number, x in enumerate(memory) for row in rows_for(x.data_ptr(), len(x))]
        table = np.array(rows, np.uint64).view(np.int64)
        self._owners, self._table = table[:, 0], torch.from_numpy(table[:, 1:].copy()).to(self._device)
        with torch.cuda.device(self._device):
            self._sums = torch.zeros(len(rows), dtype=torch.int64, device="cpu", pin_memory=True).numpy()
            self._kernel, self._own = _kernel(self._device.index), cuda.OwnStream()
            self._stream, self._marked = torch.cuda.ExternalStream(self._own.address), torch.cuda.Event()
            self._callers = torch.cuda.current_stream()
        self._values = c_uint64(self._table.data_ptr()), c_uint64(self._sums.ctypes.data)
        self._parameters = (c_void_p * 2)(*map(ctypes.addressof, self._values))
        self.mark()
        self.start()
        self._stream.synchronize()
        self._first = self._sums.tobytes()

    def mark(self) -> None:
        """The kernel will wait for what the current stream holds now, and run beside what is enqueued later."""
        if torch._C._cuda_getCurrentRawStream(self._device.index) != self._callers.cuda_stream:
            self._callers = torch.cuda.current_stream(self._device)  # which is slow
        self._marked.record(self._callers)

    def start(self) -> None:
        """`changed` must follow, before the tensors or this object are freed."""
        with torch.cuda.device(self._device):
            self._stream.wait_event(self._marked)
            shape = len(self._sums), 1, 1, _THREADS, 1, 1
            cuda.call("cuLaunchKernel", self._kernel, *shape, 0, self._own.handle, self._parameters, None)

    def changed(self) -> set[int]:
        self._stream.synchronize()
        if self._sums.tobytes() == self._first:
            return set()
        return set(self._owners[self._sums != np.frombuffer(self._first, np.int64)].tolist())


def rows_for(address: int, size: int) -> Iterator[tuple[int, int, int]]:
    """The kernel's table for these bytes. A word that they only partly fill has a row of its own, with a mask."""
    end = address + size
    while address < end:
        skipped = address % _WORD
        filled = min(end - address, _WORD - skipped)
        words = min((end - address) // _WORD, _WORDS_PER_ROW) if filled == _WORD else 1
        yield address - skipped, words, (256**filled - 1) * 256**skipped
        address += words * filled


@functools.lru_cache(maxsize=None)
def _kernel(device: int) -> c_void_p:
    return cuda.kernel(SOURCE.read_text(), "checksum")
