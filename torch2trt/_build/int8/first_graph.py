"""The graph that version 1.0.0 captured, where that was wrong. It names a calibration's owner, and is never built."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ..._base.trees import map_leaves
from ..._capture import Capture
from ..._capture.tracing import Symbols
from ..._ir.graph import Graph, Node, Value
from ..._ir.ops import ASSERTED
from ..._ir.sizes import Size, evaluate
from ..._rewrite.int8.choice import weighted_operand


def first_graph(captured: Capture) -> Graph:
    """Its nodes keep their origins."""
    graph, reordered = captured.graph, captured.reordered
    if reordered and [node.op for node in reordered.nodes] == [node.op for node in graph.nodes]:
        nodes = [replace(node, location=ours.location) for node, ours in zip(reordered.nodes, graph.nodes)]
        graph = replace(reordered, nodes=nodes)
    if any(node.op is ASSERTED for node in graph.nodes):
        graph = graph.replaced(_without_assertion)
    if (2, 3) <= tuple(map(int, torch.__version__.split(".")[:2])) < (2, 8):
        graph = _with_full_heads(graph, captured.symbols)
    return graph


def lists_ranges_alike(first: Graph, captured: Capture) -> bool:
    """A file has one for each product whose rows are not counted, in order."""

    def listed(graph: Graph) -> list[int]:
        products = ((node, x) for node in graph.nodes if (x := weighted_operand(node)))
        return [node.origin for node, x in products if not any(map(captured.symbols.is_counted, x.shape))]

    ours = listed(captured.graph)
    return listed(first)[: len(ours)] == ours


def _without_assertion(node: Node) -> tuple[list[Node], list[Value]]:
    is_a_carrier = node.op_name == "where" and node.args[1] is node.args[2]
    return ([], [node.args[1]]) if is_a_carrier else ([node], node.outputs)


def _with_full_heads(graph: Graph, symbols: Symbols) -> Graph:
    """As if `x[mask][:5]` always had five rows."""

    def full(size: Any) -> Any:
        if not symbols.is_counted(size) or size.op == "axis":
            return size
        args = tuple(map(full, size.args))
        if size.op == "min" and isinstance(args[0], int):
            return args[0] if args[0] <= symbols.ranges.extremes(args[1])[1] else args[1]
        made = Size(size.op, args)
        return made if made.axes else int(evaluate(made, {}))

    def resized(node: Node) -> tuple[list[Node], list[Value]]:
        outputs = [replace(y, shape=tuple(map(full, y.shape))) for y in node.outputs]
        return [replace(node, args=map_leaves(Size, full, node.args), outputs=outputs)], outputs

    return graph.replaced(resized)
