"""Hands a call to the converter that the user registered with `@tensorrt_converter`."""

from __future__ import annotations

import traceback
from dataclasses import replace
from typing import Any, Sequence

import torch

from torch2trt import _tensorrt, _weak_typing
from torch2trt._capture.whole_ops import CUSTOM
from torch2trt._converter_api import active_net
from torch2trt._graph import Value
from torch2trt._lower.context import ConversionContext
from torch2trt._trees import leaves, map_leaves

from ._vocabulary import Dim, Net, Precision, Refused, Size, Tensor, converter


class _DynamicInt(int):
    """A dynamic size: the sample's value, and as `_trt` a shape tensor of one element."""

    _trt: Any


@converter(CUSTOM, precision=Precision.EAGER)
def custom(net: Net, tensors: Sequence[Tensor], sizes: Sequence[Dim], number: int) -> list[Tensor]:
    call = net.conversion.calls[number]
    name = call.sample.registration.method_str
    samples = [_sample_tensor(net, *pair) for pair in zip(leaves(torch.Tensor, call.sample.arguments), tensors)]
    args, kwargs = call.bind(samples, [_sample_size(net, *pair) for pair in zip(call.size_samples, sizes)])
    ctx = ConversionContext(
        network=net.network,
        method_args=args,
        method_kwargs=kwargs,
        method_return=map_leaves(torch.Tensor, torch.Tensor.detach, call.sample.result),
        method_str=name,
        torch2trt_kwargs=net.conversion.arguments,
        builder_config=net.conversion.builder_config,
        logger=_tensorrt.logger(),
        _submodule=net.node.location.submodule,
    )
    first_layer = net.network.num_layers
    token = active_net.set(net)
    try:
        call.sample.registration.converter(ctx)
    except Exception as error:
        trace = "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip()
        raise Refused(f"the converter for {name} raised {error!r}", trace) from error
    finally:
        active_net.reset(token)
    if net.pins_precisions:
        for index in range(first_layer, net.network.num_layers):
            _weak_typing.pin(net.network.get_layer(index))
    results = leaves(torch.Tensor, ctx.method_return)
    if len(results) != len(call.results) or any(getattr(result, "_trt", None) is None for result in results):
        raise Refused(f"the converter for {name} must set ._trt on each tensor of ctx.method_return")
    return [_adopt(net, result._trt, value, name) for result, value in zip(results, call.results)]  # type: ignore[attr-defined]


def _sample_tensor(net: Net, sample: torch.Tensor, x: Tensor) -> torch.Tensor:
    """A new tensor object, so that `_trt` is never left on one of the user's."""
    tensor: Any = sample.detach()
    if x.constant is None:
        tensor._trt = net.handle(x)
    return tensor  # type: ignore[no-any-return]


def _sample_size(net: Net, sample: int, size: Dim) -> int:
    if not isinstance(size, Size):
        return size
    number = _DynamicInt(sample)
    number._trt = net.size_handle(size)
    return number


def _adopt(net: Net, handle: Any, expected: Value, name: str) -> Tensor:
    """The user's ITensor in eager's dtype: a topk's int32 indices, say, become int64."""
    x = net.wrap(handle, _tensorrt.from_trt_dtype(handle.dtype))
    for axis, (made, wanted) in enumerate(zip(x.shape, expected.shape)):
        if isinstance(wanted, Size) and not isinstance(made, Size):
            raise Refused(
                f"the converter for {name} fixes axis {axis} at {made}, but in eager its length is dynamic",
                "Take dynamic lengths from ctx.network.add_shape(), not from the sample's shape.",
            )
    if x.dtype == torch.uint8:
        x = replace(x, handle=net.convert(handle, torch.float32))
    return net.cast(x, expected.dtype)
