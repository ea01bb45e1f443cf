"""The settings that bring IResizeLayer closest to each of torch's resizes, and when they reach it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from torch2trt._lower.operators import ResizeForm


class Kind(NamedTuple):
    family: str  # "nearest", "nearest-exact", "linear", "cubic" or "area"
    antialias: bool = False

    @property
    def is_nearest(self) -> bool:
        return self.family.startswith("nearest")

    def __str__(self) -> str:
        return f"antialiased {self.family}" if self.antialias else self.family


def layer_form(kind: Kind, is_aligned: bool) -> ResizeForm:
    """An antialiased form is right only where no axis shrinks, so that the filter keeps its width."""
    if kind.is_nearest:
        is_plain = kind.family == "nearest"
        return ResizeForm("NEAREST", "ASYMMETRIC") if is_plain else ResizeForm("NEAREST", "HALF_PIXEL", "HALF_UP")
    coordinates = "ALIGN_CORNERS" if is_aligned else "HALF_PIXEL"
    if kind == Kind("cubic", antialias=True):
        return ResizeForm("CUBIC", coordinates, cubic_coefficient=-0.5, excludes_outside=True)
    return ResizeForm(kind.family.upper(), coordinates)


def picks_torchs_pixels(kind: Kind, source: int, target: int, factor: float | None, rank: int) -> bool:
    """Along one axis. The layer steps by source / target, and torch by 1 / factor if it has one."""
    layer_step, torch_step = float32_step(source, target), float32_step(source, target, factor)
    if source == 1 or (kind.is_nearest and rank == 2 and source == target):
        return True
    if torch_step == layer_step and kind.family != "nearest-exact":
        return True
    if not kind.is_nearest:
        return False
    if kind.family == "nearest":
        layers = torchs_pixels(kind, source, target)
    else:  # the layer takes off half a pixel, rounds to float32, and then rounds to a pixel
        coordinates = ((np.arange(target) + 0.5) * float(layer_step) - 0.5).astype(np.float32)
        layers = (coordinates.astype(np.float64) + 0.5).astype(np.int64).clip(max=source - 1)
    return np.array_equal(layers, torchs_pixels(kind, source, target, factor))


def torchs_pixels(kind: Kind, source: int, target: int, factor: float | None = None) -> Any:
    """The source pixels that CUDA's nearest kernels read. The CPU's round differently."""
    places = np.arange(target, dtype=np.float32) + np.float32(0.5 if kind.family == "nearest-exact" else 0)
    return (places * float32_step(source, target, factor)).astype(np.int64).clip(max=source - 1)


def float32_step(source: int, target: int, factor: float | None = None) -> np.float32:
    return np.float32(1 / factor) if factor else np.float32(source) / np.float32(target)
