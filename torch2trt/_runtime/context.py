"""TensorRT's execution context."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from .. import _trt
from .._ir.signature import Signature
from .._trt import quirks
from .cuda import OwnStream
from .engine import Engine, io_names
from .graphs import Addresses

ALIGNMENT = 256


class Context:
    """An IExecutionContext that raises."""

    def __init__(
        self, engine: Any, signature: Signature, device: torch.device, handle: Any = None, profile: int = 0
    ) -> None:
        is_dynamic = any(port.dynamic_axes for port in signature.inputs)
        is_ours = handle is None and signature.precision is not None
        with torch.cuda.device(device), _trt.listening() as messages:
            handle = engine.create_execution_context() if handle is None else handle
            if is_dynamic and handle is not None and not _has_taken(handle, profile):
                engine = Engine(engine.serialize()).load().handle  # TensorRT 8 gives a profile to one context at a time
                handle = engine.create_execution_context()
                handle = handle if handle is not None and _has_taken(handle, profile) else None
        self.engine, self.handle = engine, handle
        if self.handle is None:
            raise RuntimeError(f"TensorRT could not set up the engine on {device}:{_trt.quoted(messages)}")
        verbosity = _trt.library().ProfilingVerbosity
        if is_ours and engine.profiling_verbosity == verbosity.DETAILED:
            handle.nvtx_verbosity = verbosity.LAYER_NAMES_ONLY  # the details are for profile(), and slow each launch
        self.dtypes = {name: _trt.from_trt_dtype(engine.get_tensor_dtype(name)) for name in io_names(engine)}
        self.output_names = io_names(engine, "OUTPUT")
        self.input_names = [port.name for port in signature.inputs if port.name in self.dtypes]
        self._names = self.input_names + self.output_names
        # An empty tensor may have the address 0, but TensorRT wants a distinct one for each.
        self._spare = torch.empty((len(self._names), ALIGNMENT), dtype=torch.uint8, device=device)
        self._avoids_the_default_stream = bool(quirks.WAITS_ON_THE_DEFAULT_STREAM)
        self._detour: OwnStream | None = None

    def set_shapes(self, shapes: dict[str, tuple[int, ...]]) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Gives each output's shape and dtype."""
        with _trt.listening() as messages:
            names = (name for name in self.input_names if name in shapes)
            is_accepted = all(self.handle.set_input_shape(name, shapes[name]) for name in names)
            outputs = [(self._output_shape(name), self.dtypes[name]) for name in self.output_names]
        if not is_accepted or any(-1 in shape for shape, _ in outputs):
            raise ValueError(f"TensorRT cannot run this engine on the shapes {shapes}:{_trt.quoted(messages)}")
        return outputs

    def enqueue(self, addresses: Addresses, stream: int) -> None:
        """`addresses` are the inputs', and then the outputs'."""
        if stream or not self._avoids_the_default_stream:
            return self._enqueue(addresses, stream)
        self._detour = self._detour or OwnStream()
        default, detour = torch.cuda.default_stream(), torch.cuda.ExternalStream(self._detour.address)
        detour.wait_stream(default)
        try:
            self._enqueue(addresses, self._detour.address)
        finally:
            default.wait_stream(detour)

    def _enqueue(self, addresses: Addresses, stream: int) -> None:
        with _trt.listening() as messages:
            is_bound = True
            for index, name in enumerate(self._names):
                is_bound &= self.handle.set_tensor_address(name, addresses[index] or self._spare[index].data_ptr())
            if not (is_bound and self.handle.execute_async_v3(stream)):
                raise RuntimeError(f"TensorRT could not run the engine:{_trt.quoted(messages)}")

    def _output_shape(self, name: str) -> tuple[int, ...]:
        try:
            return tuple(self.handle.get_tensor_shape(name))
        except (RuntimeError, ValueError, TypeError):  # a shape that TensorRT could not work out has no rank
            return (-1,)


def _has_taken(handle: Any, profile: int) -> bool:
    """A new context has the first profile, if that is free. Its tensors have their plain names in any profile."""
    if not profile:
        return bool(handle.active_optimization_profile >= 0)
    stream = torch.cuda.current_stream()
    with contextlib.suppress(RuntimeError):  # TensorRT 8's answer for a profile that is in use
        handle.set_optimization_profile_async(profile, stream.cuda_stream)
    stream.synchronize()  # calls may come on another
    return bool(handle.active_optimization_profile == profile)
