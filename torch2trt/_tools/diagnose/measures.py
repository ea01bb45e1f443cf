"""Plain measures of tensors, by which `diagnose` says what is large."""

from __future__ import annotations

import math

import torch

from ..._ir import limits
from ..._numerics.judging import differs

# An error that is not worth a word: a share of the largest value, and an amount.
SLIGHT_SHARE, SMALLEST_ERROR = 1e-3, 1e-6


def peak(x: torch.Tensor) -> float:
    """The largest finite magnitude of floats."""
    return limits.peak(x) if x.is_floating_point() else 0.0


def difference(got: torch.Tensor, want: torch.Tensor) -> float:
    """The largest error of floats, and otherwise a count."""
    if got.shape != want.shape:
        return math.inf
    is_other = differs(got, want)
    if not want.is_floating_point() or not is_other.any():
        return float(is_other.sum())
    return float(torch.where(is_other, got.float() - want.float(), 0).abs().nan_to_num(math.inf, math.inf).max())
