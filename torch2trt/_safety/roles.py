"""What part a value plays in the rest of the graph."""

from __future__ import annotations

from typing import Collection, Mapping

import torch

from .._ir.graph import Graph, Node, Value
from .._ir.safeguards import factors_of
from .._numerics import is_product
from . import ops
from .extents import Extent

_SHARP = 64  # of a sigmoid's operand on the sample, about four times what saturates float32


def near_poles(graph: Graph) -> list[Node]:
    """The ops with a pole, and the pointwise ones before them. Half precision would round 1 - eps to 1 there.

    A product whose own small results get there, as in a log-mel spectrogram, is among them too.
    """
    delicate: set[Value] = set()
    unsquashed: set[Value] = set()
    nodes = []
    for node in reversed(graph.nodes):
        passes_on = ops.passes_on(node)
        leads_there = passes_on and not delicate.isdisjoint(node.outputs)
        if leads_there or ops.pole_operand(node):
            nodes.append(node)
            delicate.update(ops.data_of(node) if leads_there else filter(None, [ops.pole_operand(node)]))
        if (is_product(node) or node.op_name == "_linalg_det") and not unsquashed.isdisjoint(node.outputs):
            nodes.append(node)
        elif passes_on and not unsquashed.isdisjoint(node.outputs) and node.op_name not in ops.SQUASHES:
            unsquashed.update(ops.data_of(node))
        unsquashed.update(filter(None, [ops.pole_operand(node)]))
    return nodes


def reaches_floats(graph: Graph, x: Value) -> bool:
    """Whether an integer is used as a quantity, and not only as an index or in comparisons."""
    reached = {x}
    for node in graph.nodes:
        if not reached.isdisjoint(ops.data_of(node)):
            reached.update(y for y in node.outputs if y.dtype != torch.bool)
    return any(y.dtype.is_floating_point for y in reached)


def varying(graph: Graph) -> set[Value]:
    """The values that follow the inputs' values."""
    found = set(graph.inputs)
    for node in graph.nodes:
        if node.op_name not in ops.IGNORES_VALUES and not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def before_products(graph: Graph) -> Graph:
    """The part of the graph that gives the products their factors."""
    return graph.pruned([x for node in graph.nodes if is_product(node) for x in factors_of(node)])


def conditions_before(graph: Graph, nodes: Collection[Node]) -> set[Value]:
    """The bool tensors that follow the inputs' values, and that choose or weigh what these nodes are given."""
    needed: set[Value] = set()
    for node in reversed(graph.nodes):
        if node in nodes or not needed.isdisjoint(node.outputs):
            needed.update(ops.data_of(node))
    return {x for x in needed & varying(graph) if x.dtype == torch.bool}.difference(graph.inputs)


def switches_before(
    graph: Graph, nodes: Collection[Node], seen: Mapping[Value, Extent]
) -> tuple[dict[Value, float], set[Value]]:
    """The masks, sigmoids and waves that follow the inputs' values and shape these products' factors, with their least
    values. Also the results of other curves there, which are switches too if they prove to be saturated.

    A sigmoid that weighs another such value, as in a SiLU, counts only if it is as sharp as a comparison.
    Otherwise the gradient has its way through that value, or else their product is saturated.
    """
    follows, found, curves = varying(graph), {}, set()
    factors = {x for node in nodes if is_product(node) for x in factors_of(node)}
    ungated = set(factors)
    for node in reversed(graph.nodes):
        y, operands = node.outputs[0], [x for x in ops.data_of(node) if x in follows]
        if factors.isdisjoint(node.outputs):
            continue
        curves.update([y] if operands and _is_a_curve(node, operands) else [])
        if not (ops.passes_on(node) or node.op_name in ops.AVERAGES | ops.WRITES):
            continue
        if node.op_name in ops.SWITCHES and operands and (y in ungated or seen[operands[0]].peak > _SHARP):
            found[y] = ops.SWITCHES[node.op_name]
        if node.op_name in ("sin", "cos") and operands:  # whose slope leads only to the nearest crest
            found[y] = -1.0
        found.update((x, 0.0) for x in ops.choosing(node) if x in follows)
        factors.update(x for x in operands if x.dtype != torch.bool)
        if not ungated.isdisjoint(node.outputs) and (node.op_name != "mul" or len(operands) < 2):
            ungated.update(operands)
    return found, curves


def _is_a_curve(node: Node, operands: list[Value]) -> bool:
    """Other than those that an ascent has its own way past. Labels count, since they have no slope."""
    name = node.op_name
    if not (ops.is_pointwise(node) or name in ("_softmax", "_to_copy")) or not node.outputs[0].dtype.is_floating_point:
        return False
    is_straight = name in ops.STRAIGHT or (name in ("mul", "div") and operands == [node.args[0]])
    is_passed = is_straight or name in ops.WITH_PLATEAUS or name in ops.SWITCHES
    return not is_passed or any(x.dtype == torch.int64 for x in operands)


def masks_among(graph: Graph) -> set[Value]:
    """The inputs that are only ever added to attention's scores. They may hold -inf, whatever the sample does."""
    used_otherwise = set(graph.outputs)
    added: set[Value] = set()
    for node in reversed(graph.nodes):
        name, leads_elsewhere = node.op_name, not used_otherwise.isdisjoint(node.outputs)
        if name in ("attention", "baddbmm", "add"):
            terms = set(node.inputs).difference(factors_of(node) if name != "add" else ())
            added.update(terms)
            used_otherwise.update(x for x in node.inputs if x not in terms or (leads_elsewhere and name != "attention"))
        elif name in ops.COPIES | ops.PICKS and not leads_elsewhere:
            added.update(node.inputs if added.intersection(node.outputs) else ())
        elif name != "_softmax":
            used_otherwise.update(node.inputs)
    return {x for x in graph.inputs if x.dtype.is_floating_point and x in added - used_otherwise}


def maybe_cleaned(graph: Graph) -> list[Value]:
    """The float inputs that meet a choice or a clamp before anything else has mixed their values."""
    origins = {x: {x} for x in graph.inputs if x.dtype.is_floating_point}
    found: set[Value] = set()
    for node in filter(_keeps_places_apart, graph.nodes):
        reaching = set().union(*(origins.get(x, ()) for x in node.inputs))
        origins.update(dict.fromkeys(node.outputs, reaching))
        found.update(reaching if node.op_name in ops.CLEANERS else ())
    return [x for x in graph.inputs if x in found]


def stay_local(graph: Graph, values: Collection[Value]) -> bool:
    """Whether these reach no result, and no op that would need a costly form for them."""
    readers = (node for node in graph.nodes if any(x in values for x in node.inputs))
    return not any(y in values for y in graph.outputs) and all(map(_keeps_places_apart, readers))


def _keeps_places_apart(node: Node) -> bool:
    return ops.passes_on(node) and "pool" not in node.op_name
