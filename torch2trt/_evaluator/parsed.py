"""Layers that only TensorRT's ONNX parser adds."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._trt import axes_in
from .table import computes, read_weights


@computes("SQUEEZE")
def squeeze(layer: Any, x: Tensor, axes: Tensor) -> Tensor:
    return x.squeeze(axes.flatten().tolist())


@computes("UNSQUEEZE")
def unsqueeze(layer: Any, x: Tensor, axes: Tensor) -> Tensor:
    rank = x.ndim + axes.numel()
    for axis in sorted(axis % rank for axis in axes.flatten().tolist()):
        x = x.unsqueeze(axis)
    return x


@computes("SCALE")
def scale(layer: Any, x: Tensor) -> Tensor:
    def spread(weights: Any, default: float) -> Tensor | float:
        values = read_weights(weights)
        if layer.mode.name == "ELEMENTWISE" and len(values):
            return values.reshape(x.shape[layer.channel_axis :])
        return values.reshape(-1, *[1] * (x.ndim - layer.channel_axis - 1)) if len(values) else default

    return (x * spread(layer.scale, 1.0) + spread(layer.shift, 0.0)) ** spread(layer.power, 1.0)


@computes("NORMALIZATION")
def normalization(layer: Any, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    if layer.num_groups != 1:
        raise NotImplementedError("the reference evaluator has no normalisation by groups")
    axes = axes_in(layer.axes)
    centred = x - x.mean(axes, keepdim=True)
    variance: Tensor = centred.square().mean(axes, keepdim=True) + layer.epsilon
    return centred / variance.sqrt() * scale + bias
