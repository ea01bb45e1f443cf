"""The memory for one call's results."""

from __future__ import annotations

import math
from typing import Sequence

import torch

from .._ir.signature import Output

_MOST_BYTES_AHEAD = 1 << 20


class Outputs:
    """Says what to allocate at the present shapes."""

    def __init__(
        self, forms: dict[str, tuple[tuple[int, ...], torch.dtype]], ports: Sequence[Output], device: torch.device
    ) -> None:
        """`forms` are the shape and dtype of each of the engine's outputs."""
        self.forms, self.device = forms, device
        # TensorRT 8 has no int64. A result that is cut to a count is widened after that.
        self.widened = {port.name: port.dtype for port in ports if port.dtype != forms[port.name][1] and not port.trims}
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms.values())
        self.are_small = size <= _MOST_BYTES_AHEAD


class Buffers:
    """Tensors that no caller has seen. They may serve a call that has the same `setting`."""

    def __init__(self, outputs: Outputs, setting: tuple[int, bool]) -> None:
        self.setting = setting
        device, forms = outputs.device, outputs.forms
        own = {name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in forms.items()}
        wide = {name: torch.empty_like(own[name], dtype=dtype) for name, dtype in outputs.widened.items()}
        self.results = {**own, **wide}
        self.copies = [(tensor, own[name]) for name, tensor in wide.items()]
        self.addresses = tuple([tensor.data_ptr() for tensor in (*own.values(), *wide.values())])

    def widen(self) -> None:
        for wide, narrow in self.copies:
            wide.copy_(narrow)
