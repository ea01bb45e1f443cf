"""Makes a comparison with float64 constants exact, where its other side is one that float32 holds.

To the nearest float32, NumPy's 0.1 becomes the very value that an input's 0.1 has, which in eager lies above it.
Rounded to the right side instead, a threshold parts all float32 values as it did.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from torch2trt._ir.environment import Environment
from torch2trt._ir.graph import Graph, Node, Value
from torch2trt._ir.registry import rewrite
from torch2trt._ir.schemas import by_name

from .._vocabulary import aten

_FLOAT32 = torch.finfo(torch.float32)
# Where a second operand moves to, and a first the other way. Nothing equals what float32 does not hold.
_TOWARDS = {"gt": -math.inf, "le": -math.inf, "lt": math.inf, "ge": math.inf, "eq": math.nan, "ne": math.nan}
_SEARCHES = {"bucketize": ("gt", "ge"), "searchsorted": ("lt", "le")}  # what they count, without and with `right`
_VIEWS = (aten.view.default, aten.unsqueeze.default, aten.select.int, aten.slice.Tensor, aten.expand.default)


@rewrite
def round_thresholds_aside(graph: Graph, env: Environment) -> Graph:
    widened: set[Value] = set()  # float64, with the values of a narrower dtype

    def is_held(x: Any) -> bool:
        return isinstance(x, Value) and x.constant is None and (x in widened or _is_narrow(x))

    def rewritten(node: Node) -> tuple[list[Node], list[Value]]:
        if node.op in (aten._to_copy.default, *_VIEWS) and is_held(node.args[0]):
            widened.update(y for y in node.outputs if y.dtype == torch.float64)
        towards = _TOWARDS.get(_comparison(node))
        if towards is not None and _is_in_float64(*node.args[:2]):
            a, b, *rest = node.args
            a, b = _rounded(a, -towards) if is_held(b) else a, _rounded(b, towards) if is_held(a) else b
            node = replace(node, args=(a, b, *rest))
        return [node], node.outputs

    return graph.replaced(rewritten) if any(x.dtype == torch.float64 for x in graph.used_values()) else graph


def _is_narrow(x: Value) -> bool:
    """An integer beyond 2**24 has a limit of its own."""
    return x.dtype != torch.float64 and not x.dtype.is_complex


def _comparison(node: Node) -> str:
    if node.op_name not in _SEARCHES:
        return node.op_name
    given = by_name(node.op, node.args, node.kwargs)
    return _SEARCHES[node.op_name][bool(given.get("right")) or given.get("side") == "right"]


def _is_in_float64(*operands: Any) -> bool:
    likes = (
        torch.empty([1][: len(x.shape)], dtype=x.dtype, device="meta") if isinstance(x, Value) else x for x in operands
    )
    return all(isinstance(x, (Value, float)) for x in operands) and torch.result_type(*likes) == torch.float64


def _rounded(x: Any, towards: float) -> Any:
    if isinstance(x, float):
        return float(_to_float32(torch.tensor(x, dtype=torch.float64, device="cpu"), towards))
    if x.constant is None or x.dtype != torch.float64:
        return x
    return Value.of(_to_float32(x.constant.detach(), towards), x.is_learned)


def _to_float32(x: torch.Tensor, towards: float) -> torch.Tensor:
    """It stays float64. What is beyond float32's range is left as it is, to be refused."""
    nearest = x.float()
    is_on_the_other_side = nearest > x if towards < 0 else nearest < x if towards > 0 else nearest != x
    moved = torch.where(is_on_the_other_side, nearest.nextafter(torch.full_like(nearest, towards)), nearest)
    return torch.where((x.abs() >= _FLOAT32.tiny) & (x.abs() <= _FLOAT32.max), moved.double(), x)
