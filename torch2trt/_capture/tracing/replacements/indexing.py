"""Spellings of indexing that torch cannot trace, in terms of those that it can."""

from __future__ import annotations

from typing import Any, Callable

import torch

_PLAIN_INDICES = slice, int, torch.SymInt, torch.Tensor, type(Ellipsis)


def with_computed_scalars_applied(
    x: torch.Tensor, key: Any, is_computed: Callable[[torch.Tensor], bool]
) -> tuple[torch.Tensor, Any]:
    """For `x[x.argmax()]`, whose index torch would read in Python. Each such index picks its slice, and becomes 0."""
    items = list(key) if isinstance(key, tuple) else [key]
    scalars = [place for place, item in enumerate(items) if _is_integer_scalar(item) and is_computed(item)]
    for place in scalars:
        x = x[(slice(None),) * _axis_of(x, items, place) + (items[place].long().reshape(1),)]
        items[place] = 0
    return x, tuple(items) if scalars else key


def has_computed_scalars(key: Any, is_computed: Callable[[torch.Tensor], bool]) -> bool:
    return any(_is_integer_scalar(item) and is_computed(item) for item in (key if isinstance(key, tuple) else [key]))


def set_at_computed_scalars(x: torch.Tensor, key: Any, value: Any, is_computed: Callable[[torch.Tensor], bool]) -> None:
    """For `cache[:, position] = value`. The write goes to a copy of that slice, which is then put back."""
    items = list(key) if isinstance(key, tuple) else [key]
    for place, item in enumerate(items):
        if _is_integer_scalar(item) and is_computed(item):
            index = (slice(None),) * _axis_of(x, items, place) + (item.long().reshape(1),)
            part, items[place] = x[index], 0
            set_at_computed_scalars(part, tuple(items), value, is_computed)
            x[index] = part
            return
    set_item(x, key, value)


def get_item(x: torch.Tensor, key: Any) -> torch.Tensor:
    x, key = _with_dynamic_slices_applied(*_with_sizes_selected(x, key))
    return x[key]


def set_item(x: torch.Tensor, key: Any, value: Any) -> None:
    if isinstance(key, slice) and isinstance(key.stop, torch.SymInt):
        x, (key,) = _with_dynamic_slices_applied(x, (key,))
        key = ... if key.stop is None else key  # which adds no second slice to the graph
    x, key = _with_dynamic_slices_applied(*_with_sizes_selected(x, key))
    x[key] = value


def _with_sizes_selected(x: torch.Tensor, key: Any) -> tuple[torch.Tensor, Any]:
    """For `x[:, length - 1]`, whose index torch would freeze. It too applies whole numbers before other indices."""
    items = list(key) if isinstance(key, tuple) else [key]
    places = [place for place, item in enumerate(items) if isinstance(item, torch.SymInt)]
    if not places or not all(map(_takes_known_axes, items)):
        return x, key
    for place in reversed(places):
        x = torch.ops.aten.select.int(x, _axis_of(x, items, place), items[place])
        del items[place]
    return x, tuple(items) or ...


def _takes_known_axes(item: Any) -> bool:
    is_flat_list = isinstance(item, list) and all(isinstance(one, int) for one in item)
    return item is None or isinstance(item, _PLAIN_INDICES) or is_flat_list


def _with_dynamic_slices_applied(x: torch.Tensor, key: Any) -> tuple[torch.Tensor, Any]:
    """Older versions of torch leave out a slice that takes the whole axis at the traced lengths, as a crop may."""
    if not isinstance(key, tuple) or not all(item is None or isinstance(item, _PLAIN_INDICES) for item in key):
        return x, key
    items = list(key)
    for place, item in enumerate(key):
        if not isinstance(item, slice) or item.stop is None:
            continue
        axis = _axis_of(x, items, place)
        bounds = [0 if item.start is None else item.start, item.stop, 1 if item.step is None else item.step]
        is_dynamic = any(isinstance(number, torch.SymInt) for number in (x.shape[axis], *bounds))
        if is_dynamic and all(isinstance(number, (int, torch.SymInt)) for number in bounds):
            x, items[place] = torch.ops.aten.slice.Tensor(x, axis, *bounds), slice(None)
    return x, tuple(items)


def take_along_dim(input: torch.Tensor, indices: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    if all(isinstance(length, int) for length in (*input.shape, *indices.shape)):
        return torch.take_along_dim(input, indices, dim)
    if dim is None:
        return input.flatten().gather(0, indices.flatten())

    def broadcast(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        lengths = [wanted if isinstance(n, int) and n == 1 else n for n, wanted in zip(x.shape, other.shape)]
        lengths[dim] = x.shape[dim]
        return x.expand(lengths)

    return broadcast(input, indices).gather(dim, broadcast(indices, input))


def _is_integer_scalar(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and not item.ndim and item.dtype in (torch.int32, torch.int64)


def _axis_of(x: torch.Tensor, items: list[Any], place: int) -> int:
    is_from_the_end = any(item is Ellipsis for item in items[:place])
    return x.ndim - _axes_taken(items[place:]) if is_from_the_end else _axes_taken(items[:place])


def _axes_taken(items: list[Any]) -> int:
    def count(item: Any) -> int:
        if item is None or isinstance(item, bool):
            return 0
        return item.ndim if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8) else 1

    return sum(map(count, items))
