"""Chooses between what two sides of a branch compute, as early as it can.

After `if x.max() > 1: x = x / 255`, both sides run the same network. So the choice is between its inputs, and the
engine has the network once.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Sequence

import torch

from ..._base.errors import Location
from ..._base.trees import leaves, map_leaves, replace_leaves
from ..._ir.graph import Node, Value
from ..._ir.ops import CHOSEN
from ..._ir.sizes import Dim, Size
from .pool import Pool

aten = torch.ops.aten


class Choice:
    def __init__(self, pool: Pool, condition: Value, location: Location) -> None:
        self._pool, self._condition, self._location = pool, condition, location
        self._alike: dict[tuple[Node, Node], bool] = {}
        self._joined: dict[tuple[Node, Node], Node] = {}

    def between(self, a: Value, b: Value) -> Value:
        """`a` where the condition holds. They have one dtype and one number of axes."""
        found: dict[tuple[Node, Node], None] = {}
        pending = self._sources([a], [b], a.shape, b.shape)
        while pending:  # a network is too deep for recursion
            if (pair := pending.pop()) not in found and pair not in self._joined:
                found[pair] = None
                pending += self._sources(pair[0].inputs, pair[1].inputs, *map(_sizes, pair))
        for pair in sorted(found, key=lambda pair: self._pool.places[pair[0]]):
            self._joined[pair] = self._join(*pair)
        return self._value(a, b)

    def _sources(self, a: Sequence[Value], b: Sequence[Value], *sizes: Sequence[Dim]) -> list[tuple[Node, Node]]:
        """The pairs of nodes to be joined before these values and sizes are."""
        makers = self._pool.makers
        counts = (pair for both in zip(*sizes) for pair in (self._counts(*both) or {}).items())
        return [*filter(None, map(self._alike_makers, a, b)), *((makers[x], makers[y]) for x, y in counts)]

    def _alike_makers(self, a: Value, b: Value) -> tuple[Node, Node] | None:
        first, second = self._pool.makers.get(a), self._pool.makers.get(b)
        if a is b or not first or not second or first.outputs.index(a) != second.outputs.index(b):
            return None
        return (first, second) if self._are_alike(first, second) else None

    def _are_alike(self, a: Node, b: Node) -> bool:
        """Whether one node can stand for both. An operand that differs is no constant, which converters may need."""
        if (a, b) not in self._alike:
            self._alike[a, b] = (
                _form(a) == _form(b)
                and all(x is y or self._pool.varying.issuperset((x, y)) for x, y in zip(a.inputs, b.inputs))
                and all(self._counts(*both) is not None for both in zip(_sizes(a), _sizes(b)))
            )
        return self._alike[a, b]

    def _counts(self, a: Any, b: Any) -> dict[str, str] | None:
        """For two sizes that are the same but for counts which are made alike, b's name for each of a's."""
        if a == b or not (self._pool.symbols.is_counted(a) and self._pool.symbols.is_counted(b) and a.op == b.op):
            return {} if a == b else None
        if a.op == "axis":
            (x,), (y,) = a.args, b.args
            return {x: y} if self._are_alike(self._pool.makers[x], self._pool.makers[y]) else None
        parts = list(map(self._counts, a.args, b.args))
        names = {x: y for part in parts for x, y in (part or {}).items()}
        return names if None not in parts and a.renamed(names) == b else None

    def _join(self, a: Node, b: Node) -> Node:
        arguments = replace_leaves(Value, map(self._value, a.inputs, b.inputs), (a.args, a.kwargs))
        args, kwargs = replace_leaves(Size, map(self._length, a.sizes, b.sizes), arguments)
        outputs = []
        for x, y in zip(a.outputs, b.outputs):
            own = [self._new_count(x.shape[0], y.shape[0])] if a.count_made else []
            outputs.append(replace(x, shape=(*own, *map(self._length, x.shape[len(own) :], y.shape[len(own) :]))))
        location = Location(a.location.file, a.location.line, a.location.submodule)
        return self._pool.add(replace(a, args=args, kwargs=kwargs, outputs=outputs, location=location))

    def _value(self, a: Value, b: Value) -> Value:
        if a is b:
            return a
        if pair := self._alike_makers(a, b):
            return self._joined[pair].outputs[pair[0].outputs.index(a)]
        shape = tuple(map(self._length, a.shape, b.shape))
        return self._pool.call(CHOSEN, [self._condition, a, b, list(shape)], replace(a, shape=shape), self._location)

    def _length(self, a: Dim, b: Dim) -> Any:
        pool, where = self._pool, self._location
        if (counts := self._counts(a, b)) is not None:
            names = {x: self._joined[pool.makers[x], pool.makers[y]].count_made or x for x, y in counts.items()}
            return pool.renamed(a, names)
        # The length is a count of its own. Only a mask makes one, so this is that of a mask with so many rows.
        count, device = self._new_count(a, b), pool.inputs[0].device
        most = pool.symbols.ranges.extremes(count)[1]
        rows = pool.call(aten.arange.default, [most], Value((most,), torch.int64, device), where, device=device)
        sides = [pool.scalar(length, torch.int64, where) for length in (a, b)]
        wanted = pool.call(CHOSEN, [self._condition, *sides, []], sides[0], where)
        mask = pool.call(aten.lt.Tensor, [rows, wanted], replace(rows, dtype=torch.bool), where)
        return pool.call(aten.nonzero.default, [mask], replace(rows, shape=(count, 1)), where).shape[0]

    def _new_count(self, *lengths: Dim) -> Size:
        symbols = self._pool.symbols
        return symbols.new_count(max(symbols.ranges.extremes(length)[1] for length in lengths))


def _form(node: Node) -> tuple[Any, ...]:
    """All of it but its tensors' contents and its dynamic sizes."""
    parts = map_leaves(Value, lambda x: (x.dtype, x.device, x.shape), (node.args, node.kwargs, node.outputs))
    return node.op, node.location, node.may_be_tf32, repr(map_leaves(Size, lambda size: ..., parts))


def _sizes(node: Node) -> list[Size]:
    made = [] if node.count_made else node.outputs
    return [*node.sizes, *leaves(Size, [x.shape for x in (*node.inputs, *made)])]
