"""Ops that are a few others in a row, and that torch does not decompose, or not into what converts."""

from __future__ import annotations

from functools import partial
from typing import Any, Sequence

import torch
from torch._decomp import decomposition_table

from torch2trt._ir.registry import correction, decomposition

from ._vocabulary import Refused, aten


@decomposition(aten.addbmm.default)
def addbmm(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **factors: Any) -> torch.Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


@decomposition(aten._trilinear.default)
def bilinear(a: torch.Tensor, weight: torch.Tensor, b: torch.Tensor, *axes: Sequence[int]) -> torch.Tensor:
    if list(axes[:4]) != [[1, 3], [0], [1, 2], [2, 3]]:
        raise Refused("it is not the form that F.bilinear takes")
    rows = torch.mm(a, weight.transpose(0, 1).flatten(1)).view(a.shape[0], weight.shape[0], weight.shape[2])
    return (rows * b[:, None]).sum(2)


@decomposition(aten.isin.Tensor_Tensor)
def isin(x: torch.Tensor, tests: torch.Tensor, assume_unique: bool = False, invert: bool = False) -> torch.Tensor:
    is_found = (x[..., None] == tests.flatten()).any(-1)
    return ~is_found if invert else is_found


@decomposition(aten.isin.Scalar_Tensor)
def is_number_in(x: Any, tests: torch.Tensor, assume_unique: bool = False, invert: bool = False) -> torch.Tensor:
    is_found = tests.flatten().eq(x).any(0)
    return ~is_found if invert else is_found


def _linspace(op: Any, start: Any, end: Any, steps: Any, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    """For integers, the kernel drops the fractions of both ends first."""

    def whole(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.trunc() if x.is_floating_point() else x
        return torch.sym_int(x)

    if dtype and not (dtype.is_floating_point or dtype.is_complex):
        start, end = whole(start), whole(end)
    return decomposition_table[op](start, end, steps, dtype=dtype, **placement)


for _name in {"default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor"}.intersection(aten.linspace.overloads()):
    correction(getattr(aten.linspace, _name))(partial(_linspace, getattr(aten.linspace, _name)))
