"""Two writes to one place, of which eager lets either win."""

from __future__ import annotations

from typing import Any

import torch

from .._capture.checks.races import has_race

aten = torch.ops.aten
_FUNCTIONAL = {
    aten.scatter_.src: aten.scatter.src,
    aten.index_copy_.default: aten.index_copy.default,
    aten.index_put_.default: aten.index_put.default,
    aten.put_.default: aten.put.default,
}


def races(op: Any, args: Any) -> bool:
    return has_race(_FUNCTIONAL.get(op, op), args)


def draw_winners(op: Any, args: Any, result: torch.Tensor, generator: torch.Generator) -> None:
    """Changes the result of an op that races, as if its writes had come in a random order."""
    places = torch.arange(result.numel(), device=result.device).view(result.shape)
    places, values = (x.flatten() for x in _writes(_FUNCTIONAL.get(op, op), args, places))
    turns = torch.randperm(len(places), generator=generator, device=result.device)
    wins = turns == turns.new_zeros(result.numel()).scatter_reduce(0, places, turns, "amax")[places]
    result.copy_(result.put(places[wins], values[wins]))


def _writes(op: Any, args: Any, places: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The place and the value of each."""
    if op is aten.scatter.src:
        return places.gather(args[1], args[2]), args[3][tuple(map(slice, args[2].shape))]
    if op is aten.index_copy.default:
        return places.index_select(args[1], args[2]), args[3]
    if op is aten.put.default:
        return places.take(args[1]), args[2]
    if op is aten.index_put.default:
        written, values = aten.index(places, args[1]), args[2]
        return written, values.reshape(values.shape[-written.ndim :]).expand(written.shape)
    axes = len(args[2])  # of max_unpool
    return places.flatten(-axes).gather(-1, args[1].flatten(-axes)), args[0]
