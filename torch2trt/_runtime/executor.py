"""Runs one engine through one execution context. A call that is like the last one skips every check it can."""

from __future__ import annotations

import threading
from typing import Any, Sequence

import torch

from .. import _tensorrt
from .._signature import Signature
from .graphs import Addresses, Graphs

_ALIGNMENT = 256


class Executor:
    def __init__(self, engine: Any, signature: Signature, device: torch.device) -> None:
        self.signature, self._device = signature, device
        self._context = _Context(engine, signature, device)
        self._graphs = Graphs(self._context.enqueue)
        self._replays_by_default = signature.is_replayable
        ports = signature.inputs
        self._takes_only_tensors = signature.input_structure.tree[1] == [["tensor", n] for n in range(len(ports))]
        self._binds_inputs_as_given = all(self._context.dtypes.get(port.name) == port.dtype for port in ports)
        self._lock = threading.Lock()
        self._accepted: list[tuple[Any, ...]] | None = None  # the last call's shapes, dtypes and devices
        self._outputs: list[tuple[tuple[int, ...], torch.dtype]] = []
        self._stream: torch.cuda.Stream | None = None
        self._raw_stream: int | None = None

    def share_context(self) -> Any:
        """Its holder may attach a profiler or change its state, which a graph would not see."""
        with self._lock:
            self._replays_by_default, self._accepted = False, None
        return self._context.handle

    def __call__(self, arguments: Sequence[Any], cuda_graphs: bool | None) -> Any:
        device = self._device
        if torch.cuda.current_device() != device.index:
            with torch.cuda.device(device):
                return self(arguments, cuda_graphs)
        given = tensors = arguments if self._takes_only_tensors else self.signature.flatten(arguments)
        try:
            described = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        except AttributeError:
            self.signature.flatten(arguments)  # says which is not a tensor
            raise
        with self._lock:
            if described != self._accepted:
                self._accept(arguments)
                self._accepted = described
            if not self._binds_inputs_as_given:
                tensors = list(self.signature.narrow(tensors, self._context.dtypes).values())
            inputs = [x if x.is_contiguous() and not x.data_ptr() % _ALIGNMENT else _dense_copy(x) for x in tensors]
            outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self._outputs]
            addresses = tuple([tensor.data_ptr() for tensor in inputs + outputs])
            stream = torch._C._cuda_getCurrentRawStream(device.index)
            is_capturing = torch._C._cuda_isCurrentStreamCapturing()
            if stream != self._raw_stream and not is_capturing:
                self._change_stream()
            may_replay = (self._replays_by_default if cuda_graphs is None else cuda_graphs) and not is_capturing
            if not (may_replay and self._graphs.replay(addresses, stream, despite_threads=bool(cuda_graphs))):
                self._context.enqueue(addresses, stream)
        return self.signature.assemble(dict(zip(self._context.output_names, outputs)), given)

    def _accept(self, arguments: Sequence[Any]) -> None:
        tensors = self.signature.flatten(arguments)
        for port, tensor in zip(self.signature.inputs, tensors):
            if tensor.device != self._device:
                raise ValueError(
                    f"{port.name} is on {tensor.device}, but the engine is on {self._device}. "
                    f"Move it with .to('{self._device}')."
                )
        self.signature.check_shapes([tensor.shape for tensor in tensors])
        self._accepted = None
        self._graphs.forget()
        shapes = {port.name: tuple(tensor.shape) for port, tensor in zip(self.signature.inputs, tensors)}
        self._outputs = self._context.set_shapes(shapes)

    def _change_stream(self) -> None:
        stream = torch.cuda.current_stream()
        if self._stream is not None:
            stream.wait_stream(self._stream)  # the context's scratch memory serves one run at a time
        self._stream, self._raw_stream = stream, stream.cuda_stream


class _Context:
    """An IExecutionContext that raises."""

    def __init__(self, engine: Any, signature: Signature, device: torch.device) -> None:
        with torch.cuda.device(device), _tensorrt.listening() as messages:
            self.handle = engine.create_execution_context()
        if self.handle is None:
            raise RuntimeError(f"TensorRT could not set up the engine on {device}:{_tensorrt.quoted(messages)}")
        self.dtypes = {name: _tensorrt.from_trt_dtype(engine.get_tensor_dtype(name)) for name in io_names(engine)}
        self.output_names = io_names(engine, "OUTPUT")
        self._input_names = [port.name for port in signature.inputs if port.name in self.dtypes]
        self._names = self._input_names + self.output_names
        # An empty tensor may have the address 0, but TensorRT wants a distinct one for each.
        self._spare = torch.empty((len(self._names), _ALIGNMENT), dtype=torch.uint8, device=device)

    def set_shapes(self, shapes: dict[str, tuple[int, ...]]) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Gives each output's shape and dtype."""
        with _tensorrt.listening() as messages:
            is_accepted = all(self.handle.set_input_shape(name, shapes[name]) for name in self._input_names)
            outputs = [(self._output_shape(name), self.dtypes[name]) for name in self.output_names]
        if not is_accepted or any(-1 in shape for shape, _ in outputs):
            raise ValueError(f"TensorRT cannot run this engine on the shapes {shapes}:{_tensorrt.quoted(messages)}")
        return outputs

    def enqueue(self, addresses: Addresses, stream: int) -> None:
        """`addresses` are the inputs', and then the outputs'."""
        with _tensorrt.listening() as messages:
            is_bound = True
            for index, name in enumerate(self._names):
                is_bound &= self.handle.set_tensor_address(name, addresses[index] or self._spare[index].data_ptr())
            if not (is_bound and self.handle.execute_async_v3(stream)):
                raise RuntimeError(f"TensorRT could not run the engine:{_tensorrt.quoted(messages)}")

    def _output_shape(self, name: str) -> tuple[int, ...]:
        try:
            return tuple(self.handle.get_tensor_shape(name))
        except (RuntimeError, ValueError, TypeError):  # a shape that TensorRT could not work out has no rank
            return (-1,)


def io_names(engine: Any, mode: str | None = None) -> list[str]:
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    return [name for name in names if mode in (None, engine.get_tensor_mode(name).name)]


def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
