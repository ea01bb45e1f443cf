"""Finds results that eager leaves open: writes of two values to one place."""

from __future__ import annotations

from typing import Any

import torch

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


def _has_repeats(indices: torch.Tensor, axis: int) -> bool:
    return not indices.sort(axis).values.diff(dim=axis).all()
