"""Compares results with eager's, and judges whether rounding explains the difference."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Sequence

import torch

from .._capture import Capture
from .._capture.rehearsal import Run
from .._errors import Location, tensor_text
from .noise import Perturbed

# Several times the rounding of float32 with TensorRT's fast functions, of half precision or TF32, and of INT8.
FINE_NOISE, COARSE_NOISE, INT8_NOISE = 2.0**-18, 2.0**-9, 2.0**-4
_MARGIN = 4
# This much passes with no measuring: a share of the largest value, or of the labels.
ALWAYS_ALLOWED, SMALLEST_ERROR = 1e-3, 1e-6


@dataclass(frozen=True)
class Finding:
    """How one output compares. `difference` is the largest error of floats, and otherwise a count."""

    name: str
    location: Location
    got: torch.Tensor
    want: torch.Tensor
    difference: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return self.difference <= self.allowed

    def __str__(self) -> str:
        if self.got.shape != self.want.shape:
            got, want = (tensor_text(x.dtype, x.shape) for x in (self.got, self.want))
            return f"{self.name} is {got}, where eager gives {want}"
        if self.want.is_floating_point():
            return f"{self.name} is off by {self.difference:.3g}, where rounding explains {self.allowed:.3g}"
        return (
            f"{self.name} differs in {self.difference:,.0f} of {self.want.numel():,} values, "
            f"where near-ties explain {self.allowed:,.0f}"
        )


def compare(
    captured: Capture, run: Run, names: Sequence[str], results: Sequence[torch.Tensor], noise: float
) -> list[Finding]:
    """`results` are the engine's for the run's inputs, with the new values of those that the model writes to."""
    perturbed = functools.lru_cache(maxsize=None)(lambda: Perturbed(captured, run, noise))
    wanted = [*run.results, *(run.inputs_after[number] for number in captured.written_inputs)]
    findings = []
    for number, (name, got, want) in enumerate(zip(names, results, wanted)):
        found, allowed = difference(got, want), _always_allowed(want)
        if found > allowed:
            draws = perturbed().of_output(number)
            allowed = math.inf if draws is None else max(allowed, *(_MARGIN * difference(y, want) for y in draws))
        location = captured.graph.location_of(captured.graph.outputs[number])
        findings.append(Finding(name, location, got, want, found, allowed))
    return findings


def peak(x: torch.Tensor) -> float:
    """The largest finite magnitude of floats."""
    return float(x.float().nan_to_num(0.0, 0.0, 0.0).abs().max()) if x.is_floating_point() and x.numel() else 0.0


def differs(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    return (got != want) & ~(got.isnan() & want.isnan())


def difference(got: torch.Tensor, want: torch.Tensor) -> float:
    if got.shape != want.shape:
        return math.inf
    is_other = differs(got, want)
    if not want.is_floating_point() or not is_other.any():
        return float(is_other.sum())
    return float(torch.where(is_other, got.float() - want.float(), 0).abs().nan_to_num(math.inf, math.inf).max())


def _always_allowed(want: torch.Tensor) -> float:
    if not want.is_floating_point() or not want.numel():
        return math.floor(ALWAYS_ALLOWED * want.numel())
    return max(ALWAYS_ALLOWED * peak(want), SMALLEST_ERROR)
