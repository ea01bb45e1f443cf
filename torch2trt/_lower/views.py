"""Slices and concatenations, in forms that are safe from `quirks.MISLAYS_DYNAMIC_VIEWS`."""

from __future__ import annotations

from typing import Sequence

from .._ir.sizes import Dim, Size
from .._trt import quirks
from . import shaping
from .arithmetic import add, as_number, cast, mul
from .layers import Layers, Tensor

_MOST_JOINED = 8  # in one layer, where there are fences: each operand is an edge of its region


def narrow(layers: Layers, x: Tensor, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
    if isinstance(x.shape[axis], Size) or not _is_at_risk(layers, [start, length]):
        return shaping.narrow(layers, x, axis, start, length, step)
    places = shaping.positions(layers, length)
    places = places if step == 1 else mul(layers, places, step)
    places = places if start == 0 else add(layers, places, start)
    return cast(layers, shaping.take(layers, as_number(layers, x), axis, places), x.dtype)


def concat(layers: Layers, tensors: Sequence[Tensor], axis: int) -> Tensor:
    if layers.edges_between_fences and len(tensors) > _MOST_JOINED:
        firsts = range(0, len(tensors), _MOST_JOINED)
        return concat(layers, [concat(layers, tensors[n : n + _MOST_JOINED], axis) for n in firsts], axis)
    is_interleaved = len(tensors) > 1 and any(length != 1 for length in tensors[0].shape[:axis])
    if not (is_interleaved and _is_at_risk(layers, [length for x in tensors for length in x.shape])):
        return shaping.concat(layers, tensors, axis)
    joined = shaping.concat(layers, [as_number(layers, x) for x in tensors], axis)
    return cast(layers, layers.identity(joined), tensors[0].dtype)


def _is_at_risk(layers: Layers, lengths: Sequence[Dim]) -> bool:
    return bool(quirks.MISLAYS_DYNAMIC_VIEWS) and not layers.has_plain_views and not shaping.is_fixed(lengths)
