"""What every converter is written in."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from torch2trt._base.errors import Refused
from torch2trt._ir.graph import Value
from torch2trt._ir.registry import Precision, converter
from torch2trt._ir.sizes import Dim, Size, ceil_div, larger, smaller
from torch2trt._lower.arithmetic import Operand
from torch2trt._lower.layers import Tensor
from torch2trt._lower.net import Net
from torch2trt._lower.operators import Window
from torch2trt._lower.shaping import with_item

__all__ = ["Dim", "Net", "Operand", "Precision", "Refused", "Size", "Tensor", "Window"]
__all__ += ["ceil_div", "converter", "larger", "smaller", "with_item"]  # beside what is defined here

aten: Any = torch.ops.aten
COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)


def are_constant(values: Sequence[Value | None]) -> bool:
    return all(value is None or value.constant is not None for value in values)


def axis_of(x: Tensor, dim: int) -> int:
    return dim % max(x.ndim, 1)


def axes_of(x: Tensor, dims: Sequence[int] | None) -> list[int]:
    """The axes of a reduction, where none means all."""
    return sorted(axis_of(x, dim) for dim in dims) if dims and x.ndim else list(range(x.ndim))


def fixed(value: Any, name: str) -> Any:
    if isinstance(value, Size):
        raise Refused(f"its {name} depends on a dynamic size")
    return value


def per_axis(values: Sequence[Any], count: int, name: str) -> list[int]:
    """ATen lets one number stand for all the axes."""
    return [fixed(value, name) for value in values] * (count if len(values) == 1 else 1)


def windows_of(rank: int, *settings: Sequence[int]) -> list[Window]:
    """`settings` are an op's kernel_size, dilation, padding and stride."""
    return list(map(Window, *(per_axis(values, rank, "window") for values in settings)))


def taken(net: Net, x: Tensor, axis: int, index: Tensor) -> Tensor:
    """`net.take`, for bools too."""
    return net.cast(net.take(net.as_number(x), axis, index), x.dtype)


def noise(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """For probes: the same values in [0, 1) each time, and no draw from the global generator."""
    generator = torch.Generator().manual_seed(0)
    return torch.rand(tuple(shape), generator=generator, dtype=torch.float32, device="cpu").to(dtype)
