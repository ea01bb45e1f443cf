"""Decides how large each value may get, and searches for the largest inputs that keep all within that."""

from __future__ import annotations

import math
from typing import Callable, Container, Dict, Iterable, Sequence

import torch

from .._ir.graph import Graph, Node, Value
from .._numerics import is_product
from . import ops
from .tape import Place
from .trials import Outcome, Source

Magnitudes = Dict[Source, float]

# Fixed patterns do not find the very worst input, and a kernel's partial sums may exceed its result.
MARGIN = 4
_IN_HALF = torch.finfo(torch.float16).max / MARGIN
# Float32 has range to spare, so its margin also covers an input whose signs follow the weights'.
_IN_FLOAT32 = torch.finfo(torch.float32).max / 2.0**30
_A_MASK = 0.9 * torch.finfo(torch.float16).max  # it may hold the lowest number, whatever the inputs
_SQUARED = 2.0**50  # float32 holds the sum of 2**27 such squares
_AIM, _NEAR_ENOUGH, _PLENTY, _MOST_STEPS = 0.9, 0.7, 1e15, 8


class Headroom:
    """The graph's nodes have the precisions that they would have if nothing overflowed."""

    def __init__(self, graph: Graph, may_leave_half: bool) -> None:
        self._nodes, self._may_leave_half = graph.nodes, may_leave_half
        self.overflowing: dict[Node, None] = {}  # those that would have had to leave it
        self.in_half = {node for node in graph.nodes if _is_held_to_half(node)}
        self._floats = {node: _floats(node) for node in graph.nodes}
        self._rooms_in_float32 = {node: _room_in_float32(node) for node in graph.nodes}
        self._exempt: set[Value] = set()
        # These overflow as in eager, but a later layer may lose that.
        self._as_in_eager = {node for node in graph.nodes if node.outputs[0].dtype == torch.float16} - self.in_half

    @property
    def watched(self) -> list[Node]:
        """The nodes whose values must not overflow half precision for any input, in the graph's order."""
        return [node for node in self._nodes if node in self.in_half or node in self._as_in_eager]

    def release(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.in_half.discard(node)
            self._as_in_eager.discard(node)

    def make_room(self, outcomes: Sequence[Outcome], also: Iterable[Node]) -> list[Node]:
        """Takes out of half precision, and returns, the nodes that it cannot hold at the magnitudes that must work."""
        crowded = {node for node in self.in_half for outcome in outcomes if self._load(node, outcome) > 1}
        crowded.update(self.in_half.intersection(also))
        if not self._may_leave_half:
            loads = ((node, self._load(node, outcome)) for node in self._nodes for outcome in outcomes)
            self.overflowing.update((n, None) for n, load in loads if load > MARGIN and n.precision == torch.float16)
            crowded = {node for node in crowded if node.precision != torch.float16}
        self.in_half -= crowded
        for node in self._nodes:  # a mask may hold float32's lowest number, whatever the inputs
            if node not in self.in_half and any(self._load(node, outcome) > 1 for outcome in outcomes):
                self._exempt.update(self._floats[node])
        for outcome in outcomes:
            full = outcome.overflowed.union(x for x, peak in outcome.peaks.items() if peak > _A_MASK)
            self._as_in_eager = {node for node in self._as_in_eager if node.outputs[0] not in full}
        return list(crowded)

    def load(self, outcome: Outcome) -> float:
        """Above 1 if something is too near overflow."""
        return math.inf if outcome.overflowed else max((self._load(node, outcome) for node in self._nodes), default=0)

    def places(self, node: Node, bounded: Container[Source]) -> list[Place]:
        """What must fit in the node's room. The operands of a `bounded` product have a limit of their own."""
        floats = node.outputs if node in bounded or node in self._as_in_eager else self._floats[node]
        return [node, *(x for x in floats if x not in self._exempt)]

    def _load(self, node: Node, outcome: Outcome) -> float:
        if node in self.in_half and outcome.overflowed.intersection(node.outputs):
            return math.inf
        peaks = map(outcome.peak_at, self.places(node, outcome.operands))
        room = _IN_HALF if node in self.in_half else self._rooms_in_float32[node]
        return max([*peaks, outcome.operands.get(node, 0.0)]) / room


def _room_in_float32(node: Node) -> float:
    if node.op_name in ops.SQUARES:
        return _SQUARED
    return _IN_FLOAT32 if is_product(node) or node.op_name in ops.AVERAGES else math.inf


def _is_held_to_half(node: Node) -> bool:
    """Where eager is in half too, only a sum can overflow in the engine alone."""
    is_sum = is_product(node) or node.op_name in ops.AVERAGES
    is_half_in_eager = node.precision is None and node.outputs[0].dtype == torch.float16
    return node.precision == torch.float16 or (is_sum and is_half_in_eager)


def _floats(node: Node) -> list[Value]:
    return [*ops.computed_floats(node), *(y for y in node.outputs if y.dtype.is_floating_point)]


def largest_bearable(
    least: Magnitudes, most: Magnitudes, least_load: float, load: Callable[[Magnitudes], float]
) -> Magnitudes:
    """Between `least` and `most`. A load is mostly a power of the inputs, so this interpolates between logarithms."""

    def at(share: float) -> Magnitudes:
        return {source: size * (most.get(source, size) / size) ** share for source, size in least.items()}

    if least_load > 1:
        return least
    if (most_load := load({**least, **most})) <= 1:
        return {**least, **most}
    below, above = (0.0, math.log(max(least_load, 1e-30))), (1.0, math.log(most_load))
    for _ in range(_MOST_STEPS):
        part = (math.log(_AIM) - below[1]) / (above[1] - below[1]) if math.isfinite(above[1]) else 0.5
        if below[1] > math.log(_NEAR_ENOUGH) or min(at(below[0])[source] for source in most) > _PLENTY:
            break
        share = below[0] + part * (above[0] - below[0])
        found = share, math.log(max(load(at(share)), 1e-30))
        below, above = (found, above) if found[1] <= 0 else (below, found)
    return at(below[0])
