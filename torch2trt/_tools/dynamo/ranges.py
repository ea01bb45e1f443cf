"""Chooses the range of an engine. Dynamo says which sizes are dynamic, and seldom how large they get."""

from __future__ import annotations

import math
from typing import Any, Callable, Dict, Mapping, Sequence, Tuple

from .graph import ARGUMENTS, Graph, Symbol, Values

Lengths = Dict[Any, int]  # by sympy's symbol
Range = Dict[Any, Tuple[int, int]]
_HEADROOM = 2
_MOST_HEADROOM = 64  # for a bound of Dynamo's. Far greater ones only keep indices within 32 bits


def lengths_for(names: Sequence[str], values: Values, graph: Graph) -> Lengths:
    """This call's length for each symbol that the sizes of these values depend on."""
    lengths = {}
    for name in names:
        for axis, size in enumerate(graph.sizes[name]):
            for key in () if size is None else size.free_symbols & graph.symbols.keys():
                given, place = values[ARGUMENTS][graph.symbols[key].argument], graph.symbols[key].axis
                lengths[key] = given if place is None else given.shape[place]
            if size is not None and size.is_Symbol and size not in lengths:  # such as the count of a mask's rows
                lengths[size] = values[name].shape[axis] if hasattr(values[name], "shape") else values[name]
    return lengths


def candidates(
    symbols: Mapping[Any, Symbol], lengths: Lengths, served: Range, runs_at: Callable[[Lengths], bool]
) -> list[Range]:
    """From the widest to this call's lengths alone. `served` is what the last engine took."""
    low, high, lowest, highest = {}, {}, {}, {}
    for key, length in lengths.items():
        least, most = (symbols[key].least, symbols[key].most) if key in symbols else (1, math.inf)
        seen = [length, *served.get(key, ())] if length > 0 else [length]
        low[key], high[key] = min(seen), max(seen)
        greatest = int(most) if most <= _MOST_HEADROOM * length else _HEADROOM * length
        lowest[key], highest[key] = min(least, low[key]), max(greatest, high[key]) if length > 0 else length
    low, high = (ends if ends == lengths or runs_at(ends) else lengths for ends in (low, high))
    lowest, highest = _furthest(low, lowest, runs_at), _furthest(high, highest, runs_at)
    pairs = [(lowest, highest), (low, highest), (lowest, high), (low, high), (lengths, lengths)]
    every = [{key: (start[key], end[key]) for key in lengths} for start, end in pairs]
    return [each for number, each in enumerate(every) if each not in every[number + 1 :]]


def _furthest(start: Lengths, end: Lengths, runs_at: Callable[[Lengths], bool]) -> Lengths:
    """On the way to `end`. A model may stop short of it, as at the last row of a table of positions."""
    steps = max([abs(end[key] - start[key]) for key in start], default=0)
    if not steps or runs_at(end):
        return end
    found, good, bad = start, 0, steps
    while bad - good > 1:
        middle = (good + bad) // 2
        point = {key: start[key] + (end[key] - start[key]) * middle // steps for key in start}
        found, good, bad = (point, middle, bad) if runs_at(point) else (found, good, middle)
    return found


def ends_of(shape: Sequence[int], sizes: Sequence[Any], chosen: Range) -> tuple[list[int], list[int]]:
    """The least and the greatest shape of a tensor whose lengths are the expressions in `sizes`."""
    ends = [shape_at(shape, sizes, {key: bounds[end] for key, bounds in chosen.items()}) for end in (0, 1)]
    return list(map(min, shape, *ends)), list(map(max, shape, *ends))


def shape_at(shape: Sequence[int], sizes: Sequence[Any], lengths: Lengths) -> list[int]:
    """An axis that is empty in this call, or that the symbols do not settle, keeps its length."""
    found = [size.subs(lengths) if size is not None and length > 0 else None for length, size in zip(shape, sizes)]
    return [max(int(new), 1) if new is not None and new.is_Integer else old for old, new in zip(shape, found)]
