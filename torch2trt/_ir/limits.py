"""The values of an input for which an engine gives eager's result."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

_UNHEARD_OF = 1e12
_SCALE_ADVICE = (
    "If the input is scaled as the model expects, convert the model on a sample with values as large, and for INT8 "
    "calibrate it on those."
)
NON_FINITE = {"nan": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}


@dataclass(frozen=True)
class Limit:
    magnitude: float  # of the finite values
    takes: tuple[str, ...] = ()  # those of NON_FINITE that the engine was built for

    def check(self, name: str, x: torch.Tensor, advice: str = "") -> None:
        """Waits for the GPU. The usual advice is for a call's own inputs."""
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

    def __str__(self) -> str:
        finite = "finite" if self.magnitude > _UNHEARD_OF else f"up to {self.magnitude:.0f} in magnitude"
        return " or ".join([finite, *self.takes])


def non_finite_in(x: torch.Tensor) -> tuple[str, ...]:
    if not x.is_floating_point() or math.isfinite(_peak_or_nan(x)):
        return ()
    return tuple(kind for kind, test in NON_FINITE.items() if test(x).any())


def peak(x: torch.Tensor) -> float:
    """The largest finite magnitude."""
    largest = _peak_or_nan(x)
    return largest if math.isfinite(largest) else _peak_or_nan(x.nan_to_num(0.0, 0.0, 0.0))


def _peak_or_nan(x: torch.Tensor) -> float:
    """It makes no copy of a large tensor."""
    if not x.numel():
        return 0.0
    low, high = float(x.detach().amin()), float(x.detach().amax())
    return math.nan if math.isnan(low) else max(-low, high)
