"""What the plugins for a network's layers must give, in eager PyTorch, before their results are rounded."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
import torch.nn.functional as F

from ..._ir.ops import CURVES, scaled_curve
from .settings import ACTIVATIONS, Attention, Convolving, Depthwise, Layer, LayerNorm, Product


def joined(weights: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """As one input, for `quirks.LINGERS_OVER_EACH_CONSTANT`."""
    return torch.cat([weights.flatten(), bias])


def results_of_the_plugin(settings: Layer, *inputs: torch.Tensor) -> list[torch.Tensor]:
    """Any weights and bias are `joined`."""
    if isinstance(settings, Attention):
        return results(settings, *inputs)
    halves = math.prod(_geometry(settings)[0]) if isinstance(settings, Convolving) else 2  # for each value of the bias
    if isinstance(settings, Product):
        halves = math.ceil(halves * settings.channels / 8) * 8
    columns = 2 * len(inputs[-1]) // (halves + 2)
    return results(settings, *inputs[:-1], inputs[-1][:-columns], inputs[-1][-columns:])


def results(settings: Layer, *operands: torch.Tensor) -> list[torch.Tensor]:
    """In float64, which no flag of torch's moves to TF32."""
    if isinstance(settings, Convolving):
        operands = (*operands[:-2], operands[-2].contiguous().view(torch.float16), operands[-1])
    rows = [x.double().movedim(1, -1) if settings.images >> at & 1 else x.double() for at, x in enumerate(operands)]
    y = _FUNCTIONS[type(settings)](settings, *rows)
    y = y.movedim(-1, 1) if settings.gives_image else y
    return [y.half()] * bool(settings.gives_half) + [y.float()] * bool(settings.gives_float)


def _geometry(settings: Convolving) -> list[Any]:
    parts = ("length", "stride", "padding", "dilation")
    return [[getattr(settings, f"{axis}_{part}") for axis in ("vertical", "horizontal")] for part in parts]


def _activated(settings: Convolving, y: torch.Tensor) -> Any:
    if (name := ACTIVATIONS[settings.activation]) in CURVES:
        return scaled_curve(y, name, settings.gain)
    if name == "leaky_relu":
        return F.leaky_relu(y, settings.slope)
    return getattr(F, name)(y) if name else y


def _product(settings: Product, *operands: torch.Tensor) -> Any:
    (*sources, weights, bias), (window, *geometry) = operands, _geometry(settings)
    shortcut = sources.pop() if settings.has_shortcut else None
    if settings.is_planar:
        filters = weights.reshape(len(bias), -1)[:, : settings.channels * math.prod(window)]
        y = F.conv2d(sources[0].half().double(), filters.unflatten(1, (-1, *window)), bias, *geometry).movedim(1, -1)
    else:
        x = torch.cat([each.reshape(*sources[0].shape[:-1], each.shape[-1]) for each in sources], -1)
        x, filters = x.narrow(-1, settings.first_channel, settings.channels), weights.reshape(len(bias), *window, -1)
        if x.ndim == 4:
            y = F.conv2d(x.movedim(-1, 1), filters.movedim(-1, 1), bias, *geometry).movedim(1, -1)
        else:
            y = F.linear(x, filters.flatten(1), bias)
    if (side := settings.enlargement) > 1:
        y = y.unflatten(3, (side, side, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
    added = 0 if shortcut is None else shortcut.narrow(-1, settings.shortcut_channel, y.shape[-1]).reshape(y.shape)
    return _activated(settings, y) + added if settings.adds_last else _activated(settings, y + added)


def _depthwise(settings: Depthwise, x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor) -> Any:
    window, stride, padding, dilation = _geometry(settings)
    filters = weights.reshape(*window, 1, -1).permute(3, 2, 0, 1)
    y = F.conv2d(x.movedim(-1, 1), filters, bias, stride, padding, dilation, len(bias))
    return _activated(settings, y.movedim(1, -1))


def _layer_norm(settings: LayerNorm, x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor) -> Any:
    return F.layer_norm(x, x.shape[-1:], weights, bias, settings.epsilon)


def _attention(settings: Attention, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: Any = 0) -> Any:
    def heads(x: torch.Tensor, first: int, depth: int) -> Any:
        tokens = x.narrow(-1, first, settings.heads * depth).unsqueeze(1).flatten(1, -2)
        return tokens.unflatten(2, (settings.heads, depth)).transpose(1, 2)

    keys = heads(key, settings.key_channel, settings.depth)
    scores = heads(query, settings.query_channel, settings.depth) @ keys.mT * settings.scale + bias
    is_empty = (scores == -math.inf).all(-1, keepdim=True) & bool(settings.zeroes_empty_rows)
    y = scores.softmax(-1).masked_fill(is_empty, 0) @ heads(value, settings.value_channel, settings.value_depth)
    return y.transpose(1, 2).reshape(*query.shape[:-1], settings.heads * settings.value_depth)


_FUNCTIONS: dict[type, Callable[..., Any]] = {
    Product: _product,
    Depthwise: _depthwise,
    LayerNorm: _layer_norm,
    Attention: _attention,
}
