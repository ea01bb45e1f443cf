"""Models that show whether float32 values stay exact beside half precision.

Their products have small whole numbers, whose sums half precision holds exactly.
"""

import pytest
import torch

from torch2trt._trt import quirks

from .machine import HAS_GPU
from .models import Net, as_module, on_device

PLACES = 1000 + torch.arange(64) / 8  # half precision has only the halves
needs_weak_typing_or_no_gpu = pytest.mark.skipif(
    HAS_GPU and not quirks.OFFERS_LARGE_REGIONS_ONLY_IN_HALF, reason="this TensorRT is strongly typed"
)


def with_whole_weights(function, **members):
    model = Net(function, **members)
    for weight in model.parameters():
        weight.data.copy_(torch.randint(-2, 3, weight.shape))
    return as_module(model)


def whole(*shape):
    return on_device(torch.randint(-3, 4, shape).float())
