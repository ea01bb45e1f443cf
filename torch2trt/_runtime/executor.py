"""Runs one engine through one execution context."""

from __future__ import annotations

import threading
from typing import Any, Sequence

import torch

from .. import _tensorrt
from .._signature import Signature

_ALIGNMENT = 256


class Executor:
    def __init__(self, engine: Any, signature: Signature, device: torch.device) -> None:
        self.signature = signature
        self.device = device
        with torch.cuda.device(device), _tensorrt.listening() as messages:
            self.context = engine.create_execution_context()
        if self.context is None:
            raise RuntimeError(f"TensorRT could not set up the engine on {device}:{_tensorrt.quoted(messages)}")
        self._dtypes = {name: _tensorrt.from_trt_dtype(engine.get_tensor_dtype(name)) for name in io_names(engine)}
        self._output_names = io_names(engine, "OUTPUT")
        self._lock = threading.Lock()
        self._input_shapes: list[torch.Size] | None = None
        self._output_shapes: dict[str, tuple[int, ...]] = {}
        self._last_stream: torch.cuda.Stream | None = None
        # An empty tensor may have the address 0, but TensorRT wants a distinct one for each.
        self._spare = torch.empty((len(self._dtypes), _ALIGNMENT), dtype=torch.uint8, device=device)

    def __call__(self, arguments: Sequence[Any]) -> Any:
        tensors = self.signature.flatten(arguments)
        for port, tensor in zip(self.signature.inputs, tensors):
            if tensor.device != self.device:
                raise ValueError(
                    f"{port.name} is on {tensor.device}, but the engine is on {self.device}. "
                    f"Move it with .to('{self.device}')."
                )
        with self._lock, torch.cuda.device(self.device):
            self._set_shapes([tensor.shape for tensor in tensors])
            inputs = {name: _dense(tensor) for name, tensor in self.signature.narrow(tensors, self._dtypes).items()}
            outputs = {
                name: torch.empty(shape, dtype=self._dtypes[name], device=self.device)
                for name, shape in self._output_shapes.items()
            }
            self._enqueue({**inputs, **outputs})
        return self.signature.assemble(outputs)

    def _set_shapes(self, shapes: list[torch.Size]) -> None:
        if shapes == self._input_shapes:
            return
        self.signature.check_shapes(shapes)
        self._input_shapes = None
        with _tensorrt.listening() as messages:
            named = [
                (p.name, tuple(shape)) for p, shape in zip(self.signature.inputs, shapes) if p.name in self._dtypes
            ]
            is_accepted = all(self.context.set_input_shape(name, shape) for name, shape in named)
            output_shapes = {name: self._output_shape(name) for name in self._output_names}
        if not is_accepted or any(-1 in shape for shape in output_shapes.values()):
            raise ValueError(
                f"TensorRT cannot run this engine on the shapes {dict(named)}:{_tensorrt.quoted(messages)}"
            )
        self._input_shapes, self._output_shapes = shapes, output_shapes

    def _output_shape(self, name: str) -> tuple[int, ...]:
        try:
            return tuple(self.context.get_tensor_shape(name))
        except (RuntimeError, ValueError, TypeError):  # a shape that TensorRT could not work out has no rank
            return (-1,)

    def _enqueue(self, tensors: dict[str, torch.Tensor]) -> None:
        stream = torch.cuda.current_stream()
        if self._last_stream is not None and stream != self._last_stream and not _is_capturing():
            stream.wait_stream(self._last_stream)  # the context's scratch memory serves one run at a time
        self._last_stream = stream
        with _tensorrt.listening() as messages:
            is_bound = all(
                self.context.set_tensor_address(name, tensor.data_ptr() or self._spare[index].data_ptr())
                for index, (name, tensor) in enumerate(tensors.items())
            )
            if not (is_bound and self.context.execute_async_v3(stream.cuda_stream)):
                raise RuntimeError(f"TensorRT could not run the engine:{_tensorrt.quoted(messages)}")


def io_names(engine: Any, mode: str | None = None) -> list[str]:
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    return [name for name in names if mode in (None, engine.get_tensor_mode(name).name)]


def _is_capturing() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)
