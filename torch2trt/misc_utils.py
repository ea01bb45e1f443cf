"""Between torch's dtypes and devices and TensorRT's."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from . import _trt

_LOCATIONS = {"cuda": "DEVICE", "cpu": "HOST"}


def torch_dtype_to_trt(dtype: torch.dtype) -> Any:
    """The `trt.DataType` that carries a torch dtype. On TensorRT 8 that is int32 for int64."""
    return _trt.to_trt_dtype(dtype)


def torch_dtype_from_trt(dtype: Any) -> torch.dtype:
    """The torch dtype of a `trt.DataType`."""
    return _trt.from_trt_dtype(dtype)


def torch_device_to_trt(device: torch.device | str) -> Any:
    """The `trt.TensorLocation` of a torch device."""
    kind = torch.device(device).type
    if kind not in _LOCATIONS:
        raise TypeError(f"TensorRT has no location for the device {device}.")
    return getattr(_trt.library().TensorLocation, _LOCATIONS[kind])


def torch_device_from_trt(device: Any) -> torch.device:
    """The torch device of a `trt.TensorLocation`."""
    for kind, name in _LOCATIONS.items():
        if getattr(device, "name", None) == name:
            return torch.device(kind)
    raise TypeError(f"{device!r} is not a trt.TensorLocation.")


def trt_int_dtype() -> Any:
    """numpy's type for the elements of a shape tensor."""
    return np.int64 if _trt.has_int64() else np.int32
