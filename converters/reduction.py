"""Sums, means, variances and extremes along axes."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Sequence

import torch

from ._vocabulary import Net, Precision, Refused, Tensor, aten, axes_of, converter


def _axes(x: Tensor, dim: Sequence[int] | None) -> list[int]:
    axes = axes_of(x, dim)
    if any(x.shape[axis] == 0 for axis in axes):
        raise Refused("reducing an empty axis is not supported")
    return axes


@converter(aten.sum.default, aten.sum.dim_IntList, precision=Precision.FLOAT32)
def sum_(net: Net, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total_dtype = torch.float32 if net.result_dtype.is_floating_point else net.result_dtype
    return net.sum(net.cast(net.cast(x, dtype or x.dtype), total_dtype), _axes(x, dim), keepdim)


@converter(aten.mean.default, aten.mean.dim, precision=Precision.FLOAT32)
def mean(net: Net, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return net.mean(net.cast(x, torch.float32), _axes(x, dim), keepdim)


@converter(aten.var_mean.correction, precision=Precision.FLOAT32)
def var_mean(
    net: Net, x: Tensor, dim: Sequence[int] | None = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    axes = _axes(x, dim)
    centre = net.mean(x, axes, keepdim=True)
    deviation = net.sub(x, centre)
    squares = net.sum(net.mul(deviation, deviation), axes, keepdim)
    count = net.cast(math.prod(x.shape[axis] for axis in axes), torch.float32)
    freedom = net.maximum(net.sub(count, 1 if correction is None else correction), 0)
    return net.div(squares, freedom), net.reshape(centre, net.result_shape)


@converter(aten.var.correction, precision=Precision.FLOAT32)
def var(
    net: Net, x: Tensor, dim: Sequence[int] | None = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    return var_mean(net, x, dim, correction, keepdim)[0]


def _any(net: Net, x: Tensor, axes: Sequence[int], keepdim: bool, operation: str = "MAX") -> Tensor:
    return net.cast(net.best(operation, net.cast(net.cast(x, torch.bool), torch.int32), axes, keepdim), torch.bool)


def _truth(net: Net, x: Tensor, dim: int | None = None, keepdim: bool = False, *, operation: str) -> Tensor:
    return net.cast(_any(net, x, _axes(x, None if dim is None else [dim]), keepdim, operation), net.result_dtype)


def _extreme(net: Net, x: Tensor, dim: Sequence[int] = (), keepdim: bool = False, *, operation: str) -> Tensor:
    axes = _axes(x, dim)
    if x.dtype == torch.bool:
        return _any(net, x, axes, keepdim, operation)
    extreme = net.best(operation, x, axes, keepdim)
    # Eager gives NaN if there is one; the layer skips it.
    return (
        net.where(_any(net, net.isnan(x), axes, keepdim), math.nan, extreme) if x.dtype.is_floating_point else extreme
    )


converter(aten.any.default, aten.any.dim)(partial(_truth, operation="MAX"))
converter(aten.all.default, aten.all.dim)(partial(_truth, operation="MIN"))
converter(aten.amax.default, aten.max.default)(partial(_extreme, operation="MAX"))
converter(aten.amin.default, aten.min.default)(partial(_extreme, operation="MIN"))
