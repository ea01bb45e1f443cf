"""The built-in converters, one file per family of ops. Importing this registers them."""

from typing import Any

import torch2trt as _package

from . import (  # noqa: F401
    activation,
    assertions,
    attention,
    bitwise,
    comparison,
    convolution,
    creation,
    custom,
    division,
    functions,
    indexing,
    layout,
    matmul,
    max_pooling,
    normalization,
    padding,
    patches,
    pointwise,
    pooling,
    quantization,
    rearranging,
    reduction,
    rewrites,
    roi_align,
    sampling,
    scans,
    scattering,
)
from .resize import interpolate  # noqa: F401
from .selection import argmax, counted, ranking  # noqa: F401

__all__ = list(vars(_package)["__all__"])  # NVIDIA's passes on all the names of its package


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(_package, name)
    if name.startswith("convert_"):
        raise ImportError(f"This torch2trt has no {name}: its built-in converters work on ATen ops, and take no ctx.")
    raise AttributeError(f"torch2trt.converters has no attribute {name!r}")
