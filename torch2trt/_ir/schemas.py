"""What an op's schema says about its arguments."""

from __future__ import annotations

import functools
from typing import Any, Mapping, Sequence

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .._base.trees import leaves
from .sizes import Size

SYMBOLIC: Any = (torch.SymInt, torch.SymFloat, torch.SymBool)
# The ops through which Python reads a tensor's values.
VALUE_READS = torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default, torch.ops.aten.allclose.default


def name_of(op: Any) -> str:
    """The same for an op's overloads and its in-place form."""
    return str(op.overloadpacket.__name__).strip("_")


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(parameter_names(op), args), **kwargs)


@functools.lru_cache(maxsize=1024)
def parameter_names(op: Any) -> tuple[str, ...]:
    """Reading them from the schema takes longer than most ops do."""
    return tuple(parameter.name for parameter in op._schema.arguments)


def acceptable(op: Any, args: Sequence[Any]) -> Sequence[Any]:
    """What a mode should call the op with."""
    if _observes_nothing(op, args):
        with _disable_current_modes():
            return (*args[:3], *(x.clone() for x in args[3:7]), *args[7:])
    # torch 2.1 hands a mode `x ^ 1` as an overload that takes no number.
    if not (op.name().startswith("aten::bitwise_") and op.name().endswith(".Tensor")):
        return args
    with _disable_current_modes():
        return tuple(torch.tensor(x, device="cpu") if isinstance(x, int) else x for x in args)


def _observes_nothing(op: Any, args: Sequence[Any]) -> bool:
    """With its observer off, fused fake quantisation writes only a scale that it never reads. Copies take that."""
    if op.name() not in ("aten::fused_moving_avg_obs_fake_quant", "aten::_fused_moving_avg_obs_fq_helper"):
        return False
    with _disable_current_modes():
        return type(args[1]) is torch.Tensor and not args[1].any()


def written_tensors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    if _observes_nothing(op, args):
        return []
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
