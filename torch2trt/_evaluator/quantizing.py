"""Q/DQ layers."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .table import computes


def _aligned(layer: Any, x: Tensor, scale: Tensor) -> Tensor:
    return scale.reshape([-1 if axis == layer.axis % x.ndim else 1 for axis in range(x.ndim)]) if scale.ndim else scale


@computes("QUANTIZE", "IQuantizeLayer")
def quantize(layer: Any, x: Tensor, scale: Tensor) -> Tensor:
    return (x / _aligned(layer, x, scale)).round().clamp(-128, 127)


@computes("DEQUANTIZE", "IDequantizeLayer")
def dequantize(layer: Any, x: Tensor, scale: Tensor) -> Tensor:
    return x.float() * _aligned(layer, x, scale)
