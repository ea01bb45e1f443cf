"""How each op treats padding. Most work row by row, and need only the padded lengths. Any other op is refused."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..._base.errors import Refused
from ..._base.trees import map_leaves
from ..._ir import ops
from ..._ir.graph import Node, Value
from ..._ir.schemas import by_name
from ..._ir.sizes import Size
from .along_rows import checked_index
from .step import CANNOT, RULES, Step, rule

aten: Any = torch.ops.aten

_BY_ROW = """clone alias detach copy where masked_fill expand permute transpose t unsqueeze squeeze stack
    fill zero full zeros ones empty full_like zeros_like ones_like empty_like new_full new_zeros new_ones new_empty
    hardtanh hardsigmoid hardswish leaky_relu silu gelu elu mish cumsum cumprod one_hot"""
_ALONG_DIM = """select slice split split_with_sizes unbind flip _softmax _log_softmax var var_mean linalg_vector_norm
    select_scatter slice_scatter"""
_BY_IMAGE = (
    *(aten.convolution.default, aten.max_pool2d_with_indices.default, aten.avg_pool2d.default),
    *(aten.native_layer_norm.default, aten.native_group_norm.default, aten._prelu_kernel.default),
    *(ops.INTERPOLATE, ops.ADAPTIVE_AVG_POOL, ops.GRID_SAMPLE, ops.BATCH_NORM),
)


def apply_rule(step: Step, node: Node) -> Any:
    if torch.Tag.pointwise in node.op.tags:
        return _pointwise(step, node)
    found = _by_image if node.op in _BY_IMAGE else RULES.get(node.op_name)
    if found is None:
        raise Refused("it cannot take a tensor whose length depends on values")
    return found(step, node)


@rule("_to_copy floor_divide")
def _pointwise(step: Step, node: Node) -> Any:
    """Padding holds what a mask left out, such as zeros and infinities, which must not fail the call."""
    is_checked = node.op_name in ("floor_divide", "remainder", "fmod") or node.kwargs.get("rounding_mode")
    is_checked = is_checked or (node.op_name == "_to_copy" and node.outputs[0].dtype == torch.int64)

    def operand(x: Value | Size) -> torch.Tensor:
        return step.count(x) if isinstance(x, Size) else step.filled(x, 1) if is_checked else step.tensor(x)

    op = node.op.overloadpacket if node.sizes else node.op
    return op(*map_leaves((Value, Size), operand, node.args), **node.kwargs)


@rule(_BY_ROW)
def _by_row(step: Step, node: Node) -> Any:
    if any(map(step.is_counted, (*node.args, *node.kwargs.values()))):
        if node.op_name not in ("full", "full_like", "new_full", "fill"):
            raise Refused("it takes a count as a number")
        return step.count(node.args[-1]).to(node.outputs[0].dtype).expand([step.most(n) for n in node.outputs[0].shape])
    if node.op_name == "one_hot":
        return step.call(node, {0: step.filled(node.args[0], 0)})
    return step.call(node)


@rule("scalar_tensor")
def _scalar_tensor(step: Step, node: Node) -> Any:
    return step.count(node.args[0]).to(node.outputs[0].dtype)


@rule("arange")
def _arange(step: Step, node: Node) -> Any:
    if len(node.args) > 1 and any(map(step.is_counted, node.args[::2])):
        raise Refused("only its end may be a count")
    return step.call(node)


@rule(_ALONG_DIM)
def _along_dim(step: Step, node: Node) -> Any:
    name, given = node.op_name, by_name(node.op, node.args, node.kwargs)
    is_sliced = name.startswith(("s", "unbind"))
    if step.axes_worked(node, 0 if is_sliced else None):
        end = given.get("end")
        is_head = name == "slice" and not given.get("start") and given.get("step", 1) == 1
        if name == "select" and isinstance(given["index"], int):
            index = torch.full((1,), given["index"], device=node.args[0].device)
            index = checked_index(step, index, node.args[0].shape[given["dim"]])
            return step.tensor(node.args[0]).index_select(given["dim"], index).squeeze(given["dim"])
        if not (is_head and (not isinstance(end, int) or end >= 0)):
            raise Refused(CANNOT)
    elif any(map(step.is_counted, node.sizes)) and not (name == "slice" and not step.is_counted(given.get("start"))):
        raise Refused(CANNOT)
    return step.call(node)


@rule("roi_align")
def _roi_align(step: Step, node: Node) -> Any:
    if step.counted_axes(node.args[0]):
        raise Refused(CANNOT)
    return step.call(node, {1: step.filled(node.args[1], 0)})


def _by_image(step: Step, node: Node) -> Any:
    is_across_rows = node.op is aten.native_layer_norm.default and len(node.args[1]) == len(node.args[0].shape)
    weights = [] if node.op is ops.GRID_SAMPLE else node.inputs[1:]
    if is_across_rows or any(step.counted_axes(x) for x in weights) or step.counted_axes(node.outputs[0]) != [0]:
        raise Refused(CANNOT)
    if any(step.counted_axes(x) not in ([], [0]) for x in node.inputs):
        raise Refused(CANNOT)
    return step.call(node)


@rule("mm bmm addmm")
def _product(step: Step, node: Node) -> Any:
    *_, left, right = node.args
    if not step.is_counted(left.shape[-1]):
        return step.call(node)
    return step.call(node, {len(node.args) - 2: step.filled(left, 0), len(node.args) - 1: step.filled(right, 0)})


@rule("view _unsafe_view")
def _view(step: Step, node: Node) -> Any:
    """The rows that count stay first if each counted axis keeps its place, or the only one keeps what is before it."""
    shapes = [[n for n in value.shape if n != 1] for value in (node.args[0], node.outputs[0])]
    places = [[axis for axis, n in enumerate(shape) if step.is_counted(n)] for shape in shapes]
    is_single = all(len(own) == 1 for own in places)
    if shapes[0] != shapes[1] and not (is_single and len({math.prod(s[: p[0]]) for s, p in zip(shapes, places)}) == 1):
        raise Refused("it mixes an axis whose length depends on values with an earlier one")
    return step.tensor(node.args[0]).reshape([step.most(n) for n in node.outputs[0].shape])
