"""Compares results whose length depends on values, such as detections. One near-tie there moves every later row."""

from __future__ import annotations

from typing import Iterable, Sequence

import torch

from .ties import FIRST_DRAWS, are_alike, unforeseen

_REACH = 512  # how far a row is looked for, beyond the difference in length
_CHUNK = 1 << 20
_MANY, _SCOUTS, _HOPELESS, _HELD_OUT = 1 << 14, 1 << 10, 1 << 12, 8


def table(tensors: Sequence[torch.Tensor], axes: Sequence[int]) -> torch.Tensor:
    """One row for each detection, with the columns of all its tensors."""
    return torch.cat([x.movedim(axis, 0).unsqueeze(-1).flatten(1).double() for x, axis in zip(tensors, axes)], 1)


def paired(
    got: torch.Tensor, want: torch.Tensor, tolerances: torch.Tensor, alternatives: Iterable[torch.Tensor]
) -> tuple[torch.Tensor, int, int]:
    """Gives eager's row for each of the engine's or -1, how many rows differ, and how many of those are near-ties.

    A row may be extra, missing or elsewhere, if it is so in eager when near-ties fall other ways.
    """
    partners, returned = _places(got, want, tolerances), _places(want, got, tolerances)
    places = torch.arange(len(got), device="cpu")
    is_moved, is_missing = partners != places, returned < 0
    # Rows past the end of the shorter side count even if they look like others.
    surplus = max(abs(len(got) - len(want)) - int(is_moved.sum() + is_missing.sum()), 0)
    differing = int(is_moved.sum() + is_missing.sum()) + surplus
    first, last = torch.where(partners < 0, 1 << 40, partners), partners
    seen, wrong, is_long_enough = [want], differing, False
    for other in alternatives if differing else ():
        found = _places(got, other, tolerances, is_moved)
        first, last = torch.where(found < 0, first, first.minimum(found)), last.maximum(found)
        seen.append(other)
        is_missing &= _places(want, other, tolerances, is_missing) >= 0
        # Many near-ties add up to a row's place, and draws show only some of the sums.
        leeway = max(map(len, seen)) - min(map(len, seen))
        play = last - first + leeway
        is_moved &= (last < 0) | (places < first - play) | (places > last + play)
        is_long_enough = abs(len(got) - len(want)) <= 2 * leeway
        wrong = max(int(is_moved.sum() + is_missing.sum()), 0 if is_long_enough else 1)
        if not wrong or (len(seen) > FIRST_DRAWS and wrong > max(_HOPELESS, differing // 2)):
            break
    if wrong and is_long_enough and _are_in_range(got[is_moved], seen, tolerances):
        wrong = 0 if wrong <= unforeseen(_novelty(seen, tolerances)) else wrong
    return partners, differing, differing - wrong


def _are_in_range(rows: torch.Tensor, seen: Sequence[torch.Tensor], tolerances: torch.Tensor) -> bool:
    ends = [end for other in seen if len(other) for end in other.aminmax(dim=0)]
    if not ends:
        return False
    low, high = torch.stack(ends).aminmax(dim=0)
    play = tolerances + (high - low) / 4
    return bool(((rows >= low - play) & (rows <= high + play)).all())


def _novelty(seen: Sequence[torch.Tensor], tolerances: torch.Tensor) -> float:
    """How many of a draw's rows no other has. Where thousands of scores tie, draws cannot list all that may win."""
    counts = []
    for rows in seen[-_HELD_OUT:]:
        is_new = torch.ones(len(rows), dtype=torch.bool, device="cpu")
        for other in seen:
            if other is not rows and is_new.any():
                is_new &= _places(rows, other, tolerances, is_new) < 0
        counts.append(int(is_new.sum()))
    return sum(counts) / len(counts)


def _places(
    rows: torch.Tensor, among: torch.Tensor, tolerances: torch.Tensor, is_sought: torch.Tensor | None = None
) -> torch.Tensor:
    """For each row that is sought, the place of a near one like it. -1 for the others."""
    places, own = torch.full((len(rows),), -1, device="cpu"), torch.arange(len(rows), device="cpu")
    sought = own if is_sought is None else own[is_sought]
    reach = min(max(len(rows), len(among)), _REACH + abs(len(rows) - len(among)))

    def search(pending: torch.Tensor, starts: torch.Tensor, reach: int) -> None:
        pending = pending[places[pending] < 0]
        steps = torch.arange(1, 2 * reach + 2, device="cpu")
        offsets = steps // 2 * (1 - steps % 2 * 2)  # 0, 1, -1, 2, -2, ...
        while len(pending) and len(offsets):
            count = max(_CHUNK // max(len(pending) * rows.shape[1], 1), 1)
            tried, offsets = (starts[pending, None] + offsets[:count]).clamp(0, len(among) - 1), offsets[count:]
            is_alike = are_alike(rows[pending, None], among[tried], tolerances).all(-1)
            is_found = is_alike.any(1)
            places[pending[is_found]] = tried.gather(1, is_alike.byte().argmax(1, keepdim=True))[is_found, 0]
            pending = pending[~is_found]

    if not len(among):
        return places
    search(sought, own, 0)
    if len(pending := sought[places[sought] < 0]) > _MANY:  # most have moved as far as their neighbours
        scouts = pending[:: len(pending) // _SCOUTS]
        search(scouts, own, reach)
        if len(scouts := scouts[places[scouts] >= 0]) < _SCOUTS // 2:
            return places
        nearest = scouts[torch.searchsorted(scouts, own).clamp(max=len(scouts) - 1)]
        search(pending, own + places[nearest] - nearest, 2)
    search(sought, own, reach)
    return places
