"""The values of an input for which an engine gives eager's result."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Sequence

import torch

from .dtypes import as_real

_UNHEARD_OF = 1e12
_SCALE_ADVICE = (
    "If the input is scaled as the model expects, convert the model on a sample with values as large, and for INT8 "
    "calibrate it on those."
)
FLOAT64_ADVICE = (
    "TensorRT has no float64, so the engine computes it in float32. Shift or scale the values before the call, "
    "or convert the model on a sample with values like these."
)
NON_FINITE = {"nan": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}


@dataclass(frozen=True)
class Limit:
    magnitude: float  # of the finite values
    takes: tuple[str, ...] = ()  # those of NON_FINITE that the engine was built for
    is_for_float64: bool = False  # the model computes with this input in float64
    least: float = 0.0  # of its largest value, unless that is 0. Below it, those float64 values underflow in float32

    def check(self, name: str, x: torch.Tensor, advice: str = "") -> None:
        """Waits for the GPU. The usual advice is for a call's own inputs."""
        x = as_real(x)
        if self.is_for_float64:
            self._check_fits_float32(name, x)
        if unexpected := [kind for kind in non_finite_in(x) if kind not in self.takes]:
            raise ValueError(
                f"{name} holds {' and '.join(unexpected)}, which this engine is not built for. "
                + (advice or "Convert the model on a sample that has such values too, or replace them before the call.")
            )
        if (largest := peak(x)) > self.magnitude:
            raise OverflowError(
                f"{name} holds a value of magnitude {largest:.6g}, and this engine may overflow beyond "
                f"{self.magnitude:.6g}. {advice or _SCALE_ADVICE}"
            )

    def _check_fits_float32(self, name: str, x: torch.Tensor) -> None:
        if (largest := peak(x)) > self.magnitude:
            raise OverflowError(
                f"{name} holds a value of magnitude {largest:.6g}, and float32 was found to be enough for this model "
                f"only up to {self.magnitude:.6g}. {FLOAT64_ADVICE}"
            )
        if x.dtype == torch.float64 and ((x != 0) & (x.abs() < torch.finfo(torch.float32).tiny)).any():
            raise ValueError(f"{name} holds a value that is too near 0 for float32. {FLOAT64_ADVICE}")

    def check_least(self, name: str, x: torch.Tensor) -> None:
        if self.least and 0 < (largest := peak(x)) < self.least:
            raise ValueError(
                f"{name} holds no value beyond {largest:.3g} in magnitude. Below {self.least:.3g}, what the model "
                f"makes of it is too small for float32. {FLOAT64_ADVICE}"
            )

    def to_list(self) -> list[Any]:
        return [self.magnitude, list(self.takes), *[True] * self.is_for_float64, *[self.least] * bool(self.least)]

    @staticmethod
    def from_list(saved: Sequence[Any]) -> Limit:
        return Limit(saved[0], tuple(saved[1]), *saved[2:])

    def __str__(self) -> str:
        digits = format(self.magnitude // 1, ".0f") if self.magnitude >= 6 else format(self.magnitude, ".3g")
        finite = "finite" if self.magnitude > _UNHEARD_OF else f"up to {digits} in magnitude"
        return " or ".join([finite, *self.takes])


def non_finite_in(x: torch.Tensor) -> tuple[str, ...]:
    if not x.is_floating_point() or math.isfinite(_peak_or_nan(x)):
        return ()
    return tuple(kind for kind, test in NON_FINITE.items() if test(x).any())


def peak(x: torch.Tensor) -> float:
    """The largest finite magnitude."""
    x = as_real(x)
    largest = _peak_or_nan(x)
    return largest if math.isfinite(largest) else _peak_or_nan(x.nan_to_num(0.0, 0.0, 0.0))


def _peak_or_nan(x: torch.Tensor) -> float:
    """It makes no copy of a large tensor."""
    if not x.numel():
        return 0.0
    low, high = float(x.detach().amin()), float(x.detach().amax())
    return math.nan if math.isnan(low) else max(-low, high)
