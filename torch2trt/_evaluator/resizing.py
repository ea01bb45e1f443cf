"""IResizeLayer."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from .table import computes

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "FLOOR": torch.floor,
    "CEIL": torch.ceil,
    "HALF_UP": lambda at: (at + 0.5).floor(),
    "HALF_DOWN": lambda at: (at - 0.5).ceil(),
}


@computes("RESIZE")
def resize(layer: Any, x: Tensor, shape: Tensor | None = None) -> Tensor:
    if shape is not None:
        lengths = shape.tolist()
    elif scales := list(layer.scales):
        lengths = (torch.tensor(x.shape) * torch.tensor(scales)).floor().long().tolist()
    else:
        lengths = list(layer.shape)
    for axis in reversed(range(x.ndim)):
        if lengths[axis] != x.shape[axis]:
            x = _resize_axis(layer, x, axis, lengths[axis])
    return x


def _resize_axis(layer: Any, x: Tensor, axis: int, length: int) -> Tensor:
    last = x.shape[axis] - 1
    at = _source_coordinates(layer, x.shape[axis], length)
    if layer.resize_mode.name == "NEAREST":
        return x.index_select(axis, _ROUNDINGS[layer.nearest_rounding.name](at.double()).clamp(0, last).long())
    along = [-1] + [1] * (x.ndim - axis - 1)
    if layer.resize_mode.name == "LINEAR":
        at = at.clamp(0, last)
        weight = at.frac().reshape(along)
        before, after = (x.index_select(axis, pixel.long()) for pixel in (at.floor(), at.ceil()))
        return before + (after - before) * weight  # NaN at and after an infinity
    pixels = at.floor().long() + torch.arange(-1, 3)[:, None]
    weights = _cubic_kernel((pixels - at).abs(), layer.cubic_coeff)
    if layer.exclude_outside:
        weights = weights * ((pixels >= 0) & (pixels <= last))
        weights = weights / weights.sum(0)
    terms = [x.index_select(axis, tap.clamp(0, last)) * weight.reshape(along) for tap, weight in zip(pixels, weights)]
    return torch.stack(terms).sum(0)


def _cubic_kernel(distance: Tensor, a: float) -> Tensor:
    """Keys's cubic, in factors."""
    near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
    return torch.where(distance <= 1, near, a * (distance - 1) * (distance - 2) ** 2)


def _source_coordinates(layer: Any, source: int, length: int) -> Tensor:
    """The precision is not specified. TensorRT 8.5 has a float32 step, and rounds once per coordinate."""
    index, rule = torch.arange(length, dtype=torch.float64), layer.coordinate_transformation.name
    if length == 1 and (rule == "ALIGN_CORNERS" or layer.selector_for_single_pixel.name == "UPPER"):
        return index.float()
    step = torch.tensor((source - 1) / (length - 1) if rule == "ALIGN_CORNERS" else source / length).float().double()
    return ((index + 0.5) * step - 0.5 if rule == "HALF_PIXEL" else index * step).float()
