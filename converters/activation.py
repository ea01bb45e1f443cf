"""Activation functions, in the forms that TensorRT fuses with a convolution."""

from __future__ import annotations

import math

import torch

from torch2trt._ir.ops import GATED, SCALED_CURVE
from torch2trt._trt import quirks

from ._vocabulary import Net, Precision, Refused, Tensor, aten, axis_of, converter, fixed
from .non_finite import keeping_nan
from .pointwise import clamp

_SATURATED = 32  # beyond it, every curve is 0 or 1 in half precision


@converter(aten.relu.default)
def relu(net: Net, x: Tensor) -> Tensor:
    return keeping_nan(net, x, net.activation("RELU", x)) if x.dtype.is_floating_point else net.maximum(x, 0)


@converter(aten.leaky_relu.default)
def leaky_relu(net: Net, x: Tensor, negative_slope: float = 0.01) -> Tensor:
    if not math.isfinite(slope := fixed(negative_slope, "slope")):
        raise Refused("its slope is not finite")
    return net.activation("LEAKY_RELU", x, slope)


@converter(aten._prelu_kernel.default)
def prelu(net: Net, x: Tensor, weight: Tensor) -> Tensor:
    return net.reshape(net.prelu(net.with_rank(x, 1), weight), x.shape)


@converter(aten.elu.default)
def elu(net: Net, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    alpha, scale = fixed(alpha, "alpha"), fixed(scale, "scale")
    if input_scale == 1:
        return net.activation("ELU", x, alpha) if scale == 1 else net.activation("SELU", x, alpha, scale)
    below = net.mul(net.sub(net.unary("EXP", net.mul(x, input_scale)), 1), alpha)
    return net.mul(net.where(net.gt(x, 0), x, below), scale)


@converter(aten.mish.default)
def mish(net: Net, x: Tensor) -> Tensor:
    """Where the softplus overflows, its tanh is 1 all the same."""
    return net.mul(x, tanh(net, net.activation("SOFTPLUS", x, 1, 1)))


@converter(aten.hardtanh.default)
def hardtanh(net: Net, x: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
    if not x.dtype.is_floating_point:
        return clamp(net, x, min_val, max_val)
    return keeping_nan(net, x, net.activation("CLIP", x, fixed(min_val, "bound"), fixed(max_val, "bound")))


@converter(aten.sigmoid.default)
def sigmoid(net: Net, x: Tensor) -> Tensor:
    x = net.cast(x, net.result_dtype)
    if quirks.SIGMOID_UNDERFLOWS_EARLY and net.node.origin in net.env.safeguards.near_poles:
        wide = net.cast(x, torch.float32)
        return net.cast(net.div(1.0, net.add(net.unary("EXP", net.unary("NEG", wide)), 1.0)), x.dtype)
    return net.activation("SIGMOID", x)


@converter(aten.tanh.default)
def tanh(net: Net, x: Tensor) -> Tensor:
    return net.activation("TANH", net.cast(x, net.result_dtype))


@converter(aten.hardsigmoid.default)
def hardsigmoid(net: Net, x: Tensor) -> Tensor:
    return keeping_nan(net, x, net.activation("HARD_SIGMOID", x, 1 / 6, 0.5))


@converter(aten.hardswish.default)
def hardswish(net: Net, x: Tensor) -> Tensor:
    return net.mul(x, hardsigmoid(net, x))


@converter(aten.silu.default)
def silu(net: Net, x: Tensor) -> Tensor:
    return net.mul(x, sigmoid(net, x))


@converter(aten.gelu.default)
def gelu(net: Net, x: Tensor, approximate: str = "none") -> Tensor:
    curve = _normal_curve(net, x, approximate == "tanh")
    return net.mul(net.mul(x, 0.5), net.add(curve, 1))


def _normal_curve(net: Net, x: Tensor, by_tanh: bool) -> Tensor:
    """From -1 to 1."""
    if not by_tanh:
        return net.unary("ERF", net.mul(x, math.sqrt(0.5)))
    inner = net.mul(x, net.add(net.mul(net.mul(x, x), 0.044715), 1))
    return tanh(net, net.mul(inner, math.sqrt(2 / math.pi)))


@converter(SCALED_CURVE)
def scaled_curve(net: Net, x: Tensor, name: str, gain: float) -> Tensor:
    """The whole value may be beyond half's range, but only where the curve is flat."""
    near = hardtanh(net, x, -_SATURATED / gain, _SATURATED / gain) if x.dtype == torch.float16 else x
    whole = net.mul(near, gain)
    if name.endswith("gelu"):
        curve = net.mul(net.add(_normal_curve(net, whole, name == "tanh gelu"), 1), 0.5)
    else:
        curve = (hardsigmoid if name.startswith("hard") else sigmoid)(net, whole)
    return net.mul(x, curve) if name in GATED else curve


@converter(aten._softmax.default, precision=Precision.FLOAT32)
def softmax(net: Net, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if x.ndim < 2:  # the layer wants two axes or more
        return net.reshape(net.softmax(net.with_rank(x, 2), 1), x.shape)
    return net.softmax(x, axis_of(x, dim))


@converter(aten._log_softmax.default, precision=Precision.FLOAT32)
def log_softmax(net: Net, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    axes = [axis_of(x, dim)] if x.ndim else []
    shifted = net.sub(x, net.best("MAX", x, axes, keepdim=True))
    return net.sub(shifted, net.unary("LOG", net.sum(net.unary("EXP", shifted), axes, keepdim=True)))
