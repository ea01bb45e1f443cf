"""Works out the signature of an engine that comes without one."""

from __future__ import annotations

from typing import Any, Sequence

from .. import _tensorrt
from .._signature import Input, Output, Signature
from .._structure import Structure
from ..flattener import Flattener
from .context import io_names


def signature_of(
    engine: Any,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
    input_flattener: Flattener | None,
    output_flattener: Flattener | None,
) -> Signature:
    available = {mode: io_names(engine, mode) for mode in ("INPUT", "OUTPUT")}
    input_names, output_names = input_names or available["INPUT"], output_names or available["OUTPUT"]
    if sorted(input_names) != sorted(available["INPUT"]) or not set(output_names) <= set(available["OUTPUT"]):
        raise ValueError(
            f"The engine has the inputs {available['INPUT']} and the outputs {available['OUTPUT']}, "
            f"but input_names is {list(input_names)} and output_names is {list(output_names)}."
        )
    bare_outputs = 0 if len(output_names) == 1 else tuple(range(len(output_names)))
    return Signature(
        [_input(engine, name) for name in input_names],
        [Output(name, _tensorrt.from_trt_dtype(engine.get_tensor_dtype(name))) for name in output_names],
        Structure.from_schema(list(range(len(input_names))) if input_flattener is None else input_flattener.schema),
        Structure.from_schema(bare_outputs if output_flattener is None else output_flattener.schema),
    )


def _input(engine: Any, name: str) -> Input:
    if engine.is_shape_inference_io(name):
        raise ValueError(f"The engine's input {name} is a shape tensor, which TRTModule does not support.")
    shape = tuple(engine.get_tensor_shape(name))
    low, usual, high = map(tuple, engine.get_tensor_profile_shape(name, 0)) if -1 in shape else [shape] * 3
    return Input(name, _tensorrt.from_trt_dtype(engine.get_tensor_dtype(name)), low, usual, high)
