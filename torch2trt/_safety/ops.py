"""What the ops do to the range of their operands. An op that is not listed may give any finite value."""

from __future__ import annotations

from typing import Any, Collection

import torch

from .._base.trees import leaves
from .._ir.graph import Node, Value
from .._ir.registry import find_converter
from .._ir.safeguards import is_users
from .._ir.schemas import by_name
from .._numerics import is_product


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Older torch does not tag all of these.
_POINTWISE = _names("relu hardtanh hardsigmoid hardswish leaky_relu elu gelu silu mish rsub masked_fill")
COPIES = _names("clone detach alias expand _to_copy finite_part")
PICKS = _names(
    "view _unsafe_view permute t transpose squeeze unsqueeze slice select split split_with_sizes unbind cat stack flip "
    "roll repeat unfold as_strided diagonal copy slice_scatter select_scatter gather index _unsafe_index index_select "
    "take embedding pixel_shuffle pixel_unshuffle constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d "
    "replication_pad1d replication_pad2d replication_pad3d amax amin max min topk sort max_pool2d_with_indices "
    "median nanmedian kthvalue cummax cummin max_pool3d_with_indices adaptive_max_pool chosen"
)
WRITES = _names(
    "index_put masked_scatter scatter scatter_add scatter_reduce index_copy index_add index_fill index_reduce put"
)
AVERAGES = _names("mean adaptive_avg_pool avg_pool2d avg_pool3d interpolate")
SUMS = _names("sum cumsum")
SPREADS = _names("var linalg_vector_norm _cdist_forward _pdist_forward")
SQUARES = SPREADS | _names("var_mean native_layer_norm native_group_norm channel_norm")
IGNORES_VALUES = _names("zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty zero")
COMPARISONS = _names("eq ne lt le gt ge")
SQUASHES = _names("sigmoid tanh exp elu")
SWITCHES = {"sigmoid": 0.0, "hardsigmoid": 0.0, "erf": -1.0}  # with their least values. The greatest is 1
# Not the switches: beside a saturated gate the gradient has a real way, from which a made-up slope would lead it off.
WITH_PLATEAUS = _names(
    "detach round floor ceil trunc floor_divide sign sgn relu threshold hardtanh hardshrink softshrink clamp clamp_min "
    "clamp_max tanh"
)
STRAIGHT = COPIES | _names("add sub rsub neg")
CLEANERS = _names("where masked_fill clamp clamp_min clamp_max maximum minimum fmax fmin")
WITH_A_POLE = _names("div reciprocal sqrt rsqrt pow log log2 log10 log1p atanh acos asin acosh tan")
_LOSING_NAN = _names(
    "relu hardtanh hardsigmoid hardswish threshold clamp clamp_min clamp_max maximum minimum amax amin max min argmax "
    "argmin topk sort median kthvalue cummax cummin"
)
_PLACES = ("index", "indices", "offsets", "labels", "mask")
_QUERIES_AT_ONCE = 256


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in node.op.tags or node.op_name in _POINTWISE


def passes_on(node: Node) -> bool:
    """Whether each of its results comes from single values of its operands, with no sum over them."""
    return is_pointwise(node) or node.op_name in COPIES | PICKS


def would_lose(node: Node, kinds: Collection[str]) -> bool:
    """Whether TensorRT's plain layers may turn such non-finite operands into plausible numbers."""
    name = node.op_name
    loses_any = is_product(node) or name in ("interpolate", "grid_sample") or "max_pool" in name
    return loses_any or ("nan" in kinds and name in _LOSING_NAN)


def is_opaque(node: Node) -> bool:
    """Such an op is not known to survive values far from the sample's."""
    return find_converter(node.op) is None or is_users(node)


def works_by_values(node: Node) -> bool:
    """Whether its time and memory in eager grow with an operand's values, as with the size of a box."""
    return node.op_name in ("roi_align", "ps_roi_align") and by_name(node.op, node.args, {})["sampling_ratio"] <= 0


def steering(node: Node) -> list[Value]:
    """The operands that say where to read or write, such as indices, masks and boxes."""
    if is_pointwise(node):
        return []
    converter, given = find_converter(node.op), by_name(node.op, node.args, node.kwargs)
    uncast: list[Any] = [node.args[place] for place in converter.uncast] if converter else []
    return leaves(Value, [uncast, [given.get(name) for name in _PLACES]])


def data_of(node: Node) -> list[Value]:
    others = steering(node)
    return [x for x in node.inputs if x not in others]


def choosing(node: Node) -> dict[Value, int]:
    """The masks that choose or weigh its result place by place, and how many of the result's axes follow theirs."""
    y, masks = node.outputs[0], [x for x in leaves(Value, node.args) if x.dtype == torch.bool]
    if y.dtype == torch.bool or not masks:
        return {}
    if node.op_name == "index_put" and leaves(Value, node.args[1]) == masks and not node.args[2].shape:
        return {x: len(y.shape) - node.args[1].index(x) - len(x.shape) for x in masks if len(masks) == 1}
    return dict.fromkeys(masks, 0) if is_pointwise(node) or node.op_name == "_to_copy" else {}


def computed_floats(node: Node) -> list[Value]:
    return [x for x in data_of(node) if x.constant is None and x.dtype.is_floating_point]


def largest_score(query: torch.Tensor, key: torch.Tensor, scale: float | None) -> torch.Tensor:
    """The largest finite magnitude inside an attention."""
    parts = (rows.float() @ key.float().mT for rows in query.split(_QUERIES_AT_ONCE, -2))
    peaks = (part.nan_to_num_(0.0, 0.0, 0.0).abs_().amax() for part in parts if part.numel())
    return max(peaks, default=query.new_zeros(())) * abs(max(query.shape[-1], 1) ** -0.5 if scale is None else scale)


def pole_operand(node: Node) -> Value | None:
    """The computed float at some value of which the op's result is infinite, or changes without bound."""
    name, exponent = node.op_name, node.args[-1] if node.args else None
    is_a_plain_power = name == "pow" and isinstance(exponent, (int, float)) and exponent >= 1
    operand = node.args[name == "div"] if name in WITH_A_POLE and not is_a_plain_power else None
    return operand if isinstance(operand, Value) and operand in computed_floats(node) else None
