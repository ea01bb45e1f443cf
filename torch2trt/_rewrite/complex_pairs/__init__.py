"""Replaces each complex tensor by two real ones. At the engine's boundary the two lie along a new last axis."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, Sequence

import torch
from torch._decomp import decomposition_table

from ..._base.errors import Location, Problem, Refused, dtype_name
from ..._base.trees import leaves, map_leaves
from ..._capture.tracing import CaptureStopped, Recorder, Symbols
from ..._ir.dtypes import PARTS, as_real
from ..._ir.fourier_ops import FFT
from ..._ir.graph import Graph, Node, Value
from ..._ir.sizes import Size
from ..decompose import trace_decomposition
from .pair import Pair
from .rules import find_rule

_DEEPEST = 4
_ADVICE = "Write it with the real and imaginary parts, or move it out of the converted module."


def _has_complex(node: Node) -> bool:
    return node.op is FFT or any(value.dtype.is_complex for value in (*node.inputs, *node.outputs))


def as_pairs(graph: Graph, symbols: Symbols) -> tuple[Graph, list[Problem]]:
    """With problems, the graph has what does not depend on them."""
    if not any(map(_has_complex, graph.nodes)) and not any(x.dtype.is_complex for x in (*graph.inputs, *graph.outputs)):
        return graph, []
    rewriter = _Rewriter(symbols)
    inputs = list(map(rewriter.given, graph.inputs))
    for node in graph.nodes:
        rewriter.add(node)
    if rewriter.problems:
        return Graph(inputs, rewriter.nodes, [node.outputs[0] for node in rewriter.nodes]), rewriter.problems
    outputs = [rewriter.returned(y, graph.location_of(y)) for y in graph.outputs]
    return Graph(inputs, rewriter.nodes, outputs).pruned(), []


class _Rewriter:
    def __init__(self, symbols: Symbols) -> None:
        self.nodes: list[Node] = []
        self.problems: list[Problem] = []
        self._symbols = symbols
        self._parts: dict[Value, Sequence[Value]] = {}  # two for a complex value, and one for a real one that is new
        self._lost: set[Value] = set()

    def given(self, x: Value) -> Value:
        if not x.dtype.is_complex:
            return x
        real = replace(x, shape=(*x.shape, 2), dtype=PARTS[x.dtype])
        self._parts[x] = self._trace(Location(), lambda both: both.unbind(-1), real)
        return real

    def returned(self, y: Value, location: Location) -> Value:
        if not y.dtype.is_complex:
            return self._parts_of(y)[0]
        return self._trace(location, lambda z: torch.stack([z.real, z.imag], -1), y)[0]

    def add(self, node: Node) -> None:
        if self._lost.intersection(node.inputs):
            self._lost.update(node.outputs)
            return
        try:
            self._add(node, 0)
        except (Refused, CaptureStopped, RuntimeError) as refusal:
            self.problems.append(Problem(f"{node}: {refusal}.", node.location, _ADVICE, reason=str(refusal)))
            self._lost.update(node.outputs)

    def _add(self, node: Node, depth: int) -> None:
        if not _has_complex(node):
            self.nodes.append(node.with_values({x: self._parts_of(x)[0] for x in node.inputs}))
        elif odd := [x.dtype for x in (*node.inputs, *node.outputs) if x.dtype.is_complex and x.dtype not in PARTS]:
            raise Refused(f"it computes with {dtype_name(odd[0])}")
        elif rule := find_rule(node):
            made = iter(self._trace(node.location, lambda args, kwargs: rule(*args, **kwargs), node.args, node.kwargs))
            self._parts.update({y: [next(made) for _ in range(1 + y.dtype.is_complex)] for y in node.outputs})
        elif depth < _DEEPEST and (steps := self._decomposed(node)):
            for step in steps.nodes:
                self._add(step, depth + 1)
            self._parts.update(zip(node.outputs, map(self._parts_of, steps.outputs)))
        else:
            raise Refused("it has no converter for complex numbers")

    def _decomposed(self, node: Node) -> Graph | None:
        """None where torch would go down to its primitives, which have neither rules nor converters."""
        function = decomposition_table.get(node.op)
        steps = trace_decomposition(function, node, self._symbols) if function else None
        return steps if steps and all(step.op.namespace != "prims" for step in steps.nodes) else None

    def _parts_of(self, x: Value) -> Sequence[Value]:
        if x.dtype.is_complex and x.constant is not None and x not in self._parts:
            self._parts[x] = [Value.of(part.clone(), x.is_learned) for part in as_real(x.constant.detach()).unbind(-1)]
        return self._parts.get(x, [x])

    def _trace(self, location: Location, function: Callable[..., Any], *arguments: Any) -> list[Value]:
        """The function is given a `Pair` for each complex value."""
        recorder = Recorder(self._symbols, lambda: location)

        def argument(leaf: Value | Size) -> object:
            if isinstance(leaf, Size):
                return self._symbols.number(leaf)
            parts = list(map(recorder.stand_in, self._parts_of(leaf)))
            return Pair(*parts) if leaf.dtype.is_complex else parts[0]

        given = map_leaves((Value, Size), argument, arguments)
        with self._symbols.questions_set_aside(), torch.no_grad(), recorder.recording():
            results = map_leaves(Pair, Pair.alike, function(*given))
        self.nodes += recorder.graph.nodes
        return list(map(recorder.value_of, leaves(torch.Tensor, results)))
