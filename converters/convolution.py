"""Convolutions."""

from __future__ import annotations

from typing import Sequence

from ._vocabulary import Net, Precision, Refused, Tensor, aten, constant_of, converter, per_axis


@converter(aten.convolution.default, precision=Precision.HALF)
def convolution(
    net: Net,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    if transposed:
        raise Refused("transposed convolutions are not supported")
    if not x.dtype.is_floating_point:
        raise Refused("only floats can be convolved")
    kernel, rank = constant_of(weight, "weight"), x.ndim - 2
    stride, padding, dilation = (per_axis(values, rank, "geometry") for values in (stride, padding, dilation))
    if rank == 1:  # the layer has two or three spatial axes
        x, kernel = net.reshape(x, [*x.shape, 1]), kernel.unsqueeze(-1)
        stride, padding, dilation = [*stride, 1], [*padding, 0], [*dilation, 1]
    y = net.convolution(x, kernel, constant_of(bias, "bias") if bias else None, stride, padding, dilation, groups)
    return net.reshape(y, net.result_shape) if rank == 1 else y
