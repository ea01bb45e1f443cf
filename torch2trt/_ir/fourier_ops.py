"""A Fourier transform along one axis, as it is captured and as it is lowered. `kind` names a function of torch.fft."""

from __future__ import annotations

from typing import Any

import torch

from .ops import define

FROM_REAL, TO_REAL = ("rfft", "ihfft"), ("irfft", "hfft")  # these give, and take, half of a symmetric spectrum


def _real(x: torch.Tensor, kind: str, length: int, dim: int, norm: str) -> Any:
    return getattr(torch.fft, kind)(x, length, dim, norm).resolve_conj().contiguous()


def _shape(x: torch.Tensor, kind: str, length: int, dim: int) -> list[int]:
    shape = list(x.shape)
    shape[dim] = length // 2 + 1 if kind in FROM_REAL else length
    return shape


def _meta(x: torch.Tensor, kind: str, length: int, dim: int, norm: str) -> torch.Tensor:
    dtype = x.dtype if x.is_complex() or x.is_floating_point() else torch.get_default_dtype()
    return x.new_empty(_shape(x, kind, length, dim), dtype=dtype.to_real() if kind in TO_REAL else dtype.to_complex())


def _real_of_parts(real: torch.Tensor, imag: torch.Tensor | None, *settings: Any) -> Any:
    y = _real(real if imag is None else torch.complex(real, imag), *settings)
    return (y.real.contiguous(), y.imag.contiguous()) if y.is_complex() else (y, torch.zeros_like(y))


def _meta_of_parts(real: torch.Tensor, imag: torch.Tensor | None, kind: str, length: int, dim: int, norm: str) -> Any:
    return tuple(real.new_empty(_shape(real, kind, length, dim)) for _ in range(2))


# Gives `part`, and has the call fail if it or the other part of its complex number is NaN or infinite. What eager makes
# of those depends on its device and formula, and is not what real arithmetic gives.
FINITE_PART = define(
    "finite_part(Tensor part, Tensor other) -> Tensor",
    lambda part, other: part.clone(),
    lambda part, other: part.new_empty(part.shape),
)
_SETTINGS = "str kind, SymInt length, int dim, str norm"
FFT = define(f"fft(Tensor x, {_SETTINGS}) -> Tensor", _real, _meta)
FFT_OF_PARTS = define(
    f"fft_of_parts(Tensor real, Tensor? imag, {_SETTINGS}) -> (Tensor, Tensor)", _real_of_parts, _meta_of_parts
)
