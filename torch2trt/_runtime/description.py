"""What the `repr` of a `TRTModule` says."""

from __future__ import annotations

from itertools import zip_longest

from .._base.errors import dtype_name, tensor_text
from .._ir.ports import range_text
from .._ir.signature import Signature
from .engine import Engine, Names
from .export import manifest


def describe(engine: Engine, names: Names) -> str:
    if engine.handle is None:
        return "no engine"
    signature = engine.signature
    precision = (signature and signature.precision) or "not recorded"
    purpose = f", for {engine.built_with}" if engine.built_with else ""
    summary = f"{_size_text(engine.size)}{purpose}{', not for a Jetson' if engine.target else ''}"
    ports = _of_signature(signature) if signature else _of_engine(engine, names)
    return "\n".join([*ports, f"precision: {precision}", f"engine: {summary}", *["refittable"] * bool(engine.recipe)])


def _of_signature(signature: Signature) -> list[str]:
    lines = []
    for number, given in enumerate(signature.given_inputs):
        empty = "" if signature.may_be_zero.isdisjoint(given.dynamic_axes.values()) else " or empty"
        written = ", written in place" if number in signature.written_inputs else ""
        limit = f", {signature.limits[given.name]}" if given.name in signature.limits else ""
        lines.append(f"input {given.name}: {given}{empty}{limit}{written}")
    for port, shape in zip_longest(signature.returned, signature.output_shapes[: len(signature.returned)]):
        form = dtype_name(port.dtype) if shape is None else tensor_text(port.dtype, shape)
        lines.append(f"output {port.name}: {form}")
    for name, kept in signature.state_inputs.items():
        limit = f", {signature.limits[kept.name]}" if kept.name in signature.limits else ""
        lines.append(f"state {name}: {kept}{limit}")
    return lines


def _of_engine(engine: Engine, names: Names) -> list[str]:
    """Also for an engine that a call would refuse, or that is only bytes."""
    lines, sides = [], manifest.tensors_of(engine.handle) if engine.is_loaded else ([], [])
    for side, chosen, tensors in zip(("input", "output"), (names.input_names, names.output_names), sides):
        forms = {tensor["name"]: form_of(tensor) for tensor in tensors}
        lines += [f"{side} {name}: {forms[name]}" if name in forms else f"{side} {name}" for name in chosen or forms]
    return lines


def form_of(tensor: manifest.Entry) -> str:
    """Its dtype and shape, as far as they are known."""
    dtype, shape = tensor.get("torch_dtype") or tensor.get("engine_dtype") or "", tensor.get("shape")
    if "min_shape" in tensor:
        ranges = tensor.get("profiles", [tensor])
        return " or ".join(range_text(dtype, each["min_shape"], each["max_shape"]) for each in ranges)
    return dtype if shape is None else tensor_text(dtype, ["?" if length < 0 else length for length in shape])


def _size_text(size: int | None) -> str:
    if size is None:
        return "of unknown size"
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
