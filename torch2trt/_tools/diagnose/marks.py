"""Chooses the values that engines return for comparison, and cuts the captured graph at them."""

from __future__ import annotations

from typing import Container, Mapping, Sequence

from ..._capture import Capture
from ..._ir.graph import Graph, Node, Value
from ..._ir.registry import find_converter
from ..._lower import Step


class Marks:
    """Values in the order of the graph.

    One that torch2trt's own fusions remove, such as a convolution's before its batch norm, is not among them. Marking
    it would change the network and its precisions, and leave the fused layer or plugin untested.
    """

    def __init__(self, captured: Capture, steps: Sequence[Step]) -> None:
        self.graph = graph = captured.graph
        self.makers = {y: node for node in graph.nodes for y in node.outputs}
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        used, lowered = set(graph.used_values()), {y for step in steps for y in step.outputs}
        origins = {step.origin for step in steps}

        def survives(y: Value) -> bool:
            node = self.makers[y]
            lengths = [*node.sizes, *(length for x in (*node.inputs, y) for length in x.shape)]
            is_renamed = not find_converter(node.op) or any(map(captured.symbols.is_counted, lengths))
            return y in lowered or (is_renamed and node.origin in origins)

        self.values = [y for y in self.makers if y in used and 0 not in y.shape and survives(y)]

    def before(self, node: Node) -> list[Value]:
        return [y for y in self.values if self._places[self.makers[y]] < self._places[node]]

    def segment(self, y: Value, known: Container[Value]) -> Graph:
        """What computes `y` from the model's inputs and the nearest of the `known` values."""
        nodes: set[Node] = set()
        inputs: dict[Value, None] = {}
        pending = [self.makers[y]]
        while pending:
            node = pending.pop()
            for x in node.inputs if node not in nodes else ():
                if x in self.makers and x not in known:
                    pending.append(self.makers[x])
                elif x.constant is None:
                    inputs[x] = None
            nodes.add(node)
        return Graph(list(inputs), sorted(nodes, key=self._places.__getitem__), [y])

    def read_by(self, values: Sequence[Value]) -> list[Value]:
        """The other marks from which these are computed."""
        known = set(self.values)
        read = {x for y in values for x in self.segment(y, known).inputs}.difference(values)
        return [x for x in self.values if x in read]

    def alive_after(self, place: int) -> list[Value]:
        """The fewest marks that carry all that the model has computed up to this one."""
        needed = {self.values[place], *self.graph.outputs, *self.read_by(self.values[place + 1 :])}
        return [y for y in self.values[: place + 1] if y in needed]


def windows(values: Sequence[Value], sizes: Mapping[Value, int], most_bytes: int) -> list[list[Value]]:
    """Runs of consecutive values that fit in memory together."""
    groups: list[list[Value]] = []
    total = 0
    for y in values:
        if not groups or total + sizes[y] > most_bytes:
            groups.append([])
            total = 0
        groups[-1].append(y)
        total += sizes[y]
    return groups
