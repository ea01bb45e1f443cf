"""Converts PyTorch modules to TensorRT. The result is eager PyTorch's, or the call fails and says why and where."""

from pathlib import Path as _Path

from ._errors import BuildError, ConversionError, UnsupportedOpError
from ._reference import reference
from ._verdict import check
from .torch2trt import (
    TRTModule,
    __getattr__,  # noqa: F401 (supplies `trt`)
    add_missing_trt_tensors,
    add_trt_constant,
    broadcast_trt_tensors,
    get_arg,
    tensorrt_converter,
    torch2trt,
    torch_dim_resolve_negative,
    torch_dim_to_trt_axes,
    torch_dtype_from_trt,
    torch_dtype_to_trt,
    trt_,
)

# In a checkout, converters/ and plugins/ lie beside this package and not inside it.
if not (_Path(__file__).parent / "converters").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))

__version__ = "1.0.0"
__all__ = [
    "BuildError",
    "ConversionError",
    "TRTModule",
    "UnsupportedOpError",
    "add_missing_trt_tensors",
    "add_trt_constant",
    "broadcast_trt_tensors",
    "check",
    "get_arg",
    "reference",
    "tensorrt_converter",
    "torch2trt",
    "torch_dim_resolve_negative",
    "torch_dim_to_trt_axes",
    "torch_dtype_from_trt",
    "torch_dtype_to_trt",
    "trt",
    "trt_",
]
