"""The rules for ops that move rows by a count. Each works out where its rows come from, and gathers them."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

from ..._ir.graph import Node, Value
from ..._ir.schemas import by_name
from .along_rows import checked_index
from .ops import CHECKED, COMPACT
from .step import Step, rows_at, rule


@rule("cat")
def _cat(step: Step, node: Node) -> Any:
    dim = (*node.args, 0)[1]
    parts = [x for x in node.args[0] if 0 not in x.shape]
    (joined,) = step.call(node)
    if not any(step.is_counted(x.shape[dim]) for x in parts[:-1]):
        return joined
    places = torch.arange(joined.shape[dim], device=joined.device)
    sources, end = places, step.count(0)
    for x in parts[:-1]:  # each later row steps over this part's padding
        end = end + step.count(x.shape[dim])
        sources = sources + (places >= end) * (step.most(x.shape[dim]) - step.count(x.shape[dim]))
    return joined.index_select(dim, sources.clamp(max=joined.shape[dim] - 1))


def _from_the_front(step: Step, index: Any, length: Any) -> torch.Tensor:
    place = step.count(index)
    return torch.where(place < 0, place + step.count(length), place) if step.may_be_negative(index) else place


def _start(step: Step, given: dict[str, Any], length: Any) -> torch.Tensor:
    return _from_the_front(step, given.get("start") or 0, length).clamp(min=0)


@rule("slice")
def _slice(step: Step, node: Node) -> Any:
    given, x = by_name(node.op, node.args, node.kwargs), node.args[0]
    dim, start, end, stride = given.get("dim", 0), given.get("start"), given.get("end"), given.get("step", 1)
    is_counted = step.is_counted(x.shape[dim])
    # The ends that lie elsewhere at the padded lengths.
    moved = [start, end] if is_counted else filter(step.is_counted, [end])
    if not (step.is_counted(start) or step.is_counted(stride) or any(map(step.may_be_negative, moved))):
        return step.call(node)
    places = _start(step, given, x.shape[dim]) + step.places(node.outputs[0], dim) * step.count(stride)
    return rows_at(step.tensor(x), dim, places)


@rule("slice_scatter")
def _slice_scatter(step: Step, node: Node) -> Any:
    given, (x, part) = by_name(node.op, node.args, node.kwargs), node.args[:2]
    dim, stride = given.get("dim", 0), given.get("step", 1)
    if not any(map(step.is_counted, (x.shape[dim], *node.sizes))):
        return step.call(node)
    places = step.places(x, dim) - _start(step, given, x.shape[dim])
    if stride != 1:
        places = torch.where(places % step.count(stride) == 0, places // step.count(stride), -1)
    return _rows_or(step, step.tensor(part), dim, part.shape[dim], places, step.tensor(x))


def _rows_or(step: Step, x: torch.Tensor, dim: int, length: Any, places: torch.Tensor, other: torch.Tensor) -> Any:
    """The rows at these places, and `other` where there is none."""
    if length == 0:
        return other
    is_inside = (places >= 0) & (places < step.count(length))
    return torch.where(is_inside.view(-1, *[1] * (x.ndim - dim % x.ndim - 1)), rows_at(x, dim, places), other)


@rule("constant_pad_nd")
def _pad(step: Step, node: Node) -> Any:
    (x, pads), value = node.args[:2], (*node.args, 0)[2]
    result, plain = step.tensor(x), list(pads)
    for pair in range(len(pads) // 2):
        dim, (before, after) = -1 - pair, pads[2 * pair : 2 * pair + 2]
        if (before, after) != (0, 0) and any(map(step.is_counted, (x.shape[dim], before, after))):
            places = step.places(node.outputs[0], dim) - step.count(before)
            result = _rows_or(step, result, dim, x.shape[dim], places, result.new_full((), value))
            plain[2 * pair : 2 * pair + 2] = 0, 0
    return torch.constant_pad_nd(result, list(map(step.most, plain)), value) if any(plain) else result


@rule("split_with_sizes")
def _split(step: Step, node: Node) -> Any:
    (x, lengths), dim = node.args[:2], (*node.args, 0)[2]
    if not any(map(step.is_counted, (x.shape[dim], *lengths))):
        return step.call(node)
    starts = itertools.accumulate(map(step.count, lengths[:-1]))
    whole, (first, *others) = step.tensor(x), node.outputs
    later = [rows_at(whole, dim, start + step.places(y, dim)) for start, y in zip(starts, others)]
    return [step.fitted(whole, first), *later]


@rule("select")
def _select(step: Step, node: Node) -> Any:
    x, dim, index = node.args
    if not (step.is_counted(x.shape[dim]) or step.is_counted(index)):
        return step.call(node)
    if isinstance(index, int):
        place = checked_index(step, torch.full((1,), index, device=x.device), x.shape[dim])
    else:
        place = _one_place(step, index, x.shape[dim]).view(1)
    return step.tensor(x).index_select(dim, place).squeeze(dim)


@rule("select_scatter")
def _select_scatter(step: Step, node: Node) -> Any:
    x, row, dim, index = node.args
    if not (step.is_counted(x.shape[dim]) or step.is_counted(index)):
        return step.call(node)
    places = step.places(x, dim) - _one_place(step, index, x.shape[dim])
    return _rows_or(step, step.tensor(row).unsqueeze(dim), dim, 1, places, step.tensor(x))


def _one_place(step: Step, index: Any, length: Any) -> Any:
    place = _from_the_front(step, index, length)
    return CHECKED(place, (place < 0) | (place >= step.count(length)), "")


@rule("flip")
def _flip(step: Step, node: Node) -> Any:
    x, dims = node.args
    plain = [dim for dim in dims if not step.is_counted(x.shape[dim])]
    result = step.call(node, {1: plain})[0] if plain else step.tensor(x)
    for dim in (dim for dim in dims if dim not in plain):
        result = rows_at(result, dim, step.count(x.shape[dim]) - 1 - step.places(x, dim))
    return result


@rule("repeat")
def _repeat(step: Step, node: Node) -> Any:
    x, y = node.args[0], node.outputs[0]
    lengths = [1] * (len(y.shape) - len(x.shape)) + list(x.shape)
    cycled = [dim for dim, times in enumerate(node.args[1]) if times != 1 and step.is_counted(lengths[dim])]
    (result,) = step.call(node, {1: [1 if dim in cycled else step.most(n) for dim, n in enumerate(node.args[1])]})
    for dim in cycled:
        result = rows_at(result, dim, step.places(y, dim) % step.count(lengths[dim]).clamp(min=1))
    return result


@rule("view _unsafe_view")
def _view(step: Step, node: Node) -> Any:
    x, y = node.args[0], node.outputs[0]
    if _keeps_rows_first(step, x, y):
        return step.tensor(x).reshape([step.most(n) for n in y.shape])
    # The real elements are packed, and each of the result's is then found by the true lengths.
    packed = step.tensor(x).reshape(-1)
    if step.counted_axes(x) not in ([], [0]):
        packed = packed.index_select(0, COMPACT(step.is_real(x).expand_as(step.tensor(x)).reshape(-1)))
    places = step.count(0)
    for dim, length in enumerate(y.shape):
        places = places[..., None] * step.count(length) + step.places(y, dim)
    return rows_at(packed, 0, places.reshape(-1)).reshape(places.shape)


def _keeps_rows_first(step: Step, x: Value, y: Value) -> bool:
    """So it is if each counted axis keeps its place, or the only one keeps what is before it and has as much room."""
    shapes = [[n for n in value.shape if n != 1] for value in (x, y)]
    places = [[axis for axis, n in enumerate(shape) if step.is_counted(n)] for shape in shapes]
    if shapes[0] == shapes[1] or any(len(own) != 1 for own in places):
        return shapes[0] == shapes[1]
    before, after = (math.prod(map(step.most, shape)) for shape in shapes)
    return len({math.prod(s[: p[0]]) for s, p in zip(shapes, places)}) == 1 and not step.may_differ(before, after)
