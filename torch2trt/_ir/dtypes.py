"""The dtypes that a model may use, and what stands for those that TensorRT cannot compute with."""

from __future__ import annotations

from typing import Sequence, TypeVar

import torch

T = TypeVar("T")
PLAIN_DTYPES = (torch.float32, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool)
# Converters see only the carrier. Lowering rounds or wraps their results to the model's own dtype.
CARRIERS = {
    torch.bfloat16: torch.float32,
    torch.float64: torch.float32,
    torch.int16: torch.int32,
    torch.int8: torch.int32,
}
PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}  # the dtype of the real and imaginary parts
DTYPES = (*PLAIN_DTYPES, *CARRIERS, *PARTS)
INT32 = torch.iinfo(torch.int32)
LARGEST_EXACT = 2**24  # beyond it, float32 lacks some whole numbers


def carrier(dtype: torch.dtype) -> torch.dtype:
    return CARRIERS.get(dtype, dtype)


def engine_shape(shape: Sequence[T], dtype: torch.dtype) -> tuple[T | int, ...]:
    return (*shape, 2) if dtype.is_complex else tuple(shape)


def as_real(x: torch.Tensor) -> torch.Tensor:
    """A complex tensor as an engine has it: with its two parts along a new last axis."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def from_real(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The reverse of `as_real`, with a cast."""
    return torch.view_as_complex(x.to(PARTS[dtype]).contiguous()) if dtype in PARTS else x.to(dtype)


def beyond_int32(tensor: torch.Tensor) -> int | None:
    """One of the tensor's values that int32 cannot hold, if there is any."""
    if not tensor.numel():
        return None
    low, high = map(int, torch.stack(tuple(torch.aminmax(tensor))).tolist())
    return high if high > INT32.max else low if low < INT32.min else None
