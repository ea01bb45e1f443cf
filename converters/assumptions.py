"""Everything that a fast route leans on and NVIDIA does not promise. Where its probe fails, an op takes another."""

from __future__ import annotations

import itertools

import torch

from torch2trt._build.probes import Assumption

from .pooling import AVERAGES_HALF_IN_FLOAT32
from .resize.assumptions import of_the_resize_layer
from .resize.layer import Kind
from .selection.assumptions import of_the_topk_layer

_RESIZES = [
    *itertools.product(map(Kind, ("nearest", "nearest-exact", "linear")), (1, 2, 3)),
    *((kind, 2) for kind in (Kind("cubic"), Kind("linear", antialias=True), Kind("cubic", antialias=True))),
]


def of_layers(dtype: torch.dtype) -> list[Assumption]:
    """For `doctor`. Those of the plugins are in `plugin_routes`."""
    claims = [each for kind, rank in _RESIZES for each in of_the_resize_layer(kind, rank, dtype)]
    claims += [each for is_stable in (False, True) for each in of_the_topk_layer(dtype, is_stable)]
    return claims + [AVERAGES_HALF_IN_FLOAT32] * (dtype == torch.float16)
