"""Follows a tensor's channels back through the ops that only move values.

Our kernels keep channels last. So the views and permutes between a linear layer, a convolution and attention mostly
stand for the same memory, and need not be run.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Iterator, Mapping, Sequence

from torch2trt._ir.graph import Node, Value
from torch2trt._ir.schemas import by_name

from .._vocabulary import COPIES, Dim, Size, aten

_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims)
_PERMUTES = (aten.permute.default, aten.transpose.int)
_PARTS = (aten.slice.Tensor, aten.select.int, aten.unbind.int, aten.split.Tensor, aten.split_with_sizes.default)


@dataclass(frozen=True)
class Channels:
    """`count` of them, from the `first`. Together the `axes` number all of x's, and its other axes its rows."""

    x: Value
    axes: tuple[int, ...]  # the slowest first, and none of length 1
    count: int
    first: int = 0

    @staticmethod
    def of(x: Value, *axes: int) -> Channels:
        longer = tuple(axis % len(x.shape) for axis in axes if x.shape[axis] != 1)
        return Channels(x, longer, _fixed([x.shape[axis] for axis in longer]))

    @property
    def pitch(self) -> int:
        return _fixed([self.x.shape[axis] for axis in self.axes])

    @property
    def is_whole(self) -> bool:
        return self.count == self.pitch

    @property
    def row_axes(self) -> list[int]:
        return [axis for axis in _longer(self.x.shape) if axis not in self.axes]

    @property
    def rows(self) -> tuple[Dim, ...]:
        return tuple(length for axis, length in enumerate(self.x.shape) if axis not in self.axes)

    @property
    def is_image(self) -> bool:
        """TensorRT can keep such a tensor with its channels last."""
        return len(self.x.shape) == 4 and self.axes == (1,)

    @property
    def can_be_read(self) -> bool:
        are_last = self.is_image or [*self.row_axes, *self.axes] == _longer(self.x.shape)
        return are_last and self.pitch % 8 == self.first % 8 == 0


def is_move(node: Node) -> bool:
    """Whether its result has each of its operand's values once."""
    return node.op in (*_VIEWS, *_PERMUTES) or _is_copy(node)


def trail(start: Channels, makers: Mapping[Value, Node]) -> Iterator[Channels]:
    """The same channels in ever earlier tensors."""
    found: Channels | None = start
    while found:
        yield found
        found = _before(found, makers[found.x]) if found.x in makers else None


def _before(later: Channels, node: Node) -> Channels | None:
    if _is_copy(node):
        return replace(later, x=node.args[0])
    if node.op in _VIEWS:
        return _before_a_view(later, node.args[0])
    if node.op in _PERMUTES:
        return _before_a_permute(later, node)
    return _before_a_part(later, node) if node.op in _PARTS else None


def _is_copy(node: Node) -> bool:
    if node.op is aten.constant_pad_nd.default:
        return all(amount == 0 for amount in node.args[1])
    keeps_all = node.op in (*COPIES, *_VIEWS, aten.slice.Tensor, aten.expand.default)
    return keeps_all and node.args[0].shape == node.outputs[0].shape


def _before_a_view(later: Channels, x: Value) -> Channels | None:
    shape, longer = later.x.shape, _longer(x.shape)
    low, high = min(later.axes), max(later.axes) + 1
    if list(later.axes) != [axis for axis in _longer(shape) if low <= axis < high]:
        return None
    for start in range(len(longer)):
        for end in range(start + 1, len(longer) + 1):
            found = replace(later, x=x, axes=tuple(longer[start:end]))
            before, after = x.shape[: found.axes[0]], x.shape[found.axes[-1] + 1 :]
            if found.pitch == later.pitch and (_are_as_many(before, shape[:low]) or _are_as_many(after, shape[high:])):
                return found
    return None


def _before_a_permute(later: Channels, node: Node) -> Channels | None:
    x, *options = node.args
    rank = len(x.shape)
    if node.op is aten.permute.default:
        order = [axis % rank for axis in options[0]]
    else:
        one, other = (axis % rank for axis in options)
        order = [{one: other, other: one}.get(axis, axis) for axis in range(rank)]
    rows = [order[axis] for axis in later.row_axes]
    return replace(later, x=x, axes=tuple(order[axis] for axis in later.axes)) if rows == sorted(rows) else None


def _before_a_part(later: Channels, node: Node) -> Channels | None:
    """An axis of which the part has one place joins the channels, as that of q, k and v does."""
    x, given = node.args[0], by_name(node.op, node.args, node.kwargs)
    cut, number = given.get("dim", 0) % len(x.shape), node.outputs.index(later.x)
    length, start, is_dropped = x.shape[cut], given.get("start", given.get("index")), len(x.shape) > len(later.x.shape)
    if isinstance(length, Size) or node.sizes or given.get("step", 1) != 1:
        return None
    if start is None:
        start = sum(1 if is_dropped else _fixed([y.shape[cut]]) for y in node.outputs[:number])
    inner = tuple(axis + (is_dropped and axis >= cut) for axis in later.axes)
    if inner[0] == cut:
        inner = inner[1:]
    elif not is_dropped and later.x.shape[cut] != 1:
        return None
    first = slice(start, None).indices(length)[0] * _fixed([x.shape[axis] for axis in inner])
    return Channels(x, (cut,) * (length != 1) + inner, later.count, later.first + first)


def _longer(shape: Sequence[Dim]) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length != 1]


def _fixed(lengths: Sequence[Dim]) -> int:
    """Their product, or 0 if it is dynamic."""
    return math.prod(0 if isinstance(length, Size) else length for length in lengths)


def _are_as_many(some: Sequence[Dim], others: Sequence[Dim]) -> bool:
    def factors(lengths: Sequence[Dim]) -> tuple[int, Counter[Size]]:
        return math.prod(n for n in lengths if isinstance(n, int)), Counter(n for n in lengths if isinstance(n, Size))

    return factors(some) == factors(others)
