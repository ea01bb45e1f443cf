"""Promotion to a dtype that converters never see, since a carrier stands for it."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from .._ir.graph import Node, Value
from .._ir.sizes import Size, is_float
from .net import Net

# What these give depends on how an operand was rounded or wrapped, as in `x == 0.1`, and not only on the result's own.
_COMPARING = ("eq", "ne", "lt", "le", "gt", "ge", "searchsorted")
_CHOOSING = ("maximum", "minimum", "fmax", "fmin", "clamp", "clamp_min", "clamp_max")
JUMPING = ("floor", "ceil", "round", "trunc", "frac")  # an operand's last digit can move these by a whole step
_MOVING = ("cat", "clone", "_unsafe_view", "index", "index_select", "gather", "embedding", "where")


def only_moves(node: Node) -> bool:
    """Whether its result holds only its float operands' values, which all have its dtype."""
    floats = {x.dtype for x in node.inputs if x.dtype.is_floating_point}
    has_only_tensors = node.op_name != "where" or len(node.inputs) == 3
    return (node.op.is_view or node.op_name in _MOVING) and has_only_tensors and floats <= {node.outputs[0].dtype}


def with_promoted_operands(net: Net, node: Node, args: Sequence[Any]) -> Sequence[Any]:
    if node.op_name not in _COMPARING + _CHOOSING or not any(x.dtype in net.carriers for x in node.inputs):
        return args
    dtype = node.outputs[0].dtype if node.op_name in _CHOOSING else torch.result_type(*map(_like, node.args))
    if dtype not in net.carriers:
        return args
    pairs = zip(node.args, args)
    return [x if x is None or getattr(own, "dtype", None) == dtype else net.cast(x, dtype) for own, x in pairs]


def _like(operand: Any) -> Any:
    if isinstance(operand, Value):
        return torch.empty((1,) * min(len(operand.shape), 1), dtype=operand.dtype, device="meta")
    return (0.0 if is_float(operand) else 0) if isinstance(operand, Size) else operand
