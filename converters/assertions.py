"""The model's own assertions on values."""

from __future__ import annotations

from torch2trt._ir.ops import ASSERTED

from ._vocabulary import Net, Tensor, converter


@converter(ASSERTED)
def asserted(net: Net, holds: Tensor, reason: str) -> Tensor:
    net.fail_where(net.unary("NOT", holds), reason)
    return holds
