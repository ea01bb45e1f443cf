"""The one model of an engine's rounding: how large its errors are, and how far a result may be off by them."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Callable

import torch

# Float32's is several times the error of TensorRT's fast functions. The others are two or three times one rounding:
# half's is a share of each value, and INT8's of its tensor's largest.
FINE_NOISE, HALF_NOISE, INT8_STEP = 2.0**-18, 2.0**-11, 2.0**-7
BFLOAT16_NOISE = 2.0**-8
TERMS_PER_STEP = 16  # a tensor core adds these exactly, and then rounds its total
_VARIANCE_PER_STEP = 2e-8  # as a share of the result's square. It fits TensorRT 8.5's sums of 576 and of 4,608 terms
_MARGIN_OF_A_SUM = 1.15


@dataclass(frozen=True)
class Rounding:
    precision: str  # "float32", "tf32", "bfloat16", "half" or "int8"
    is_everywhere: bool = False  # and not only in products and what follows them
    lenience: float = 1  # multiplies float32's error

    @staticmethod
    def in_a_conversion(precision: str, is_everywhere: bool = False) -> Rounding:
        """A false alarm in float32 has no cure, and would stop the conversion."""
        return Rounding(precision, is_everywhere, lenience=10)

    @property
    def is_coarse(self) -> bool:
        return self.precision in ("half", "int8")

    @property
    def least(self) -> float:
        """The share of a result's magnitude that passes with no measuring."""
        return 1e-4 * self.lenience if self.precision == "float32" else 4 * HALF_NOISE

    @property
    def margin(self) -> float:
        """An engine may be off by this many times what the noise does. Half kernels vary in how they add."""
        return 4 if self.is_coarse else 3

    @property
    def smallest(self) -> float:
        """Beside larger values, this much passes. Half precision has few digits below it."""
        return torch.finfo(torch.float16).tiny if self.is_coarse else 1e-7 * self.lenience

    @property
    def large(self) -> float:
        """An error beyond this share of the largest value is worth a word, even if rounding explains it."""
        return {"float32": 1e-3, "bfloat16": 2.0**-3, "int8": 0.25}.get(self.precision, 2.0**-5)

    def growth(self, terms: int) -> float:
        """How many times the noise of one rounding a sum of so many terms has."""
        error = error_of_a_half_sum(terms / TERMS_PER_STEP) if self.is_coarse else 0.0
        return max(_MARGIN_OF_A_SUM * error / HALF_NOISE, 1.0)


def error_of_a_half_sum(steps: float) -> float:
    """Its deviation, as a share of the result. TensorRT 8's half kernels also add in half, and round at each step."""
    return math.sqrt(steps * _VARIANCE_PER_STEP)


def rounded_to_half(x: torch.Tensor) -> torch.Tensor:
    """A value that overflows stays as it is. That error is of another kind, and would excuse any other."""
    half = x.half()
    return torch.where(half.isinf(), x, half.to(x.dtype))


def uncounted(dtype: torch.dtype) -> float:
    """From here on, every number of the type is whole."""
    return 1 / torch.finfo(dtype).eps


def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def seeded(seed: int) -> Callable[[torch.device], torch.Generator]:
    """Gives a generator of our own for each device."""
    return functools.lru_cache(maxsize=None)(lambda device: torch.Generator(device).manual_seed(seed))
