"""Decides, for each value that differs from eager's, whether a near-tie explains it."""

from __future__ import annotations

from typing import Iterable

import numpy as np
import torch

from .decisions import Ranking

_DEVIATIONS = 3  # of each of two scores
_TOO_MANY_TO_LIST = 6
_GROSS = 32  # values that stay put in the first draws


def ranked_alike(
    got: torch.Tensor, sources: torch.Tensor, ranking: Ranking, spread: torch.Tensor | None, least: float
) -> torch.Tensor:
    """Where the engine's index has a score that rounding cannot tell from that of eager's.

    `sources` has the place of each of `got` among the ranking's indices. `least` is a share of the score.
    """
    scores, axis = ranking.scores.cpu(), ranking.axis
    spread = torch.zeros_like(scores, dtype=torch.float32) if spread is None else spread
    if axis is None or not scores.ndim:
        scores, spread, axis = scores.flatten(), spread.flatten(), 0
    shape = list(scores.shape)
    shape[axis] = -1
    indices = ranking.indices.cpu().reshape(shape)
    places = np.unravel_index(sources.numpy(), indices.shape)
    given = got.long()
    chosen, wanted = given.clamp(0, scores.shape[axis] - 1), indices.flatten()[sources]

    def at(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return x[
            tuple(labels if n == axis % x.ndim else torch.as_tensor(p, device="cpu") for n, p in enumerate(places))
        ]

    a, b, own = at(scores, chosen), at(scores, wanted), [at(spread, chosen), at(spread, wanted)]
    is_tie = (a == b) | (a.isnan() & b.isnan())
    # The first of equal scores must win, unless their equality is itself an accident of rounding.
    is_alike = is_tie & ((own[0] + own[1] > 0) | ranking.may_reorder_ties)
    if scores.is_floating_point():
        # A few draws may understate one score's deviation, so none counts for less than the usual one.
        usual = spread.median()
        slack = _DEVIATIONS * sum(x.clamp(min=usual) for x in own) + least * b.float().abs().nan_to_num(0, 0)
        is_alike |= ~is_tie & ((a.float() - b.float()).abs() <= slack)
    if indices.shape[axis] > 1:
        unseen = -1 - torch.arange(indices.numel(), device="cpu")
        is_alike &= ~_is_repeated(unseen.put(sources, given).view(indices.shape), axis).flatten()[sources]
    return is_alike & (chosen == got)


def _is_repeated(indices: torch.Tensor, axis: int) -> torch.Tensor:
    ordered, places = indices.movedim(axis, -1).sort()
    is_pair = ordered[..., 1:] == ordered[..., :-1]
    is_repeated = torch.zeros_like(ordered, dtype=torch.bool)
    is_repeated[..., 1:] |= is_pair
    is_repeated[..., :-1] |= is_pair
    return torch.zeros_like(is_repeated).scatter(-1, places, is_repeated).movedim(-1, axis)


def witnessed(
    got: torch.Tensor, want: torch.Tensor, doubted: torch.Tensor, alternatives: Iterable[torch.Tensor], tolerance: float
) -> torch.Tensor:
    """Which of the doubted values eager also gives, in that place, when its near-ties fall other ways."""
    kind = torch.float64 if want.is_floating_point() else torch.int64
    given, seen = got[doubted].to(kind), [want[doubted].to(kind)]
    is_found = torch.zeros_like(given, dtype=torch.bool)
    has_moved = is_found.clone()
    for other in alternatives:
        if other.shape != want.shape:
            continue
        seen.append(other[doubted].to(kind))
        is_found |= (seen[-1] - given).abs() <= tolerance
        has_moved |= (seen[-1] - seen[0]).abs() > tolerance
        if is_found.all() or (len(seen) > 8 and int((~has_moved).sum()) > max(_GROSS, len(given) // 2)):
            break
    # A count, or a place that many rows compete for, has more outcomes than draws can list. Their range stands in.
    ordered = torch.stack(seen).sort(0).values
    span = ordered[-1] - ordered[0]
    is_open = (ordered.diff(dim=0) > tolerance).sum(0) + 1 >= _TOO_MANY_TO_LIST
    is_found |= is_open & (given >= ordered[0] - span) & (given <= ordered[-1] + span)
    return torch.zeros_like(doubted).masked_scatter(doubted, is_found)
