"""What the `repr` of a `TRTModule` says."""

from __future__ import annotations

from itertools import zip_longest
from typing import Sequence

from .._base.errors import dtype_name, tensor_text
from .._ir.signature import Signature, range_text
from . import tensors
from .engine import Engine, Names


def describe(engine: Engine, names: Names) -> str:
    if engine.handle is None:
        return "no engine"
    signature = engine.signature
    precision = (signature and signature.precision) or "not recorded"
    purpose = f", for {engine.built_with}" if engine.built_with else ""
    summary = f"{_size_text(engine.size)}{purpose}{', not for a Jetson' if engine.target else ''}"
    ports = _of_signature(signature) if signature else _of_engine(engine, names)
    return "\n".join([*ports, f"precision: {precision}", f"engine: {summary}"])


def _of_signature(signature: Signature) -> list[str]:
    lines = []
    for number, given in enumerate(signature.inputs):
        empty = "" if signature.may_be_zero.isdisjoint(given.dynamic_axes.values()) else " or empty"
        written = ", written in place" if number in signature.written_inputs else ""
        limit = f", {signature.limits[given.name]}" if given.name in signature.limits else ""
        lines.append(f"input {given.name}: {given}{empty}{limit}{written}")
    for port, shape in zip_longest(signature.returned, signature.output_shapes[: len(signature.returned)]):
        form = dtype_name(port.dtype) if shape is None else tensor_text(port.dtype, shape)
        lines.append(f"output {port.name}: {form}")
    return lines


def _of_engine(engine: Engine, names: Names) -> list[str]:
    """Also for an engine that a call would refuse, or that is only bytes."""
    found, forms = tensors.read(engine) or tensors.Tensors({}, {}), {}
    for name, x in found.inputs.items():
        low, _, high = tensors.shape_range(engine.handle, name)
        forms[name] = range_text(x.dtype, low, high)
    for name, y in found.outputs.items():
        forms[name] = tensor_text(y.dtype, ["?" if length < 0 else length for length in y.shape or ()])

    def lines(side: str, listed: Sequence[str]) -> list[str]:
        return [f"{side} {name}: {forms[name]}" if name in forms else f"{side} {name}" for name in listed]

    inputs, outputs = names.input_names or list(found.inputs), names.output_names or list(found.outputs)
    return lines("input", inputs) + lines("output", outputs)


def _size_text(size: int | None) -> str:
    if size is None:
        return "of unknown size"
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
