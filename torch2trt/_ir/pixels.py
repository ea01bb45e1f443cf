"""How an image's bytes become a model's input."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Mapping

import numpy as np


@dataclass(frozen=True)
class Scaling:
    """`(pixel * scale - mean) / std`, where a pixel is from 0 to 255. Channels are in the model's order."""

    scale: float
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False

    @staticmethod
    def of(given: Any) -> Scaling:
        example = '{"scale": 1 / 255, "mean": [0.5, 0.5, 0.5], "std": 0.25, "bgr": False}'
        problem = (
            f"A scaling is like {example}, with a scale and std above 0. Only scale is needed. It is not {given!r}."
        )
        if not isinstance(given, Mapping) or "scale" not in given or given.keys() - {"scale", "mean", "std", "bgr"}:
            raise TypeError(problem)
        try:
            lists = {key: tuple(map(float, np.ravel(given[key]))) for key in ("mean", "std") if key in given}
            made = Scaling(float(given["scale"]), bgr=given.get("bgr", False), **lists)
        except (TypeError, ValueError) as error:
            raise TypeError(problem) from error
        is_finite = all(map(math.isfinite, (made.scale, *made.mean, *made.std)))
        if not is_finite or min((made.scale, *made.std)) <= 0 or made.bgr not in (True, False):
            raise ValueError(problem)
        return made

    def by_channel(self, channels: int) -> tuple[Any, Any]:
        """The mean and std as arrays."""
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, channels):
                raise ValueError(f"The {name} has {len(values)} numbers, but the image has {channels} channel(s).")
        return np.broadcast_to(self.mean, channels), np.broadcast_to(self.std, channels)

    def applied(self, pixels: Any) -> Any:
        """To an array whose last axis is the channels, as RGB."""
        mean, std = self.by_channel(pixels.shape[-1])
        return ((pixels[..., ::-1] if self.bgr else pixels) * self.scale - mean) / std
