"""The vocabulary for indices that come from the model. Eager fails on one that is out of range, and so must we."""

from __future__ import annotations

from typing import Any

import torch

from .._base.errors import Refused
from .._ir.sizes import AxisRanges, Dim
from .layers import Tensor
from .reductions import Reductions


class Indices(Reductions):
    def __init__(self, network: Any, uses_half: bool, messages: list[str], ranges: AxisRanges) -> None:
        super().__init__(network, uses_half, messages, ranges)
        self.index_faults: list[Tensor] = []  # each call fails unless all are 0
        self.fault_reasons: list[str] = []  # one for each; empty for an index that is out of range

    def fail_where(self, is_faulty: Tensor, reason: str = "") -> None:
        """Has each call fail if any element is true. The call then waits for the GPU."""
        if 0 not in is_faulty.shape and (is_faulty.constant is None or is_faulty.constant.any()):
            faults = self.best("MAX", self.cast(is_faulty, torch.int32), range(is_faulty.ndim), False)
            self.index_faults.append(self.reshape(faults, [1]))
            self.fault_reasons.append(reason)

    def checked_indices(self, index: Tensor, length: Dim, counts_from_end: bool = False) -> Tensor:
        """int32 indices that are safe to use. The check waits for the GPU, so it is left out where it cannot fail."""
        if length == 0:
            raise Refused("it indexes an empty axis")
        if index.within is not None and self.is_at_most(index.within, length):
            return self.cast(index, torch.int32)
        is_valid = False
        if index.constant is not None:
            shortest = self.extremes(length)[0]
            is_valid = bool(((index.constant >= -shortest * counts_from_end) & (index.constant < shortest)).all())
            counts_from_end &= bool((index.constant < 0).any())
        if counts_from_end:
            from_end = self.elementwise("SUM", index, self.cast(length, index.dtype))  # cannot overflow where chosen
            index = self.where(self.lt(index, 0), from_end, index)
        if not is_valid:
            safe = self.clip(index, 0, length - 1)
            self.fail_where(self.ne(index, safe))
            index = safe
        return self.as_indices(self.cast(index, torch.int32), length)
