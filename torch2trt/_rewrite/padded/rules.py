"""How each op treats padding. Most work row by row, and need only the padded lengths. Any other op is refused."""

from __future__ import annotations

from typing import Any

import torch

from ..._base.errors import Refused
from ..._base.trees import leaves, map_leaves
from ..._ir import ops
from ..._ir.counting import NOTHING_WEIGHED, TOO_FEW_BINS
from ..._ir.graph import Node, Value
from ..._ir.quantization import FAKE_QUANTIZATIONS
from ..._ir.registry import find_converter
from ..._ir.sizes import Size
from . import along_rows, moving  # noqa: F401 (they add their rules)
from .ops import CHECKED
from .step import CANNOT, RULES, Step, rule

aten: Any = torch.ops.aten

_BY_ROW = """clone alias detach copy where masked_fill expand permute transpose t unsqueeze stack
    fill zero full zeros ones empty full_like zeros_like ones_like empty_like new_full new_zeros new_ones new_empty
    hardtanh hardsigmoid hardswish leaky_relu silu gelu elu mish cumsum cumprod one_hot triu tril
    cummax cummin"""
_MAY_FAIL = ("floor_divide", "remainder", "fmod", "finite_part", "signbit", "copysign")
_BY_IMAGE = (
    *(aten.convolution.default, aten.max_pool2d_with_indices.default, aten.avg_pool2d.default),
    *(aten.native_layer_norm.default, aten.native_group_norm.default, aten._prelu_kernel.default),
    *(ops.ADAPTIVE_AVG_POOL, ops.BATCH_NORM),
    *(aten.max_pool3d_with_indices.default, aten.avg_pool3d.default, ops.ADAPTIVE_MAX_POOL, ops.AFFINE_GRID),
    *(aten.reflection_pad2d.default, aten.replication_pad2d.default, ops.PIXEL_SHUFFLE, ops.PIXEL_UNSHUFFLE),
)


def apply_rule(step: Step, node: Node, fits: bool) -> Any:
    found = _by_image if node.op in _BY_IMAGE else RULES.get(node.op_name)
    found = _pointwise if torch.Tag.pointwise in node.op.tags else found
    if found is None:
        why = "cannot take a tensor whose length depends on values" if find_converter(node.op) else "has no converter"
        raise Refused(f"it {why}")
    results = leaves(torch.Tensor, found(step, node))
    return list(map(step.fitted, results, node.outputs)) if fits else results


@rule("_to_copy floor_divide rsub __lshift__ __rshift__ finite_part")
def _pointwise(step: Step, node: Node) -> Any:
    """Padding holds what a mask left out, such as zeros and infinities, which must not fail the call."""
    is_checked = node.op_name in _MAY_FAIL or node.kwargs.get("rounding_mode")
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


@rule("squeeze")
def _squeeze(step: Step, node: Node) -> Any:
    """A counted axis stays, even if it has room for only one row."""
    (result,), shape = step.call(node), node.outputs[0].shape
    return result if result.ndim == len(shape) else result.reshape(list(map(step.most, shape)))


@rule("scalar_tensor")
def _scalar_tensor(step: Step, node: Node) -> Any:
    return step.count(node.args[0]).to(node.outputs[0].dtype)


@rule("arange")
def _arange(step: Step, node: Node) -> Any:
    if len(node.args) > 1 and any(map(step.is_counted, node.args[::2])):
        raise Refused("only its end may be a count")
    return step.call(node)


@rule("split unbind var var_mean std std_mean logsumexp roll fft_of_parts")
def _along_another_axis(step: Step, node: Node) -> Any:
    default = {"split": 0, "unbind": 0}.get(node.op_name)
    if step.axes_worked(node, default) or any(map(step.is_counted, node.sizes)):
        raise Refused(CANNOT)
    return step.call(node)


@rule(" ".join(op.overloadpacket.__name__ for op in FAKE_QUANTIZATIONS))
def _fake_quantization(step: Step, node: Node) -> Any:
    """NaN or an infinity in the padding must not fail the call."""
    if any(map(step.counted_axes, node.inputs[1:])):
        raise Refused(CANNOT)
    return step.call(node, {0: step.filled(node.args[0], 0)})


@rule("roi_align roi_pool ps_roi_align ps_roi_pool")
def _by_region(step: Step, node: Node) -> Any:
    if step.counted_axes(node.args[0]):
        raise Refused(CANNOT)
    boxes = step.filled(node.args[1], 0)
    if node.op_name == "ps_roi_align":  # which gives NaN for a box with no area
        is_far_corner = torch.arange(5, device=boxes.device) > 2
        boxes = torch.where(is_far_corner & ~step.is_real(node.args[1]), 1, boxes)
    return step.call(node, {1: boxes})


@rule("deformed_windows")
def _deformed(step: Step, node: Node) -> Any:
    if any(step.counted_axes(x) not in ([], [0]) for x in node.inputs):
        raise Refused(CANNOT)
    return step.call(node)


@rule("recurrence")
def _recurrence(step: Step, node: Node) -> Any:
    """The states stand still through the padding of time."""
    terms, _, mask = node.args[:3]
    if any(map(step.counted_axes, leaves(Value, node.args[4:]))):
        raise Refused(CANNOT)
    if not step.is_counted(terms.shape[0]):
        return step.call(node)
    is_real = step.is_real(terms, [0])
    results = step.call(node, {2: is_real & step.tensor(mask) if mask else is_real})
    return [CHECKED(y, step.count(terms.shape[0]) == 0, "A recurrent layer was given no steps") for y in results]


@rule("linalg_inv_ex _linalg_solve_ex _linalg_det _linalg_slogdet")
def _by_matrix(step: Step, node: Node) -> Any:
    """The padding must not be singular."""
    a = node.args[0]
    if step.is_counted(a.shape[-1]):
        raise Refused(CANNOT)
    places = torch.arange(step.most(a.shape[-1]), device=a.device)
    return step.call(node, {0: torch.where(step.is_real(a), step.tensor(a), (places[:, None] == places).to(a.dtype))})


@rule("searchsorted bucketize")
def _search(step: Step, node: Node) -> Any:
    """Padded edges repeat the greatest real one, and the places among them are then cut off."""
    place = int(node.op_name == "bucketize")
    edges, length = node.args[place], node.args[place].shape[-1]
    if not step.is_counted(length):
        return step.call(node)
    if edges.dtype.is_floating_point or node.kwargs.get("sorter"):
        raise Refused(CANNOT)
    (places,) = step.call(node, {place: along_rows.filled_with_worst(step, edges, len(edges.shape) - 1, False)})
    return places.minimum(step.count(length).to(places.dtype))


@rule("bincount")
def _bincount(step: Step, node: Node) -> Any:
    """Padding falls in the first bin, with no weight or to be taken off again."""
    labels, weights, bins = node.args
    (counts,) = step.call(node, {0: step.filled(labels, 0), 1: weights and step.filled(weights, 0)})
    if step.is_counted(bins):
        counts = CHECKED(
            counts, step.is_real(labels) & (step.tensor(labels).long() >= step.count(bins)), f"{TOO_FEW_BINS},"
        )
    if weights and step.is_counted(labels.shape[0]):
        counts = CHECKED(counts, step.count(labels.shape[0]) == 0, NOTHING_WEIGHED)
    padding = step.most(labels.shape[0]) - step.count(labels.shape[0])
    return counts if weights else counts - padding * (torch.arange(counts.shape[0], device=counts.device) == 0)


def _by_image(step: Step, node: Node) -> Any:
    is_across_rows = node.op is aten.native_layer_norm.default and len(node.args[1]) == len(node.args[0].shape)
    weights = node.inputs[1:]
    if is_across_rows or any(step.counted_axes(x) for x in weights) or step.counted_axes(node.outputs[0]) != [0]:
        raise Refused(CANNOT)
    if any(step.counted_axes(x) not in ([], [0]) for x in node.inputs):
        raise Refused(CANNOT)
    return step.call(node)


@rule("interpolate grid_sample")
def _by_plane(step: Step, node: Node) -> Any:
    """The images, their channels and a grid's points may all be counted."""
    if any(map(step.is_counted, (*node.args[0].shape[2:], *node.sizes))):
        raise Refused(CANNOT)
    return step.call(node)


@rule("_cdist_forward")
def _distances(step: Step, node: Node) -> Any:
    if step.is_counted(node.args[0].shape[-1]):
        raise Refused(CANNOT)
    return step.call(node)


@rule("attention")
def _attention(step: Step, node: Node) -> Any:
    if step.is_counted(node.args[1].shape[-2]) or step.is_counted(node.args[1].shape[-1]):
        raise Refused(CANNOT)
    return step.call(node)


@rule("mm bmm addmm baddbmm")
def _product(step: Step, node: Node) -> Any:
    *_, left, right = node.args
    if not step.is_counted(left.shape[-1]):
        return step.call(node)
    return step.call(node, {len(node.args) - 2: step.filled(left, 0), len(node.args) - 1: step.filled(right, 0)})
