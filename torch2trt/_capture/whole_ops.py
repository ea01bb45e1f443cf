"""Calls that stay one node in the graph, as ops of our own.

torch would dissolve `F.interpolate` into dozens of ops under dynamic shapes, and `F.batch_norm` into a different
op on each device and version.
"""

from __future__ import annotations

from fractions import Fraction
from typing import Any, Callable, Sequence

import torch
import torch.nn.functional as F

_LIBRARY = torch.library.Library("torch2trt", "DEF")
_interpolate, _batch_norm = F.interpolate, F.batch_norm


def _define(schema: str, real: Callable[..., Any] | None, meta: Callable[..., Any] | None) -> Any:
    name = _LIBRARY.define(schema)
    for key, kernel in {"CompositeExplicitAutograd": real, "Meta": meta}.items():
        if kernel:
            _LIBRARY.impl(name, kernel, key)
    return getattr(torch.ops.torch2trt, name).default


def _real_interpolate(
    x: torch.Tensor, size: list[int], factors: list[float] | None, recompute: bool, mode: str, align: bool, aa: bool
) -> Any:
    align_corners = None if mode.startswith(("nearest", "area")) else align
    return _interpolate(x, None if factors else size, factors, mode, align_corners, recompute or None, aa)


INTERPOLATE = _define(
    "interpolate(Tensor x, SymInt[] size, float[]? factors, bool recompute, str mode, bool align_corners, "
    "bool antialias) -> Tensor",
    _real_interpolate,
    lambda x, size, *_: x.new_empty([*x.shape[:2], *size]),
)
BATCH_NORM = _define(
    "batch_norm(Tensor x, Tensor mean, Tensor variance, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    lambda x, mean, variance, weight, bias, eps: _batch_norm(x, mean, variance, weight, bias, eps=eps),
    lambda x, *_: x.new_empty(x.shape),
)
# Stands for a call that has a user's converter. The recorder and the replay look the call up by its number.
CUSTOM = _define("custom(Tensor[] tensors, SymInt[] sizes, int number) -> Tensor[]", None, None)


def _scaled(length: Any, factor: float) -> Any:
    if isinstance(length, int):
        return int(length * factor)
    # Engines compute sizes in integers. The converter checks this against torch's doubles over the whole range.
    ratio = Fraction(factor).limit_denominator(4096)
    scaled = length * ratio.numerator
    return scaled if ratio.denominator == 1 else scaled // ratio.denominator


def _per_axis(value: Any, count: int) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else [value] * count


def interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Eager has already accepted these arguments, so they need no checks here."""
    lengths = input.shape[2:]
    factors = None
    if size is None:
        factors = [float(factor) for factor in _per_axis(scale_factor, len(lengths))]
        size = [_scaled(length, factor) for length, factor in zip(lengths, factors)]
    size = [length if isinstance(length, torch.SymInt) else int(length) for length in _per_axis(size, len(lengths))]
    return INTERPOLATE(input, size, factors, bool(recompute_scale_factor), mode, bool(align_corners), antialias)


def batch_norm(
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if training:
        return _batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return BATCH_NORM(input, running_mean, running_var, weight, bias, eps)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {_interpolate: interpolate, _batch_norm: batch_norm}
