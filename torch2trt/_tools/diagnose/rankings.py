"""Judges argmax, topk and sort by the values that they pick, which ties leave alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..._base.trees import leaves
from ..._ir.schemas import by_name

aten = torch.ops.aten
_DEFAULT_DIMS = {
    **dict.fromkeys((aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim)),
    **dict.fromkeys((aten.topk.default, aten.sort.default, aten.sort.stable, aten.argsort.stable), -1),
}


@dataclass(frozen=True)
class Ranking:
    scores: torch.Tensor
    dim: int | None
    is_ordered: bool
    results: list[torch.Tensor]  # the indices are the last

    def picked(self, result: torch.Tensor, are_indices: bool) -> torch.Tensor | None:
        """The scores that a result stands for. None if it has an index that is out of range."""
        is_flat = self.dim is None or not self.scores.ndim
        scores, dim = (self.scores.flatten(), 0) if is_flat else (self.scores, self.dim or 0)
        result = result.flatten() if is_flat else result if result.ndim == scores.ndim else result.unsqueeze(dim)
        if are_indices and ((result < 0) | (result >= scores.shape[dim])).any():
            return None
        values = scores.gather(dim, result) if are_indices else result
        return values if self.is_ordered else values.sort(dim).values


class Rankings(TorchDispatchMode):
    """Watches the ops themselves, so that it sees into a function that has a user's converter."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seen: list[Ranking] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op in _DEFAULT_DIMS and not (given := by_name(op, args, kwargs or {})).get("stable"):
            dim = given.get("dim", _DEFAULT_DIMS[op])
            self._seen.append(Ranking(args[0], dim, given.get("sorted", True), leaves(torch.Tensor, result)))
        return result

    def behind(self, y: torch.Tensor) -> tuple[Ranking, bool] | None:
        """The ranking that gave `y`, and whether as its indices."""
        for ranking in self._seen:
            for result in ranking.results:
                if y.numel() and (result.data_ptr(), result.shape, result.stride()) == (
                    y.data_ptr(),
                    y.shape,
                    y.stride(),
                ):
                    return ranking, result is ranking.results[-1]
        return None
