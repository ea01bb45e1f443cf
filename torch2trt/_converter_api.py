"""`@tensorrt_converter` and its helpers, under the names that NVIDIA's torch2trt gave them."""

from __future__ import annotations

import contextvars
from typing import Any, Callable, Sequence, TypeVar

import torch

from . import _custom, _tensorrt

F = TypeVar("F", bound=Callable[..., Any])

# The `Net` of the converter that is running. The helpers need it, and are given only its network.
active_net: contextvars.ContextVar[Any] = contextvars.ContextVar("active_net", default=None)


def tensorrt_converter(
    method: str | Callable[..., Any], is_real: bool = True, enabled: bool = True, imports: Sequence[str] = ()
) -> Callable[[F], F]:
    """Registers `converter(ctx)` for a function, given as an object or by its dotted name.

    The converter reads `tensor._trt` of `ctx.method_args`, adds layers to `ctx.network`, and sets `_trt` on each
    tensor of `ctx.method_return`. The function itself is never traced, so it may use numpy or an extension.
    """
    if enabled and not is_real:
        raise NotImplementedError("Converters that only observe (is_real=False) are not supported.")

    def register(converter: F) -> F:
        if enabled:
            _custom.register(method, converter)
        return converter

    return register


def get_arg(ctx: Any, name: str, pos: int, default: Any) -> Any:
    """An argument of the call, however it was passed."""
    if name in ctx.method_kwargs:
        return ctx.method_kwargs[name]
    return ctx.method_args[pos] if pos < len(ctx.method_args) else default


def add_trt_constant(network: Any, tensor: torch.Tensor) -> Any:
    net = _net(network)
    return net.handle(net.constant(tensor))


def add_missing_trt_tensors(network: Any, tensors: Sequence[Any]) -> list[Any]:
    """An ITensor for each. Numbers get the shape (1,) and the tensors' dtype; constants lose leading axes of 1."""
    net = _net(network)
    dtype = next((item.dtype for item in tensors if isinstance(item, torch.Tensor)), torch.float32)

    def handle(item: Any) -> Any:
        if hasattr(item, "_trt"):
            return item._trt
        if not isinstance(item, torch.Tensor):
            return net.handle(net.reshape(net.cast(item, dtype), [1]))
        while item.ndim and len(item) == 1:
            item = item[0]
        return add_trt_constant(network, item)

    return [handle(item) for item in tensors]


def broadcast_trt_tensors(network: Any, trt_tensors: Sequence[Any], broadcast_ndim: int) -> list[Any]:
    """Puts axes of 1 in front of each ITensor that has fewer than `broadcast_ndim`."""
    net = _net(network)
    return [net.with_rank(net.wrap(t, torch_dtype_from_trt(t.dtype)), broadcast_ndim).handle for t in trt_tensors]


def trt_(network: Any, *tensors: Any) -> Any:
    """ITensors of one rank for tensors and numbers: a tuple, or the ITensor itself if there is one."""
    rank = max((item.ndim for item in tensors if isinstance(item, torch.Tensor)), default=1)
    handles = broadcast_trt_tensors(network, add_missing_trt_tensors(network, tensors), rank)
    return handles[0] if len(handles) == 1 else tuple(handles)


def torch_dim_resolve_negative(dim: int | Sequence[int], ndim: int) -> tuple[int, ...]:
    return tuple(axis + ndim if axis < 0 else axis for axis in ([dim] if isinstance(dim, int) else dim))


def torch_dim_to_trt_axes(dim: int | Sequence[int]) -> int:
    """TensorRT's bit mask for these axes, none of which may be negative."""
    return sum({1 << axis for axis in ([dim] if isinstance(dim, int) else dim)})


def torch_dtype_to_trt(dtype: torch.dtype) -> Any:
    return _tensorrt.to_trt_dtype(dtype)


def torch_dtype_from_trt(dtype: Any) -> torch.dtype:
    return _tensorrt.from_trt_dtype(dtype)


def _net(network: Any) -> Any:
    net = active_net.get()
    if net is None or net.network is not network:
        raise RuntimeError("This helper works only inside a @tensorrt_converter, on ctx.network.")
    return net
