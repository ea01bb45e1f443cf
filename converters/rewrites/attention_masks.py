"""Leaves attention to broadcast its mask. A padding mask that is spread over all the queries is slower to read."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Sequence

import torch

from torch2trt._ir.environment import Environment
from torch2trt._ir.graph import Graph, Node, Value
from torch2trt._ir.ops import ATTENTION
from torch2trt._ir.registry import rewrite

from .._vocabulary import aten

_COPIES = (aten.alias.default, aten.detach.default)
_VIEWS = (*_COPIES, aten.unsqueeze.default, aten.view.default, aten.expand.default)
_ELEMENTWISE = (
    *_COPIES,
    aten._to_copy.default,
    aten.bitwise_and.Tensor,
    aten.bitwise_not.default,
    aten.masked_fill.Scalar,
    aten.mul.Tensor,
    aten.rsub.Scalar,
    aten.sub.Tensor,
    aten.where.self,
)


@rewrite
def unspread_attention_masks(graph: Graph, env: Environment) -> Graph:
    if env.options.must_match_a_network or all(node.op is not ATTENTION for node in graph.nodes):
        return graph
    return graph.replaced(_Unspreader().replacement)


@dataclass
class _Unspreader:
    """Every value keeps its usual form beside its small one. Whichever is not read is pruned."""

    _small: dict[Value, Value] = field(default_factory=dict)  # that which broadcasts to each
    _positions: set[Value] = field(default_factory=set)  # none of their values is negative
    _all_true: set[Value] = field(default_factory=set)

    def replacement(self, node: Node) -> tuple[Sequence[Node], Sequence[Value]]:
        self._note(node)
        y = node.outputs[0]
        if node.op is ATTENTION:
            query, key, value, mask, *settings = node.args
            node = replace(node, args=(query, key, value, self._small.get(mask, mask), *settings))
        elif (x := self._what_it_spreads(node)) and x.shape and x.constant is None:  # others may change a precision
            self._small[y] = self._small.get(x, x)
        elif node.op in _ELEMENTWISE and not self._small.keys().isdisjoint(node.inputs):
            return [node, self._on_small_operands(node)], node.outputs
        return [node], node.outputs

    def _what_it_spreads(self, node: Node) -> Value | None:
        if node.op is aten.bitwise_and.Tensor and [x.dtype for x in node.inputs] == [torch.bool] * 2:
            first, second = node.inputs
            return second if self._is_all_true(first) else first if self._is_all_true(second) else None
        return node.inputs[0] if node.op is aten.expand.default else None

    def _note(self, node: Node) -> None:
        """transformers starts a bidirectional mask as `arange(n) >= 0`."""
        y, args = node.outputs[0], node.args
        keeps_values = node.op in _VIEWS or (node.op is aten.add.Tensor and args[1] == 0)
        if (node.op is aten.arange.default and y.dtype == torch.int64) or (keeps_values and args[0] in self._positions):
            self._positions.add(y)
        is_of_truths = node.op is aten.bitwise_and.Tensor and [*map(self._is_all_true, node.inputs)] == [True, True]
        is_of_positions = node.op is aten.ge.Scalar and args[0] in self._positions and args[1] == 0
        if y.dtype == torch.bool and (is_of_truths or is_of_positions or node.op is aten.new_ones.default):
            self._all_true.add(y)

    def _is_all_true(self, x: Value) -> bool:
        return x in self._all_true or (x.dtype == torch.bool and x.constant is not None and bool(x.constant.all()))

    def _on_small_operands(self, node: Node) -> Node:
        small, y = node.with_values(self._small), node.outputs[0]
        axes = range(-max(len(x.shape) for x in small.inputs), 0)
        is_kept = (any(len(x.shape) >= -axis and x.shape[axis] != 1 for x in small.inputs) for axis in axes)
        self._small[y] = replace(y, shape=tuple(y.shape[axis] if kept else 1 for axis, kept in zip(axes, is_kept)))
        return replace(small, outputs=[self._small[y]])
