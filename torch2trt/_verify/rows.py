"""Compares results whose length depends on values, such as detections. One near-tie there moves every later row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable, Sequence

import torch

_REACH = 512  # how far a row is looked for, beyond the difference in length
_CHUNK = 1 << 22


@dataclass(frozen=True)
class Pairing:
    partners: torch.Tensor  # for each of the engine's rows, eager's or -1
    differing: int  # rows that are extra, missing or in another place
    near_ties: int


def table(tensors: Sequence[torch.Tensor], axes: Sequence[int]) -> torch.Tensor:
    """One row for each detection, with the columns of all its tensors."""
    return torch.cat([x.movedim(axis, 0).unsqueeze(-1).flatten(1).double() for x, axis in zip(tensors, axes)], 1)


def paired(
    got: torch.Tensor, want: torch.Tensor, tolerances: torch.Tensor, alternatives: Iterable[torch.Tensor]
) -> Pairing:
    """A row may be extra, missing or elsewhere, if it is so in eager when near-ties fall other ways."""
    partners, returned = _places(got, want, tolerances), _places(want, got, tolerances)
    places = torch.arange(len(got), device="cpu")
    is_moved, is_missing = partners != places, returned < 0
    # Rows past the end of the shorter side count even if they look like others.
    surplus = max(abs(len(got) - len(want)) - int(is_moved.sum() + is_missing.sum()), 0)
    differing = int(is_moved.sum() + is_missing.sum()) + surplus
    first, last = torch.where(partners < 0, 1 << 40, partners), partners
    lengths, wrong = [len(want)], differing
    for other in alternatives if differing else ():
        found = _places(got, other, tolerances)
        first, last = torch.where(found < 0, first, first.minimum(found)), last.maximum(found)
        lengths.append(len(other))
        is_missing &= _places(want, other, tolerances) >= 0
        # Many near-ties add up to a row's place, and draws show only some of the sums.
        play = last - first + max(lengths) - min(lengths)
        is_moved &= (last < 0) | (places < first - play) | (places > last + play)
        is_long_enough = abs(len(got) - len(want)) <= 2 * (max(lengths) - min(lengths))
        wrong = max(int(is_moved.sum() + is_missing.sum()), 0 if is_long_enough else 1)
        if not wrong:
            break
    return Pairing(partners, differing, differing - wrong)


def _places(rows: torch.Tensor, among: torch.Tensor, tolerances: torch.Tensor) -> torch.Tensor:
    """For each row, the place of the nearest one like it, or -1."""
    places = torch.full((len(rows),), -1, device="cpu")
    pending = torch.arange(len(rows) if len(among) else 0, device="cpu")
    reach = min(max(len(rows), len(among)), _REACH + abs(len(rows) - len(among)))
    steps = torch.arange(1, 2 * reach + 2, device="cpu")
    offsets = steps // 2 * (1 - steps % 2 * 2)  # 0, 1, -1, 2, -2, ...
    while len(pending) and len(offsets):
        count = max(_CHUNK // max(len(pending) * rows.shape[1], 1), 1)
        tried, offsets = (pending[:, None] + offsets[:count]).clamp(0, len(among) - 1), offsets[count:]
        a, b = rows[pending, None], among[tried]
        is_alike = (((a - b).abs() <= tolerances) | (a == b) | (a.isnan() & b.isnan())).all(-1)
        is_found = is_alike.any(1)
        places[pending[is_found]] = tried.gather(1, is_alike.byte().argmax(1, keepdim=True))[is_found, 0]
        pending = pending[~is_found]
    return places
