"""Pooling whose window is a whole dynamic axis, as in `F.avg_pool2d(x, x.shape[2:])`. torch would freeze the window."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
import torch.nn.functional as F

from ...._base.trees import leaves
from ...patching import calling
from ..symbols import Symbols

_AVERAGES = F.avg_pool1d, F.avg_pool2d, F.avg_pool3d
_MAXIMA = F.max_pool1d, F.max_pool2d, F.max_pool3d
_NORMS = {rank: getattr(F, f"lp_pool{rank}d") for rank in (1, 2, 3) if hasattr(F, f"lp_pool{rank}d")}


def _per_axis(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    return values * rank if len(values) == 1 else values


def _pool(symbols: Symbols, real: Any, rank: int, *args: Any, **kwargs: Any) -> Any:
    reduced = _reduced(symbols, real, rank, *args, **kwargs) if leaves(torch.SymInt, (args, kwargs)) else None
    return real(*args, **kwargs) if reduced is None else reduced


def _reduced(
    symbols: Symbols,
    real: Any,
    rank: int,
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *rest: Any,
    **options: Any,
) -> Any:
    """Such axes are reduced, and the others then pooled as usual. Gives None if there are none."""
    is_average = real in _AVERAGES
    has_stride = stride is not None and bool(_per_axis(stride, rank))
    windows, strides, pads = (_per_axis(n, rank) for n in (kernel_size, stride if has_stride else kernel_size, padding))
    names = ("ceil_mode", "count_include_pad", "divisor_override") if is_average else ("dilation", "ceil_mode")
    given = {**dict(zip(names, rest)), **options}
    dilations = _per_axis(given.get("dilation", 1), rank)
    whole = [
        axis
        for axis in range(-rank, 0)
        if isinstance(windows[axis], torch.SymInt)
        and symbols.size(windows[axis]) == symbols.size(input.shape[axis])
        and (symbols.size(pads[axis]), symbols.size(dilations[axis])) == (0, 1)
    ]
    if not whole or given.get("divisor_override") is not None:
        return None
    reduced = input.mean(whole, keepdim=True) if is_average else input.amax(whole, keepdim=True)
    for axis in whole:
        windows[axis] = strides[axis] = 1
    return reduced if len(whole) == rank else real(reduced, windows, strides, pads, *rest, **options)


def replacements(symbols: Symbols) -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {
        real: partial(_pool, symbols, real, rank) for kind in (_AVERAGES, _MAXIMA) for rank, real in enumerate(kind, 1)
    }
    for rank, norm in _NORMS.items():
        table[norm] = calling(norm, **{f"avg_pool{rank}d": table[_AVERAGES[rank - 1]]})
    return table
