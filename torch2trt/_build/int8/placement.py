"""Chooses the products that take INT8: as many as pay, while the error stays within a tolerance.

Each change between INT8 and floats is a kernel of its own, which can cost more than a product saves. So the choice is
a minimum cut of the graph, at a price for error that is found by bisection.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, Collection, Sequence

import torch

from ..._base.trees import map_leaves
from ..._capture import Capture
from ..._ir.graph import Node, Value
from ..._ir.quantization import Ranges
from ..._ir.sizes import evaluate
from ..._numerics.products import Sums
from ..._rewrite import as_computed
from ..._rewrite.int8.choice import may_be_fused
from .sensitivity import calibrated_marks, range_read_by

_DEFAULT_TOLERANCE = 0.004
_COST_OF_A_CHANGE = 2000  # for each value, in the units of `Sums.cost`. Fitted to ResNets on TensorRT 8.5
_LEAST_WORK = 1 / 3  # the share that stays in INT8 whatever the error
_OCTAVES, _BISECTIONS = 20, 10  # of the price, on each side of the mean


def within_tolerance(captured: Capture, kept: Collection[str], ranges: Ranges, tolerance: float | None) -> Ranges:
    """Those of the tensors that are rounded."""
    tolerance = _DEFAULT_TOLERANCE if tolerance is None else tolerance
    if tolerance == 1:  # an error can exceed the result, where that is a difference of large values
        return ranges
    if math.fsum(each.error for by_origin in ranges for each in by_origin.values()) <= tolerance**2:
        return ranges
    choice = _Choice(captured, kept, ranges)
    if choice.error(choice.marks) <= tolerance**2:
        return ranges
    low, high = -float(_OCTAVES), float(_OCTAVES)
    faster, finer = set(choice.marks), set()
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        marks = choice.cheapest(2**middle * choice.work(choice.marks) / choice.error(choice.marks))
        if choice.error(marks) <= tolerance**2 or not choice.has_enough_work(marks):
            high, finer = middle, marks
        else:
            low, faster = middle, marks
    dropped = choice.marks.keys() - (finer if choice.has_enough_work(finer) else choice.thinned(faster, tolerance))
    in_floats = {node.origin for mark in dropped for node in choice.marks[mark]}
    return Ranges(*({origin: each for origin, each in by.items() if origin not in in_floats} for by in ranges))


class _Choice:
    """Among the marks of a graph in which all that has a range is INT8."""

    def __init__(self, captured: Capture, kept: Collection[str], ranges: Ranges) -> None:
        self._graph = as_computed(captured, False, kept, ranges)
        self._lengths = {**captured.symbols.ranges.greatest, **captured.runs[0].lengths}
        self.marks = calibrated_marks(self._graph, ranges)
        self._errors = {mark: range_read_by(readers[0], ranges).error for mark, readers in self.marks.items()}
        self._products = {node for each in self.marks.values() for node in each if node.origin in ranges.of_products}
        self._savings = {
            mark: sum(self._cost(node) for node in readers if node in self._products)
            for mark, readers in self.marks.items()
        }

    def error(self, marks: Collection[Node]) -> float:
        return math.fsum(self._errors[mark] for mark in marks)

    def work(self, marks: Collection[Node]) -> int:
        return sum(self._savings[mark] for mark in marks)

    def has_enough_work(self, marks: Collection[Node]) -> bool:
        return self.work(marks) >= _LEAST_WORK * self.work(self.marks)

    def cheapest(self, price: float) -> set[Node]:
        """The marks that stay."""
        import networkx  # torch requires it, as it does sympy

        flows = self._changes.copy()
        for mark in self.marks:  # in whole numbers, since a flow of floats may not add up
            flows.add_edge("int8", mark, capacity=self._savings[mark])
            flows.add_edge(mark, "floats", capacity=round(price * self._errors[mark]))
        _, (in_int8, _) = networkx.minimum_cut(flows, "int8", "floats")
        return set(self.marks).intersection(in_int8)

    def thinned(self, marks: set[Node], tolerance: float) -> set[Node]:
        """For where no price gives a choice between these and too few: from either end, or the worst first."""
        harmful = [mark for mark in self.marks if mark in marks and self._errors[mark]]
        worst_first = sorted(harmful, key=lambda mark: self._savings[mark] / self._errors[mark])
        tried = [self._without(marks, order, tolerance) for order in (harmful, harmful[::-1], worst_first)]
        return min(tried, key=lambda each: (self.error(each) > tolerance**2, self._time(each)))

    def _without(self, marks: set[Node], order: Sequence[Node], tolerance: float) -> set[Node]:
        left, error, work, least = set(marks), self.error(marks), self.work(marks), _LEAST_WORK * self.work(self.marks)
        for mark in order:
            if error > tolerance**2 and work - self._savings[mark] >= least:
                left.remove(mark)
                error, work = error - self._errors[mark], work - self._savings[mark]
        return left

    def _time(self, marks: set[Node]) -> int:
        """Beside that of floats alone."""
        import networkx

        flows = self._changes.copy()
        flows.add_nodes_from(["int8", "floats"])
        flows.add_edges_from(("int8", mark) if mark in marks else (mark, "floats") for mark in self.marks)
        return int(networkx.minimum_cut_value(flows, "int8", "floats")) - self.work(marks)

    @cached_property
    def _changes(self) -> Any:
        """What each would cost. One beside a layer that never takes INT8 is not counted."""
        import networkx

        flows = networkx.DiGraph()
        free = [
            node for node in self._graph.nodes if node in self.marks or node in self._products or may_be_fused(node)
        ]
        makers = {y: node for node in free for y in node.outputs}
        for node in free:
            for x in filter(makers.__contains__, node.inputs):
                is_tied = node in self._products and makers[x] in self.marks
                cost = {} if is_tied else {"capacity": _COST_OF_A_CHANGE * self._like(x).numel()}
                flows.add_edges_from([(makers[x], node), (node, makers[x])], **cost)
        return flows

    def _cost(self, product: Node) -> int:
        return Sums(product, map_leaves(Value, self._like, product.args), self._like(product.outputs[0])).cost

    def _like(self, x: Value) -> torch.Tensor:
        return torch.empty([evaluate(length, self._lengths) for length in x.shape], device="meta")
