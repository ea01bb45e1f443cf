"""The rule for a choice between two sides of a branch, which may have different numbers of rows."""

from __future__ import annotations

from typing import Any

import torch

from ..._ir.graph import Node, Value
from ..._ir.ops import CHOSEN
from .step import Step, rule


@rule("chosen")
def _chosen(step: Step, node: Node) -> Any:
    condition, a, b, lengths = node.args
    shape = [step.most(length) for length in lengths]

    def fitted(side: Value) -> torch.Tensor:
        x = step.tensor(side)
        if 0 in side.shape or side.shape == tuple(lengths):
            return x
        pads = [pad for has, needs in zip(x.shape[::-1], shape[::-1]) for pad in (0, needs - has)]
        return torch.constant_pad_nd(x, pads) if any(not isinstance(pad, int) or pad for pad in pads) else x

    return CHOSEN(step.tensor(condition), fitted(a), fitted(b), shape)
