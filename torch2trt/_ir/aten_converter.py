"""`@aten_converter`."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

import torch

from . import user_converters

F = TypeVar("F", bound=Callable[..., Any])


def aten_converter(*ops: Any) -> Callable[[F], F]:
    """Registers a function as the converter of ATen ops, in the place of any built-in one.

    The function takes `net` and then the op's own parameters, and returns the op's results, made with `net`. It is
    used for every spelling of the op: `torch.square(x)`, `x.square()` and `x ** 2` are all `aten.pow.Tensor_Scalar`.

    Args:
        *ops: Overloads, such as `torch.ops.aten.lgamma.default`.

    Returns:
        A decorator, which returns the function unchanged.

    Raises:
        TypeError: No op is given, or one is not an overload.
        ValueError: The converter would never be called, because the op writes to an argument, or because torch turns
            it into other ops.

    Example:
        >>> @torch2trt.aten_converter(torch.ops.aten.relu.default)
        ... def relu(net, x):
        ...     return net.where(net.lt(x, 0), 0.0, x)
    """
    if not ops:
        raise TypeError("@aten_converter needs an op, such as torch.ops.aten.lgamma.default.")
    for op in ops:
        _check(op)

    def register(converter: F) -> F:
        user_converters.ATEN_CONVERTERS.update(dict.fromkeys(ops, converter))
        return converter

    return register


def _check(op: Any) -> None:
    """A converter that could never be called is an error."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        raise TypeError(f"Name an overload of {op}: {', '.join(f'torch.ops.{op}.{name}' for name in op.overloads())}.")
    if not isinstance(op, torch._ops.OpOverload):
        raise TypeError(
            f"@aten_converter takes overloads such as torch.ops.aten.lgamma.default, not {op!r}. "
            "For a Python function, use @tensorrt_converter."
        )
    if op._schema.is_mutable:
        raise ValueError(
            f"{op} writes to an argument. Convert the op that returns a new tensor, which stands for both."
        )
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), torch._C.DispatchKey.CompositeImplicitAutograd):
        raise ValueError(f"torch turns {op} into other ops before capture. Convert those, or use @tensorrt_converter.")
