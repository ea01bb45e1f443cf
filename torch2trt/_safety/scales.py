"""Chooses the values that are made smaller, so that half precision holds them."""

from __future__ import annotations

import math
from collections import Counter
from typing import Collection, Dict, Iterator

import torch

from .._ir.graph import Graph, Node, Value
from .._rewrite.scaling import absorbs_scales, gates_of, is_curve, scaled_operands, scaling_places
from .ascent import Loads
from .tape import Place

Scales = Dict[Place, float]

_AIM = 1 / 16  # of the room, since more of it costs nothing and spares most of the ascent


def scalable_groups(
    graph: Graph, in_half: Collection[Node], fixed: Collection[Value], pressed: Collection[Place], passes_curves: bool
) -> list[set[Value]]:
    """The values that must share a scale, where products can give it to them and no half layer needs them whole.

    To give a curve or any other reader whole values takes a layer, which is only for a group with some that are
    `pressed`.
    """
    origins = Counter(node.origin for node in graph.nodes if absorbs_scales(node))
    group_of = {x: {x} for x in graph.inputs}
    unscalable, needed_whole = {*fixed, *graph.inputs}, set(graph.outputs)
    gates = gates_of(graph)
    for node in graph.nodes:
        group = {y for y in node.outputs if y.dtype.is_floating_point}
        takes_scales = absorbs_scales(node) and origins[node.origin] == 1
        if places := scaling_places(node, gates):
            group.update(*(group_of.get(x, ()) for x in scaled_operands(node, places)))
        elif not takes_scales:
            unscalable.update(group)
        if is_curve(node) or not (places or takes_scales):
            operands = [x for x in node.inputs if x.constant is None]
            needed_whole.update(operands)
            if not (passes_curves and is_curve(node)):
                unscalable.update(x for x in operands if node in in_half or x.dtype == torch.float16)
        group_of.update(dict.fromkeys(group, group))
    groups = [group for group in {id(group): group for group in group_of.values()}.values() if not group & unscalable]
    return [group for group in groups if not group & needed_whole or group.intersection(pressed)]


def smaller_scales(scales: Scales, groups: list[set[Value]], loads: Loads) -> Iterator[Scales]:
    """First for all groups alike, which leaves most weights as they are. Then for only those that need it."""
    tops = [max(loads.get(x, 0.0) for x in group) for group in groups]
    if max(tops, default=0) > 1:
        for own in ([max(tops)] * len(tops), tops):
            factors = (2.0 ** -math.ceil(math.log2(max(top / _AIM, 1))) for top in own)
            yield {**scales, **{x: scales.get(x, 1) * factor for group, factor in zip(groups, factors) for x in group}}


def by_origin(graph: Graph, scales: Scales) -> dict[int, float]:
    products = filter(absorbs_scales, graph.nodes)
    return {node.origin: scales[node.outputs[0]] for node in products if scales.get(node.outputs[0], 1) != 1}
