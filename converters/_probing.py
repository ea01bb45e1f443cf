"""What the probes of several families share."""

from __future__ import annotations

from typing import Sequence

import torch


def carrier(dtype: torch.dtype) -> torch.dtype:
    """The float type in which a layer is given values of `dtype`."""
    return dtype if dtype == torch.float16 else torch.float32


def noise(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(tuple(shape), generator=generator, dtype=torch.float32, device="cpu").to(dtype)
