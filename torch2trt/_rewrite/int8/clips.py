"""Takes the clipping activations out of a graph with marks, for `quirks.CLIPS_LEVELS_BESIDE_QDQ`."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

import torch

from ..._ir.graph import Graph, Node, Value
from ..._ir.quantization import HIGHEST, QUANTIZED
from ..._ir.safeguards import is_users
from ..._ir.schemas import by_name

aten = torch.ops.aten


def bounds_of(node: Node) -> tuple[float, float] | None:
    """Of a clipping activation, such as ReLU6."""
    if node.op is not aten.hardtanh.default or is_users(node):
        return None
    given = by_name(node.op, node.args, node.kwargs)
    low, high = given.get("min_val", -1), given.get("max_val", 1)
    return (low, high) if isinstance(low, (int, float)) and isinstance(high, (int, float)) else None


def without_clips(graph: Graph) -> Graph:
    """Where every reader saturates below the upper bound, ReLU6 becomes a ReLU, which fuses."""
    steps: dict[Value, list[float]] = defaultdict(list)
    for node in graph.nodes:
        if node.op is QUANTIZED:
            steps[node.args[0]].append(node.args[1])
    if not steps:
        return graph
    uses = Counter(graph.used_values())

    def rewritten(node: Node) -> tuple[list[Node], list[Value]]:
        if not (bounds := bounds_of(node)):
            return [node], node.outputs
        x, y, (low, high) = node.args[0], node.outputs[0], bounds
        if low == 0 and len(steps[y]) == uses[y] and all(high / step > HIGHEST - 0.5 for step in steps[y]):
            return [replace(node, op=aten.relu.default, args=(x,), kwargs={})], node.outputs
        return [replace(node, op=aten.clamp.default, args=(x, low, high), kwargs={})], node.outputs

    return graph.replaced(rewritten)
