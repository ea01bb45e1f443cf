"""Decides, for each value that differs from eager's, whether a near-tie explains it."""

from __future__ import annotations

import math
from typing import Iterable

import numpy as np
import torch

from ..decisions import Ranking
from ..rounding import Rounding

_TOO_MANY_TO_LIST = 6
FIRST_DRAWS, _GROSS = 10, 32  # so many values that stay put in those, and over half of the doubted, end the search


def ranked_alike(
    got: torch.Tensor,
    doubted: torch.Tensor,
    sources: torch.Tensor,
    ranking: Ranking,
    spread: torch.Tensor | None,
    rounding: Rounding,
) -> torch.Tensor:
    """Which of the engine's doubted indices have a score that rounding cannot tell from that of eager's.

    `sources` has the place of each of `got` among the ranking's indices.
    """
    scores, axis = ranking.scores, ranking.axis
    spread = torch.zeros(scores.shape, dtype=torch.float32, device="cpu") if spread is None else spread
    if axis is None or not scores.ndim:
        scores, spread, axis = scores.flatten(), spread.flatten(), 0
    shape = list(scores.shape)
    shape[axis] = -1
    indices = ranking.indices.cpu().reshape(shape)
    given, asked = got[doubted], sources[doubted]
    places = np.unravel_index(asked.numpy(), indices.shape)
    chosen, wanted = given.long().clamp(0, scores.shape[axis] - 1), indices.flatten()[asked]

    def at(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return x[
            tuple(labels if n == axis % x.ndim else torch.as_tensor(p, device="cpu") for n, p in enumerate(places))
        ].cpu()

    a, b, own = at(scores, chosen), at(scores, wanted), [at(spread, chosen), at(spread, wanted)]
    is_tie = (a == b) | (a.isnan() & b.isnan())
    # The first of equal scores must win, unless their equality is itself an accident of rounding.
    is_alike = is_tie & ((own[0] + own[1] > 0) | ranking.may_reorder_ties)
    if scores.is_floating_point():
        # A few draws may understate one score's deviation, so none counts for less than the usual one.
        usual = _median(spread)
        least = 0.0 if rounding.precision == "float32" else rounding.least
        slack = 2 * rounding.margin * sum(x.clamp(min=usual) for x in own) + least * b.float().abs().nan_to_num(0, 0)
        is_alike |= ~is_tie & ((a.float() - b.float()).abs() <= slack)
    if indices.shape[axis] > 1:
        unseen = -1 - torch.arange(indices.numel(), device="cpu")
        is_alike &= ~_is_repeated(unseen.put(sources, got.long()).view(indices.shape), axis).flatten()[asked]
    return torch.zeros_like(doubted).masked_scatter(doubted, is_alike & (chosen == given))


def _median(sizes: torch.Tensor) -> float:
    """torch's takes several times their memory on a GPU, and long on the host. Their bits are in the same order."""
    parts, low, high = sizes.flatten().view(torch.int32).split(1 << 22), 0, (1 << 31) - 1
    while low < high:
        middle = (low + high) // 2
        is_enough = 2 * int(sum((part <= middle).sum() for part in parts)) >= sizes.numel()
        low, high = (low, middle) if is_enough else (middle + 1, high)
    return float(np.int32(low).view(np.float32))


def _is_repeated(indices: torch.Tensor, axis: int) -> torch.Tensor:
    ordered, places = indices.movedim(axis, -1).sort()
    is_pair = ordered[..., 1:] == ordered[..., :-1]
    is_repeated = torch.zeros_like(ordered, dtype=torch.bool)
    is_repeated[..., 1:] |= is_pair
    is_repeated[..., :-1] |= is_pair
    return torch.zeros_like(is_repeated).scatter(-1, places, is_repeated).movedim(-1, axis)


def are_alike(a: torch.Tensor, b: torch.Tensor, tolerance: torch.Tensor) -> torch.Tensor:
    return ((a - b).abs() <= tolerance) | (a == b) | (a.isnan() & b.isnan())


def unforeseen(novelty: float) -> float:
    """How many outcomes an engine may have that no draw had, where each draw has this many that no other has."""
    return 2 * novelty + 4 * math.sqrt(novelty)


def among_alternatives(
    got: torch.Tensor,
    want: torch.Tensor,
    doubted: torch.Tensor,
    alternatives: Iterable[torch.Tensor],
    tolerances: torch.Tensor,
) -> torch.Tensor:
    """Which of the doubted values eager also gives, in that place, when its near-ties fall other ways."""
    kind = torch.float64 if want.is_floating_point() else torch.int64
    given, seen, tolerance = got[doubted].to(kind), [want[doubted].to(kind)], tolerances[doubted]
    is_found = torch.zeros_like(given, dtype=torch.bool)
    has_moved = is_found.clone()
    for other in alternatives:
        if other.shape != want.shape:
            continue
        seen.append(other[doubted].to(kind))
        is_found |= are_alike(seen[-1], given, tolerance)
        is_found |= seen[-1].isfinite() & given.isfinite() & ~seen[0].isfinite()  # both are just within a domain
        has_moved |= ~are_alike(seen[-1], seen[0], tolerance)
        if is_found.all() or (len(seen) > FIRST_DRAWS and int((~has_moved).sum()) > max(_GROSS, len(given) // 2)):
            break
    if not is_found.all():
        is_found |= _is_unlisted(given, torch.stack(seen).sort(0).values, tolerance, is_found)
    return torch.zeros_like(doubted).masked_scatter(doubted, is_found)


def _is_unlisted(
    given: torch.Tensor, ordered: torch.Tensor, tolerance: torch.Tensor, is_found: torch.Tensor
) -> torch.Tensor:
    """A count, or a place that many rows compete for, has more outcomes than draws can list. Their range stands in."""
    span, is_apart = ordered[-1] - ordered[0], ordered.diff(dim=0) > tolerance
    is_open = is_apart.sum(0) + 1 >= _TOO_MANY_TO_LIST
    is_in_range = is_open & (given >= ordered[0] - span) & (given <= ordered[-1] + span)
    # Elsewhere, the outcomes that came only once tell how many more there are to come.
    edge = torch.ones_like(is_open)[None]
    is_single = torch.cat([edge, is_apart]) & torch.cat([is_apart, edge]) & (span > tolerance) & ~is_open
    finite = ordered[ordered.isfinite()]
    if len(finite) and len(ordered) > 2 * FIRST_DRAWS:
        is_rare = ~is_found & ~is_in_range & (given >= finite.min()) & (given <= finite.max())
        if int(is_rare.sum()) <= unforeseen(int(is_single.sum()) / len(ordered)):
            return is_in_range | is_rare
    return is_in_range
