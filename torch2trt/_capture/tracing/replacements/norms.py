"""Keeps norms in forms that are the same on each device and version of torch."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

from ...._ir.ops import BATCH_NORM, CHANNEL_NORM

_batch_norm, _instance_norm = F.batch_norm, F.instance_norm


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
    return _norm(True, input, running_mean, running_var, weight, bias, training, momentum, eps)


def instance_norm(
    input: torch.Tensor,
    running_mean: torch.Tensor | None = None,
    running_var: torch.Tensor | None = None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    return _norm(False, input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def _norm(
    spans_batch: bool,
    x: Any,
    mean: Any,
    variance: Any,
    weight: Any,
    bias: Any,
    measures: bool,
    momentum: float,
    eps: float,
) -> Any:
    """`measures` is whether it takes the statistics from its input."""
    if not measures:
        return BATCH_NORM(x, mean, variance, weight, bias, eps)
    if mean is None and variance is None:
        return CHANNEL_NORM(x, weight, bias, eps, spans_batch)
    return (_batch_norm if spans_batch else _instance_norm)(x, mean, variance, weight, bias, True, momentum, eps)


def _as_in_torch(norm: Callable[..., Any]) -> Callable[..., Any]:
    """The same arguments in another order."""

    def reordered(
        input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, *rest: Any, **named: Any
    ) -> Any:
        named.pop("cudnn_enabled", None)
        return norm(input, running_mean, running_var, weight, bias, *rest[:3], **named)

    return reordered


def _default_eps(dtype: torch.dtype) -> float:
    """It is that of the input's type or of float32, by version of torch."""
    with _disable_current_modes():
        is_coarse = torch.rms_norm(torch.full((1,), 0.01, dtype=dtype, device="cpu"), (1,)).item() < 0.5
    return torch.finfo(dtype if is_coarse else torch.float32).eps


def rms_norm(
    input: torch.Tensor, normalized_shape: Sequence[Any], weight: torch.Tensor | None = None, eps: float | None = None
) -> Any:
    x = input.float()
    squares = x.pow(2).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    y = x * (squares + (_default_eps(input.dtype) if eps is None else eps)).rsqrt()
    return (y if weight is None else y * weight).to(input.dtype)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    _batch_norm: batch_norm,
    _instance_norm: instance_norm,
    torch.batch_norm: _as_in_torch(batch_norm),
    torch.instance_norm: _as_in_torch(instance_norm),
    **{module.rms_norm: rms_norm for module in (torch, F) if hasattr(module, "rms_norm")},
}
