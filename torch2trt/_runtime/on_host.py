"""Runs engines from elsewhere that have inputs or outputs in host memory, as shape tensors are."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from .executor import Executor
from .tensors import io_names


def host_names(engine: Any) -> set[str]:
    located = {name for name in io_names(engine) if engine.get_tensor_location(name).name == "HOST"}
    return located | set(filter(engine.is_shape_inference_io, io_names(engine, "INPUT")))


class HostExecutor(Executor):
    """Shapes follow from values here, so nothing is kept from one call for the next, and there are no graphs."""

    _last_inputs: object = None

    def __call__(self, arguments: Sequence[Any], cuda_graphs: bool | None, check_int64: bool = True) -> Any:
        signature, context = self.signature, self._context
        tensors, on_host = signature.flatten(arguments), host_names(context.engine)
        given = {port.name: tensor for port, tensor in zip(signature.inputs, tensors)}
        self._check_devices({name: x for name, x in given.items() if name not in on_host})
        signature.check_shapes([x.shape for x in tensors])
        devices = {name: "cpu" if name in on_host else self._device for name in context.dtypes}
        with torch.cuda.device(self._device), self._lock:
            inputs = {
                name: torch.empty(x.shape, dtype=x.dtype, device=devices[name]).copy_(x.detach())
                for name, x in given.items()
            }
            values = {name: x for name, x in inputs.items() if name in on_host}
            self._last_inputs = values  # kept until the next are made, so that new values have a new address
            for name, x in values.items():
                context.handle.set_tensor_address(name, x.data_ptr())
            try:
                forms = context.set_shapes({name: tuple(x.shape) for name, x in inputs.items() if name not in values})
            except ValueError as error:
                shown = {name: x.tolist() for name, x in values.items()}
                raise ValueError(f"{error}\nThe shape tensors hold {shown}.") from error
            results = {
                name: torch.empty(shape, dtype=dtype, device=devices[name])
                for name, (shape, dtype) in zip(context.output_names, forms)
            }
            stream = torch.cuda.current_stream()
            context.enqueue(tuple(x.data_ptr() for x in (*inputs.values(), *results.values())), stream.cuda_stream)
            stream.synchronize()  # host memory is not ordered by the stream
        return signature.assemble(results, tensors)
