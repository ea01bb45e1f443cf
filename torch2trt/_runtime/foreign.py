"""Works out the signature of an engine that comes without one."""

from __future__ import annotations

from typing import Any

from .. import _trt
from .._ir.signature import Input, Output, Signature
from .._ir.structure import Structure
from .engine import Names
from .tensors import io_names, shape_range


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
