"""Notices when the weights that an engine was built from change."""

from __future__ import annotations

import contextlib
import weakref
from typing import Callable, Mapping, Sequence

import torch

from ..._capture.isolation.tensors import place_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # as which a NaN equals itself


class Weights:
    """A write through `.data`, and batch norm's to its statistics, leaves no trace but the values themselves.

    So unless it is told not to, this keeps a copy, and compares it in one or two kernels for each size of element.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], compares_values: bool) -> None:
        self.names, given = list(tensors), list(tensors.values())
        self._owners = [weakref.ref(x) for x in given]
        self._counts_writes = not compares_values
        self._marks = self._marks_of(given)
        self._places = list(map(place_of, given))
        self._memory = list(map(_memory_of, given))  # while it is held, no other tensor can have its address
        groups: dict[torch.dtype, list[int]] = {}
        for number, memory in enumerate(self._memory if compares_values else ()):
            groups.setdefault(memory.dtype, []).append(number)
        self._groups = [(numbers, [self._memory[number] for number in numbers]) for numbers in groups.values()]
        self._copies = [torch.cat(parts) for _, parts in self._groups]
        self._stream = torch.cuda.Stream(given[0].device) if self._groups and given[0].is_cuda else None

    @property
    def are_gone(self) -> bool:
        return any(owner() is None for owner in self._owners)

    def _marks_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        marks = list(map(torch.Tensor.data_ptr, tensors))
        return marks + [0 if x.is_inference() else x._version for x in tensors] if self._counts_writes else marks

    def hold_during(self, tensors: Sequence[torch.Tensor], launch: Callable[[], None]) -> bool:
        """Whether they are unchanged. The values are compared while the GPU runs what `launch` enqueues."""
        if self._marks_of(tensors) != self._marks:
            return False
        if self._stream is not None and torch.cuda.is_current_stream_capturing():  # which cannot wait for an answer
            launch()
            return True
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        launch()
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            return all(torch.equal(torch.cat(parts), copy) for (_, parts), copy in zip(self._groups, self._copies))

    def changed(self, tensors: Sequence[torch.Tensor]) -> set[str]:
        """Which of them. It is slower."""
        found = {number for number, x in enumerate(tensors) if place_of(x) != self._places[number]}
        marks = zip(self._marks_of(tensors), self._marks)
        found |= {number % len(tensors) for number, (now, then) in enumerate(marks) if now != then}
        for (numbers, parts), copy in zip(self._groups, self._copies):
            pairs = zip(numbers, parts, copy.split([len(part) for part in parts]))
            found |= {number for number, now, then in pairs if not torch.equal(now, then)}
        return {self.names[number] for number in found}


def _memory_of(x: torch.Tensor) -> torch.Tensor:
    """A flat view, whatever its strides."""
    span = 1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride())) if x.numel() else 0
    return x.detach().as_strided((span,), (1,)).view(_INTEGERS.get(x.element_size(), torch.int32))
