"""Engines built elsewhere. They come with no signature, and may have tensors in host memory, as shape tensors are."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from .. import _trt
from .._ir.ports import Input, Output
from .._ir.signature import Signature
from .._ir.structure import Structure
from .engine import Names, io_names, shape_range
from .executor import Executor


def signature_of(engine: Any, names: Names) -> Signature:
    input_names, output_names, input_flattener, output_flattener = names
    _check_layout(engine)
    available = {mode: io_names(engine, mode) for mode in ("INPUT", "OUTPUT")}
    input_names, output_names = input_names or available["INPUT"], output_names or available["OUTPUT"]
    if sorted(input_names) != sorted(available["INPUT"]) or not set(output_names) <= set(available["OUTPUT"]):
        raise ValueError(
            f"The engine has the inputs {available['INPUT']} and the outputs {available['OUTPUT']}, "
            f"but input_names is {list(input_names)} and output_names is {list(output_names)}."
        )
    if input_flattener and input_flattener["size"] != len(input_names):
        raise ValueError(f"input_flattener has {input_flattener['size']} tensors, but the engine takes {input_names}.")
    if output_flattener and output_flattener["size"] > len(output_names):
        raise ValueError(
            f"output_flattener has {output_flattener['size']} tensors, but the engine gives {output_names}."
        )
    dtypes = {name: _trt.from_trt_dtype(engine.get_tensor_dtype(name)) for name in (*input_names, *output_names)}
    bare_outputs = 0 if len(output_names) == 1 else tuple(range(len(output_names)))
    return Signature(
        [Input(name, dtypes[name], *shape_range(engine, name)) for name in input_names],
        [Output(name, dtypes[name]) for name in output_names],
        Structure.from_schema(list(range(len(input_names))) if input_flattener is None else input_flattener["schema"]),
        Structure.from_schema(bare_outputs if output_flattener is None else output_flattener["schema"]),
    )


def _check_layout(engine: Any) -> None:
    # Only TensorRT 8 can run such an engine, and later versions warn when asked.
    if not _trt.is_strongly_typed() and getattr(engine, "has_implicit_batch_dimension", False):
        raise ValueError("The engine has an implicit batch axis, as from torch2trt 0.3. Convert the model again.")
    for name in io_names(engine):
        if (layout := engine.get_tensor_format(name).name) != "LINEAR":
            raise ValueError(f"The engine's {name} has the format {layout}. Build it with LINEAR inputs and outputs.")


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
