"""How far each value of a float result may be from eager's.

Boxes and scores often share a tensor, along any axis. So each slice along each axis has a tolerance by its own scale,
as has the whole, and a value must meet the least of those that it lies in.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Sequence

import torch

from .rounding import FINE_NOISE, Rounding, uncounted

_HUGE, _ALL = -2, -1  # parts of a tensor, beside its axes: its huge values, and all the others
_ENOUGH_FOR_A_SLICE, _ENOUGH_FOR_A_CAP = 16, 64  # values, to show a scale


@dataclass(frozen=True)
class Sizes:
    """A tensor's magnitudes, by part. An axis has one for each of its slices."""

    peaks: dict[int, torch.Tensor]
    means: dict[int, torch.Tensor]


class Scales:
    """Of one of eager's results."""

    def __init__(self, want: torch.Tensor, rounding: Rounding, is_capped: bool = False) -> None:
        """`is_capped` says that an error of half the largest value is wrong, whatever rounding explains."""
        self._want, self._rounding = want, rounding
        self._is_capped = is_capped and want.numel() >= _ENOUGH_FOR_A_CAP
        sizes = want.float().abs().nan_to_num_(0.0, 0.0)
        is_whole = sizes == sizes.round()
        # These are judged apart, so that a mask's -1e9 does not excuse everything beside it.
        self._is_huge = is_whole & (sizes >= uncounted(want.dtype if rounding.precision == "float32" else torch.half))
        self._peaks, self._fractions = (self._sizes(x).peaks for x in (sizes, sizes.masked_fill(is_whole, 0.0)))

    @property
    def magnitude(self) -> float:
        return float(self._fractions[_ALL]) or float(self._peaks[_ALL]) or float(self._peaks[_HUGE])

    def moves_to(self, y: torch.Tensor) -> Sizes:
        return self._sizes((y.float() - self._want.float()).abs_().nan_to_num_(0.0, 0.0))

    def tolerances(
        self, quiet: Sequence[Sizes], loud: Sequence[Sizes], own: Sizes | None = None, row_axis: int | None = None
    ) -> torch.Tensor:
        """From the moves under rounding's noise, and under far more. Rows have no scale of their own.

        Where rounding moves a few values far, it still cannot move all. So a part whose mean in the engine's `own`
        moves is beyond the mean's tolerance gets only that.
        """
        found = {part: self._least(part) for part in self._peaks if part != row_axis}
        for part, least in found.items() if quiet else ():
            peak = self._measured(*([draw.peaks[part] for draw in draws] for draws in (quiet, loud)))
            if part == _ALL and self._is_capped and self._peaks[_ALL]:
                peak = peak.minimum(self._peaks[_ALL] / 2)
            if own and part in own.means:
                mean = self._measured(*([draw.means[part] for draw in draws] for draws in (quiet, loud))).maximum(least)
                peak = torch.where(own.means[part] > mean, mean.minimum(peak), peak)
            found[part] = least.maximum(peak)
        huge = found.pop(_HUGE)
        ordinary = functools.reduce(torch.minimum, found.values()).expand(self._want.shape)
        return torch.where(self._is_huge, ordinary.maximum(huge), ordinary) if self._peaks[_HUGE] else ordinary

    def _least(self, part: int) -> torch.Tensor:
        share = max(self._rounding.least, 2 * torch.finfo(self._want.dtype).eps)
        if part == _HUGE:
            return share * self._peaks[part]
        fractions = self._fractions[part]  # whole numbers by themselves are counts or labels
        least = torch.where(fractions > 0, share * fractions, (share * self._peaks[part]).clamp(max=0.25))
        if part == _ALL:
            return least
        floor, largest = self._rounding.smallest, float(self._fractions[_ALL])
        if self._want.numel() < _ENOUGH_FOR_A_SLICE * least.numel():  # they may all be small by chance
            floor = max(floor, share * min(largest, 1.0), FINE_NOISE * largest)
        return least.clamp(min=floor)

    def _sizes(self, magnitudes: torch.Tensor) -> Sizes:
        if not magnitudes.numel():
            return Sizes(dict.fromkeys((_HUGE, _ALL), magnitudes.new_zeros(())), {})
        ordinary, axes = magnitudes.masked_fill(self._is_huge, 0.0), range(magnitudes.ndim)
        sizes = Sizes({_HUGE: (magnitudes - ordinary).max(), _ALL: ordinary.max()}, {_ALL: ordinary.mean()})
        for axis in (axis for axis in axes if magnitudes.shape[axis] > 1):
            others = [other for other in axes if other != axis]
            sizes.peaks[axis] = ordinary.amax(others, keepdim=True) if others else ordinary
            sizes.means[axis] = ordinary.mean(others, keepdim=True) if others else ordinary
        return sizes

    def _measured(self, quiet: list[torch.Tensor], loud: list[torch.Tensor]) -> torch.Tensor:
        low, high = torch.stack(quiet).aminmax(dim=0)
        # Draws disagree where values are few or move as one. Then they say less of the next, and the margin grows.
        measured = self._rounding.margin * (high + 2 * (high - low))
        for moves in loud:  # a dead channel shows only under these how near it is to waking
            measured = torch.where(low > 0, measured, measured.maximum(moves))
        return measured
