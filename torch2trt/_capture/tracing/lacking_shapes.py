"""Fake results for the ops whose shapes JetPack 5's torch and torchvision cannot work out, or no torch can."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ..._ir.quantization import FAKE_QUANTIZATIONS


def _deformed(x: Tensor, weight: Tensor, offsets: Tensor, *others: Any) -> Tensor:
    return x.new_empty([x.shape[0], weight.shape[0], *offsets.shape[2:]])


def _pooled(x: Tensor, boxes: Tensor, scale: float, rows: int, columns: int, planes: int = 1) -> Any:
    shape = [boxes.shape[0], x.shape[1] // planes, rows, columns]
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)


def _pooled_by_position(x: Tensor, boxes: Tensor, scale: float, rows: int, columns: int, *others: Any) -> Any:
    return _pooled(x, boxes, scale, rows, columns, rows * columns)


def _ranked(x: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    axis = dim % max(x.ndim, 1)
    shape = [1 if place == axis else length for place, length in enumerate(x.shape) if keepdim or place != axis]
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


def _alike(x: Tensor, *others: Any) -> Tensor:
    return torch.empty_like(x)


def _with_a_mask(x: Tensor, *others: Any) -> Any:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


FAKE_RESULTS: dict[str, Callable[..., Any]] = {
    **{op.name(): _with_a_mask if len(op._schema.returns) > 1 else _alike for op in FAKE_QUANTIZATIONS},
    "aten::kthvalue": _ranked,
    "torchvision::deform_conv2d": _deformed,
    "torchvision::roi_pool": _pooled,
    "torchvision::ps_roi_pool": _pooled_by_position,
    "torchvision::ps_roi_align": _pooled_by_position,
}
