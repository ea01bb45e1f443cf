"""The values that a tensor holds, or may hold."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Iterable

import torch

from .._ir.limits import non_finite_in


@dataclass(frozen=True)
class Extent:
    low: float  # of the finite values
    high: float
    non_finite: frozenset[str] = frozenset()

    @staticmethod
    def of(x: torch.Tensor) -> Extent:
        x = x.detach()
        low, high = map(float, torch.stack([x.amin(), x.amax()]).tolist() if x.numel() else (0, 0))  # one wait
        if math.isfinite(low) and math.isfinite(high):
            return Extent(low, high)
        finite = Extent.of(x[x.isfinite()])
        return Extent(finite.low, finite.high, frozenset(non_finite_in(x)))

    @staticmethod
    def around(parts: Iterable[Extent]) -> Extent:
        lows, highs, kinds = zip(*((part.low, part.high, part.non_finite) for part in parts))
        return Extent(min(lows), max(highs), frozenset().union(*kinds))

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def has_infinities(self) -> bool:
        return bool(self.non_finite - {"nan"})

    def plus(self, *kinds: str) -> Extent:
        return Extent(self.low, self.high, self.non_finite.union(kinds))
