"""Hands a node to the converter that the user registered with `@tensorrt_converter` or `@aten_converter`."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any, Iterator, Sequence

import torch

from torch2trt import _trt
from torch2trt._base.trees import leaves, map_leaves
from torch2trt._compat.size_wrappers import Argument, dynamic_int
from torch2trt._ir import user_converters
from torch2trt._ir.converter_context import new_context
from torch2trt._ir.graph import Value
from torch2trt._ir.ops import CUSTOM
from torch2trt._ir.registry import USERS_OP
from torch2trt._lower.public_net import PublicNet
from torch2trt._trt import weak_typing

from ._vocabulary import Dim, Net, Precision, Refused, Size, Tensor, converter


@converter(CUSTOM, precision=Precision.EAGER)
def custom(net: Net, tensors: Sequence[Tensor], sizes: Sequence[Dim], number: int) -> list[Tensor]:
    call = net.env.custom_calls[number]
    name = call.sample.registration.method_str
    samples = [_sample_tensor(net, *pair) for pair in zip(leaves(torch.Tensor, call.sample.arguments), tensors)]
    args, kwargs = call.bind(samples, [_sample_size(net, *pair) for pair in zip(call.size_samples, sizes)])
    context = new_context(
        network=net.network,
        method_args=args,
        method_kwargs=kwargs,
        method_return=map_leaves(torch.Tensor, torch.Tensor.detach, call.sample.result),
        method_str=name,
        torch2trt_kwargs=net.env.options.keywords(),
        builder_config=net.env.builder_config,
        logger=_trt.logger(),
        _net=net,
        _submodule=net.node.location.submodule,
    )
    with context as ctx, _users_code(net, name):
        call.sample.registration.converter(ctx)
        handles = [getattr(result, "_trt", None) for result in leaves(torch.Tensor, ctx.method_return)]
    if len(handles) != len(call.results) or not all(isinstance(y, _trt.library().ITensor) for y in handles):
        raise Refused(f"the converter for {name} must set ._trt on each tensor of ctx.method_return, to an ITensor")
    results = map(PublicNet(net).from_trt, handles)
    return [_as_eager(net, result, value, name) for result, value in zip(results, call.results)]


@converter(USERS_OP, precision=Precision.EAGER)
def users_op(net: Net, /, *args: Any, **kwargs: Any) -> list[Tensor]:
    op, outputs = net.node.op, net.node.outputs
    with _users_code(net, str(op)):
        made = user_converters.ATEN_CONVERTERS[op](PublicNet(net), *args, **kwargs)
    results = list(made) if isinstance(made, (list, tuple)) else [made]
    if len(results) != len(outputs) or not all(isinstance(result, Tensor) for result in results):
        raise Refused(f"the converter for {op} must return {len(outputs)} tensor(s) made by net")
    return [_as_eager(net, result, value, str(op)) for result, value in zip(results, outputs)]


@contextlib.contextmanager
def _users_code(net: Net, name: str) -> Iterator[None]:
    """Reports what it raises with the model's other problems, and holds its layers to their operands' dtypes."""
    first_layer = net.network.num_layers
    try:
        yield
    except Refused:
        raise
    except Exception as error:
        trace = "".join(traceback.format_tb(error.__traceback__)[2:]).rstrip()
        raise Refused(f"the converter for {name} raised {error!r}", trace) from error
    for layer in _trt.layers_of(net.network, first_layer) if net.pins_precisions else ():
        weak_typing.pin(layer)


def _sample_tensor(net: Net, sample: torch.Tensor, x: Tensor) -> torch.Tensor:
    """A new tensor object, so that `_trt` is never left on one of the user's."""
    if x.constant is not None:
        return sample.detach()
    return Argument.of(sample, net.handle(x), [isinstance(length, Size) for length in x.shape])


def _sample_size(net: Net, sample: int, size: Dim) -> int:
    if not isinstance(size, Size):
        return size
    handle = net.size_handle(size)
    return dynamic_int(sample, lambda: handle)


def _as_eager(net: Net, x: Tensor, expected: Value, name: str) -> Tensor:
    """The user's result in eager's dtype: a topk's int32 indices, say, become int64. Axes of 1 need not agree."""
    lengths = [length for length in x.shape if length != 1]
    if x.ndim != len(expected.shape) and len(lengths) == sum(length != 1 for length in expected.shape):
        x = net.reshape(x, [1 if length == 1 else lengths.pop(0) for length in expected.shape])
    for axis, (made, wanted) in enumerate(zip(x.shape, expected.shape)):
        if isinstance(wanted, Size) and not isinstance(made, Size):
            raise Refused(
                f"the converter for {name} fixes axis {axis} at {made}, but in eager its length is dynamic",
                "A dynamic length must reach the layer as a shape tensor, not as the sample's number.",
            )
    return net.cast(x, expected.dtype)
