"""Chooses the range of an engine. Dynamo says which sizes are dynamic, and seldom how large they get."""

from __future__ import annotations

from typing import Any, Dict, Iterator, Mapping, Sequence, Tuple

from .graph import Symbol

Range = Dict[Any, Tuple[int, int]]  # by sympy's symbol
_HEADROOM = 2
_MOST_HEADROOM = 64  # for a bound of Dynamo's. Far greater ones only keep indices within 32 bits


def lengths_in(symbols: Mapping[Any, Symbol], arguments: Sequence[Any]) -> dict[Any, int]:
    given = {key: (arguments[symbol.argument], symbol.axis) for key, symbol in symbols.items()}
    return {key: value if axis is None else value.shape[axis] for key, (value, axis) in given.items()}


def candidates(symbols: Mapping[Any, Symbol], lengths: Mapping[Any, int], served: Range) -> Iterator[Range]:
    """From the widest to this call's lengths alone, since a model need not run at either end of a range.

    `served` is what the last engine took.
    """
    wide, near = {}, {}
    for key, length in lengths.items():
        least, most = symbols[key].least, symbols[key].most
        low, high = served.get(key, (length, length))
        near[key] = min(low, length), max(high, length)
        greatest = int(most) if most <= _MOST_HEADROOM * length else max(_HEADROOM * length, high)
        wide[key] = (min(least, length), greatest) if length > 0 else (length, length)
    upward = {key: (near[key][0], wide[key][1]) for key in lengths}
    downward = {key: (wide[key][0], near[key][1]) for key in lengths}
    exact = {key: (length, length) for key, length in lengths.items()}
    every = [wide, upward, downward, near, exact]
    return (each for number, each in enumerate(every) if each not in every[number + 1 :])


def ends_of(shape: Sequence[int], sizes: Sequence[Any], chosen: Range) -> tuple[list[int], list[int]]:
    """The least and the greatest shape of a tensor whose lengths are the expressions in `sizes`."""
    least, greatest = list(shape), list(shape)
    for axis, size in enumerate(sizes):
        if size is not None and shape[axis] > 0 and size.free_symbols <= chosen.keys():
            ends = [size.subs({key: bounds[end] for key, bounds in chosen.items()}) for end in (0, 1)]
            lengths = [shape[axis], *(max(int(end), 1) for end in ends if end.is_Integer)]
            least[axis], greatest[axis] = min(lengths), max(lengths)
    return least, greatest
