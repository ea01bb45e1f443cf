"""Brings the outputs that Python reads, such as counts and faults, to the host as part of the engine's CUDA graph."""

from __future__ import annotations

import itertools
from ctypes import c_size_t, c_uint64, c_void_p
from typing import Mapping

import torch

from .._ir.signature import Signature
from . import cuda


class Reports:
    """It serves one call at a time, from `begin` to `end`. That waits once, and not once for each."""

    def __init__(self, signature: Signature) -> None:
        self._names = {checks: signature.reports(*checks) for checks in itertools.product((False, True), repeat=2)}
        self._wanted: list[str] = []
        self._on_host: dict[str, torch.Tensor] = {}

    def begin(self, check_int64: bool, check_indices: bool, is_callers_graph: bool) -> None:
        """A caller's own graph can take no wait, so it is left to fail where these are read."""
        self._wanted = [] if is_callers_graph else self._names[check_int64, check_indices]

    def enqueue(self, results: Mapping[str, torch.Tensor], stream: int) -> None:
        for name in self._wanted:
            y = results[name]
            if name not in self._on_host:  # its shape is the same on every call
                self._on_host[name] = torch.empty(y.shape, dtype=y.dtype, device="cpu", pin_memory=True)
            to, size = c_void_p(self._on_host[name].data_ptr()), c_size_t(y.numel() * y.element_size())
            cuda.call("cuMemcpyDtoHAsync_v2", to, c_uint64(y.data_ptr()), size, c_void_p(stream))

    def end(self, results: Mapping[str, torch.Tensor], stream: int | None) -> Mapping[str, torch.Tensor]:
        """The results, with these on the host."""
        if not self._wanted:
            return results
        cuda.call("cuStreamSynchronize", c_void_p(stream))
        return {**results, **{name: self._on_host[name].clone() for name in self._wanted}}
