"""How each op treats padding. Most work row by row, and need only the padded lengths. Any other op is refused."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence

import torch

from ..._capture import norms, whole_ops
from ..._capture.counts import NMS
from ..._capture.own_ops import define
from ..._errors import Refused
from ..._graph import Node, Value, call_op
from ..._schemas import by_name
from ..._sizes import Size
from ..._trees import map_leaves
from .step import CHECKED, Step

aten: Any = torch.ops.aten
# The places of a row's true elements, and then zeros.
COMPACT = define("compact(Tensor mask) -> Tensor", None, lambda mask: mask.new_empty(mask.shape, dtype=torch.int64))
# Which of the boxes, in falling order of score, survive.
SURVIVORS = define(
    "survivors(Tensor boxes, Tensor is_real, float iou_threshold) -> Tensor",
    None,
    lambda boxes, is_real, _: is_real.new_empty(is_real.shape),
)
MOST_BOXES = 8400  # each pair has a float

_BY_ROW = """clone alias detach copy where masked_fill expand permute transpose t unsqueeze squeeze stack
    fill zero full zeros ones empty full_like zeros_like ones_like empty_like new_full new_zeros new_ones new_empty
    hardtanh hardsigmoid hardswish leaky_relu silu gelu elu mish cumsum cumprod one_hot"""
_ALONG_DIM = """select slice split split_with_sizes unbind flip _softmax _log_softmax var var_mean linalg_vector_norm
    select_scatter slice_scatter"""
_BY_IMAGE = (
    *(aten.convolution.default, aten.max_pool2d_with_indices.default, aten.avg_pool2d.default),
    *(aten.native_layer_norm.default, aten.native_group_norm.default, aten._prelu_kernel.default),
    *(whole_ops.INTERPOLATE, whole_ops.ADAPTIVE_AVG_POOL, whole_ops.GRID_SAMPLE, norms.BATCH_NORM),
)
_RULES: dict[str, Callable[..., Any]] = {}
_CANNOT = "it cannot work along an axis whose length depends on a tensor's values"


def _rule(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def makes_count(op: Any) -> bool:
    return op in (aten.nonzero.default, NMS)


def apply_rule(step: Step, node: Node) -> Any:
    if torch.Tag.pointwise in node.op.tags:
        return _pointwise(step, node)
    rule = _by_image if node.op in _BY_IMAGE else _RULES.get(_name(node))
    if rule is None:
        raise Refused("it cannot take a tensor whose length depends on values")
    return rule(step, node)


def _name(node: Node) -> str:
    return str(node.op.overloadpacket.__name__)


def _padded_call(step: Step, node: Node, replaced: dict[int, Any] | None = None) -> Any:
    """The op itself, at the padded lengths."""
    args, kwargs = map_leaves(
        (Value, Size), lambda x: step.tensor(x) if isinstance(x, Value) else step.most(x), (node.args, node.kwargs)
    )
    return call_op(node, tuple((replaced or {}).get(place, arg) for place, arg in enumerate(args)), kwargs)


def _counted_axes(step: Step, value: Value) -> list[int]:
    return [axis for axis, length in enumerate(value.shape) if step.is_counted(length)]


def _axes_worked(step: Step, node: Node, x: Value, default: Any = None) -> list[int]:
    """Those of the op's own axes that are counted."""
    given = by_name(node.op, node.args, node.kwargs)
    dims = given.get("dim", given.get("dims", default))
    dims = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return [axis for axis in _counted_axes(step, x) if axis in dims or axis - len(x.shape) in dims]


@_rule("_to_copy floor_divide")
def _pointwise(step: Step, node: Node) -> Any:
    """Padding holds what a mask left out, such as zeros and infinities, which must not fail the call."""
    is_checked = _name(node) in ("floor_divide", "remainder", "fmod") or node.kwargs.get("rounding_mode")
    is_checked = is_checked or (_name(node) == "_to_copy" and node.outputs[0].dtype == torch.int64)

    def operand(x: Value | Size) -> torch.Tensor:
        return step.count(x) if isinstance(x, Size) else step.filled(x, 1) if is_checked else step.tensor(x)

    return (node.op.overloadpacket if node.sizes else node.op)(
        *map_leaves((Value, Size), operand, node.args), **node.kwargs
    )


@_rule(_BY_ROW)
def _by_row(step: Step, node: Node) -> Any:
    if any(map(step.is_counted, (*node.args, *node.kwargs.values()))):
        if _name(node) not in ("full", "full_like", "new_full", "fill"):
            raise Refused("it takes a count as a number")
        return step.count(node.args[-1]).to(node.outputs[0].dtype).expand([step.most(n) for n in node.outputs[0].shape])
    if _name(node) == "one_hot":
        return _padded_call(step, node, {0: step.filled(node.args[0], 0)})
    return _padded_call(step, node)


@_rule("scalar_tensor")
def _scalar_tensor(step: Step, node: Node) -> Any:
    return step.count(node.args[0]).to(node.outputs[0].dtype)


@_rule("arange")
def _arange(step: Step, node: Node) -> Any:
    if len(node.args) > 1 and any(map(step.is_counted, node.args[::2])):
        raise Refused("only its end may be a count")
    return _padded_call(step, node)


@_rule(_ALONG_DIM)
def _along_dim(step: Step, node: Node) -> Any:
    name, given = _name(node), by_name(node.op, node.args, node.kwargs)
    is_sliced = name.startswith(("s", "unbind"))
    if _axes_worked(step, node, node.args[0], 0 if is_sliced else None):
        end = given.get("end")
        is_head = name == "slice" and not given.get("start") and given.get("step", 1) == 1
        if name == "select" and isinstance(given["index"], int):
            index = torch.full((1,), given["index"], device=node.args[0].device)
            index = _checked_index(step, index, node.args[0].shape[given["dim"]])
            return step.tensor(node.args[0]).index_select(given["dim"], index).squeeze(given["dim"])
        if not (is_head and (not isinstance(end, int) or end >= 0)):
            raise Refused(_CANNOT)
    elif any(map(step.is_counted, node.sizes)) and not (name == "slice" and not step.is_counted(given.get("start"))):
        raise Refused(_CANNOT)
    return _padded_call(step, node)


@_rule("roi_align")
def _roi_align(step: Step, node: Node) -> Any:
    if _counted_axes(step, node.args[0]):
        raise Refused(_CANNOT)
    return _padded_call(step, node, {1: step.filled(node.args[1], 0)})


def _by_image(step: Step, node: Node) -> Any:
    is_across_rows = node.op is aten.native_layer_norm.default and len(node.args[1]) == len(node.args[0].shape)
    weights = [] if node.op is whole_ops.GRID_SAMPLE else node.inputs[1:]
    if is_across_rows or any(_counted_axes(step, x) for x in weights) or _counted_axes(step, node.outputs[0]) != [0]:
        raise Refused(_CANNOT)
    if any(_counted_axes(step, x) not in ([], [0]) for x in node.inputs):
        raise Refused(_CANNOT)
    return _padded_call(step, node)


@_rule("mm bmm addmm")
def _product(step: Step, node: Node) -> Any:
    *_, left, right = node.args
    if not step.is_counted(left.shape[-1]):
        return _padded_call(step, node)
    return _padded_call(
        step, node, {len(node.args) - 2: step.filled(left, 0), len(node.args) - 1: step.filled(right, 0)}
    )


@_rule("view _unsafe_view")
def _view(step: Step, node: Node) -> Any:
    """The rows that count stay first if each counted axis keeps its place, or the only one keeps what is before it."""
    shapes = [[n for n in value.shape if n != 1] for value in (node.args[0], node.outputs[0])]
    places = [[axis for axis, n in enumerate(shape) if step.is_counted(n)] for shape in shapes]
    is_single = all(len(own) == 1 for own in places)
    if shapes[0] != shapes[1] and not (is_single and len({math.prod(s[: p[0]]) for s, p in zip(shapes, places)}) == 1):
        raise Refused("it mixes an axis whose length depends on values with an earlier one")
    return step.tensor(node.args[0]).reshape([step.most(n) for n in node.outputs[0].shape])


@_rule("cat")
def _cat(step: Step, node: Node) -> Any:
    dim = (*node.args, 0)[1]
    parts = [x for x in node.args[0] if 0 not in x.shape]
    (joined,) = _padded_call(step, node)
    if not any(step.is_counted(x.shape[dim]) for x in parts[:-1]):
        return joined
    places = torch.arange(joined.shape[dim], device=joined.device)
    sources, end = places, step.count(0)
    for x in parts[:-1]:  # each later row steps over this part's padding
        end = end + step.count(x.shape[dim])
        sources = sources + (places >= end) * (step.most(x.shape[dim]) - step.count(x.shape[dim]))
    return joined.index_select(dim, sources.clamp(max=joined.shape[dim] - 1))


def _worst(dtype: torch.dtype, largest: bool) -> Any:
    """For int64 too it is within int32, which TensorRT 8 needs."""
    if dtype.is_floating_point:
        return -math.inf if largest else math.inf
    if dtype == torch.int64:
        raise Refused("it cannot rank int64 values along an axis whose length depends on values")
    return (not largest) if dtype == torch.bool else getattr(torch.iinfo(dtype), "min" if largest else "max")


@_rule("sum mean prod any all amax amin max min argmax argmin")
def _reduction(step: Step, node: Node) -> Any:
    name, x = _name(node), node.args[0]
    axes = _axes_worked(step, node, x)
    if not axes:
        return _padded_call(step, node)
    if name in ("sum", "mean", "prod", "any", "all"):
        (result,) = _padded_call(step, node, {0: step.filled(x, name in ("prod", "all"), axes)})
        for length in (x.shape[axis] for axis in axes if name == "mean"):
            result = (result.float() * step.most(length) / step.count(length)).to(result.dtype)
        return result
    if name.startswith("arg") and len(x.shape) > 1 and by_name(node.op, node.args, node.kwargs).get("dim") is None:
        raise Refused(_CANNOT)
    # The first row changes no extreme, and wins any tie with its copies.
    operand = step.tensor(x)
    for axis in axes:
        operand = torch.where(step.is_real(x, [axis]), operand, operand.narrow(axis, 0, 1))
    is_empty = step.count(math.prod(x.shape[axis] for axis in axes)) == 0
    return [CHECKED(y, is_empty, "An extreme of no rows was asked for") for y in _padded_call(step, node, {0: operand})]


@_rule("sort argsort topk")
def _ranking(step: Step, node: Node) -> Any:
    given, x = by_name(node.op, node.args, node.kwargs), node.args[0]
    axes = _axes_worked(step, node, x, -1)
    if not axes:
        return _padded_call(step, node)
    largest = given.get("largest", True) if _name(node) == "topk" else given.get("descending", False)
    keys = step.filled(x, math.nan if x.dtype.is_floating_point and not largest else _worst(x.dtype, largest), axes)
    if _name(node) != "topk":  # stably, so that padding stays behind its equals
        values, indices = keys.sort(dim=axes[0], descending=largest, stable=True)
        return indices if _name(node) == "argsort" else (values, indices)
    values, indices = _padded_call(step, node, {0: keys})
    is_padding = (indices >= step.count(x.shape[axes[0]])) & step.is_real(node.outputs[1])
    reason = "topk ran out of rows, or had to choose among infinite scores,"
    return [CHECKED(y, is_padding, reason) for y in (values, indices)]


def _checked_index(step: Step, index: torch.Tensor, length: Any, counts_from_end: bool = True) -> torch.Tensor:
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
        i and _checked_index(step, step.tensor(i), n, counts_from_end) for i, n in zip(indices, x.shape)
    ]
    return [index if index is None or not is_real.ndim else torch.where(is_real, index, 0) for index in checked]


@_rule("index _unsafe_index")
def _index(step: Step, node: Node) -> Any:
    return _padded_call(step, node, {1: _indices(step, node.args[0], node.args[1], counts_from_end=True)})


@_rule("index_select gather embedding")
def _gather(step: Step, node: Node) -> Any:
    dim, place = (0, 1) if _name(node) == "embedding" else (node.args[1], 2)
    before = [None] * (dim % len(node.args[0].shape))
    index = _indices(step, node.args[0], [*before, node.args[place]], counts_from_end=False)[-1]
    return _padded_call(step, node, {place: index})


@_rule("index_put")
def _index_put(step: Step, node: Node) -> Any:
    """Padding is written to one more row, which is then dropped."""
    x, given, values = node.args[:3]
    axis, first = next((axis, index) for axis, index in enumerate(given) if index)
    if first.dtype == torch.bool and sum(map(bool, given)) == 1 and not _counted_axes(step, values):
        return _padded_call(step, node, {1: [index and step.filled(index, False) for index in given]})
    indices, target = _indices(step, x, given, counts_from_end=True), step.tensor(x)
    length = target.shape[axis]
    index = torch.where(indices[axis] < 0, indices[axis] + length, indices[axis])
    index = CHECKED(index, (index < 0) | (index >= length), "")
    indices[axis] = torch.where(_all_real(step, given), index, length)
    longer = torch.cat([target, target.narrow(axis, 0, 1)], axis)
    return _padded_call(step, node, {0: longer, 1: indices})[0].narrow(axis, 0, length)


@_rule("nonzero")
def _nonzero(step: Step, node: Node) -> Any:
    x = step.filled(node.args[0], 0)
    mask = (x if x.dtype == torch.bool else x != 0).reshape(-1)
    step.define_count(node.outputs[0].shape[0], mask.sum(), mask.shape[0])
    places = COMPACT(mask)
    coordinates: list[torch.Tensor] = []
    for length in reversed(x.shape[1:]):
        places, coordinates = places // length, [places % length, *coordinates]
    return torch.stack([places, *coordinates], 1)[:, : x.ndim]


@_rule("nms")
def _nms(step: Step, node: Node) -> Any:
    given, scores, labels, threshold = node.args
    boxes, total = step.tensor(given), step.count(given.shape[0]) if step.is_counted(given.shape[0]) else None
    if labels:  # as torchvision on CUDA, which moves each class's boxes apart
        offsets = step.tensor(labels).to(boxes.dtype) * (step.filled(given, -math.inf).max() + 1)
        boxes = boxes + offsets[:, None]
    order = step.filled(scores, -math.inf).sort(descending=True, stable=True).indices
    if total is not None and isinstance(order.shape[0], int) and order.shape[0] > MOST_BOXES:
        order = CHECKED(order[:MOST_BOXES], total > MOST_BOXES, f"NMS was given more than {MOST_BOXES} boxes")
    places = torch.arange(order.shape[0], device=order.device)
    survives = SURVIVORS(boxes.index_select(0, order), places >= 0 if total is None else places < total, threshold)
    step.define_count(node.outputs[0].shape[0], survives.sum(), order.shape[0])
    return order.index_select(0, COMPACT(survives))
