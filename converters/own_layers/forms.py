"""Which nodes our kernels can compute, and the settings and weights that they then need."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from torch2trt._ir.graph import Node, Value
from torch2trt._ir.ops import ATTENTION, SCALED_CURVE, curve_name, zeroes_masked_rows
from torch2trt._ir.schemas import by_name
from torch2trt._trt.plugins.settings import (
    ACTIVATIONS,
    LONGEST_WINDOW,
    MOST_DEPTH,
    Attention,
    Depthwise,
    Layer,
    LayerNorm,
    Product,
)

from .._vocabulary import Size, are_constant, aten, per_axis

_MOST_SETTING = 2**15 - 1
_PARTS = "length", "stride", "padding", "dilation"
# Matched as ops, since one with a user's converter keeps its name.
_ACTIVATIONS = [getattr(aten, name).default for name in (*ACTIVATIONS, "hardtanh") if name.isidentifier()]


class Form(NamedTuple):
    settings: Layer
    x: Value
    weights: torch.Tensor | None = None  # a view of the model's, with a row for each filter but a depthwise one's
    bias: torch.Tensor | None = None


def form_of(node: Node) -> Form | None:
    values = [*node.outputs[:1], *node.inputs[:3]]
    if node.is_exact or any(x.dtype not in (torch.float32, torch.float16) or 0 in x.shape for x in values):
        return None
    if node.op is aten.native_layer_norm.default:
        return _layer_norm(*node.args)
    find = {aten.convolution.default: _convolution, aten.mm.default: _linear, aten.addmm.default: _linear}
    find[ATTENTION] = _attention
    return find[node.op](node) if node.op in find and (node.is_half or node.is_widened) else None


def constants_of(form: Form) -> list[Value]:
    """They wait on the host, where TensorRT needs them."""
    assert form.weights is not None
    is_norm, is_depthwise = isinstance(form.settings, LayerNorm), isinstance(form.settings, Depthwise)
    weights = form.weights.detach().to(torch.float32 if is_norm else torch.float16).contiguous()
    weights = weights.to("cpu", copy=True)  # a part of a flat parameter may start in the middle of a pair
    if isinstance(form.settings, Product):
        weights = weights.flatten(1)
        weights = F.pad(weights, (0, -weights.shape[1] % 8)) if form.settings.is_planar else weights
    bias = weights.new_zeros(weights.shape[-is_depthwise]) if form.bias is None else form.bias.detach()
    in_pairs = weights.view(torch.float32)  # quirks.CASTS_HALF_CONSTANTS_FOR_PLUGINS
    return [Value.of(in_pairs, is_learned=True), Value.of(bias.float().cpu(), is_learned=True)]


def activation_of(node: Node) -> dict[str, Any] | None:
    """As settings."""
    if node.op not in (*_ACTIVATIONS, SCALED_CURVE) or node.sizes or not node.is_half:
        return None
    given = by_name(node.op, node.args, node.kwargs)
    name = given["name"] if node.op is SCALED_CURVE else curve_name(node.op_name, given)
    if name == "hardtanh" and (given.get("min_val"), given.get("max_val")) == (0, 6):
        name = "relu6"
    slope = given.get("negative_slope", 0.01) if name == "leaky_relu" else 0.0
    if name not in ACTIVATIONS or not abs(slope) <= _MOST_SETTING:
        return None
    return {"activation": ACTIVATIONS.index(name), "slope": float(slope), "gain": float(given.get("gain", 1))}


def _convolution(node: Node) -> Form | None:
    x, weight, bias, stride, padding, dilation, is_transposed, output_padding, groups = node.args
    if len(x.shape) != 4 or node.sizes or not are_constant([weight, bias]) or x.shape[1] != _channels_read(node):
        return None
    window, geometry = list(weight.shape[2:]), [per_axis(part, 2, "geometry") for part in (stride, padding, dilation)]
    channels, weights, biases = x.shape[1], weight.constant, bias and bias.constant
    columns: Any = node.outputs[0].shape[1]
    if columns % 8 or max(window) > LONGEST_WINDOW or max(map(max, geometry)) > _MOST_SETTING:
        return None
    if is_transposed:
        side = window[0]
        is_tiling = [window, *geometry] == [[side] * 2, [side] * 2, [0, 0], [1, 1]] and not any(output_padding)
        if not is_tiling or groups > 1 or channels % 8:
            return None
        settings = Product(gives_image=True, channels=channels, enlargement=side)
        return Form(settings, x, weights.permute(2, 3, 1, 0).flatten(0, 2), bias and biases.repeat(side * side))
    form: dict[str, Any] = {"gives_image": True}
    for part, (vertical, horizontal) in zip(_PARTS, (window, *geometry)):
        form.update({f"vertical_{part}": vertical, f"horizontal_{part}": horizontal})
    if groups > 1:
        steps = form["horizontal_stride"], form["horizontal_dilation"]
        is_known = weight.shape[:2] == (groups, 1) and window[1] in (3, 5, 7) and (steps[0] == 1 or steps == (2, 1))
        return Form(Depthwise(**form), x, weights[:, 0].permute(1, 2, 0), biases) if is_known else None
    if channels < 8:
        return Form(Product(**form, channels=channels, is_planar=True), x, weights, biases)
    return None if channels % 8 else Form(Product(**form, channels=channels), x, weights.permute(0, 2, 3, 1), biases)


def _channels_read(convolution: Node) -> Any:
    weight, is_transposed, groups = (convolution.args[place] for place in (1, 6, 8))
    return weight.shape[0] if is_transposed else weight.shape[1] * groups


def _linear(node: Node) -> Form | None:
    *biases, x, weight = node.args
    if not are_constant([weight, *biases]) or any(factor != 1 for factor in node.kwargs.values()):
        return None
    channels, columns = weight.shape
    if x.shape[1] != channels or channels % 8 or columns % 8:
        return None
    if any(bias.shape not in ((columns,), (1, columns)) for bias in biases):
        return None
    return Form(Product(channels=channels), x, weight.constant.t(), biases[0].constant.flatten() if biases else None)


def _layer_norm(x: Value, shape: list[Any], weight: Value | None, bias: Value | None, epsilon: float) -> Form | None:
    channels = x.shape[-1]
    if len(shape) > 1 or isinstance(channels, Size) or channels % 8 or not are_constant([weight, bias]):
        return None
    weights = weight.constant if weight else torch.ones(channels, device="cpu")
    form = Form(LayerNorm(gives_float=True, epsilon=epsilon), x, weights, bias.constant if bias else None)
    return form if 0 <= epsilon <= _MOST_SETTING else None


def _attention(node: Node) -> Form | None:
    query, key, value, mask, _, scale = node.args
    if any(len(x.shape) != 4 or x.shape[:2] != query.shape[:2] for x in (query, key, value)):
        return None
    heads, depth, value_depth = lengths = query.shape[1], query.shape[3], value.shape[3]
    if any(isinstance(number, Size) for number in (*lengths, key.shape[3], scale)) or (mask and len(mask.shape) > 4):
        return None
    if depth % 8 or value_depth % 8 or max(depth, value_depth) > MOST_DEPTH or heads > _MOST_SETTING:
        return None
    settings = Attention(heads=heads, depth=depth, value_depth=value_depth, zeroes_empty_rows=zeroes_masked_rows())
    return Form(replace(settings, scale=depth**-0.5 if scale is None else scale), query)
