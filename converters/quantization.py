"""The mark on activations that go through Q/DQ layers. The product that reads them then quantises its weights too."""

from __future__ import annotations

import torch

from torch2trt._build.int8.ranges import QUANTIZED

from ._vocabulary import Net, Precision, Tensor, converter


@converter(QUANTIZED, precision=Precision.HALF)
def quantized(net: Net, x: Tensor, limit: float) -> Tensor:
    return x if net.meets_non_finite() else net.quantized(x, torch.tensor(limit, device="cpu"))
