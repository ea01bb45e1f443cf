"""What a program must know to get from an engine what `TRTModule` gets."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any, Dict, Sequence

import torch

from ..._base.errors import dtype_name
from ..._ir.signature import INDEX_OUTPUT, LENGTHS_OUTPUT, OVERFLOW_OUTPUT, OVERFLOW_THRESHOLD, Signature
from ..._ir.sizes import Size
from .. import tensors
from ..engine import Engine, Platform
from ..tensors import Tensor, Tensors

Entry = Dict[str, Any]


def describe(engine: Engine) -> Entry:
    signature, found = engine.signature, tensors.read(engine)
    here = Platform.of(engine.device) if engine.is_loaded else None
    entry: Entry = dict.fromkeys(["built_with", "loaded_with", "inputs", "outputs", "checks", "conditions", "limits"])
    entry.update(built_with=engine.built_with and engine.built_with._asdict(), loaded_with=here and here._asdict())
    if signature:
        found = found or _promised_by(signature)
        entry["inputs"], entry["outputs"] = _inputs(signature, found), _outputs(signature, found)
        entry["checks"], entry["conditions"] = _checks(signature), _conditions(signature)
        entry["limits"] = [
            {"input": name, "magnitude": limit.magnitude, "takes": list(limit.takes)}
            for name, limit in signature.limits.items()
        ]
    elif found:
        entry["inputs"] = [
            _input(name, x, None, tensors.shape_range(engine.handle, name)) for name, x in found.inputs.items()
        ]
        entry["outputs"] = [_output(name, y) for name, y in found.outputs.items()]
    return entry


def _promised_by(signature: Signature) -> Tensors:
    """A signature has eager's dtypes, which are not always the engine's, and no shapes for the outputs."""
    shapes = {port.name: [-1 if isinstance(n, Size) else n for n in port.shape] for port in signature.inputs}
    names = [*(port.name for port in signature.outputs), *_roles(signature)]
    return Tensors({name: Tensor(None, shape) for name, shape in shapes.items()}, dict.fromkeys(names, Tensor()))


def _roles(signature: Signature) -> dict[str, str]:
    """Of the outputs that the model does not return."""
    roles = dict.fromkeys(_new_values(signature).values(), "written_input")
    if any(port.trims for port in signature.outputs):
        roles[LENGTHS_OUTPUT] = "lengths"
    return {**roles, **{check["output"]: "check" for check in _checks(signature)}}


def _new_values(signature: Signature) -> dict[str, str]:
    """For each input that the model writes to, the output that has its new values."""
    last = signature.outputs[len(signature.returned) :]
    return {signature.inputs[number].name: port.name for number, port in zip(signature.written_inputs, last)}


def _inputs(signature: Signature, found: Tensors) -> list[Entry]:
    new_values = _new_values(signature)
    return [
        _input(x.name, found.inputs[x.name], x.dtype, (x.min_shape, x.opt_shape, x.max_shape), new_values.get(x.name))
        for x in signature.inputs
        if x.name in found.inputs
    ]


def _outputs(signature: Signature, found: Tensors) -> list[Entry]:
    roles, ports = _roles(signature), {port.name: port for port in signature.outputs}
    entries = [
        _output(name, found.outputs[name], port.dtype, roles.get(name, "result"), port.trims)
        for name, port in ports.items()
    ]
    return entries + [_output(name, y, None, roles.get(name)) for name, y in found.outputs.items() if name not in ports]


def _input(
    name: str, x: Tensor, dtype: torch.dtype | None, bounds: Sequence[Sequence[int]], new_values: str | None = None
) -> Entry:
    ranges = dict(zip(("min_shape", "opt_shape", "max_shape"), map(list, bounds)))
    return {**_tensor(name, x, dtype), **ranges, "new_values": new_values}


def _output(
    name: str, y: Tensor, dtype: torch.dtype | None = None, role: str | None = None, trims: Sequence[Sequence[int]] = ()
) -> Entry:
    padded = [{"axis": axis, "lengths": LENGTHS_OUTPUT, "index": place} for axis, place in trims]
    return {**_tensor(name, y, dtype), "role": role, "padded": padded}


def _tensor(name: str, tensor: Tensor, dtype: torch.dtype | None) -> Entry:
    torch_dtype = None if dtype is None else dtype_name(dtype)
    return {"name": name, "engine_dtype": tensor.dtype, "torch_dtype": torch_dtype, "shape": tensor.shape}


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
