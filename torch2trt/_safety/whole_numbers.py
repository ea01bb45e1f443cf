"""Finds float64 arithmetic on whole numbers whose rounding decides a result, as in `(n.double() * 0.7).long()`.

For other values a near-tie is an accident. Whole numbers land right on such a step, time and again: 90 * 0.7 is just
below 63 in float64, and 63 in float32. A sample of a few values seldom shows it, so each op is tried on a long row.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from .._base.trees import leaves, map_leaves
from .._ir.graph import Graph, Node, Value
from .._ir.sizes import Lengths, Size, evaluate
from .._numerics.eager import unless_eager_rejects
from . import ops

_ROW = 4096  # its values are from 0 up, and results beyond that are left to the limit on the inputs
_STEP = 0.01  # far above float32's rounding there
_STEPPING = ("floor", "ceil", "round", "trunc", "frac", "sign", "floor_divide", "remainder", "fmod")
_KEEPING_WHOLE = ops.PICKS | ops.COPIES | ops.SUMS


class Tie(NamedTuple):
    node: Node
    in_float32: Any
    in_eager: Any


class _Row(NamedTuple):
    """Values that a tensor may hold, as each precision computes them."""

    wide: torch.Tensor
    narrow: torch.Tensor


def first_tie(graph: Graph, lengths: Lengths, most_values: int) -> Tie | None:
    """In the results with fewer than `most_values` values."""
    trial = _Trial(lengths)
    for node in graph.nodes:
        trial.note_whole_numbers(node)
        if any(x.dtype == torch.float64 for x in (*node.inputs, *node.outputs)):
            with unless_eager_rejects(ArithmeticError):
                tie = trial.visit(node)
                if tie and trial.count(node.outputs[0]) < most_values:
                    return tie
    return None


class _Trial:
    def __init__(self, lengths: Lengths) -> None:
        self._lengths = lengths
        self._rows: dict[Value, _Row] = {}
        self._whole: set[Value] = set()  # though they are floats
        self._generator = torch.Generator().manual_seed(0)

    def count(self, x: Value) -> int:
        return math.prod(map(self._number, x.shape))

    def note_whole_numbers(self, node: Node) -> None:
        name, data = node.op_name, ops.data_of(node)
        is_counting = name == "arange" and all(isinstance(self._number(n), int) for n in node.args)
        if is_counting or (name in _KEEPING_WHOLE and all(map(self._is_whole, data))):
            self._whole.update(node.outputs)

    def visit(self, node: Node) -> Tie | None:
        y, name, data = node.outputs[0], node.op_name, ops.data_of(node)
        if name == "mean" and self._is_whole(data[0]):
            terms = max(self.count(data[0]) // max(self.count(y), 1), 1)
            self._rows[y] = _Row(*(total / terms for total in self._from(self._shuffled().double())))
        elif name in ops.PICKS | ops.COPIES and y.dtype == torch.float64:
            rows = [self._rows[x] for x in data if x in self._rows and x.dtype == torch.float64]
            self._rows.update((part, row) for row in rows[:1] for part in node.outputs if part.dtype == y.dtype)
        elif (ops.is_pointwise(node) or name in ("_to_copy", *_STEPPING)) and all(map(self._has_a_row, node.inputs)):
            return self._computed(node)
        return None

    def _computed(self, node: Node) -> Tie | None:
        y = node.outputs[0]
        want, got = self._rows[y] = _Row(self._call(node, is_wide=True), self._call(node, is_wide=False))
        if torch.equal(want.double(), got.double().round()):
            self._whole.add(y)
        if y.dtype.is_floating_point and node.op_name not in _STEPPING and not node.kwargs.get("rounding_mode"):
            return None
        is_tie = (got.double() - want.double()).abs() > _STEP
        for x in node.inputs:
            is_tie &= self._row(x).wide.double().abs() < _ROW
        place = int(is_tie.int().argmax())
        return Tie(node, got[place].item(), want[place].item()) if is_tie.any() else None

    def _call(self, node: Node, is_wide: bool) -> torch.Tensor:
        def argument(leaf: Value | Size) -> Any:
            return self._number(leaf) if isinstance(leaf, Size) else self._row(leaf)[not is_wide]

        args, kwargs = map_leaves((Value, Size), argument, (node.args, node.kwargs))
        y = args[0] if node.op_name in ops.COPIES else leaves(torch.Tensor, node.op(*args, **kwargs))[0]
        dtype = node.outputs[0].dtype
        return y.to(torch.float32 if dtype == torch.float64 and not is_wide else dtype)

    def _is_whole(self, x: Value) -> bool:
        return x in self._whole or not (x.dtype.is_floating_point or x.constant is not None)

    def _has_a_row(self, x: Value) -> bool:
        return x in self._rows or self._is_whole(x) or (x.constant is not None and x.constant.numel() > 0)

    def _row(self, x: Value) -> _Row:
        if x not in self._rows and x.constant is not None:
            values = x.constant.detach().cpu().flatten()
            self._rows[x] = self._from(values[self._shuffled() % len(values)])
        elif x not in self._rows:
            self._rows[x] = self._from(
                (self._shuffled() % 2 if x.dtype == torch.bool else self._shuffled()).to(x.dtype)
            )
        return self._rows[x]

    @staticmethod
    def _from(values: torch.Tensor) -> _Row:
        return _Row(values, values.float() if values.dtype == torch.float64 else values)

    def _shuffled(self) -> torch.Tensor:
        return torch.randperm(_ROW, generator=self._generator, device="cpu")

    def _number(self, size: Any) -> Any:
        """A length that depends on values counts as 1."""
        return (
            evaluate(size, {axis: self._lengths.get(axis, 1) for axis in size.axes}) if isinstance(size, Size) else size
        )
