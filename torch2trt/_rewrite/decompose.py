"""Replaces an op that has no converter by PyTorch's decomposition or else ours, where all of that has converters."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch
from torch._decomp import decomposition_table

from .._base.trees import leaves, map_leaves
from .._capture.tracing import CaptureStopped, Guard, Recorder, Symbols, counterexamples
from .._ir.graph import Graph, Node, Value
from .._ir.registry import find_converter, find_correction, find_decomposition
from .._ir.sizes import Size

_DEEPEST = 6


def decomposed(graph: Graph, symbols: Symbols, depth: int = 0, only_ours: bool = False) -> Graph:
    def expand(node: Node) -> tuple[list[Node], list[Value]]:
        torchs = find_correction(node.op) or decomposition_table.get(node.op)
        functions = None if only_ours else torchs, find_decomposition(node.op)
        for function in filter(None, functions) if not find_converter(node.op) and depth < _DEEPEST else ():
            parts = trace_decomposition(function, node, symbols)
            parts = parts and decomposed(parts, symbols, depth + 1)
            # Otherwise the op stays, so that the error names what the user called.
            if parts and all(find_converter(part.op) for part in parts.nodes):
                return parts.nodes, parts.outputs
        return [node], node.outputs

    return graph.replaced(expand)


def trace_decomposition(function: Callable[..., Any], node: Node, symbols: Symbols) -> Graph | None:
    recorder = Recorder(symbols, lambda: node.location)

    def argument(leaf: Value | Size) -> object:
        return recorder.stand_in(leaf) if isinstance(leaf, Value) else symbols.number(leaf)

    args, kwargs = map_leaves((Value, Size), argument, (node.args, node.kwargs))
    try:
        with symbols.questions_set_aside() as guards, torch.no_grad(), recorder.recording():
            results = leaves(torch.Tensor, function(*args, **kwargs))
        outputs = [recorder.value_of(result) for result in results]
    except (Exception, CaptureStopped):  # decompositions reject forms that they do not cover in many ways
        return None
    if any(part.op._schema.is_mutable for part in recorder.graph.nodes):
        return None  # nothing reads the result of a write in place, so pruning would lose it
    if [value.dtype for value in outputs][:1] != [value.dtype for value in node.outputs][:1]:
        return None
    is_ours = function is find_decomposition(node.op)  # which never branch on a dynamic size
    if len(outputs) != len(node.outputs) or not (is_ours or _holds_for_all_shapes(guards.values(), symbols)):
        return None
    return Graph([], recorder.graph.nodes, outputs).pruned()


def _holds_for_all_shapes(guards: Iterable[Guard], symbols: Symbols) -> bool:
    """Decompositions take short cuts for sizes of 1, which the general path covers too."""
    branches = [guard.test for guard in guards if guard.from_model]
    return not any(counterexamples(t, symbols.ranges)[0] for t in branches if t.op != "!=" or 1 not in t.args)
