"""Slices whose ends are clamped at some lengths and not at others. torch would keep to what the traced lengths do."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch._dispatch.python import enable_python_dispatcher

from ..._ir.schemas import by_name
from ..._ir.sizes import Size, evaluate
from .symbols import Symbols

_SLICE = torch.ops.aten.slice.Tensor
_NO_END = 1 << 62


def clamped_slice(symbols: Symbols, args: Sequence[Any]) -> torch.Tensor | None:
    """A fake result that holds at every length, or None where torch's own will do."""
    if not symbols.follows_slices:
        return None
    given = by_name(_SLICE, args, {})
    x, dim, step = args[0], given.get("dim", 0), given.get("step", 1)
    numbers = x.shape[dim], given.get("start"), given.get("end")
    _, start, end = sizes = list(map(symbols.size, numbers))
    is_whole = not start and (end is None or (isinstance(end, int) and end >= _NO_END))
    if is_whole or not any(isinstance(n, Size) for n in sizes):
        return None
    if not isinstance(step, int):
        return None
    with symbols.questions_set_aside():
        first = 0 if start is None else _position(symbols, numbers[1], numbers[0])
        if symbols.is_counted(sizes[0]) and start and symbols.ranges.extremes(start)[0] >= 0:
            first = numbers[1]  # max(count - 2, 0) gets less room than count - min(count, 2)
        last = numbers[0] if end is None else _position(symbols, numbers[2], numbers[0])
        with enable_python_dispatcher():
            torchs = symbols.size(_SLICE(*args).shape[dim])
        span = last - first
        span = span if _never(symbols, Size("<", (symbols.size(span), 0))) else torch.sym_max(span, 0)
        shape, strides = list(x.shape), list(x.stride())
        shape[dim], strides[dim] = (span + step - 1) // step, strides[dim] * step
        if not _is_needed(symbols, Size("!=", (symbols.size(shape[dim]), torchs))):
            return None
        return x.as_strided(shape, strides, x.storage_offset() + first * x.stride(dim))  # type: ignore[no-any-return]


def _position(symbols: Symbols, index: Any, length: Any) -> Any:
    low, high = symbols.ranges.extremes(symbols.size(index))
    if low >= _NO_END:
        return length
    if low < 0 <= high:
        is_negative = torch.sym_min(torch.sym_max(-index, 0), 1)
        return torch.sym_min(torch.sym_max(index + is_negative * length, 0), length)
    if high < 0:
        is_inside = _never(symbols, Size("<", (symbols.size(length + index), 0)))
        return length + index if is_inside else torch.sym_max(length + index, 0)
    is_inside = _never(symbols, Size("<", (symbols.size(length), symbols.size(index))))
    return index if is_inside else torch.sym_min(index, length)


def _never(symbols: Symbols, test: Size) -> bool:
    if not test.axes:
        return not evaluate(test, {})
    grid, is_exhaustive = symbols.ranges.grid(test)
    return is_exhaustive and not evaluate(test, grid).any()


def _is_needed(symbols: Symbols, differs: Size) -> bool:
    """Axes of two inputs often go together, as in `mask[:, : x.shape[1]]`. Each call then checks that they do."""
    if not differs.axes:
        return bool(evaluate(differs, {}))
    if len({name.rpartition(".shape")[0] for name in differs.axes}) > 1 and not symbols.is_counted(differs):
        return any(evaluate(differs, named) for named in symbols.named_lengths if differs.axes <= named.keys())
    return bool(evaluate(differs, symbols.ranges.grid(differs)[0]).any())
