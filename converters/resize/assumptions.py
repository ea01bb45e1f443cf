"""What IResizeLayer must do, though NVIDIA does not promise it, and the probes that find out."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Sequence

import torch
import torch.nn.functional as F

from torch2trt._base.errors import dtype_name
from torch2trt._build.probes import Assumption, Probe

from .._vocabulary import Net, Tensor, noise
from .layer import Kind, layer_form, picks_torchs_pixels, torchs_pixels

# Lengths of 1, ratios at which float32 and exact arithmetic pick different pixels, and lengths that half cannot count.
_PAIRS = [(5, 8), (1, 4), (6, 1), (7, 7), (2, 82), (14, 46), (26, 22), (2, 41), (2, 47), (6, 3), (97, 128)]
_LONG_PAIR = 700, 2501
_SCALE = 3


def of_the_resize_layer(kind: Kind, rank: int, dtype: torch.dtype) -> list[Assumption]:
    dtype = dtype if dtype == torch.float16 else torch.float32  # as the layer is given it
    subject = f"{rank}-D {kind} resizing of {dtype_name(dtype)}"
    claims = {
        "rounds its coordinates as torch does": _coordinates,
        "by a whole scale is right between transposes": _between_transposes,
    }
    return [Assumption(f"{subject} {claim}", partial(probe, kind, rank, dtype)) for claim, probe in claims.items()]


def _corner_rules(kind: Kind) -> list[bool]:
    return [False] if kind.is_nearest or kind.antialias else [False, True]


def _coordinates(kind: Kind, rank: int, dtype: torch.dtype) -> Probe:
    def add_layers(net: Net, x: Tensor, like: Tensor) -> list[Tensor]:
        return [net.resize(x, like.shape, layer_form(kind, aligned)) for aligned in _corner_rules(kind)]

    def is_right(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
        x, like = inputs
        return all(_is_resized(y, x, like.shape[2:], kind, aligned) for y, aligned in zip(outputs, _corner_rules(kind)))

    def tensor(varied: int, length: int, others: int) -> torch.Tensor:
        return noise([1, 1, *(length if axis == varied else others for axis in range(rank))], dtype)

    # Only the last axis is ever long, or the engine would be built for a huge volume.
    cases = [*itertools.product(range(rank), _PAIRS), (rank - 1, _LONG_PAIR)]
    trials = [
        [tensor(axis, source, 2), tensor(axis, target, 3)]
        for axis, (source, target) in cases
        if picks_torchs_pixels(kind, source, target, None, rank) and (source <= target or not kind.antialias)
    ]
    return Probe(add_layers, trials, is_right)


def _between_transposes(kind: Kind, rank: int, dtype: torch.dtype) -> Probe:
    """A Jetson Xavier was reported to scramble this, as a model with channels-last inputs has it."""
    inward, outward = [0, rank + 1, *range(1, rank + 1)], [0, *range(2, rank + 2), 1]
    source = [4, 5, 6][:rank]
    size, rules = [length * _SCALE for length in source], _corner_rules(kind)

    def add_layers(net: Net, x: Tensor) -> list[Tensor]:
        resize = partial(net.resize, net.permute(x, inward), [2, 8, *size], scales=[1, 1] + [_SCALE] * rank)
        return [net.permute(resize(layer_form(kind, aligned)), outward) for aligned in rules]

    def is_right(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
        x = inputs[0].permute(inward)
        return all(_is_resized(y.permute(inward), x, size, kind, aligned) for y, aligned in zip(outputs, rules))

    return Probe(add_layers, [[noise([2, *source, 8], dtype)]], is_right)


def _is_resized(y: torch.Tensor, x: torch.Tensor, size: Sequence[int], kind: Kind, aligned: bool) -> bool:
    if kind.is_nearest:
        for axis, target in enumerate(size, 2):
            x = x.index_select(axis, torch.from_numpy(torchs_pixels(kind, x.shape[axis], target)).to(x.device))
        return torch.equal(y, x)
    mode = "bicubic" if kind.family == "cubic" else ("linear", "bilinear", "trilinear")[x.ndim - 3]
    wanted = F.interpolate(x.float(), list(size), mode=mode, align_corners=aligned, antialias=kind.antialias)
    tolerance = 2e-3 if x.dtype == torch.float16 else max(1e-5, max(x.shape) * 2.0**-24)
    return y.shape == wanted.shape and bool(((y - wanted).abs() <= tolerance).all())
