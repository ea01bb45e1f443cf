"""Checks and casts the int64 inputs of an engine that has only int32, as part of its CUDA graph."""

from __future__ import annotations

from typing import Mapping, Sequence

import torch

from .._ir.dtypes import INT32
from .._ir.limits import Limit
from .._ir.ports import Input
from .graphs import Addresses
from .screening import Screen

# The kernel compares floats, so it also suspects the last few values that do fit.
_LIMIT = Limit(INT32.max - 255)


class Int64Inputs:
    """It serves one call at a time, from `begin` to `end`."""

    def __init__(self, ports: Sequence[Input], dtypes: Mapping[str, torch.dtype]) -> None:
        is_narrowed = [port.dtype == torch.int64 and dtypes.get(port.name) == torch.int32 for port in ports]
        self._places = [place for place in range(len(ports)) if is_narrowed[place]]
        names = [ports[place].name for place in self._places]
        self._screen = Screen(dict.fromkeys(names, _LIMIT), dict.fromkeys(names, torch.int64))
        self._wide: list[torch.Tensor] = []
        self._narrow: list[torch.Tensor] = []
        self._setting: object = None  # of the calls that those may serve
        self._is_checked = self._is_awaited = False
        self.key: Addresses = ()  # what a graph of this call's work depends on

    def begin(self, given: Sequence[torch.Tensor], is_checked: bool) -> Sequence[torch.Tensor]:
        """The inputs, with an int32 tensor for each of these, which `enqueue` fills."""
        if not self._places:
            return given
        tensors, wide = list(given), [given[place].contiguous() for place in self._places]
        is_callers_graph = torch._C._cuda_isCurrentStreamCapturing()  # which must own the memory
        stream = torch._C._cuda_getCurrentRawStream(wide[0].get_device())
        setting = None if is_callers_graph else (stream, torch.is_inference_mode_enabled(), [x.shape for x in wide])
        if is_callers_graph or setting != self._setting:
            self._narrow, self._setting = [torch.empty_like(x, dtype=torch.int32) for x in wide], setting
            self._screen.set_counts([x.numel() for x in wide])
        for place, narrow in zip(self._places, self._narrow):
            tensors[place] = narrow
        self._wide, self.key = wide, (*[x.data_ptr() for x in wide], is_checked)
        self._is_checked, self._is_awaited = is_checked, is_checked and not is_callers_graph
        if self._is_awaited:
            self._screen.reset()
        return tensors

    def enqueue(self, stream: int, is_callers_graph: bool) -> None:
        if self._is_checked:
            self._screen.launch(self.key, stream, asserts=is_callers_graph)
        for narrow, wide in zip(self._narrow, self._wide):
            narrow.copy_(wide)

    def end(self) -> bool:
        """Whether a value may not have fitted."""
        self._wide, self._narrow = [], self._narrow if self._setting else []
        return self._is_awaited and not self._screen.passes()
