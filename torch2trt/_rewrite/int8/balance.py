"""Makes a tensor's faint channels larger, since all its channels share one step.

The products that make a channel are multiplied by a gain, and those that read it are divided. That costs nothing at run
time, and holds through ReLU, pooling and sums. Without Q/DQ layers the results would be the same.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any, Callable, Iterator

import torch

from ..._ir.graph import Graph, Node, Value
from ..._ir.ops import ADAPTIVE_AVG_POOL
from ..._ir.quantization import Range, Ranges
from ..._ir.safeguards import is_users
from .choice import is_residual_sum, output_axis, weighted_operand

aten = torch.ops.aten
_MOST_GAIN, _POWER = 8, 0.75
_LARGEST_LIMIT = 1024  # beyond it, a gain would use up the room that half precision has for unusual inputs


def balanced(graph: Graph, ranges: Ranges, is_exempt: Callable[[Node], bool]) -> tuple[Graph, Ranges]:
    """With the ranges of the new graph."""
    if not ranges.of_products:
        return graph, ranges
    gains: dict[Value, torch.Tensor] = {}
    for values, nodes in _streams(graph, is_exempt):
        readers = [node for node in nodes if not values.isdisjoint(node.inputs)]
        measured = [each for node in readers for by_origin in ranges if (each := by_origin.get(node.origin))]
        if measured and all(each.peaks and each.limit <= _LARGEST_LIMIT for each in measured):
            # A power below 1 shares the imbalance with the readers' weights, and leaves room for other data.
            filled = torch.stack([torch.tensor(each.peaks, device="cpu") / each.limit for each in measured]).amax(0)
            gains.update(dict.fromkeys(values, filled.float().pow(-_POWER).clamp(1, _MOST_GAIN)))
    of_products = dict(ranges.of_products)

    def scaled(node: Node) -> tuple[list[Node], list[Value]]:
        if not _is_plain_product(node):
            return [node], node.outputs
        given, made = (gains.get(x) for x in (weighted_operand(node), node.outputs[0]) if x)
        if given is not None and (own := of_products.get(node.origin)):
            means = [mean * gain for mean, gain in zip(own.means, given.tolist())]
            of_products[node.origin] = Range(own.limit, means)
        is_changed = given is not None or made is not None
        return [replace(node, args=_scaled(node, given, made)) if is_changed else node], node.outputs

    return graph.replaced(scaled), ranges._replace(of_products=of_products)


def _streams(graph: Graph, is_exempt: Callable[[Node], bool]) -> Iterator[tuple[set[Value], list[Node]]]:
    """Each set of values that share their channels and are known to products alone, with the nodes that touch it."""
    streams: dict[Value, set[Value]] = {}
    touching: dict[Value, list[Node]] = defaultdict(list)
    fixed, used = {*graph.inputs, *graph.outputs}, set(graph.used_values())
    for node in graph.nodes:
        values = [x for x in (*node.inputs, *node.outputs) if x.constant is None and x in used]
        passes = _passes_gains(node) and used.isdisjoint(node.outputs[1:])
        if is_exempt(node) or is_users(node) or not (passes or _is_plain_product(node)):
            fixed.update(values)
        for x in values:
            touching[x].append(node)
            streams.setdefault(x, {x})
        if passes:
            joined = set().union(*(streams[x] for x in values))
            streams.update(dict.fromkeys(joined, joined))
    for stream in {id(each): each for each in streams.values()}.values():
        if fixed.isdisjoint(stream):
            yield stream, [node for x in stream for node in touching[x]]


def _passes_gains(node: Node) -> bool:
    if not node.inputs or (y := node.outputs[0]).dtype != (x := node.inputs[0]).dtype or x.shape[:2] != y.shape[:2]:
        return False
    if node.op is aten.mean.dim:
        return bool(node.args[1]) and min(axis % len(x.shape) for axis in node.args[1]) > 1
    if node.op in (aten.max_pool2d_with_indices.default, aten.avg_pool2d.default, ADAPTIVE_AVG_POOL):
        return len(x.shape) == 4 and (node.op is not ADAPTIVE_AVG_POOL or len(node.args[1]) == 2)
    return node.op in (aten.relu.default, aten.leaky_relu.default, aten.view.default) or is_residual_sum(node)


def _is_plain_product(node: Node) -> bool:
    """Half weights would be rounded again."""
    is_transposed = node.op is aten.convolution.default and node.args[6]
    return output_axis(node) is not None and not is_transposed and node.outputs[0].dtype == torch.float32


def _scaled(node: Node, given: torch.Tensor | None, made: torch.Tensor | None) -> tuple[Any, ...]:
    args, is_convolution = list(node.args), node.op is aten.convolution.default
    of_weight, of_bias = (1, 2) if is_convolution else (-1, 0 if node.op is aten.addmm.default else None)
    rows = args[of_weight].constant.detach().movedim(output_axis(node), 0)
    window = [1] * (rows.ndim - 2)
    if given is not None:
        by_group = given.to(rows).reshape(-1, rows.shape[1])
        rows = rows / by_group.repeat_interleave(len(rows) // len(by_group), 0).reshape(*rows.shape[:2], *window)
    if made is not None:
        rows = rows * made.to(rows).reshape(-1, 1, *window)
        if of_bias is not None and args[of_bias] is not None:
            args[of_bias] = Value.of(args[of_bias].constant.detach() * made.to(rows), is_learned=True)
    args[of_weight] = Value.of(rows.movedim(0, output_axis(node)), is_learned=True)
    return tuple(args)
