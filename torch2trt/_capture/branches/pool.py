"""The nodes of all the paths, in which what several of them compute alike is there once."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping, Sequence

import torch

from ..._base.errors import Location
from ..._base.trees import map_leaves
from ..._ir.graph import Graph, Node, Value
from ..._ir.sizes import Dim, Shape, Size
from ..tracing import Symbols

aten = torch.ops.aten


class Pool:
    def __init__(self, symbols: Symbols, inputs: list[Value]) -> None:
        self.symbols, self.inputs = symbols, inputs
        self.places: dict[Node, int] = {}  # in an order in which they can run
        self.makers: dict[Value | str, Node] = {}  # of each value, and of each count
        self.varying = set(inputs)  # the values that depend on those of the inputs
        self._nodes: dict[Any, Node] = {}
        self._constants: dict[Any, Value] = {}

    def take(self, graph: Graph) -> tuple[list[Value], dict[str, str]]:
        """The pool's values for the graph's outputs, and its names for the graph's counts."""
        values = dict(zip(graph.inputs, self.inputs))
        names: dict[str, str] = {}
        cloned = {node.args[0] for node in graph.nodes if node.op is aten.clone.default}
        for x in graph.constants():
            values[x] = self._constants.setdefault(_identity(x, is_literal=x in cloned), x)
        for node in graph.nodes:
            args, kwargs = map_leaves(Value, values.__getitem__, (node.args, node.kwargs))
            args, kwargs, shapes = self.renamed((args, kwargs, [y.shape for y in node.outputs]), names)
            outputs = [replace(y, shape=shape) for y, shape in zip(node.outputs, shapes)]
            kept = self.add(replace(node, args=args, kwargs=kwargs, outputs=outputs))
            values.update((y, self._empty(own) or own) for y, own in zip(node.outputs, kept.outputs))
            if node.count_made and kept.count_made:
                names[node.count_made] = kept.count_made
        return [values[y] for y in graph.outputs], names

    def add(self, node: Node) -> Node:
        """The node, or its equal."""
        arguments = repr(map_leaves(Value, lambda x: f"tensor {id(x)}", (node.args, node.kwargs)))
        key = node.op, arguments, node.location, node.may_be_tf32, node.is_random and node.origin
        if self._nodes.setdefault(key, node) is node:
            self.places[node] = len(self.places)
            self.makers.update(dict.fromkeys([*node.outputs, *filter(None, [node.count_made])], node))
            if not self.varying.isdisjoint(node.inputs) or any(map(self.symbols.is_counted, node.sizes)):
                self.varying.update(node.outputs)
        return self._nodes[key]

    def call(self, op: Any, args: Sequence[Any], result: Value, where: Location, **kwargs: Any) -> Value:
        location = Location(where.file, where.line, where.submodule)  # with an origin of its own
        return self.add(Node(op, tuple(args), kwargs, [replace(result, constant=None)], location)).outputs[0]

    def scalar(self, number: Dim, dtype: torch.dtype, where: Location) -> Value:
        result = Value((), dtype, self.inputs[0].device)
        return self.call(aten.scalar_tensor.default, [number], result, where, dtype=dtype, device=result.device)

    def renamed(self, tree: Any, names: Mapping[str, str]) -> Any:
        return map_leaves(Size, lambda size: self.symbols.renamed(size, names), tree)

    def nodes_for(self, outputs: Sequence[Value]) -> list[Node]:
        return Graph(self.inputs, list(self.places)).pruned(outputs).nodes

    def _empty(self, like: Value) -> Value | None:
        """A tensor with no elements is the same however it was made."""
        shape: Shape = like.shape
        if 0 not in shape or any(isinstance(length, Size) for length in shape):
            return None
        empty = Value.of(torch.zeros(shape, dtype=like.dtype, device=like.device), False)  # type: ignore[arg-type]
        return self._constants.setdefault(_identity(empty, is_literal=True), empty)


def _identity(x: Value, is_literal: bool) -> Any:
    """`torch.tensor([1, 2])` makes a new constant on each path."""
    assert x.constant is not None
    if not is_literal or x.is_learned:
        return id(x.constant)
    contents = x.constant.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return x.shape, x.dtype, x.device, contents.view(torch.uint8).numpy().tobytes() if contents.numel() else b""
