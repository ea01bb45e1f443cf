"""Shortcuts that a model takes at some shapes, and that change nothing.

A detector reuses the anchors of its last call, and a transformer its table of positions at the native size. Such a
side is traced too. If it computes what the usual side does at those shapes, the engine takes them as well.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch

from ..._base.trees import leaves, map_leaves
from ..._ir.graph import Graph, Node, Value
from ..._ir.ops import ATTENTION
from ..._ir.sizes import MOST_VALUES, Lengths, Size, evaluate
from ..checks.replay import run_graph
from ..isolation.indices import IndexGuard
from ..tracing import Guard
from ..tracing.guards import settle
from ..tracing.tracer import Tracer

_MOST_TRACES = 8  # for one question
_MOST_TABLES = 32  # the different sizes at which what owes nothing to the inputs is computed, to compare it
TraceAt = Callable[[Lengths, Tracer], Tracer]


def without_needless_guards(tracer: Tracer, trace_at: TraceAt) -> Tracer:
    """`trace_at` answers the model's questions as at those lengths, with as much room for counts as that tracer."""
    symbols, named = tracer.symbols, tracer.symbols.named_lengths
    bounds = {name: ends for name, ends in symbols.ranges.bounds.items() if name not in symbols.counts}
    if not _own_guards(tracer) or math.prod(high - low + 1 for low, high in bounds.values()) > MOST_VALUES:
        return tracer
    grid = _Grid(bounds)
    _drop_guards(tracer, trace_at, grid)
    # The greatest shapes may be the very ones with the shortcut.
    tests = [guard.test for guard in _own_guards(tracer).values() if guard.test.op == "=="]
    if all(evaluate(test, lengths) for test in tests for lengths in named):
        return tracer
    elsewhere = max(named, key=lambda lengths: (sum(not evaluate(test, lengths) for test in tests), *lengths.values()))
    other = trace_at(elsewhere, tracer)
    if not other.recorder.problems:
        _drop_guards(other, trace_at, grid)
    return tracer if other.recorder.problems or settle(other.symbols, named)[1] else other


def _own_guards(tracer: Tracer) -> dict[Any, Guard]:
    guards = tracer.symbols.guards.items()
    return {key: guard for key, guard in guards if guard.from_model and not tracer.symbols.is_counted(guard.test)}


def _drop_guards(tracer: Tracer, trace_at: TraceAt, grid: _Grid) -> None:
    symbols = tracer.symbols
    for key, guard in _own_guards(tracer).items():
        if not _is_for_equality(guard.test, grid):
            continue
        # A call that breaks another condition fails anyway.
        others = {one.test for one in settle(symbols, symbols.named_lengths)[0]}
        others |= {one.test for one in _own_guards(tracer).values()}
        left = grid.where([Size("not", (guard.test,)), *others - {guard.test}])
        if (examples := _regions_alike(tracer, trace_at, grid, left)) is not None:
            tracer.shortcut_lengths += examples
            del symbols.guards[key]
            if not evaluate(guard.test, symbols.named_lengths[0]):
                tracer.follows_values_at = guard.location


def _is_for_equality(test: Size, grid: _Grid) -> bool:
    """Where a length starts at 1, `length > 1` is such a test too."""
    failures = np.count_nonzero(~evaluate(test, grid.spans))
    return bool(failures > 0 if test.op == "!=" else failures == len(test.axes) == 1)


def _regions_alike(tracer: Tracer, trace_at: TraceAt, grid: _Grid, left: Any) -> list[Lengths] | None:
    """Each trace covers the shapes that meet its own conditions. Gives the least of each, or None if one differs."""
    examples: list[Lengths] = []
    while left.any():
        other = trace_at(lengths := grid.greatest(left), tracer)
        if other.recorder.problems or len(examples) == _MOST_TRACES:
            return None
        conditions, problems = settle(other.symbols, [lengths])
        covered = left & grid.where([condition.test for condition in conditions])
        if problems or not covered.any() or not _are_same(tracer, other, points := grid.points(covered)):
            return None
        examples.append({name: int(values[0]) for name, values in points.items()})
        left = left & ~covered
    return examples


class _Grid:
    """Every shape in the range."""

    def __init__(self, bounds: dict[str, tuple[int, int]]) -> None:
        spans = np.meshgrid(*(np.arange(low, high + 1) for low, high in bounds.values()), sparse=True, indexing="ij")
        self.spans = dict(zip(bounds, spans))

    def where(self, tests: Sequence[Size]) -> Any:
        found = np.ones([span.size for span in self.spans.values()], bool)
        for test in tests:
            found &= evaluate(test, self.spans)
        return found

    def points(self, where: Any) -> dict[str, Any]:
        return {name: span.ravel()[places] for (name, span), places in zip(self.spans.items(), where.nonzero())}

    def greatest(self, where: Any) -> Lengths:
        return {name: int(lengths[-1]) for name, lengths in self.points(where).items()}


def _are_same(first: Tracer, second: Tracer, points: dict[str, Any]) -> bool:
    """Whether they apply the same ops to the inputs, with equal sizes and equal constants, at all of these lengths."""
    if (first.output_structure, first.written_inputs) != (second.output_structure, second.written_inputs):
        return False
    without_mask = partial(_without_needless_mask, points)
    a, b = (tracer.graph.replaced(_without_template).replaced(without_mask) for tracer in (first, second))
    walk = _Walk(a, b, points)
    ends = list(walk.ends(a.outputs, b.outputs, only_varying=True))
    if any(pair not in zip(a.inputs, b.inputs) for pair in ends if walk.varying.intersection(pair)):
        return False
    tables = [(x, y) for x, y in ends if x not in walk.varying and not walk.is_plainly_same(x, y)]
    parts = [Graph([], graph.pruned(own).nodes, list(own)) for graph, own in zip((a, b), zip(*tables))]
    sizes = {size for part in parts for node in part.nodes for size in node.sizes}
    places = [0]
    if sizes:
        places = np.unique([evaluate(size, points) for size in sizes], axis=1, return_index=True)[1].tolist()
    if len(places) > _MOST_TABLES or any(node.is_random for part in parts for node in part.nodes):
        return False
    for place in places if tables else ():
        lengths = {name: int(values[place]) for name, values in points.items()}
        try:
            with IndexGuard():  # type: ignore[no-untyped-call]
                got, want = (run_graph(part, [], lengths, ()) for part in parts)
        except (RuntimeError, IndexError):
            return False
        if not all(x.dtype == y.dtype and x.device == y.device and torch.equal(x, y) for x, y in zip(got, want)):
            return False
    return True


def _without_template(node: Node) -> tuple[list[Node], list[Value]]:
    """`x.new_ones(n)` and `ones_like(x)` owe nothing to the values of `x`."""
    if not (node.op_name.startswith("new_") or node.op_name.endswith("_like")):
        return [node], node.outputs
    x = node.args[0]
    like = Value(x.shape if node.op_name.endswith("_like") else (), x.dtype, x.device)
    options = {"dtype": x.dtype, "device": x.device}
    made = Node(torch.ops.aten.zeros.default, (list(like.shape),), options, [like], node.location)
    return [made, replace(node, args=(like, *node.args[1:]))], node.outputs


def _without_needless_mask(points: dict[str, Any], node: Node) -> tuple[list[Node], list[Value]]:
    """Causal attention hides nothing where there is only one key."""
    if node.op is ATTENTION:
        keys = node.args[1].shape[-2]
        if isinstance(keys, Size) and keys.axes <= points.keys() and np.all(evaluate(keys, points) == 1):
            node = replace(node, args=(*node.args[:4], False, *node.args[5:]))
    return [node], node.outputs


class _Walk:
    """Goes up two graphs in step."""

    def __init__(self, a: Graph, b: Graph, points: dict[str, Any]) -> None:
        self.varying = {*a.inputs, *b.inputs}
        self._makers: dict[Value | str | None, Node] = {}
        self._counts = [
            {node.count_made: node.outputs[0] for node in graph.nodes if node.count_made} for graph in (a, b)
        ]
        self._points = points
        for node in (*a.nodes, *b.nodes):
            self._makers.update(dict.fromkeys(node.outputs, node))
            if not self.varying.isdisjoint(node.inputs) or any(size.axes - points.keys() for size in node.sizes):
                self.varying.update(node.outputs)

    def ends(self, a: Sequence[Value], b: Sequence[Value], only_varying: bool) -> Iterator[tuple[Value, Value]]:
        """The pairs above which they are not alike."""
        pending, seen = list(zip(a, b)), set()
        while pending:
            if (pair := pending.pop()) in seen:
                continue
            seen.add(pair)
            if (only_varying and self.varying.isdisjoint(pair)) or not self._are_made_alike(*pair):
                yield pair
                continue
            first, second = (self._makers[x] for x in pair)
            counts = {axis for size in first.sizes for axis in size.axes} - self._points.keys()
            pending += [*zip(first.inputs, second.inputs), *((self._counts[0][n], self._counts[1][n]) for n in counts)]

    def is_plainly_same(self, a: Value, b: Value) -> bool:
        return all(x.constant is y.constant is not None for x, y in self.ends([a], [b], only_varying=False))

    def _are_made_alike(self, a: Value, b: Value) -> bool:
        first, second = self._makers.get(a), self._makers.get(b)
        if not first or not second or (first.op, first.outputs.index(a)) != (second.op, second.outputs.index(b)):
            return False
        numbers: Any = (int, Size)
        arguments = [(node.args, node.kwargs, node.count_made) for node in (first, second)]
        forms = {repr(map_leaves((Value, *numbers), lambda x: isinstance(x, Value), own)) for own in arguments}
        return len(forms) == 1 and all(map(self._are_equal, *(leaves(numbers, own) for own in arguments)))

    def _are_equal(self, a: Any, b: Any) -> bool:
        if a == b or any(isinstance(size, Size) and size.axes - self._points.keys() for size in (a, b)):
            return bool(a == b)
        return bool(np.all(evaluate(a, self._points) == evaluate(b, self._points)))
