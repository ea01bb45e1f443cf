"""A graph runs both sides of a branch, as an engine does. What fails on the side that is not taken is no failure."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence

import torch

from ..._base.capacity import is_out_of_memory
from ..._base.trees import map_leaves
from ..._ir.graph import Graph, Node, Value
from ..._ir.ops import CHOSEN
from ..._ir.sides import needed_only_when
from ..._ir.sizes import Lengths, evaluate
from .indices import check_indices

_FAILURES = (RuntimeError, IndexError, ValueError)
Call = Callable[[Node, Any, Any], Sequence[torch.Tensor]]


class UntakenSides:
    """For one run. Each error that it lets through has its `node`."""

    def __init__(self, graph: Graph, lengths: Lengths) -> None:
        self._when, self._lengths = needed_only_when(graph), lengths
        self._conditions: dict[Value, torch.Tensor] = {}
        self._failures: dict[Node, Exception] = {}

    def results(self, node: Node, args: Any, kwargs: Any, compute: Call, after: Call) -> Sequence[torch.Tensor]:
        if node.op is CHOSEN:
            self._conditions[node.args[0]] = args[0]
        try:
            if node in self._when:
                check_indices(node.op, args, kwargs)
            return after(node, args, compute(node, args, kwargs))
        except _FAILURES as error:
            vars(error)["node"] = node
            if node not in self._when or is_out_of_memory(error):
                raise
            self._failures[node] = error.with_traceback(None)
        # Its values may be measured, so they should be as large as they are when it is taken.
        with contextlib.suppress(*_FAILURES):
            args = map_leaves(torch.Tensor, lambda x: x if x.is_floating_point() else torch.zeros_like(x), args)
            check_indices(node.op, args, kwargs)
            return after(node, args, compute(node, args, kwargs))
        zeros = list(map(self._zeros, node.outputs))
        with contextlib.suppress(*_FAILURES):
            return after(node, args, zeros)
        return zeros

    def raise_what_matters(self) -> None:
        for node, error in self._failures.items():
            if any(all(bool(self._conditions[x]) == truth for x, truth in way) for way in self._when[node]):
                raise error

    def _zeros(self, like: Value) -> torch.Tensor:
        lengths = {**{axis: 0 for n in like.shape for axis in getattr(n, "axes", ())}, **self._lengths}
        return torch.zeros([max(evaluate(n, lengths), 0) for n in like.shape], dtype=like.dtype, device=like.device)
