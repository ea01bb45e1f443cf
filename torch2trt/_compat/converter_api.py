"""`@tensorrt_converter` and its helpers, under the names that NVIDIA's torch2trt gave them."""

from __future__ import annotations

from typing import Any, Callable, Sequence, TypeVar

import torch

from .. import _trt
from .._ir import user_converters
from .._ir.converter_context import current_net, get_conversion_context
from .._runtime.engine import io_names
from .size_wrappers import IntWrapper

F = TypeVar("F", bound=Callable[..., Any])


def tensorrt_converter(
    method: str | Callable[..., Any], is_real: bool = True, enabled: bool = True, imports: Sequence[str] = ()
) -> Callable[[F], F]:
    """Registers `converter(ctx)` for a function, given as an object or by its dotted name.

    The converter reads `tensor._trt` of `ctx.method_args`, adds layers to `ctx.network`, and sets `_trt` on each
    tensor of `ctx.method_return`. The function itself is never traced, so it may use numpy or an extension.

    Args:
        method: The function, or its dotted name, such as `"torch.nn.functional.relu"`.
        is_real: If false, the function is converted as usual, and `converter` is only shown its calls on the samples.
        enabled: If false, nothing is registered.
        imports: Ignored. The modules of a dotted name are imported as needed.

    Returns:
        A decorator, which gives `converter` back unchanged.
    """

    def register(converter: F) -> F:
        if enabled:
            user_converters.register(method, converter, is_real)
        return converter

    return register


def get_arg(ctx: Any, name: str, pos: int, default: Any) -> Any:
    """An argument of the call, however it was passed."""
    if name in ctx.method_kwargs:
        return ctx.method_kwargs[name]
    return ctx.method_args[pos] if pos < len(ctx.method_args) else default


def add_trt_constant(network: Any, tensor: torch.Tensor) -> Any:
    """An ITensor that holds the values of `tensor`."""
    net = _net(network)
    return net.handle(net.constant(tensor))


def add_missing_trt_tensors(network: Any, tensors: Sequence[Any]) -> list[Any]:
    """An ITensor for each. Numbers get the shape (1,) and the tensors' dtype; constants lose leading axes of 1."""
    net = _net(network)
    dtype = next((item.dtype for item in tensors if isinstance(item, torch.Tensor)), None)

    def handle(item: Any) -> Any:
        if isinstance(item, IntWrapper) and dtype is None:
            return item._trt
        if isinstance(item, IntWrapper) and item._lower:
            return net.handle(net.cast(net.wrap(item._trt, torch.int64), dtype))
        if isinstance(item, IntWrapper) or not (isinstance(item, torch.Tensor) or hasattr(item, "_trt")):
            return net.handle(net.reshape(net.cast(item, dtype or torch.float32), [1]))
        if not hasattr(item, "_trt"):
            ones = next((axis for axis, length in enumerate(item.shape) if length != 1), item.ndim)
            _mark(item, add_trt_constant(network, item.reshape(item.shape[ones:])))
        return item._trt

    return [handle(item) for item in tensors]


def _mark(tensor: Any, handle: Any) -> None:
    """Sets `_trt` until the converter returns."""
    ctx = get_conversion_context()
    assert ctx is not None
    ctx._marked.append(tensor)
    tensor._trt = handle


def broadcast_trt_tensors(network: Any, trt_tensors: Sequence[Any], broadcast_ndim: int) -> list[Any]:
    """Puts axes of 1 in front of each ITensor that has fewer than `broadcast_ndim`."""
    net = _net(network)
    tensors = [net.wrap(handle, _trt.from_trt_dtype(handle.dtype)) for handle in trt_tensors]
    return [net.with_rank(x, broadcast_ndim).handle for x in tensors]


def trt_(network: Any, *tensors: Any) -> Any:
    """ITensors of one rank for tensors and numbers: a tuple, or the ITensor itself if there is one."""
    rank = max((item.ndim for item in tensors if isinstance(item, torch.Tensor)), default=1)
    handles = broadcast_trt_tensors(network, add_missing_trt_tensors(network, tensors), rank)
    return handles[0] if len(handles) == 1 else tuple(handles)


def torch_dim_resolve_negative(dim: int | Sequence[int], ndim: int) -> tuple[int, ...]:
    """A tuple of these axes, counted from the front."""
    return tuple(axis + ndim if axis < 0 else axis for axis in ([dim] if isinstance(dim, int) else dim))


def torch_dim_to_trt_axes(dim: int | Sequence[int]) -> int:
    """TensorRT's bit mask for these axes, none of which may be negative."""
    return sum({1 << axis for axis in ([dim] if isinstance(dim, int) else dim)})


def check_torch_dtype(*tensors: Any) -> torch.dtype:
    """The one dtype of the tensors among these."""
    dtypes = {item.dtype for item in tensors if isinstance(item, torch.Tensor)}
    if len(dtypes) != 1:
        raise TypeError(f"Tensors of one dtype are needed, but their dtypes are {sorted(map(str, dtypes))}.")
    return dtypes.pop()


def set_layer_precision(ctx: Any, layer: Any) -> None:
    """Changes nothing: each layer of a converter is held to its operands' dtype, also under `fp16_mode`."""


def trt_num_inputs(engine: Any) -> int:
    """The number of inputs of an `ICudaEngine`."""
    return len(io_names(engine, "INPUT"))


def trt_num_outputs(engine: Any) -> int:
    """The number of outputs of an `ICudaEngine`."""
    return len(io_names(engine, "OUTPUT"))


def default_input_names(num_inputs: int) -> list[str]:
    """`input_0`, `input_1` and so on."""
    return [f"input_{index}" for index in range(num_inputs)]


def default_output_names(num_outputs: int) -> list[str]:
    """`output_0`, `output_1` and so on."""
    return [f"output_{index}" for index in range(num_outputs)]


def _net(network: Any) -> Any:
    net = current_net()
    if net.network is not network:
        raise RuntimeError("This helper works only on ctx.network.")
    return net
