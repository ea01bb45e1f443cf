"""Keeps TensorRT 8's graph compiler from the dynamic slices and concatenations that it gets wrong."""

from __future__ import annotations

from typing import Sequence

from .._ir.sizes import Dim, Size
from .._trt import quirks
from .indices import Indices
from .layers import Tensor
from .shaping import is_fixed


class Views(Indices):
    def narrow(self, x: Tensor, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
        """Where a dynamic slice of a fixed axis ends a compiled region, it is wrong or aborts the process."""
        if isinstance(x.shape[axis], Size) or not _is_at_risk([start, length]):
            return super().narrow(x, axis, start, length, step)
        places = self.positions(length)
        places = places if step == 1 else self.mul(places, step)
        places = places if start == 0 else self.add(places, start)
        return self.cast(self.take(self.as_number(x), axis, places), x.dtype)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        """Where a dynamic concatenation ends a compiled region, its parts are written whole, one after another."""
        is_interleaved = len(tensors) > 1 and any(length != 1 for length in tensors[0].shape[:axis])
        if not (is_interleaved and _is_at_risk([length for x in tensors for length in x.shape])):
            return super().concat(tensors, axis)
        joined = super().concat([self.as_number(x) for x in tensors], axis)
        return self.cast(self.identity(joined), tensors[0].dtype)


def _is_at_risk(lengths: Sequence[Dim]) -> bool:
    return bool(quirks.MISLAYS_DYNAMIC_VIEWS) and not is_fixed(lengths)
