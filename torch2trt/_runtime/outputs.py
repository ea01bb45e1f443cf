"""The memory for one call's results, and for the int32 copies of its int64 inputs."""

from __future__ import annotations

import contextlib
import math
from typing import Iterator

import torch

from .._ir.signature import Signature
from .._trt.plugins import library

_MOST_BYTES_WIDENED_WHOLE, _MOST_BYTES_AHEAD = 1 << 20, 16 << 20


class Outputs:
    """Says what to allocate at the present shapes."""

    def __init__(
        self,
        forms: dict[str, tuple[tuple[int, ...], torch.dtype]],
        narrowed: dict[int, int],
        signature: Signature,
        device: torch.device,
    ) -> None:
        """`forms` are the shape and dtype of each output. `narrowed` has each such input's place and count."""
        self.forms, self.narrowed, self.device, ports = forms, narrowed, device, signature.outputs
        size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms.values())
        # TensorRT 8 has no int64. A large result that is cut to a count is widened after that.
        are_small = size <= _MOST_BYTES_WIDENED_WHOLE
        whole = [port for port in ports if (are_small or not port.trims) and not port.dtype.is_complex]
        self.widened = {port.name: port.dtype for port in whole if port.dtype != forms[port.name][1]}
        self.offered = [name for name in signature.from_plugins if self.widened.get(name) == torch.int64]
        size += sum(math.prod(forms[name][0]) * dtype.itemsize for name, dtype in self.widened.items())
        self.are_made_ahead = size + 4 * sum(narrowed.values()) <= _MOST_BYTES_AHEAD


class Buffers:
    """Tensors that no caller has seen. They may serve a call that has the same `setting`."""

    def __init__(self, outputs: Outputs, setting: tuple[int, bool]) -> None:
        self.setting = setting
        device, forms = outputs.device, outputs.forms
        own = {name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in forms.items()}
        wide = {name: torch.empty_like(own[name], dtype=dtype) for name, dtype in outputs.widened.items()}
        self.results = {**own, **wide}
        self._pairs = {name: (own[name], tensor) for name, tensor in wide.items()}
        self._offered = outputs.offered
        self._copies = [torch.empty(count, dtype=torch.int32, device=device) for count in outputs.narrowed.values()]
        self.narrow = {place: x.data_ptr() for place, x in zip(outputs.narrowed, self._copies)}
        self.addresses = tuple([tensor.data_ptr() for tensor in (*own.values(), *wide.values(), *self._copies)])

    @contextlib.contextmanager
    def widening(self) -> Iterator[None]:
        """Goes around the engine's enqueue."""
        offers = {name: [x.data_ptr() for x in self._pairs[name]] for name in self._offered}
        with library.offering_int64(offers) as taken:
            yield
        for name, (narrow, wide) in self._pairs.items():
            if name not in taken:
                wide.copy_(narrow)
