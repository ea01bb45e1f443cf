"""The built-in converters, one file per family of ops. Importing this registers them."""

# ruff: noqa: F401
from typing import Any

import torch2trt as _package

# isort: off
from . import activation, bitwise, comparison, division, functions, pointwise, special  # element by element
from . import attention, convolution, matmul, max_pooling, normalization, pooling, quantization  # a network's layers
from . import creation, indexing, layout, padding, patches, rearranging, scattering  # making and moving data
from . import fourier, linalg, recurrent, reduction, scans  # along axes
from . import deformable, roi_align, roi_pool, sampling  # between pixels
from . import composed, custom
from .own_layers import replacing
from .resize import interpolate
from .rewrites import around_resizes, attention_masks, batch_norms, dilated_depthwise, plugin_nms, resize_argmax
from .rewrites import thresholds
from .selection import argmax, counted, ranking, searching

__all__ = list(vars(_package)["__all__"])  # NVIDIA's passes on all the names of its package


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(_package, name)
    if name.startswith("convert_"):
        raise ImportError(f"This torch2trt has no {name}: its built-in converters work on ATen ops, and take no ctx.")
    raise AttributeError(f"torch2trt.converters has no attribute {name!r}")
