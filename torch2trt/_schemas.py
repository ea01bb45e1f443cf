"""What an op's schema says about its arguments."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import torch

from ._sizes import Size
from ._trees import leaves


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**{parameter.name: value for parameter, value in zip(op._schema.arguments, args)}, **kwargs}


def accepting(op: Any, args: Sequence[Any]) -> Any:
    """torch 2.1 hands a mode `x ^ 1` as an overload that takes no number."""
    is_bitwise = op.name().startswith("aten::bitwise_") and op.name().endswith(".Tensor")
    has_number = is_bitwise and isinstance(args[0], torch.Tensor) and not isinstance(args[1], torch.Tensor)
    return getattr(op.overloadpacket, "Scalar", op) if has_number else op


def written_tensors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    given = by_name(op, args, kwargs)
    names = [p.name for p in op._schema.arguments if p.alias_info and p.alias_info.is_write]
    if given.get("training"):  # batch norm's schemas do not admit to updating their statistics
        names += ["running_mean", "running_var"]
    return leaves(torch.Tensor, [given.get(name) for name in names])


def scalar_operands(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[float | Size]:
    """The numbers that the op computes with, as opposed to its axes, sizes and flags."""
    given = by_name(op, args, kwargs)
    operands = [given.get(p.name) for p in op._schema.arguments if "number" in str(p.type) or str(p.type) == "Tensor"]
    return [operand for operand in operands if isinstance(operand, (int, float, Size))]
