"""What a program must know to get from an engine what `TRTModule` gets."""

from __future__ import annotations

import math
from itertools import zip_longest
from typing import Any, Dict, Sequence

from ... import _trt
from ..._base.errors import dtype_name
from ..._ir.dtypes import engine_shape
from ..._ir.ports import Input, Output
from ..._ir.signature import INDEX_OUTPUT, LENGTHS_OUTPUT, OVERFLOW_OUTPUT, OVERFLOW_THRESHOLD, Signature
from ..._ir.sizes import Size
from ..engine import Engine, Platform, io_names, shape_range

Entry = Dict[str, Any]


def describe(engine: Engine) -> Entry:
    """None is for what cannot be known."""
    entry: Entry = {
        "built_with": engine.built_with and engine.built_with._asdict(),
        "loaded_with": Platform.of(engine.device)._asdict() if engine.is_loaded else None,
        **dict.fromkeys(["inputs", "outputs", "checks", "conditions", "limits"]),
    }
    if signature := engine.signature:
        found = _found_in(engine, signature)
        entry["inputs"], entry["outputs"] = _inputs(signature, found), _outputs(signature, found)
        entry["checks"], entry["conditions"] = _checks(signature), _conditions(signature)
        entry["limits"] = [
            {"input": name, "magnitude": limit.magnitude, "takes": list(limit.takes)}
            for name, limit in signature.limits.items()
        ]
        entry.update({"state": _state(signature)} if signature.state else {})
    elif engine.is_loaded:
        entry["inputs"], entry["outputs"] = tensors_of(engine.handle)
    return entry


def tensors_of(handle: Any) -> tuple[list[Entry], list[Entry]]:
    """The inputs and the outputs, as far as an `ICudaEngine` alone tells."""
    inputs = [_input(_asked_of(handle, name), shape_range(handle, name)) for name in io_names(handle, "INPUT")]
    return inputs, [_output(_asked_of(handle, name)) for name in io_names(handle, "OUTPUT")]


def _found_in(engine: Engine, signature: Signature) -> dict[str, Entry]:
    """Every tensor by name: from the engine, or with no GPU from its network, or else from the signature."""
    if engine.is_loaded:
        return {name: _asked_of(engine.handle, name) for name in io_names(engine.handle)}
    if (network := engine.network) is not None:
        inputs = map(network.get_input, range(network.num_inputs))
        outputs = map(network.get_output, range(network.num_outputs))
        return {x.name: _tensor(x.name, x.dtype, x.shape) for x in (*inputs, *outputs)}
    # A signature has eager's dtypes, which are not always the engine's, and no shapes for the outputs.
    shapes = {
        port.name: [-1 if isinstance(n, Size) else n for n in engine_shape(port.shape, port.dtype)]
        for port in signature.inputs
    }
    names = [*shapes, *(port.name for port in signature.outputs), *_roles(signature)]
    return {name: _tensor(name, None, shapes.get(name)) for name in names}


def _asked_of(handle: Any, name: str) -> Entry:
    return _tensor(name, handle.get_tensor_dtype(name), handle.get_tensor_shape(name))


def _tensor(name: str, dtype: Any, shape: Any) -> Entry:
    try:
        engine_dtype = None if dtype is None else dtype_name(_trt.from_trt_dtype(dtype))
    except TypeError:  # an engine built elsewhere may have a type such as FP8
        engine_dtype = dtype.name.lower()
    lengths = None if shape is None else list(shape)  # with -1 for each dynamic axis
    return {"name": name, "engine_dtype": engine_dtype, "torch_dtype": None, "shape": lengths}


def _input(tensor: Entry, bounds: Sequence[Sequence[int]], new_values: str | None = None) -> Entry:
    return {**tensor, **_ranges(bounds), "new_values": new_values}


def _ranges(bounds: Sequence[Sequence[int]]) -> Entry:
    return dict(zip(("min_shape", "opt_shape", "max_shape"), map(list, bounds)))


def _output(tensor: Entry, role: str | None = None, port: Output | None = None) -> Entry:
    padded = [{"axis": axis, "lengths": LENGTHS_OUTPUT, "index": place} for axis, place in port.trims] if port else []
    return {**tensor, "torch_dtype": port and dtype_name(port.dtype), "role": role, "padded": padded}


def _inputs(signature: Signature, found: dict[str, Entry]) -> list[Entry]:
    new_values, entries = _new_values(signature), []
    for port in signature.inputs:
        if port.name in found:
            tensor = {**found[port.name], "torch_dtype": dtype_name(port.dtype)}
            entries.append(_input(tensor, _bounds(port.in_profile(0)), new_values.get(port.name)))
            if port.profiles:
                entries[-1]["profiles"] = [_ranges(_bounds(port.in_profile(n))) for n in range(len(port.profiles))]
    return entries


def _bounds(port: Input) -> list[tuple[int, ...]]:
    return [engine_shape(shape, port.dtype) for shape in (port.min_shape, port.opt_shape, port.max_shape)]


def _outputs(signature: Signature, found: dict[str, Entry]) -> list[Entry]:
    roles, ports = _roles(signature), {port.name for side in (signature.inputs, signature.outputs) for port in side}
    entries = [_output(found[port.name], roles.get(port.name, "result"), port) for port in signature.outputs]
    return entries + [_output(y, roles.get(name)) for name, y in found.items() if name not in ports]


def _roles(signature: Signature) -> dict[str, str]:
    """Of the outputs that the model does not return."""
    roles = dict.fromkeys(_new_values(signature).values(), "written_input")
    roles.update((kept["output"], "state") for kept in _state(signature))
    if any(port.trims for port in signature.outputs):
        roles[LENGTHS_OUTPUT] = "lengths"
    return {**roles, **{check["output"]: "check" for check in _checks(signature)}}


def _new_values(signature: Signature) -> dict[str, str]:
    """For each input that the model writes to, the output that has its new values."""
    last = signature.outputs[len(signature.returned) :]
    return {signature.inputs[number].name: port.name for number, port in zip(signature.written_inputs, last)}


def _state(signature: Signature) -> list[Entry]:
    """The first values of each lie in one file, in this order."""
    new_values, entries, offset = _new_values(signature), [], 0
    for name, port in signature.state_inputs.items():
        size = math.prod(port.max_shape) * port.dtype.itemsize
        entries.append(
            {"name": name, "input": port.name, "output": new_values[port.name], "offset": offset, "bytes": size}
        )
        offset += size
    return entries


def _checks(signature: Signature) -> list[Entry]:
    overflows = [f"An int64 value does not fit the engine's 32 bits {site}" for site in signature.overflow_sites]
    faults = [
        f"{reason or 'An index is out of range'} {site}"
        for site, reason in zip_longest(signature.index_sites, signature.fault_reasons)
    ]
    checks = (OVERFLOW_OUTPUT, int(OVERFLOW_THRESHOLD), overflows), (INDEX_OUTPUT, 1, faults)
    return [{"output": name, "below": limit, "messages": messages} for name, limit, messages in checks if messages]


def _conditions(signature: Signature) -> list[Entry]:
    axes = {name: ["size", port.name, axis] for port in signature.inputs for axis, name in port.dynamic_axes.items()}

    def expression(size: Any) -> Any:
        if not isinstance(size, Size):
            return size
        return axes[size.args[0]] if size.op == "axis" else [size.op, *map(expression, size.args)]

    return [
        {"test": expression(each.test), "message": f"The model relies on {each.test} {each.where}"}
        for each in signature.conditions
    ]
