"""The values that a tensor holds, or may hold."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Iterable, Iterator

import torch

from .._ir.graph import Value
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


class Unread:
    """Peaks that are still on their device. To wait for each would take longer than most ops do."""

    def __init__(self) -> None:
        self._peaks: dict[Value, torch.Tensor] = {}

    def __len__(self) -> int:
        return len(self._peaks)

    def add(self, y: Value, tensor: torch.Tensor) -> None:
        self._peaks[y] = torch.linalg.vector_norm(tensor, math.inf)  # one launch, and no copy

    def read(self) -> Iterator[tuple[Value, float]]:
        """Empties it. A tensor that holds NaN has that as its peak."""
        kinds = defaultdict(list)
        for y, peak in self._peaks.items():
            kinds[peak.device, peak.dtype].append(y)
        for values in kinds.values():
            yield from zip(values, torch.stack([self._peaks.pop(y) for y in values]).tolist())
