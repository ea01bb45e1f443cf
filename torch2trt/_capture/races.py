"""Finds results that eager leaves open: writes of two values to one place, and the order of ties."""

from __future__ import annotations

from typing import Any

import torch

from .._schemas import by_name

aten = torch.ops.aten


def has_race(op: Any, args: Any) -> bool:
    if op in (aten.max_unpool2d.default, aten.max_unpool3d.default):
        return _has_repeats(args[1].flatten(-len(args[2])), -1)
    if op in (aten.scatter.src, aten.index_copy.default):
        return _has_repeats(torch.atleast_1d(args[2]), args[1] if op is aten.scatter.src else 0)
    if op in (aten.index_put.default, aten.put.default) and not any(args[3:]):
        places = torch.arange(args[0].numel(), device=args[0].device).view(args[0].shape)
        written = places.take(args[1]) if op is aten.put.default else aten.index(places, args[1])
        return args[2].numel() > 1 and _has_repeats(written.flatten(), 0)
    return False


def has_tie(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether a topk or an unstable sort has equal values among those that it takes, or just behind them."""
    if op not in (aten.topk.default, aten.sort.default, aten.sort.stable, aten.argsort.stable):
        return False
    x, given = args[0], by_name(op, args, kwargs)
    if given.get("stable") or not x.ndim:
        return False
    best = x.movedim(given.get("dim", -1), -1).sort(descending=given.get("largest", True)).values
    best = best[..., : given.get("k", best.shape[-1]) + 1]
    return bool((best[..., 1:] == best[..., :-1]).any())


def _has_repeats(indices: torch.Tensor, axis: int) -> bool:
    return not indices.sort(axis).values.diff(dim=axis).all()
