"""Computes in PyTorch whatever does not depend on the inputs."""

from __future__ import annotations

import torch

from .._base.autocast import without_autocast
from .._base.trees import map_leaves
from .._ir.graph import Graph, Node, Value, call_op
from .._ir.ops import CUSTOM


def folded(graph: Graph) -> Graph:
    def fold(node: Node) -> tuple[list[Node], list[Value]]:
        if not _is_foldable(node):
            return [node], node.outputs
        args, kwargs = map_leaves(Value, lambda value: value.constant, (node.args, node.kwargs))
        with torch.no_grad(), without_autocast():
            results = call_op(node, args, kwargs)
        is_learned = any(value.is_learned for value in node.inputs)
        return [], [Value.of(result, is_learned) for result in results]

    return graph.replaced(fold)


def _is_foldable(node: Node) -> bool:
    is_uninitialised = "empty" in node.op.name()  # its converter gives zeros, which are safe to narrow
    if node.sizes or node.is_random or node.op is CUSTOM or node.count_made or is_uninitialised:
        return False
    return all(value.constant is not None for value in node.inputs)
