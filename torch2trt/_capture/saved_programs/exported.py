"""Runs the graph of a `torch.export` program, and holds its inputs to the shapes that it was exported for."""

from __future__ import annotations

import re
from functools import partial
from typing import Any, Sequence

import torch
from torch.fx import GraphModule, Node
from torch.fx._pytree import tree_flatten_spec
from torch.fx.node import map_arg

from ..._base.errors import Location
from ..isolation.model_code import Stopped
from ..locations import recorded_location, run_at
from .operators import call_operator, require

_WRAPPERS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_EXPORT_AGAIN = "Export it with dynamic_shapes that cover min_shapes and max_shapes, or narrow those."


def as_module(model: Any) -> Any:
    """An `ExportedProgram` cannot be called. Anything else is returned as it is."""
    return model.module() if isinstance(model, torch.export.ExportedProgram) else model


def is_exported(module: Any) -> bool:
    if not isinstance(module, GraphModule) or not hasattr(module, "_in_spec"):
        return False
    return hasattr(module, "range_constraints") or "inline_constraints" in module.meta  # as in torch 2.1


def run_exported(forward: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    takes_keywords = hasattr(module, "range_constraints")
    inputs = tree_flatten_spec((args, kwargs) if takes_keywords else args, module._in_spec)
    placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
    _check_shapes(placeholders, inputs, getattr(module, "range_constraints", None))
    return module.graph.process_outputs(_run(module, *inputs))


def _run(module: Any, *inputs: Any) -> Any:
    nodes = list(module.graph.nodes)
    values = dict(zip((node for node in nodes if node.op == "placeholder"), inputs))
    last_readers = {read: node for node in nodes for read in node.all_input_nodes}
    for node in nodes[:-1]:
        if node.op != "placeholder":
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = run_at(partial(_location, node), _result, module, node, args, kwargs)
        for read in node.all_input_nodes:
            if last_readers[read] is node:
                del values[read]
    return map_arg(nodes[-1].args[0], values.__getitem__)


def _result(module: Any, node: Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    if node.op in ("get_attr", "call_module"):
        for name in target.split("."):
            module = getattr(module, name)
        found = partial(_run, module) if isinstance(module, GraphModule) else module
        return found if node.op == "get_attr" else found(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    if isinstance(target, torch._ops.OpOverload):
        return call_operator(target, args, kwargs)
    if isinstance(target, torch._ops.HigherOrderOperator) and target.name() not in _WRAPPERS:
        if target.name() == "cond":
            return (args[1] if args[0] else args[2])(*args[3])
        raise Stopped(f"The exported program's {target.name()} is not supported", "Convert the original module.")
    return target(*args, **kwargs)


def _location(node: Node) -> Location:
    lines = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    stack = (node.meta.get("nn_module_stack") or {}).values()
    paths = [path for path, _ in stack if not path.startswith(("L[", "_empty_nn_module_stack"))]
    path = paths[-1] if paths else ""
    if path.startswith("getattr("):  # torch 2.5 writes "1.0" as getattr(getattr(L['fn'], '1'), '0')
        path = ".".join(re.findall(r"\w+", path.partition("]")[2]))
    return recorded_location(lines[::-1], path)


def check_inputs(real: Any, placeholders: Sequence[Node], inputs: Any, ranges: Any) -> None:
    """In the place of torch's check, which is all that an unflattened program has."""
    real(placeholders, inputs, ranges)
    _check_shapes(placeholders, [x[1] if isinstance(x, tuple) else x for x in inputs], ranges)  # each with its path


def checker(real: Any, graph: Any, range_constraints: Any, equality_constraints: Any) -> Any:
    """In the place of torch 2.2's, which traces its assertions anew on each call."""
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    return lambda *inputs: _check_shapes(placeholders, inputs, range_constraints)


def _check_shapes(placeholders: Sequence[Node], inputs: Sequence[Any], ranges: Any) -> None:
    """The graph may have taken a branch, or a length as a constant, that holds for no other shapes."""
    axes = [
        (f"axis {axis} of {node.name}", length, wanted)
        for node, x in zip(placeholders, inputs)
        if isinstance(x, torch.Tensor) and isinstance(node.meta.get("val"), torch.Tensor)
        for axis, (length, wanted) in enumerate(zip(x.shape, _exported_shape(node)))
    ]
    symbols: dict[Any, Any] = {}
    for name, length, size in axes:
        if not isinstance(size, torch.SymInt):
            _require(length == size, f"{name} to be {size}")
            continue
        wanted = size.node.expr
        offset, varying = wanted.as_coeff_Add()
        factor, symbol = varying.as_coeff_Mul()
        if not symbol.is_Symbol and varying != 0:  # as from Dim.AUTO. The program's own guards check it
            continue
        root = symbols.setdefault(symbol, (length - int(offset)) // int(factor)) if factor else 0
        _require(length == int(factor) * root + int(offset), f"{name} to be {wanted}")
        known = size.node.shape_env.var_to_range if ranges is None else dict(ranges)  # or an empty list
        if bounds := next((bounds for key, bounds in known.items() if str(key) == str(wanted)), None):
            # torch itself lets 0 and 1 pass where the least is 2, which is its default.
            _require(bounds.lower <= 2 or length >= int(bounds.lower), f"{name} to be at least {bounds.lower}")
            is_unbounded = not bounds.upper.is_Integer
            _require(is_unbounded or length <= int(bounds.upper), f"{name} to be at most {bounds.upper}")


def _exported_shape(node: Node) -> Any:
    with torch._C.DisableTorchFunction():  # this fake tensor is no part of the call
        return node.meta["val"].shape


def _require(holds: Any, what: str) -> None:
    require(holds, f"The exported program needs {what}. {_EXPORT_AGAIN}")
