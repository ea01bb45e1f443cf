"""How an engine is called: its tensors' names, and the model's arguments and results that they stand for."""

from __future__ import annotations

import inspect
import re
import reprlib
from itertools import takewhile
from typing import Any, List, Sequence

import torch

from .._base.capacity import MOST_NAME_BYTES, OverCapacity
from .._capture.saved_programs.exported import is_exported
from .._ir.graph import Graph
from .._ir.ports import Output, shown_shape
from .._ir.signature import INDEX_OUTPUT, LENGTHS_OUTPUT, OVERFLOW_OUTPUT, Signature
from .._ir.structure import Keys, Structure
from .request import Request


class Placed(List[str]):
    """Names that are in the order of their tensors already, such as an engine's own."""


class Unsorted(List[str]):
    """Names of which those that are no key follow a dict's own order."""


def signature_for(request: Request, graph: Graph, trims: Sequence[Any]) -> Signature:
    captured = request.captured
    assert captured.output_structure is not None
    input_names = [port.name for port in request.ports]
    written = [f"{input_names[number]}_after" for number in captured.written_inputs]
    taken = [*input_names, *written, *[LENGTHS_OUTPUT] * any(trims)]
    names = tensor_names(request.options.output_names, len(trims) - len(written), "output", taken)
    input_axes = {name for port in request.ports for name in port.dynamic_axes.values()}
    structure, parameters, keyword_only = as_arguments(request.model, request.structure)
    if captured.state:
        numbers = range(len(input_names) - len(captured.state), len(input_names))
        structure = Structure(["list", [*structure.tree[1], *(["tensor", number] for number in numbers)]])
    return Signature(
        request.ports,
        [
            Output(name, y.dtype, y.device.type != request.device.type, own)
            for name, y, own in zip([*names, *written], captured.graph.outputs, trims)
        ],
        structure,
        captured.output_structure,
        [condition for condition in captured.conditions if condition.test.axes <= input_axes],
        written_inputs=captured.written_inputs,
        state=[slot.name for slot in captured.state],
        aliases=captured.aliases,
        parameters=parameters,
        keyword_only=keyword_only,
        dla_core=request.placement.core if request.placement else 0,
        empty_calls=captured.empty_calls,
        needs_dense=captured.needs_dense,
        needs_distinct=captured.needs_distinct,
        needs_detached=captured.needs_detached,
        output_shapes=[shown_shape(y.shape, request.ports) for y in captured.graph.outputs],
    )


def as_arguments(model: Any, structure: Structure) -> tuple[Structure, list[str], int]:
    """The samples as a list, the names of the first of them, and how many of the last need their names."""
    kind, items, *keys = structure.tree
    names = _parameter_names(model)
    if kind != "dict":
        return structure, names[: len(items)], 0
    by_name = dict(zip(keys[0], items))
    leading = list(takewhile(by_name.__contains__, names))
    names = [*leading, *(name for name in by_name if name not in leading)]
    return Structure(["list", [by_name[name] for name in names]]), names, len(names) - len(leading)


def _parameter_names(model: Any) -> list[str]:
    """Of those that can be given both by position and by name."""
    function = model.forward if isinstance(model, torch.nn.Module) else model
    if isinstance(function, (torch._C.ScriptMethod, torch._C.ScriptFunction)):
        schema: Any = function.schema
        return [p.name for p in schema.arguments if not p.kwarg_only][isinstance(function, torch._C.ScriptMethod) :]
    if is_exported(model):  # which takes each in the way that it was exported with
        return []
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a built-in function may have no signature
        return []
    return [p.name for p in takewhile(lambda p: p.kind is p.POSITIONAL_OR_KEYWORD, parameters)]


def placed(given: Any, keys: Keys) -> Any:
    """The names by their tensors' numbers. One that is the key of just one tensor goes to it, and the rest in turn."""
    is_valid = isinstance(given, (list, tuple)) and all(isinstance(name, str) for name in given)
    if isinstance(given, Placed) or not is_valid or not len(given) == len(set(given)) == len(keys):
        return given  # `tensor_names` says what is wrong
    holders: dict[str, set[int]] = {}
    for number, path in keys.items():
        for key in path:
            holders.setdefault(key, set()).add(number)
    names = {number: name for name in reversed(given) if len(holders.get(name, ())) == 1 for number in holders[name]}
    unnamed = [number for number in (keys if isinstance(given, Unsorted) else sorted(keys)) if number not in names]
    taken = set(names.values())
    names.update(zip(unnamed, (name for name in given if name not in taken)))
    return Placed(names[number] for number in sorted(names))


def off_their_keys(names: Sequence[str], keys: Keys) -> list[str]:
    """For a message: each name that is on a tensor with another key."""
    return [f"{names[n]} to {'.'.join(path)!r}" for n, path in keys.items() if path and names[n] not in path]


def tensor_names(given: Any, count: int, kind: str, taken: Sequence[str] = ()) -> list[str]:
    names = [f"{kind}_{index}" for index in range(count)] if given is None else given
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"{kind}_names must be a list of non-empty strings, not {reprlib.repr(given)}.")
    if len(names) != count:
        raise ValueError(f"{kind}_names has {len(names)} name(s), but the model has {count} {kind} tensor(s).")
    used = {*taken, OVERFLOW_OUTPUT, INDEX_OUTPUT}
    for name in names:
        shown = f"The name {reprlib.repr(name)} in {kind}_names"
        if name in used:
            raise ValueError(f"{shown} is already in use. Give each tensor its own.")
        if re.search("[\0\ud800-\udfff]", name):  # TensorRT would cut it short, or could not encode it
            raise ValueError(f"{shown} has a NUL, or is not valid Unicode.")
        if len(name.encode()) > MOST_NAME_BYTES:
            raise OverCapacity(f"{shown} is past the limit of {MOST_NAME_BYTES:,} bytes.")
        used.add(name)
    return list(names)
