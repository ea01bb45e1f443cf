"""A graph in the making, which finds for a kernel the earliest tensors that hold its operands."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Hashable, Sequence

import torch

from torch2trt._base.errors import Location
from torch2trt._ir.graph import Node, Value
from torch2trt._ir.schemas import by_name
from torch2trt._trt.plugins.settings import MOST_SOURCES

from .._vocabulary import Dim, aten
from .trail import Channels, trail


@dataclass
class Draft:
    uses: Counter[Value]  # in the graph that it is made from
    location: Location = field(default_factory=Location)  # of the nodes that are added now
    makers: dict[Value, Node] = field(default_factory=dict)  # in an order in which they can run
    halves: dict[Value, Value] = field(default_factory=dict)  # the same values, which a norm gives in both types
    _shared: dict[Hashable, Value] = field(default_factory=dict)

    @property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(self.makers.values()))

    def add(self, node: Node) -> None:
        """At the end, and in the place of any earlier maker of its results."""
        for y in node.outputs:
            self.makers.pop(y, None)
            self.makers[y] = node

    def call(self, op: Any, args: tuple[Any, ...], y: Value, precision: torch.dtype | None = None) -> Value:
        self.add(Node(op, args, {}, [y], self.location, precision))
        return y

    def shared(self, op: Any, args: tuple[Any, ...], y: Value, precision: torch.dtype | None = None) -> Value:
        """Gives the result of an equal call, if there has been one."""
        key = op, args, y.dtype
        if key not in self._shared:
            self._shared[key] = self.call(op, args, y, precision)
        return self._shared[key]

    def is_in_half(self, x: Value) -> bool:
        return x.dtype == torch.float16 or (x in self.makers and self.makers[x].precision == torch.float16)

    def earliest(self, start: Channels, suits: Callable[[Channels], bool] = lambda _: True) -> Channels | None:
        """A part is not read out of a tensor that would first have to be cast."""
        found = [each for each in trail(start, self.makers) if each.can_be_read and suits(each)]
        found = [each for each in found if each.is_whole or each.x in self.halves or self.is_in_half(each.x)]
        return found[-1] if found else None

    def sources(self, start: Channels, suits: Callable[[Channels], bool]) -> list[Channels]:
        """The parts of a concatenation, which need not then be made. If there are several, each is whole."""
        whole = self.earliest(start, suits) or start
        join = self.makers.get(whole.x)
        if not (join and join.op is aten.cat.default and whole.is_whole):
            return [whole]
        given, rank = by_name(join.op, join.args, join.kwargs), len(whole.x.shape)
        if whole.axes != (given.get("dim", 0) % rank,) or any(len(x.shape) != rank for x in given["tensors"]):
            return [whole]
        parts = [Channels.of(x, *whole.axes) for x in given["tensors"]]
        if not all(part.count and part.can_be_read and part.x.dtype == whole.x.dtype for part in parts):
            return [whole]
        found: list[Channels] = []
        traced = [(part, self.earliest(part, suits) or part) for part in parts]
        for _, group in itertools.groupby(traced, lambda pair: (pair[1].x, pair[1].axes)):
            own, early = zip(*group)
            edges = [*(each.first for each in early), early[0].pitch]
            if edges == [0, *itertools.accumulate(each.count for each in early)]:
                found.append(replace(early[0], count=early[0].pitch))
            else:
                found += [self.earliest(part, lambda each: each.is_whole and suits(each)) or part for part in own]
        return found if len(found) <= MOST_SOURCES else [whole]

    def operand(self, found: Channels, dtype: torch.dtype, rows: Sequence[Dim] | None = None) -> Value:
        """In that dtype, whatever eager's. Unless it is an image, it has these `rows` and then one axis of channels."""
        x = self.halves.get(found.x, found.x) if dtype == torch.float16 else found.x
        shape = x.shape if found.is_image else (*(found.rows if rows is None else rows), found.pitch)
        if (shape, dtype) == (x.shape, x.dtype):
            return x
        return self.shared(aten.view.default, (x, shape), Value(shape, dtype, x.device), dtype)
