"""Cuts a graph around islands: parts that are all in float32, between its half-precision products."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Collection

import torch

from .._ir.graph import Graph, Node, Value
from .._ir.ops import CUSTOM
from .._ir.registry import Precision, precision_of
from .._ir.safeguards import is_users
from .._trt.plugins.settings import Settings
from .int8.choice import trunk


def movable(graph: Graph, is_refittable: bool) -> frozenset[int]:
    """The origins that an island may have. It has no INT8 or half tensors, and no refitter reaches its layers."""
    quantised = trunk(graph)

    def stays(node: Node) -> bool:
        has_parameters = any(x.is_learned and x.constant is not None for x in node.inputs)
        holds_weights = has_parameters and node.op is torch.ops.aten.convolution.default  # others take them as operands
        is_half = any(x.dtype == torch.float16 for x in (*node.inputs, *node.outputs))
        needs_half = is_half and (is_users(node) or any(isinstance(each, Settings) for each in node.args))
        is_custom = node.op is CUSTOM  # its converter is promised one network, and that one's builder settings
        return needs_half or is_custom or node in quantised or (is_refittable and holds_weights)

    return frozenset(node.origin for node in graph.nodes) - {node.origin for node in graph.nodes if stays(node)}


def in_parts(graph: Graph, wanted: Collection[int], may_move: Collection[int]) -> list[list[Node]]:
    """Every second part is an island. Those have the `wanted` origins, and what lies on the paths between them.

    A path through a half-precision product leads to a later island, so that the product stays as it is.
    """
    seeds = {node for node in graph.nodes if node.origin in wanted and node.origin in may_move}
    places: dict[Value, int] = {}
    numbered = []
    for node in graph.nodes:
        place = max((places.get(x, 0) for x in node.inputs), default=0)
        if node in seeds:
            place |= 1
        elif node.origin not in may_move or _is_rounded_product(node):
            place += place % 2
        places.update(dict.fromkeys(node.outputs, place))
        numbered.append((node, place))

    parts: dict[int, list[Node]] = defaultdict(list)
    read: set[tuple[Value, int]] = set()  # by an island
    for node, place in reversed(numbered):
        if place % 2 and (node in seeds or any((y, place) in read for y in node.outputs)):
            read.update((x, place) for x in node.inputs)
            parts[place].append(_in_float32(node))
        else:
            parts[place + place % 2].append(node)
    return [parts[place][::-1] for place in range(max(parts, default=0) + 1)]


def _in_float32(node: Node) -> Node:
    may_be_tf32 = node.may_be_tf32 or _is_rounded_product(node)
    return replace(node, precision=node.precision and torch.float32, is_widened=False, may_be_tf32=may_be_tf32)


def _is_rounded_product(node: Node) -> bool:
    return precision_of(node.op) is Precision.HALF and (node.is_half or node.is_widened)
