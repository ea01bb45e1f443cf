"""Ops of our own, which stand for calls that stay one node in the graph.

torch would dissolve `F.interpolate` into dozens of ops under dynamic shapes, freeze the sizes of adaptive pooling,
and turn the others into different ops on each device and version.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, Mapping

import torch
import torch.nn.functional as F

OFFSETS_REFUSAL = "its offsets are not supported"
OFFSETS_ADVICE = "Pass the bags as the rows of a 2-D input, and fill the short ones with padding_idx."
_LIBRARY = torch.library.Library("torch2trt", "DEF")
# torch's own, also while a function that has a user's converter is replaced.
_interpolate, _attention = F.interpolate, F.scaled_dot_product_attention
_batch_norm, _instance_norm = F.batch_norm, F.instance_norm
KERNELS: dict[Any, Callable[..., Any] | None] = {}  # in PyTorch. Unlike the ops themselves, these have gradients


def define(schema: str, real: Callable[..., Any] | None, meta: Callable[..., Any] | None) -> Any:
    name = _LIBRARY.define(schema)
    for key, kernel in {"CompositeExplicitAutograd": real, "Meta": meta}.items():
        if kernel:
            _LIBRARY.impl(name, kernel, key)
    op = getattr(torch.ops.torch2trt, name).default
    KERNELS[op] = real
    return op


def _real_interpolate(
    x: torch.Tensor, size: list[int], factors: list[float] | None, recompute: bool, mode: str, align: bool, aa: bool
) -> Any:
    align_corners = None if mode.startswith(("nearest", "area")) else align
    return _interpolate(x, None if factors else size, factors, mode, align_corners, recompute or None, aa)


def _pooled(x: torch.Tensor, size: list[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    return x.new_empty([*x.shape[: -len(size)], *size], dtype=dtype)


INTERPOLATE = define(
    "interpolate(Tensor x, SymInt[] size, Scalar[]? factors, bool recompute, str mode, bool align_corners, "
    "bool antialias) -> Tensor",
    _real_interpolate,
    lambda x, size, *_: x.new_empty([*x.shape[:2], *size]),
)
ADAPTIVE_AVG_POOL = define(
    "adaptive_avg_pool(Tensor x, SymInt[] size) -> Tensor",
    lambda x, size: getattr(torch.ops.aten, f"adaptive_avg_pool{len(size)}d")(x, size),
    _pooled,
)
ADAPTIVE_MAX_POOL = define(
    "adaptive_max_pool(Tensor x, SymInt[] size) -> (Tensor, Tensor)",
    lambda x, size: getattr(torch.ops.aten, f"adaptive_max_pool{len(size)}d")(x, size),
    lambda x, size: (_pooled(x, size), _pooled(x, size, torch.int64)),
)
GRID_SAMPLE = define(
    "grid_sample(Tensor x, Tensor grid, str mode, str padding_mode, bool align_corners) -> Tensor",
    F.grid_sample,
    lambda x, grid, *_: x.new_empty([*x.shape[:2], *grid.shape[1:-1]]),
)
AFFINE_GRID = define(
    "affine_grid(Tensor theta, SymInt[] size, bool align_corners) -> Tensor",
    F.affine_grid,
    lambda theta, size, _: theta.new_empty([size[0], *size[2:], len(size) - 2]),
)
PIXEL_SHUFFLE = define(
    "pixel_shuffle(Tensor x, int upscale_factor) -> Tensor",
    torch.pixel_shuffle,
    lambda x, n: x.new_empty([*x.shape[:-3], x.shape[-3] // n**2, x.shape[-2] * n, x.shape[-1] * n]),
)
PIXEL_UNSHUFFLE = define(
    "pixel_unshuffle(Tensor x, int downscale_factor) -> Tensor",
    torch.pixel_unshuffle,
    lambda x, n: x.new_empty([*x.shape[:-3], x.shape[-3] * n**2, x.shape[-2] // n, x.shape[-1] // n]),
)
ONE_HOT = define(
    "one_hot(Tensor labels, SymInt num_classes) -> Tensor",
    F.one_hot,
    lambda labels, num_classes: labels.new_empty([*labels.shape, num_classes]),
)
# Stands for a call that has a user's converter. The recorder and the replay look the call up by its number.
CUSTOM = define("custom(Tensor[] tensors, SymInt[] sizes, int number) -> Tensor[]", None, None)
# Gives `holds`, and has the engine's call fail unless it is true.
ASSERTED = define(
    "asserted(Tensor holds, str reason) -> Tensor",
    lambda holds, reason: holds.clone(),
    lambda holds, reason: holds.new_empty(holds.shape),
)
# One side of a branch, whose shape is `size`. Unlike `where`, it needs only the side that it gives: see sides.py.
CHOSEN = define(
    "chosen(Tensor condition, Tensor a, Tensor b, SymInt[] size) -> Tensor",
    lambda condition, a, b, size: (a if condition else b).clone(),
    lambda condition, a, b, size: a.new_empty(size),
)


def _real_channel_norm(x: torch.Tensor, weight: Any, bias: Any, eps: float, spans_batch: bool) -> torch.Tensor:
    return (_batch_norm if spans_batch else _instance_norm)(x, None, None, weight, bias, True, eps=eps)


BATCH_NORM = define(
    "batch_norm(Tensor x, Tensor mean, Tensor variance, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    lambda x, mean, variance, weight, bias, eps: _batch_norm(x, mean, variance, weight, bias, eps=eps),
    lambda x, *_: x.new_empty(x.shape),
)
# By the input's own statistics.
CHANNEL_NORM = define(
    "channel_norm(Tensor x, Tensor? weight, Tensor? bias, float eps, bool spans_batch) -> Tensor",
    _real_channel_norm,
    lambda x, *_: x.new_empty(x.shape),
)


# These multiply their operand by a curve of it, so they pass its scale on. The others give the curve itself.
GATED = ("silu", "hardswish", "gelu", "tanh gelu")
CURVES = (*GATED, "sigmoid", "hardsigmoid")


def curve_name(name: str, kwargs: Mapping[str, Any]) -> str:
    return "tanh gelu" if name == "gelu" and kwargs.get("approximate") == "tanh" else name


def scaled_curve(x: torch.Tensor, name: str, gain: float) -> Any:
    y = F.gelu(x * gain, approximate="tanh") if name == "tanh gelu" else getattr(F, name)(x * gain)
    return y / gain if name in GATED else y


# One of the curves, for an operand that has been divided by `gain`.
SCALED_CURVE = define(
    "scaled_curve(Tensor x, str name, Scalar gain) -> Tensor", scaled_curve, lambda x, *_: x.new_empty(x.shape)
)


def _real_nms(boxes: torch.Tensor, scores: torch.Tensor, labels: torch.Tensor | None, threshold: float) -> Any:
    module = sys.modules["torchvision.ops.boxes"]
    return (
        module.nms(boxes, scores, threshold) if labels is None else module.batched_nms(boxes, scores, labels, threshold)
    )


NMS = define("nms(Tensor boxes, Tensor scores, Tensor? labels, float iou_threshold) -> Tensor", _real_nms, None)


def _attended(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *options: Any) -> torch.Tensor:
    batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    return query.new_empty([*batch, query.shape[-2], value.shape[-1]])


ATTENTION = define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale) -> Tensor",
    lambda q, k, v, mask, is_causal, scale: _attention(q, k, v, mask, 0.0, is_causal, scale=scale),
    _attended,
)


@functools.lru_cache(maxsize=None)
def zeroes_masked_rows() -> bool:
    """A row with nothing to attend to is NaN in older versions of torch, and 0 in newer ones."""
    x = torch.ones(1, 1, 2, 8, dtype=torch.float32, device="cpu")
    nothing = torch.zeros(2, 2, dtype=torch.bool, device="cpu")
    return not _attention(x, x, x, nothing).isnan().any()
