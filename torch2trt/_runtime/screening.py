"""Holds a call's inputs to their rules, with a kernel ahead of the engine.

It is PTX, which the driver compiles, so it needs no compiler. It writes its verdict to host memory, so a call waits for
that alone, and under a CUDA graph makes no further request of the driver.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import time
from ctypes import c_float, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, Mapping, Sequence

import torch

from .._ir.limits import NON_FINITE
from . import cuda
from .input_rules import Rule

_THREADS, _MOST_BLOCKS, _VALUES_PER_THREAD = 256, 1024, 4
_FORMS = {  # how a value is stored, and how it becomes a float
    torch.float32: ("f32", "mov.f32 %value, %stored"),
    torch.float16: ("b16", "cvt.f32.f16 %value, %stored"),
    torch.bfloat16: ("b16", "mov.b32 %value, {0, %stored}"),
    torch.uint8: ("u8", "cvt.rn.f32.u8 %value, %stored"),
    torch.int32: ("s32", "cvt.rn.f32.s32 %value, %stored"),
    torch.int64: ("s64", "cvt.rn.f32.s64 %value, %stored"),
}
_NARROWING = "@%narrows st.global.u32 [%copy], %stored"  # a store takes the low bits
_SPIN_SECONDS, _NAP_SECONDS, _NAPS_PER_QUERY = 5e-4, 5e-5, 1000


class Screen:
    """One engine's. Its rules, counts and addresses go by the inputs' places."""

    def __init__(self, rules: Mapping[int, Rule], device: torch.device) -> None:
        self._checks: dict[int, _Check] = {}
        for place, rule in rules.items():
            with torch.cuda.device(device):
                self._checks[place] = _Check(rule)
        self._awaited: list[_Check] = []
        self._is_pending = False

    def set_counts(self, counts: Sequence[int]) -> None:
        for place, check in self._checks.items():
            check.count = counts[place]
        self._awaited = [check for check in self._checks.values() if check.count and check.rule.can_be_broken]

    def reset(self) -> None:
        if self._is_pending:  # an interrupted call's verdict must not pass for this one's
            torch.cuda.synchronize()
        self._is_pending = True
        for check in self._awaited:
            check.status[0] = check.status[1] = 0

    def launch(self, addresses: Sequence[int], narrow: Mapping[int, int], stream: int, asserts: bool = False) -> None:
        """`narrow` has the addresses for the int32 copies.

        `asserts` is for a caller's own graph. No Python runs when that is replayed.
        """
        for place, check in self._checks.items():
            if check.count:
                check.launch(addresses[place], narrow.get(place, 0), stream, asserts)

    def passes(self) -> bool:
        """Waits for the checks, and not for what follows them."""
        passes = True
        for check in self._awaited:
            if not check.status[0]:
                _wait_for(check.status)
            passes &= not check.status[1]
        self._is_pending = False
        return passes


def _wait_for(status: ctypes.Array[c_uint32]) -> None:
    deadline = time.perf_counter() + _SPIN_SECONDS
    while not status[0] and time.perf_counter() < deadline:
        pass
    for naps in itertools.count(1):
        if status[0]:
            return
        if not naps % _NAPS_PER_QUERY:
            torch.cuda.current_stream().query()  # it raises if the GPU has failed
        time.sleep(_NAP_SECONDS)


class _Check:
    def __init__(self, rule: Rule) -> None:
        self.rule, self.count = rule, 0
        self._status = torch.zeros(2, dtype=torch.int32, device="cpu", pin_memory=True)
        self.status = (c_uint32 * 2).from_address(self._status.data_ptr())  # whether it is done, and has found a fault
        self._blocks_done = torch.zeros(1, dtype=torch.int32, device="cpu").cuda()  # a copy is done when it returns
        self._kernel = _kernel(rule.dtype, torch.cuda.current_device())
        text = f"torch2trt: every value of {rule.name} is {rule.limit}\0".encode()
        self._text = torch.tensor(list(text), dtype=torch.uint8, device="cpu").pin_memory()
        takes = sum(1 << bit for bit, kind in enumerate(NON_FINITE) if kind in rule.limit.takes)
        varying = self._data, self._narrow, self._last, self._report_to = [c_uint64() for _ in range(4)]
        own = c_uint64(self._blocks_done.data_ptr()), c_uint64(self._text.data_ptr())
        self._values: tuple[Any, ...] = *varying, *own, *map(c_float, rule.span), c_uint32(takes)
        self._parameters = (c_void_p * len(self._values))(*[ctypes.addressof(value) for value in self._values])

    def launch(self, address: int, narrow: int, stream: int, asserts: bool) -> None:
        self._data.value, self._narrow.value, self._last.value = address, narrow, self.count - 1
        self._report_to.value = 0 if asserts else self._status.data_ptr()
        blocks = min(-(-self.count // (_THREADS * _VALUES_PER_THREAD)), _MOST_BLOCKS)
        shape = blocks, 1, 1, _THREADS, 1, 1
        cuda.call("cuLaunchKernel", self._kernel, *shape, 0, c_void_p(stream), self._parameters, None)


def source(dtype: torch.dtype) -> str:
    text = Path(__file__).with_name("screen.ptx").read_text()
    fillings = *_FORMS[dtype], str(dtype.itemsize), f"{_NARROWING};" * (dtype == torch.int64)
    for word, filling in zip(("STORED", "TO_FLOAT", "WIDTH", "NARROWING"), fillings):
        text = text.replace(word, filling)
    return text


@functools.lru_cache(maxsize=None)
def _kernel(dtype: torch.dtype, device: int) -> c_void_p:
    return cuda.kernel(source(dtype), "screen")
