"""The rules for ops that work along a counted axis, and must not see its padding."""

from __future__ import annotations

import functools
import math
from typing import Any, Sequence

import torch

from ..._base.errors import Refused
from ..._ir.graph import Node, Value
from ..._ir.schemas import by_name
from .ops import CHECKED, COMPACT, MOST_BOXES, SUPPRESS, SURVIVORS
from .step import CANNOT, Step, rule


def _worst(dtype: torch.dtype, largest: bool) -> Any:
    """TensorRT 8 cannot hold int64's."""
    if dtype.is_floating_point:
        return -math.inf if largest else math.inf
    if dtype == torch.int64:
        raise Refused("it cannot rank int64 values along an axis whose length depends on values")
    return (not largest) if dtype == torch.bool else getattr(torch.iinfo(dtype), "min" if largest else "max")


@rule("sum mean prod any all amax amin max min argmax argmin")
def _reduction(step: Step, node: Node) -> Any:
    name, x = node.op_name, node.args[0]
    axes = step.axes_worked(node)
    if not axes:
        return step.call(node)
    if name in ("sum", "mean", "prod", "any", "all"):
        (result,) = step.call(node, {0: step.filled(x, name in ("prod", "all"), axes)})
        for length in (x.shape[axis] for axis in axes if name == "mean"):
            result = (result.float() * step.most(length) / step.count(length)).to(result.dtype)
        return result
    if name.startswith("arg") and len(x.shape) > 1 and by_name(node.op, node.args, node.kwargs).get("dim") is None:
        raise Refused(CANNOT)
    # The first row changes no extreme, and wins any tie with its copies.
    operand = step.tensor(x)
    for axis in axes:
        operand = torch.where(step.is_real(x, [axis]), operand, operand.narrow(axis, 0, 1))
    is_empty = step.count(math.prod(x.shape[axis] for axis in axes)) == 0
    return [CHECKED(y, is_empty, "An extreme of no rows was asked for") for y in step.call(node, {0: operand})]


@rule("_softmax _log_softmax")
def _softmax(step: Step, node: Node) -> Any:
    return step.call(node, {0: step.filled(node.args[0], -math.inf, step.axes_worked(node))})


@rule("linalg_vector_norm")
def _norm(step: Step, node: Node) -> Any:
    axes = step.axes_worked(node)
    if axes and not 0 <= by_name(node.op, node.args, node.kwargs).get("ord", 2) < math.inf:
        raise Refused(CANNOT)
    return step.call(node, {0: step.filled(node.args[0], 0, axes)})


def filled_with_worst(step: Step, x: Value, axis: int, largest: bool) -> torch.Tensor:
    """The padding repeats the real value that ranks last."""
    is_real, values = step.is_real(x, [axis]), step.tensor(x)
    real = torch.where(is_real, values, values.narrow(axis, 0, 1))
    return torch.where(is_real, values, (real.amin if largest else real.amax)(axis, keepdim=True))


@rule("sort argsort topk")
def _ranking(step: Step, node: Node) -> Any:
    given, x = by_name(node.op, node.args, node.kwargs), node.args[0]
    axes = step.axes_worked(node, -1)
    if not axes:
        return step.call(node)
    largest = given.get("largest", True) if node.op_name == "topk" else given.get("descending", False)
    if x.dtype == torch.int64 and node.op_name != "topk":
        keys = filled_with_worst(step, x, axes[0], largest)
    else:
        keys = step.filled(x, math.nan if x.dtype.is_floating_point and not largest else _worst(x.dtype, largest), axes)
    if node.op_name != "topk":  # stably, so that padding stays behind its equals
        values, indices = keys.sort(dim=axes[0], descending=largest, stable=True)
        return indices if node.op_name == "argsort" else (values, indices)
    values, indices = step.call(node, {0: keys})
    is_padding = (indices >= step.count(x.shape[axes[0]])) & step.is_real(node.outputs[1])
    reason = "topk ran out of rows, or had to choose among infinite scores,"
    return [CHECKED(y, is_padding, reason) for y in (values, indices)]


@rule("median nanmedian kthvalue")
def _at_a_rank(step: Step, node: Node) -> Any:
    """A stable sort leaves the padding behind all real values."""
    name, given, x = node.op_name, by_name(node.op, node.args, node.kwargs), node.args[0]
    dim = given.get("dim", -1 if name == "kthvalue" else None)
    if not step.axes_worked(node, dim) and not step.is_counted(given.get("k")):
        return step.call(node)
    values = step.tensor(x)
    is_real = step.is_real(x, None if dim is None else [dim % max(values.ndim, 1)]).expand(values.shape)
    values, is_real, axis = (values.flatten(), is_real.flatten(), 0) if dim is None else (values, is_real, dim)
    keys = torch.where(is_real, values, math.nan if x.dtype.is_floating_point else values.amax(axis, keepdim=True))
    count = is_real.sum(axis, keepdim=True)
    numbers = (~keys.isnan()).sum(axis, keepdim=True) if x.dtype.is_floating_point else count
    if name == "kthvalue":
        place = (step.count(given["k"]) - 1).expand(count.shape)
    else:
        place = (numbers - 1).clamp(min=0) // 2
        place = torch.where(numbers < count, numbers, place) if name == "median" else place
    is_faulty = ((place < 0) | (place >= count)).reshape(list(map(step.most, node.outputs[0].shape)))
    is_faulty = is_faulty & step.is_real(node.outputs[0])
    ranked = keys.sort(dim=axis, stable=True)[: len(node.outputs)]
    picked = (y.gather(axis, place.clamp(0, y.shape[axis] - 1)).reshape(is_faulty.shape) for y in ranked)
    return [CHECKED(y, is_faulty, f"{name} was given too few rows") for y in picked]


def checked_index(step: Step, index: torch.Tensor, length: Any, counts_from_end: bool = True) -> torch.Tensor:
    """One that is in the padding becomes one beyond it, for which the call fails."""
    if not step.is_counted(length):
        return index
    index = torch.where(index < 0, index + step.count(length), index) if counts_from_end else index
    return torch.where((index < 0) | (index >= step.count(length)), step.most(length), index)


def _all_real(step: Step, indices: Sequence[Value | None]) -> torch.Tensor:
    return functools.reduce(torch.logical_and, [step.is_real(index) for index in indices if index])


def _indices(step: Step, x: Value, indices: Sequence[Value | None], counts_from_end: bool) -> list[Any]:
    """Padding reads row 0, even of a tensor that has none."""
    given = [index for index in indices if index]
    is_real = _all_real(step, given)
    if any(index.dtype not in (torch.int32, torch.int64) for index in given):
        raise Refused("it cannot take a mask here")
    checked: list[Any] = [
        i and checked_index(step, step.tensor(i), n, counts_from_end) for i, n in zip(indices, x.shape)
    ]
    return [index if index is None or not is_real.ndim else torch.where(is_real, index, 0) for index in checked]


@rule("index _unsafe_index")
def _index(step: Step, node: Node) -> Any:
    return step.call(node, {1: _indices(step, node.args[0], node.args[1], counts_from_end=True)})


@rule("index_select gather embedding")
def _gather(step: Step, node: Node) -> Any:
    dim, place = (0, 1) if node.op_name == "embedding" else (node.args[1], 2)
    before = [None] * (dim % len(node.args[0].shape))
    index = _indices(step, node.args[0], [*before, node.args[place]], counts_from_end=False)[-1]
    return step.call(node, {place: index})


@rule("index_put")
def _index_put(step: Step, node: Node) -> Any:
    """Padding is written to one more row, which is then dropped."""
    x, given, values = node.args[:3]
    axis, first = next((axis, index) for axis, index in enumerate(given) if index)
    if first.dtype == torch.bool and sum(map(bool, given)) == 1 and not step.counted_axes(values):
        return step.call(node, {1: [index and step.filled(index, False) for index in given]})
    indices, target = _indices(step, x, given, counts_from_end=True), step.tensor(x)
    length = target.shape[axis]
    index = torch.where(indices[axis] < 0, indices[axis] + length, indices[axis])
    index = CHECKED(index, (index < 0) | (index >= length), "")
    indices[axis] = torch.where(_all_real(step, given), index, length)
    longer = torch.cat([target, target.narrow(axis, 0, 1)], axis)
    return step.call(node, {0: longer, 1: indices})[0].narrow(axis, 0, length)


@rule("scatter scatter_add scatter_reduce index_add index_copy index_fill index_reduce")
def _scatter(step: Step, node: Node) -> Any:
    """As above, with one more row."""
    x, dim, given = node.args[:3]
    if not x.shape:
        raise Refused(CANNOT)
    target, length = step.tensor(x), step.count(x.shape[dim])
    index, is_real = step.tensor(given), step.is_real(given)
    index = torch.where(index < 0, index + length, index) if node.op_name == "index_fill" else index
    index = CHECKED(index, ((index < 0) | (index >= length)) & is_real, "")
    longer = torch.cat([target, target.narrow(dim, 0, 1)], dim)
    (written,) = step.call(node, {0: longer, 2: torch.where(is_real, index, target.shape[dim])})
    return written.narrow(dim, 0, target.shape[dim])


@rule("nonzero")
def _nonzero(step: Step, node: Node) -> Any:
    x = step.filled(node.args[0], 0)
    mask = (x if x.dtype == torch.bool else x != 0).reshape(-1)
    step.define_count(node.outputs[0].shape[0], mask.sum(), mask.shape[0])
    places = COMPACT(mask)
    coordinates: list[torch.Tensor] = []
    for length in reversed(x.shape[1:]):
        places, coordinates = places // length, [places % length, *coordinates]
    return torch.stack([places, *coordinates], 1)[:, : x.ndim]


@rule("nms long_nms")
def _nms(step: Step, node: Node) -> Any:
    given, scores, labels, threshold, *most_shifted = node.args
    boxes, total = step.tensor(given), step.count(given.shape[0]) if step.is_counted(given.shape[0]) else None
    groups = None
    if labels:  # as torchvision on CUDA, which moves each class's boxes apart
        offsets = step.tensor(labels).to(boxes.dtype) * (step.filled(given, -math.inf).max() + 1)
        if most_shifted:  # beyond that many, it takes each class alone
            rows = boxes.new_full((), boxes.shape[0], dtype=torch.int32) if total is None else total
            is_alone = rows > most_shifted[0]
            offsets, groups = offsets.masked_fill(is_alone, 0), (step.tensor(labels) * is_alone).expand(boxes.shape[0])
        boxes = boxes + offsets[:, None]
    order = step.filled(scores, -math.inf).sort(descending=True, stable=True).indices
    if total is not None and isinstance(order.shape[0], int) and order.shape[0] > MOST_BOXES:
        order = CHECKED(order[:MOST_BOXES], total > MOST_BOXES, f"NMS was given more than {MOST_BOXES} boxes")
    places = torch.arange(order.shape[0], device=order.device)
    boxes, is_real = boxes.index_select(0, order), places >= 0 if total is None else places < total
    survives = SURVIVORS(boxes, is_real, threshold, None if groups is None else groups.index_select(0, order))
    step.define_count(node.outputs[0].shape[0], survives.sum(), order.shape[0])
    return order.index_select(0, COMPACT(survives))


@rule("plugin_nms")
def _plugin_nms(step: Step, node: Node) -> Any:
    *given, threshold = node.args
    operands, lengths = [x and step.tensor(x) for x in given], {x.shape[0]: None for x in node.inputs}
    counts = list(filter(step.is_counted, lengths))
    if counts and len(lengths) > 1:  # equal numbers of rows may have been padded differently
        most = functools.reduce(torch.sym_min, map(step.most, lengths))
        operands = [x if x is None else x[:most] for x in operands]
    indices, count = SUPPRESS(*operands, step.count(counts[0]) if counts else None, threshold)
    step.define_count(node.outputs[0].shape[0], count, indices.shape[0])
    return indices
