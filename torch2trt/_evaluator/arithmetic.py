"""Layers that compute element by element or along an axis."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor

from .._trt import axes_in
from .table import computes


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    return (a / b).floor() if a.is_floating_point() else torch.div(a, b, rounding_mode="floor")


_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "SUB": torch.sub,
    "PROD": torch.mul,
    "DIV": _divide,
    "FLOOR_DIV": _floor_divide,
    "POW": torch.pow,
    "MAX": torch.fmax,
    "MIN": torch.fmin,
    "AND": torch.logical_and,
    "OR": torch.logical_or,
    "XOR": torch.logical_xor,
    "EQUAL": torch.eq,
    "GREATER": torch.gt,
    "LESS": torch.lt,
}
_UNARY_RENAMED = {"RECIP": "reciprocal", "NOT": "logical_not"}
_ACTIVATIONS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "RELU": lambda x, layer: torch.fmax(x, x.new_zeros(())),
    "SIGMOID": lambda x, layer: 1 / (1 + (-x).exp()),
    "TANH": lambda x, layer: x.tanh(),
    "LEAKY_RELU": lambda x, layer: torch.where(x >= 0, x, layer.alpha * x),
    "ELU": lambda x, layer: torch.where(x >= 0, x, layer.alpha * x.expm1()),
    "SELU": lambda x, layer: layer.beta * torch.where(x > 0, x, layer.alpha * x.expm1()),
    "SOFTSIGN": lambda x, layer: x / (1 + x.abs()),
    "SOFTPLUS": lambda x, layer: layer.alpha * torch.logaddexp(layer.beta * x, x.new_zeros(())),
    "CLIP": lambda x, layer: x.fmin(x.new_tensor(layer.beta)).fmax(x.new_tensor(layer.alpha)),
    "HARD_SIGMOID": lambda x, layer: (layer.alpha * x + layer.beta).nan_to_num(0).clamp(0, 1),
    "SCALED_TANH": lambda x, layer: layer.alpha * (layer.beta * x).tanh(),
    "GELU_ERF": lambda x, layer: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    "GELU_TANH": lambda x, layer: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    "THRESHOLDED_RELU": lambda x, layer: torch.where(x > layer.alpha, x, 0.0),
}


def _check_ranks(*tensors: Tensor) -> None:
    if len({tensor.ndim for tensor in tensors}) > 1:
        raise RuntimeError("TensorRT broadcasts only between tensors of one rank")


@computes("ELEMENTWISE")
def elementwise(layer: Any, a: Tensor, b: Tensor) -> Tensor:
    _check_ranks(a, b)
    return _ELEMENTWISE[layer.op.name](a, b)


@computes("UNARY")
def unary(layer: Any, x: Tensor) -> Any:
    return getattr(torch, _UNARY_RENAMED.get(layer.op.name, layer.op.name.lower()))(x)


@computes("ACTIVATION")
def activation(layer: Any, x: Tensor) -> Tensor:
    if layer.type.name not in _ACTIVATIONS:
        raise NotImplementedError(f"the reference evaluator has no {layer.type.name} activation")
    return _ACTIVATIONS[layer.type.name](x, layer)


@computes("PARAMETRIC_RELU")
def parametric_relu(layer: Any, x: Tensor, slopes: Tensor) -> Tensor:
    _check_ranks(x, slopes)
    return torch.where(x >= 0, x, slopes * x)


@computes("SELECT")
def select(layer: Any, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    _check_ranks(condition, a, b)
    return torch.where(condition, a, b)


def _aligned(layer: Any, x: Tensor, scale: Tensor) -> Tensor:
    return scale.reshape([-1 if axis == layer.axis % x.ndim else 1 for axis in range(x.ndim)]) if scale.ndim else scale


@computes("QUANTIZE")
def quantize(layer: Any, x: Tensor, scale: Tensor) -> Tensor:
    return (x / _aligned(layer, x, scale)).round().clamp(-128, 127)


@computes("DEQUANTIZE")
def dequantize(layer: Any, x: Tensor, scale: Tensor) -> Tensor:
    return x.float() * _aligned(layer, x, scale)


@computes("MATRIX_MULTIPLY")
def matrix_multiply(layer: Any, a: Tensor, b: Tensor) -> Tensor:
    forms = layer.op0.name, layer.op1.name
    a = {"TRANSPOSE": lambda: a.mT, "VECTOR": lambda: a.unsqueeze(-2), "NONE": lambda: a}[forms[0]]()
    b = {"TRANSPOSE": lambda: b.mT, "VECTOR": lambda: b.unsqueeze(-1), "NONE": lambda: b}[forms[1]]()
    _check_ranks(a, b)
    return (a @ b).squeeze([axis for axis, form in zip((-2, -1), forms) if form == "VECTOR"])


@computes("SOFTMAX")
def softmax(layer: Any, x: Tensor) -> Tensor:
    (axis,) = axes_in(layer.axes)
    powers = (x - x.amax(axis, keepdim=True)).exp()
    return powers / powers.sum(axis, keepdim=True)


@computes("REDUCE")
def reduce(layer: Any, x: Tensor) -> Tensor:
    operation, axes = layer.op.name, axes_in(layer.axes)
    if x.dtype == torch.int32:
        x = x.float()  # as TensorRT 8.5 does, unless it fuses the layer with others
    elif operation in ("MAX", "MIN") and x.is_floating_point():
        x = torch.where(x.isnan(), -math.inf if operation == "MAX" else math.inf, x)  # NaN is skipped
    for axis in axes:
        name = {"MAX": "amax", "MIN": "amin", "AVG": "mean"}.get(operation, operation.lower())
        x = getattr(x, name)(axis, keepdim=True)
    return x if layer.keep_dims else x.squeeze(axes)


@computes("TOPK")
def topk(layer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """NaN and the worst infinity are never chosen: a place that only they could fill gets the index -1.

    Subnormal numbers count as 0.
    """
    (axis,) = axes_in(layer.axes)
    sign = 1 if layer.op.name == "MAX" else -1
    x = torch.where(x.abs() < torch.finfo(torch.float32).tiny, 0, x)
    scores = torch.where(x.isnan(), -math.inf, sign * x.double())
    best, indices = _highest(scores, axis, layer.k)
    return sign * best, torch.where(best == -math.inf, -1, indices)


def _highest(scores: Tensor, axis: int, k: int) -> list[Tensor]:
    """Of equal scores the earlier comes first."""
    if k != 1:
        return [part.narrow(axis, 0, k) for part in scores.sort(dim=axis, descending=True, stable=True)]
    best, length = scores.amax(axis, keepdim=True), scores.shape[axis]  # sorting a mask's scores would take seconds
    places = torch.arange(length, dtype=torch.int32).reshape(-1, *[1] * (scores.ndim - axis - 1))
    return [best, torch.where(scores == best, places, length).amin(axis, keepdim=True).long()]
