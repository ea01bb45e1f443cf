"""Finds the end of a graph that can do without half precision, such as all that follows a detector's heads."""

from __future__ import annotations

from dataclasses import replace

import torch

from .._ir.graph import Graph, Node, Value
from .._ir.recurrent import RECURRENCE
from .._ir.registry import Precision, precision_of
from .padded.ops import COMPACT, SUPPRESS, SURVIVORS

# TensorRT 8 cannot hold these to float32, so the products after them, such as a second stage's, go to the tail too.
_STARTS_A_TAIL = (COMPACT, SUPPRESS, SURVIVORS, RECURRENCE)
_PASSED_ON = (torch.float32, torch.int32, torch.int64)


def front_and_tail(graph: Graph) -> tuple[Graph, Graph] | None:
    """The front has the products in half precision and what they need. The tail has the rest, all in float32.

    None if either is empty, if the tail has a dynamic shape or a tensor that is half in eager, or takes another dtype.
    """
    late: set[Value] = set()
    for node in graph.nodes:
        if node.op in _STARTS_A_TAIL or not late.isdisjoint(node.inputs):
            late.update(node.outputs)
    sums = [y for node in graph.nodes if _is_rounded_product(node) for y in node.outputs if y not in late]
    early = graph.pruned(sums).nodes
    is_early = set(early).__contains__
    nodes = [_in_float32(node) for node in graph.nodes if not is_early(node)]
    made = {y for node in nodes for y in node.outputs}
    tail = Graph.of(nodes, [y for y in dict.fromkeys(graph.outputs) if y in made])
    if not (early and tail.inputs and _can_stand_alone(tail)):
        return None
    return Graph(graph.inputs, early, [*tail.inputs, *(y for y in graph.outputs if y not in made)]), tail


def _is_rounded_product(node: Node) -> bool:
    return precision_of(node.op) is Precision.HALF and (node.precision == torch.float16 or node.is_widened)


def _in_float32(node: Node) -> Node:
    return replace(node, precision=node.precision and torch.float32, is_widened=False)


def _can_stand_alone(tail: Graph) -> bool:
    values = [*tail.used_values(), *(y for node in tail.nodes for y in node.outputs)]
    is_fixed = all(isinstance(length, int) for x in values for length in x.shape)
    is_fixed = is_fixed and not any(node.sizes for node in tail.nodes)
    has_half = any(x.dtype == torch.float16 for x in values)
    takes_plain_tensors = all(x.dtype in _PASSED_ON and x.shape and 0 not in x.shape for x in tail.inputs)
    return is_fixed and not has_half and takes_plain_tensors and not any(0 in y.shape for y in tail.outputs)
