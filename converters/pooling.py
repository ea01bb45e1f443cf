"""Pooling over two axes. torch does one axis by way of two."""

from __future__ import annotations

from typing import Sequence

from ._vocabulary import Dim, Net, Precision, Refused, Size, Tensor, aten, converter, per_axis


def _pool(
    net: Net,
    kind: str,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool = False,
    counts_padding: bool = False,
) -> Tensor:
    if not x.dtype.is_floating_point:
        raise Refused("only floats can be pooled")
    window, stride, before = (per_axis(values, 2, "window") for values in (kernel_size, stride or kernel_size, padding))
    after = before
    if ceil_mode:
        # stride - 1 more padding rounds up, but eager drops a last window that would hold only padding.
        after = [min(amount + step - 1, size - 1) for amount, step, size in zip(before, stride, window)]
    y = net.pool(kind, net.with_rank(x, 4), window, stride, before, after, counts_padding)
    return y if x.ndim == 4 else net.reshape(y, net.result_shape)


@converter(aten.max_pool2d_with_indices.default)
def max_pool2d(
    net: Net,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, None]:
    if set(dilation) != {1}:
        raise Refused("dilation is not supported")
    return _pool(net, "MAX", x, kernel_size, stride, padding, ceil_mode), None


@converter(aten.avg_pool2d.default)
def avg_pool2d(
    net: Net,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    counts_padding = count_include_pad and any(padding)
    if divisor_override is not None:
        raise Refused("divisor_override is not supported")
    if ceil_mode and counts_padding:
        raise Refused("ceil_mode with padding is supported only with count_include_pad=False")
    return _pool(net, "AVERAGE", x, kernel_size, stride, padding, ceil_mode, counts_padding)


@converter(aten._adaptive_avg_pool2d.default, precision=Precision.FLOAT32)
def adaptive_avg_pool2d(net: Net, x: Tensor, output_size: Sequence[Dim]) -> Tensor:
    pairs = list(zip(x.shape[-2:], output_size))
    if all(wanted in (1, length) for length, wanted in pairs):
        axes = [axis for axis, (_, wanted) in enumerate(pairs, x.ndim - 2) if wanted == 1]
        return net.mean(x, axes, keepdim=True)
    window = []
    for length, wanted in pairs:
        if isinstance(length, Size) or isinstance(wanted, Size) or length % wanted:
            raise Refused("the output size must be 1, or divide a fixed input size evenly")
        window.append(length // wanted)
    return _pool(net, "AVERAGE", x, window, window, [0])
