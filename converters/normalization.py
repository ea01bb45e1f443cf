"""Norms. They compute in float32, unless they are folded into a convolution."""

from __future__ import annotations

from typing import Any, Sequence

from torch2trt._ir.ops import BATCH_NORM, CHANNEL_NORM

from ._vocabulary import Dim, Net, Precision, Refused, Tensor, aten, converter
from .reduction import exact_mean


def scale_and_shift(eps: float, mean: Any, variance: Any, weight: Any, bias: Any) -> tuple[Any, Any]:
    scale = (variance.detach().double() + eps).rsqrt() * (1 if weight is None else weight.detach().double())
    return scale, (0 if bias is None else bias.detach().double()) - mean.detach().double() * scale


@converter(BATCH_NORM, precision=Precision.FLOAT32)
def batch_norm(
    net: Net, x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    if any(part and part.constant is None for part in (mean, variance, weight, bias)):
        centre, spread = (net.along(y, 1, x.ndim) for y in (mean, net.unary("SQRT", net.add(variance, eps))))
        return _affine(net, net.div(net.sub(x, centre), spread), weight, bias, 1)
    parts = scale_and_shift(eps, *(part and part.constant for part in (mean, variance, weight, bias)))
    scale, shift = (net.constant(part.float().reshape(-1, *[1] * (x.ndim - 2))) for part in parts)
    return net.add(net.mul(x, scale), shift)


def _standardised(net: Net, x: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean and the standard deviation, whose axes are kept."""
    mean = exact_mean(net, x, axes) if net.node.is_exact else net.mean(x, axes, keepdim=True)
    deviation = net.sub(x, mean)
    spread = net.unary("SQRT", net.add(net.mean(net.mul(deviation, deviation), axes, keepdim=True), eps))
    return net.div(deviation, spread), mean, spread


def _affine(net: Net, y: Tensor, weight: Tensor | None, bias: Tensor | None, axis: int) -> Tensor:
    y = net.mul(y, net.along(weight, axis, y.ndim)) if weight else y
    return net.add(y, net.along(bias, axis, y.ndim)) if bias else y


def _statistics(net: Net, mean: Tensor, spread: Tensor) -> list[Tensor | None]:
    shape = net.node.outputs[1].shape
    return [
        net.reshape(mean, shape) if net.is_used(1) else None,
        net.reshape(net.div(1.0, spread), shape) if net.is_used(2) else None,
    ]


@converter(aten.native_layer_norm.default, precision=Precision.FLOAT32)
def layer_norm(
    net: Net, x: Tensor, normalized_shape: Sequence[Dim], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor | None]:
    first = x.ndim - len(normalized_shape)
    if 0 in x.shape:
        raise Refused("it normalises no values")
    y, mean, spread = _standardised(net, x, range(first, x.ndim), eps)
    return [_affine(net, y, weight, bias, first), *_statistics(net, mean, spread)]


@converter(aten.native_group_norm.default, precision=Precision.FLOAT32)
def group_norm(
    net: Net, x: Tensor, weight: Tensor | None, bias: Tensor | None, N: Dim, C: Dim, HxW: Dim, groups: int, eps: float
) -> list[Tensor | None]:
    if 0 in x.shape:
        raise Refused("it normalises no values")
    y, mean, spread = _standardised(net, net.reshape(x, [N, groups, C // groups * HxW]), [2], eps)
    return [_affine(net, net.reshape(y, x.shape), weight, bias, 1), *_statistics(net, mean, spread)]


@converter(CHANNEL_NORM, precision=Precision.FLOAT32)
def channel_norm(
    net: Net, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, spans_batch: bool
) -> Tensor:
    return _affine(net, _standardised(net, x, [*[0] * spans_batch, *range(2, x.ndim)], eps)[0], weight, bias, 1)
