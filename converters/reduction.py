"""Sums, products, means, variances, norms and extremes along axes."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch

from ._vocabulary import Net, Precision, Tensor, aten, axes_of, converter, fixed
from .functions import power

_FAR = 1e30  # and yet a difference from it is finite


def _nonempty(net: Net, x: Tensor, dim: Sequence[int] | None, neutral: float) -> tuple[Tensor, list[int]]:
    """The operand and the axes. An empty reduction becomes one of a single value."""
    axes = axes_of(x, dim)
    if any(x.shape[axis] == 0 for axis in axes):
        x = net.expand(net.cast(neutral, x.dtype), [1 if axis in axes else n for axis, n in enumerate(x.shape)])
    return x, axes


@converter(aten.sum.default, aten.sum.dim_IntList, precision=Precision.FLOAT32)
def sum_(net: Net, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total_dtype = torch.float32 if net.result_dtype.is_floating_point else net.result_dtype
    return net.sum(*_nonempty(net, net.cast(net.cast(x, dtype or x.dtype), total_dtype), dim, 0), keepdim)


@converter(aten.mean.default, aten.mean.dim, precision=Precision.FLOAT32)
def mean(net: Net, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x, axes = _nonempty(net, net.cast(x, torch.float32), dim, math.nan)
    return net.reshape(exact_mean(net, x, axes), net.result_shape) if net.node.is_exact else net.mean(x, axes, keepdim)


def exact_mean(net: Net, x: Tensor, axes: Sequence[int]) -> Tensor:
    """With the axes kept. Where the values are all the same, as in a blank frame, it is that value to the last bit."""
    # One value as the origin would spare a pass, but 8.5's builder has ended the process on that slice.
    origin = net.clip(net.mean(x, axes, keepdim=True), -_FAR, _FAR)  # or an infinity would give NaN
    return net.add(origin, net.mean(net.sub(x, origin), axes, keepdim=True))


@converter(aten.prod.default, aten.prod.dim_int, precision=Precision.FLOAT32)
def prod(net: Net, x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x = net.cast(net.cast(x, dtype or x.dtype), net.result_dtype)
    x, axes = _nonempty(net, x, None if dim is None else [dim], 1)
    for axis in axes:
        x = product_along(net, x, axis)
    return net.reshape(x, net.result_shape)


def product_along(net: Net, x: Tensor, axis: int) -> Tensor:
    """With the axis kept. The layer would round integers, so those are multiplied half by half."""
    if x.dtype.is_floating_point:
        return net.reduce_layer("PROD", x, [axis], keepdim=True)
    while (length := fixed(x.shape[axis], "count of integer factors")) > 1:
        half = length // 2
        pairs = net.mul(net.narrow(x, axis, 0, half), net.narrow(x, axis, half, half))
        x = net.concat([pairs, net.narrow(x, axis, length - 1, 1)], axis) if length % 2 else pairs
    return x


@converter(aten.linalg_vector_norm.default, precision=Precision.FLOAT32)
def vector_norm(
    net: Net, x: Tensor, ord: float = 2, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    if any(x.shape[axis] == 0 for axis in axes_of(x, dim)):
        return net.expand(net.cast(0, x.dtype), net.result_shape)
    if math.isinf(fixed(ord, "order")):
        return extreme(net, net.magnitude(x), dim, keepdim, operation="MAX" if ord > 0 else "MIN")
    if ord == 0:
        return net.sum(net.cast(net.ne(x, 0), x.dtype), axes_of(x, dim), keepdim)
    powers = power(net, x if ord == 2 else net.magnitude(x), ord)
    return power(net, net.sum(powers, axes_of(x, dim), keepdim), 1 / ord)


@converter(aten._cdist_forward.default, precision=Precision.FLOAT32)
def cdist(net: Net, a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    """Always from the differences, which is eager's more accurate mode."""
    a, b = net.reshape(a, [*a.shape[:-1], 1, a.shape[-1]]), net.reshape(b, [*b.shape[:-2], 1, *b.shape[-2:]])
    return vector_norm(net, net.sub(a, b), p, [-1])


@converter(aten._pdist_forward.default, precision=Precision.FLOAT32)
def pdist(net: Net, x: Tensor, p: float = 2) -> Tensor:
    count = fixed(x.shape[0], "number of rows")
    pairs = torch.triu_indices(count, count, 1, dtype=torch.int32, device="cpu")
    return vector_norm(net, net.sub(*(net.take(x, 0, net.constant(rows)) for rows in pairs)), p, [1])


@converter(aten.var_mean.correction, aten.var.correction, precision=Precision.FLOAT32)  # var has only the first result
def var_mean(
    net: Net, x: Tensor, dim: Sequence[int] | None = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    x, axes = _nonempty(net, x, dim, math.nan)
    centre = net.mean(x, axes, keepdim=True) if net.env.options.has_first_layers else exact_mean(net, x, axes)
    deviation = net.sub(x, centre)
    squares = net.sum(net.mul(deviation, deviation), axes, keepdim)
    count = net.cast(math.prod(x.shape[axis] for axis in axes), torch.float32)
    freedom = net.maximum(net.sub(count, 1 if correction is None else correction), 0)
    return net.div(squares, freedom), net.reshape(centre, net.result_shape)


def _any(net: Net, x: Tensor, axes: Sequence[int], keepdim: bool, operation: str = "MAX") -> Tensor:
    return net.cast(net.best(operation, net.cast(net.cast(x, torch.bool), torch.int32), axes, keepdim), torch.bool)


@converter(aten.any.default, aten.any.dim, "aten::any.dims", operation="MAX")
@converter(aten.all.default, aten.all.dim, "aten::all.dims", operation="MIN")
def truth(net: Net, x: Tensor, dim: Any = None, keepdim: bool = False, *, operation: str) -> Tensor:
    x, axes = _nonempty(net, x, [dim] if isinstance(dim, int) else dim, operation == "MIN")
    return net.cast(_any(net, x, [] if dim == [] else axes, keepdim, operation), net.result_dtype)


@converter(aten.amax.default, aten.max.default, operation="MAX")
@converter(aten.amin.default, aten.min.default, operation="MIN")
def extreme(net: Net, x: Tensor, dim: Sequence[int] | None = (), keepdim: bool = False, *, operation: str) -> Tensor:
    axes = axes_of(x, dim)
    if x.dtype == torch.bool:
        return _any(net, x, axes, keepdim, operation)
    best = net.best(operation, x, axes, keepdim)
    # Eager gives NaN if there is one; the layer skips it.
    return net.where(_any(net, net.isnan(x), axes, keepdim), math.nan, best) if x.dtype.is_floating_point else best
