"""Keeps a pass from taking a node away from the user's `@aten_converter`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable

from .._ir import user_converters
from .._ir.environment import Environment
from .._ir.graph import Graph
from .._ir.registry import Rewrite, has_users_ops


class _UnmatchableOp:
    """Has an op's attributes, but equals no op, so that no pattern matches it."""

    def __init__(self, op: Any) -> None:
        self.op = op

    def __getattr__(self, name: str) -> Any:
        return getattr(self.op, name)


def around_users_ops(rewrite: Rewrite, graph: Graph, env: Environment) -> Graph:
    if not has_users_ops(graph):
        return rewrite(graph, env)
    hidden = _with_ops(graph, lambda op: _UnmatchableOp(op) if op in user_converters.ATEN_CONVERTERS else op)
    return _with_ops(rewrite(hidden, env), lambda op: op.op if isinstance(op, _UnmatchableOp) else op)


def _with_ops(graph: Graph, new_op: Callable[[Any], Any]) -> Graph:
    return replace(graph, nodes=[replace(node, op=new_op(node.op)) for node in graph.nodes])
