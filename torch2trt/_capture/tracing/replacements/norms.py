"""Keeps norms in forms that are the same on each device and version of torch."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any, Callable, Sequence

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

from ...._ir.ops import BATCH_NORM, CHANNEL_NORM

_batch_norm, _instance_norm = F.batch_norm, F.instance_norm


def _norm(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`real` is `F.batch_norm` or `F.instance_norm`, whose arguments differ only in name."""
    bound = inspect.signature(real).bind(*args, **kwargs)
    bound.apply_defaults()
    x, mean, variance, weight, bias, takes_own_statistics, _, eps = bound.args
    if not takes_own_statistics:
        return BATCH_NORM(x, mean, variance, weight, bias, eps)
    if mean is None and variance is None:
        return CHANNEL_NORM(x, weight, bias, eps, real is _batch_norm)
    return real(*bound.args)


def _reordered(
    real: Any, input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, *rest: Any, **named: Any
) -> Any:
    """The functions in `torch` take the same arguments in another order."""
    named.pop("cudnn_enabled", None)
    return _norm(real, input, running_mean, running_var, weight, bias, *rest[:3], **named)


def _default_eps(dtype: torch.dtype) -> float:
    """It is that of the input's type or of float32, by version of torch."""
    with _disable_current_modes():
        is_coarse = torch.rms_norm(torch.full((1,), 0.01, dtype=dtype, device="cpu"), (1,)).item() < 0.5
    return torch.finfo(dtype if is_coarse else torch.promote_types(dtype, torch.float32)).eps


def rms_norm(
    input: torch.Tensor, normalized_shape: Sequence[Any], weight: torch.Tensor | None = None, eps: float | None = None
) -> Any:
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    squares = x.pow(2).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    y = x * (squares + (_default_eps(input.dtype) if eps is None else eps)).rsqrt()
    return (y if weight is None else y * weight).to(input.dtype)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **{real: partial(_norm, real) for real in (_batch_norm, _instance_norm)},
    torch.batch_norm: partial(_reordered, _batch_norm),
    torch.instance_norm: partial(_reordered, _instance_norm),
    **{module.rms_norm: rms_norm for module in (torch, F) if hasattr(module, "rms_norm")},
}
