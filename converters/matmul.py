"""Matrix products, which is what `nn.Linear` and `torch.matmul` come down to."""

from __future__ import annotations

import math
from functools import partial

import torch

from torch2trt._trt import quirks

from ._vocabulary import Net, Operand, Precision, Refused, Tensor, Window, aten, converter
from .non_finite import weighted_sums


@converter(aten.mm.default, aten.bmm.default, precision=Precision.HALF)
def mm(net: Net, a: Tensor, b: Tensor) -> Tensor:
    if not a.dtype.is_floating_point:
        raise Refused("only matrices of floats can be multiplied")
    if a.shape[-1] == 0:
        return net.expand(net.cast(0, a.dtype), net.result_shape)
    if a.constant is not None:
        return weighted_sums(net, b, a, None, lambda x, weight, _: plain_product(net, weight, x, None))
    return weighted_sums(net, a, b, None, partial(plain_product, net))


@converter(aten.addmm.default, aten.baddbmm.default, precision=Precision.HALF)
def addmm(net: Net, bias: Tensor, a: Tensor, b: Tensor, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    is_per_column = bias.constant is not None and b.ndim == 2 and bias.shape in (b.shape[1:], (1, b.shape[1]))
    if alpha == 1 and beta == 1 and is_per_column and _needs_convolution(net, b):
        return weighted_sums(net, a, b, bias, partial(plain_product, net))
    product = mm(net, a, b) if alpha == 1 else net.mul(mm(net, a, b), alpha)
    if beta == 0:  # eager then ignores even NaN in the bias
        return product
    return net.add(product, bias if beta == 1 else net.mul(bias, beta))


def plain_product(net: Net, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """Only a convolution is given a bias."""
    if _needs_convolution(net, b):
        return _as_convolution(net, a, b, bias.constant if bias else None)
    return net.matmul(a, b, net.node.weight_steps)


def _needs_convolution(net: Net, b: Tensor) -> bool:
    is_weight = b.constant is not None and b.dtype.is_floating_point and math.prod(b.shape[:-2]) == 1
    is_refitted = net.shields_weights and not net.take_weights
    is_needed = is_refitted or (net.uses_half and bool(quirks.CANNOT_PIN_LINEAR_LAYERS))
    return is_weight and 0 not in b.shape and is_needed


def _as_convolution(net: Net, a: Tensor, b: Tensor, bias: torch.Tensor | None) -> Tensor:
    assert b.constant is not None
    depth, columns = b.constant.shape[-2:]
    rows = net.reshape(a, [math.prod(a.shape[:-1]), depth, 1, 1])
    weight = b.constant.reshape(depth, columns).t()[:, :, None, None]
    y = net.convolve(rows, weight, bias, [Window(1)] * 2, groups=1, steps=net.node.weight_steps)
    return net.reshape(y, [*a.shape[:-1], columns])
