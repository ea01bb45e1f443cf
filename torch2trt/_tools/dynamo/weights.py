"""Notices when the weights that an engine was built from change."""

from __future__ import annotations

import weakref
from typing import Callable, Mapping, Sequence

import torch

from ..._capture.isolation.tensors import place_of
from ..._runtime.checksums import DeviceChecksums, HostChecksums
from .graph import Values, picker


class Weights:
    """A write through `.data`, and batch norm's to its statistics, leaves no trace but the values themselves.

    So unless it is told not to, this compares their checksums.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], compares_values: bool) -> None:
        self._names, given = list(tensors), list(tensors.values())
        self._pick = picker(self._names)
        self._owners = [weakref.ref(x) for x in given]
        self._counts_writes = not compares_values
        self._marks = self._marks_of(given)
        self._places = list(map(place_of, given))
        self._memory = list(map(_memory_of, given))  # while it is held, no other tensor can have its address
        self._is_on_gpu = any(x.is_cuda for x in given)
        kind = DeviceChecksums if self._is_on_gpu else HostChecksums
        self._sums = kind(self._memory) if compares_values and any(map(len, self._memory)) else None

    @property
    def are_gone(self) -> bool:
        return any(owner() is None for owner in self._owners)

    @property
    def are_out_of_sight(self) -> bool:
        """They are to be compared, and the caller is capturing a CUDA graph, whose replays run no Python."""
        return bool(self._sums) and self._is_on_gpu and torch._C._cuda_isCurrentStreamCapturing()

    def _marks_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        marks = list(map(torch.Tensor.data_ptr, tensors))
        return marks + [0 if x.is_inference() else x._version for x in tensors] if self._counts_writes else marks

    def hold_during(self, values: Values, launch: Callable[[Callable[[], None]], None]) -> bool:
        """Whether they are unchanged. `launch` gets the look at them, to take while the GPU is busy."""
        sums = self._sums
        are_in_place: bool | None = None

        def look() -> None:
            nonlocal are_in_place
            if are_in_place is None:
                are_in_place = self._marks_of(self._pick(values)) == self._marks
                if sums and are_in_place:
                    sums.start()

        if sums:
            sums.mark()
        try:
            launch(look)
        finally:
            look()
            is_changed = sums and are_in_place and sums.changed()
        return bool(are_in_place and not is_changed)

    def changed(self, values: Values) -> set[str]:
        """Which of them, after `hold_during`. The memory of one that has moved may be freed, and is not read."""
        tensors = self._pick(values)
        found = {number for number, x in enumerate(tensors) if place_of(x) != self._places[number]}
        marks = zip(self._marks_of(tensors), self._marks)
        found |= {number % len(tensors) for number, (now, then) in enumerate(marks) if now != then}
        if self._sums and not found:
            self._sums.start()
            found = self._sums.changed()
        return {self._names[number] for number in found}


def _memory_of(x: torch.Tensor) -> torch.Tensor:
    """Its bytes, whatever its strides."""
    span = 1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride())) if x.numel() else 0
    return x.detach().as_strided((span,), (1,)).view(torch.uint8)
