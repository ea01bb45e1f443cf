"""Everything that a fast route leans on and NVIDIA does not promise, each with its probe.

Where a probe fails, the op takes a route that needs none of this.
"""

from __future__ import annotations

import itertools
from functools import partial
from typing import Sequence

import torch
import torch.nn.functional as F

from torch2trt._base.errors import dtype_name
from torch2trt._build.probes import Assumption, Probe

from ._vocabulary import Net, Tensor
from .resize.layer import Kind, layer_form, picks_torchs_pixels, torchs_pixels

# Lengths of 1, ratios at which float32 and exact arithmetic pick different pixels, and lengths that half cannot count.
_PAIRS = [(5, 8), (1, 4), (6, 1), (7, 7), (2, 82), (14, 46), (26, 22), (2, 41), (2, 47), (6, 3), (97, 128)]
_LONG_PAIR = 700, 2501
_SCALE = 3
_LONGEST_ROW = 5000
TILE = 8, 8  # of a large image's average
LARGEST_K = 3840  # the topk layer's limit
# The topk layer is given 0, and magnitudes from the inverse of this to 4 times it.
KEY_LIMITS = {torch.float32: 2.0**100, torch.float16: 2.0**13}


def of_the_resize_layer(kind: Kind, rank: int, dtype: torch.dtype) -> list[Assumption]:
    dtype = _carrier(dtype)
    subject = f"{rank}-D {kind} resizing of {dtype_name(dtype)}"
    return [
        Assumption(f"{subject} rounds its coordinates as torch does", partial(_coordinates, kind, rank, dtype)),
        Assumption(
            f"{subject} by a whole scale is right between transposes", partial(_between_transposes, kind, rank, dtype)
        ),
    ]


def of_the_topk_layer(dtype: torch.dtype, is_stable: bool) -> list[Assumption]:
    dtype = _carrier(dtype)
    claim = "keeps ties in their order" if is_stable else "gives ties valid, distinct indices"
    return [Assumption(f"topk of {dtype_name(dtype)} {claim}", partial(_ties, dtype, is_stable))]


def of_global_pooling_in_half() -> list[Assumption]:
    return [Assumption("an average over a float16 image is added up in float32", _average_of_half)]


def _carrier(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float16 else torch.float32


def _corner_rules(kind: Kind) -> list[bool]:
    return [False] if kind.is_nearest or kind.antialias else [False, True]


def _coordinates(kind: Kind, rank: int, dtype: torch.dtype) -> Probe:
    def add_layers(net: Net, x: Tensor, like: Tensor) -> list[Tensor]:
        return [net.resize(x, like.shape, layer_form(kind, aligned)) for aligned in _corner_rules(kind)]

    def is_right(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
        x, like = inputs
        return all(_is_resized(y, x, like.shape[2:], kind, aligned) for y, aligned in zip(outputs, _corner_rules(kind)))

    def tensor(varied: int, length: int, others: int) -> torch.Tensor:
        return _noise([1, 1, *(length if axis == varied else others for axis in range(rank))], dtype)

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

    return Probe(add_layers, [[_noise([2, *source, 8], dtype)]], is_right)


def _is_resized(y: torch.Tensor, x: torch.Tensor, size: Sequence[int], kind: Kind, aligned: bool) -> bool:
    if kind.is_nearest:
        for axis, target in enumerate(size, 2):
            x = x.index_select(axis, torch.from_numpy(torchs_pixels(kind, x.shape[axis], target)).to(x.device))
        return torch.equal(y, x)
    mode = "bicubic" if kind.family == "cubic" else ("linear", "bilinear", "trilinear")[x.ndim - 3]
    wanted = F.interpolate(x.float(), list(size), mode=mode, align_corners=aligned, antialias=kind.antialias)
    tolerance = 2e-3 if x.dtype == torch.float16 else max(1e-5, max(x.shape) * 2.0**-24)
    return y.shape == wanted.shape and bool(((y - wanted).abs() <= tolerance).all())


def _ties(dtype: torch.dtype, is_stable: bool) -> Probe:
    forms = [(k, largest) for k in ((100, 1000, LARGEST_K) if is_stable else (1, 5, 300)) for largest in (True, False)]

    def add_layers(net: Net, x: Tensor) -> list[Tensor]:
        return [net.topk(x, k, 1, largest)[1] for k, largest in forms]

    def is_ranked(index: torch.Tensor, x: torch.Tensor, k: int, largest: bool) -> bool:
        values, order = (part[:, :k] for part in x.sort(descending=largest, stable=True))
        if is_stable:
            return torch.equal(index, order)
        is_valid = ((index >= 0) & (index < x.shape[1])).all() and index.sort().values.diff().all()
        return bool(is_valid) and torch.equal(x.gather(1, index), values)

    def is_right(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
        return all(is_ranked(y.cpu().long(), inputs[0].cpu().float(), *form) for y, form in zip(outputs, forms))

    # Few distinct scores, out to the largest and smallest that the layer is ever given.
    scores = torch.tensor([0.0, 1 / KEY_LIMITS[dtype], 1.0, 4 * KEY_LIMITS[dtype]], dtype=dtype, device="cpu")
    scores = torch.cat([scores, -scores])
    lengths = forms[-1][0], _LONGEST_ROW
    trials = [[scores[(_noise([3, length], torch.float32) * len(scores)).long()]] for length in lengths]
    return Probe(add_layers, trials, is_right)


def _average_of_half() -> Probe:
    """Each image is also averaged after a convolution, which gives it another layout and so other kernels."""
    channels = 16

    def add_layers(net: Net, *images: Tensor) -> list[Tensor]:
        same = torch.eye(channels, device="cpu")[..., None, None]
        convolved = [net.convolution(x, same, None, (1, 1), (0, 0), (1, 1), 1) for x in images]
        tiled = [net.pool("AVERAGE", x, TILE, TILE, (0, 0), (0, 0)) for x in (images[-1], convolved[-1])]
        return [net.mean(x, [2, 3], keepdim=True) for x in (*images, *convolved, *tiled)]

    def is_right(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
        wanted = [x.float().mean((2, 3), keepdim=True) for x in (*inputs, *inputs, inputs[-1], inputs[-1])]
        return all(torch.allclose(y.float(), mean, rtol=2.0**-10, atol=0) for y, mean in zip(outputs, wanted))

    # In half, the sum of any two of these is infinite.
    images = [_noise([1, channels, *size], torch.float16) * 30000 + 33000 for size in ((7, 7), (64, 128))]
    return Probe(add_layers, [images], is_right)


def _noise(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(tuple(shape), generator=generator, dtype=torch.float32, device="cpu").to(dtype)
