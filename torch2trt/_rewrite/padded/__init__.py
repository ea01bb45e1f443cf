"""Gives every tensor whose length is a count its greatest length, with the rows that count first.

So the engine has fixed shapes, and returns the counts beside its results. What the other rows hold is unspecified.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, List, Sequence

import torch

from ..._base.errors import Location, Problem, Refused
from ..._capture.tracing import CaptureStopped, Symbols
from ..._ir.graph import Graph, Node, Value
from ..._ir.sizes import Size
from . import sides  # noqa: F401, for its rule
from .rules import apply_rule
from .step import Counts, Step

Trims = Sequence[List[List[int]]]  # for each output, pairs of an axis and the place of its length

_ADVICE = (
    "Keep a fixed shape, with torch.where or topk, or move this out of the converted module.\n"
    "Later lines that use its result were not checked."
)


def padded(
    graph: Graph, symbols: Symbols, conditions: Sequence[tuple[Size, Location]], fits: bool = True
) -> tuple[Graph, Trims, list[Problem]]:
    """`conditions` are those on counts, which the engine must check. The lengths become one more output.

    Unless it `fits`, a result keeps the room that its rule gave it, as in version 1.0.0.
    """
    rewriter = _Rewriter(symbols, fits)
    for node in graph.nodes:
        rewriter.add(node)
    if rewriter.problems:
        kept = rewriter.nodes
        return Graph(graph.inputs, kept, [node.outputs[0] for node in kept]), [], rewriter.problems
    lengths = list(dict.fromkeys(n for y in graph.outputs for n in y.shape if symbols.is_counted(n)))
    trims = [[[axis, lengths.index(n)] for axis, n in enumerate(y.shape) if n in lengths] for y in graph.outputs]
    outputs = [rewriter.twins.get(y, y) for y in graph.outputs]
    for test, location in conditions:
        if test.axes & symbols.counts <= rewriter.counts.keys():  # or nothing uses the rows that it is about
            (outputs[0],) = rewriter.trace(location, partial(Step.require, test=test, carrier=outputs[0]))
    if lengths:
        outputs += rewriter.trace(Location(), lambda step: torch.stack([step.count(n) for n in lengths]).int())
    return Graph(graph.inputs, rewriter.nodes, outputs).pruned(), trims, []


@dataclass
class _Rewriter:
    symbols: Symbols
    fits: bool
    nodes: list[Node] = field(default_factory=list)
    twins: dict[Value, Value] = field(default_factory=dict)
    counts: Counts = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    _lost: set[Value] = field(default_factory=set)

    def add(self, node: Node) -> None:
        lengths = [*node.sizes, *(n for value in (*node.inputs, *node.outputs) for n in value.shape)]
        axes = {name for n in lengths if isinstance(n, Size) for name in n.axes} & self.symbols.counts
        if self._lost.intersection(node.inputs) or (self.problems and not axes <= self.counts.keys()):
            self._lost.update(node.outputs)
        elif not axes:
            self.nodes.append(node.with_values(self.twins))
        else:
            try:
                made = self.trace(node.location, partial(apply_rule, node=node, fits=self.fits))
                self.twins.update(zip(node.outputs, made))
            except (Refused, CaptureStopped, RuntimeError) as refusal:
                self.problems.append(Problem(f"{node}: {refusal}.", node.location, _ADVICE))
                self._lost.update(node.outputs)

    def trace(self, location: Location, function: Callable[[Step], Any]) -> list[Value]:
        step = Step(self.symbols, location, self.twins, self.counts)
        results = step.run(function)
        self.nodes += step.nodes
        return results
