"""Makes up all the inputs that a model is tried on: like its samples, of an ordinary kind, or as harsh as can be."""

from __future__ import annotations

import math
from typing import Callable, Sequence

import torch
import torch.nn.functional as F

from .._ir.dtypes import as_real, from_real
from .._ir.limits import NON_FINITE, peak
from .._ir.ports import Input
from .._ir.signature import Signature

ORDINARY = ("normal", "0 to 1", "smooth", "0 to 255")
HARSH = ("signs", "blocks", "positive", "negative", "spikes", "sample")  # each reaches a magnitude of 1
_BLOCK, _SHARE_OF_SPIKES = 8, 0.05
_LEAST_VALUES_PER_CHANNEL = 16
_MOST_TRAILING_CHANNELS = 16
_JITTER = 0.05  # of a standard deviation


def is_varied(inputs: Sequence[torch.Tensor]) -> bool:
    """Samples are often all zeros or all ones."""
    return any((x != x.flatten()[:1]).any() for x in inputs if x.numel())


def drawn(kind: str, like: torch.Tensor, generator: torch.Generator, magnitude: float = 1) -> torch.Tensor:
    """Values of an `ORDINARY` or a `HARSH` kind, times `magnitude`."""

    def random(distribution: Callable[..., torch.Tensor], shape: Sequence[int] = like.shape) -> torch.Tensor:
        return distribution(tuple(shape), generator=generator, device=generator.device).float()

    if like.is_complex():
        return from_real(drawn(kind, as_real(like), generator, magnitude), like.dtype)
    if kind == "smooth" and like.ndim == 4 and like.numel():  # more like a photograph
        regions = random(torch.randn, (*like.shape[:2], 5, 5))
        unit = F.interpolate(regions, tuple(like.shape[2:]), mode="bilinear") + random(torch.randn) / 4
    elif kind in ("normal", "smooth"):
        unit = random(torch.randn)
    elif kind in ("0 to 1", "0 to 255"):
        unit = random(torch.rand) * (255 if kind == "0 to 255" else 1)
    elif kind == "sample":
        unit = like.float() / (peak(like) or 1)
    elif kind in ("positive", "negative"):
        unit = torch.full_like(like, 1 if kind == "positive" else -1, dtype=torch.float32)
    elif kind == "blocks":  # like a photograph at full contrast
        unit = (random(torch.rand, [*like.shape[:-2], *(-(-n // _BLOCK) for n in like.shape[-2:])]) - 0.5).sign_()
        for axis in range(like.ndim)[-2:]:
            unit = unit.index_select(axis, torch.arange(like.shape[axis], device=unit.device) // _BLOCK)
    else:
        unit = (random(torch.rand) - 0.5).sign_()
        unit = unit.mul_(random(torch.rand) < _SHARE_OF_SPIKES) if kind == "spikes" else unit
    return (unit.clamp_(min=0) if like.dtype == torch.uint8 else unit).mul_(magnitude).to(like.device, like.dtype)


def within_limits(signature: Signature, values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Made-up inputs, brought within what the engine takes."""

    def held(port: Input, x: torch.Tensor) -> torch.Tensor:
        if (limit := signature.limits.get(port.name)) is None:
            return x
        if x.is_complex():
            return from_real(held(port, as_real(x)), x.dtype)
        for kind in NON_FINITE.keys() - set(limit.takes):
            x = x.masked_fill(NON_FINITE[kind](x), 0)
        largest = peak(x)
        return x if largest <= limit.magnitude else (x.double() * (limit.magnitude / largest / 2)).to(x.dtype)

    return list(map(held, signature.inputs, values))


def _may_list_regions(sample: torch.Tensor) -> bool:
    """Rows of an image's number and a box. torchvision reads out of bounds for a number that is not an image's."""
    is_table = sample.is_floating_point() and sample.ndim == 2 and sample.shape[1] == 5 and len(sample) > 0
    return is_table and bool((sample[:, 0] % 1 == 0).all() and (sample[:, 3:] > sample[:, 1:3]).any())


def fresh_values(samples: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """New inputs that are distributed like the samples: the model takes them, and its activations stay as large."""
    generator = torch.Generator().manual_seed(0)

    def draw(sample: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        if sample.is_complex():
            return from_real(_resampled(as_real(sample), [*shape, 2], generator), sample.dtype)
        pool = sample.detach().flatten().cpu()
        if sample.dtype == torch.bool:
            return torch.rand(tuple(shape), generator=generator, device="cpu") < 0.5
        if _may_list_regions(sample) and shape[1] == sample.shape[1]:
            return sample.detach().cpu()[torch.randint(len(sample), (shape[0],), generator=generator, device="cpu")]
        if sample.is_floating_point():
            return _resampled(sample, shape, generator)
        if not len(pool):
            return pool.new_zeros(tuple(shape))
        # Integers may be indices, so only the sample's own are known to be valid.
        return pool[torch.randint(len(pool), tuple(shape), generator=generator, device="cpu")]

    return [draw(sample, shape).to(sample.device, sample.dtype) for sample, shape in zip(samples, shapes)]


def repeated(sample: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The sample's own values, cut or repeated along each axis."""
    times = [-(-wanted // max(length, 1)) for wanted, length in zip(shape, sample.shape)]
    whole = sample.detach().repeat(times) if sample.numel() else sample.new_zeros(tuple(shape))
    return whole[tuple(map(slice, shape))].contiguous()


def at_first_places(x: torch.Tensor) -> torch.Tensor:
    """With 0 for whatever may be an index, since every axis has that place."""
    if _may_list_regions(x):
        return F.pad(x[:, 1:], [1, 0])
    return torch.zeros_like(x) if x.dtype in (torch.int32, torch.int64) else x


def _resampled(sample: torch.Tensor, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """Each channel's finite values, drawn again and moved a little within their range, so that none tie. On the CPU."""
    sample = sample.detach().to("cpu", torch.promote_types(sample.dtype, torch.float32))
    finite = sample[sample.isfinite()]
    if not len(finite) or finite.min() == finite.max():  # all zeros or all ones, which prove nothing
        return torch.rand(tuple(shape), generator=generator, dtype=sample.dtype, device="cpu")
    axis = _channel_axis(sample, shape)
    if axis is None:
        return _jittered(finite[None], math.prod(shape), generator).reshape(tuple(shape))
    others = [length for number, length in enumerate(shape) if number != axis]
    rows = _jittered(sample.movedim(axis, 0).flatten(1), math.prod(others), generator)
    return rows.reshape(shape[axis], *others).movedim(0, axis).contiguous()


def _channel_axis(sample: torch.Tensor, shape: Sequence[int]) -> int | None:
    """Axis 1, or a short last one, as of points and channels-last images. Each channel must have enough to draw on."""
    if sample.ndim < 2:
        return None
    is_trailing = sample.shape[-1] <= _MOST_TRAILING_CHANNELS and sample.shape[-1] < sample.shape[1]
    axis = sample.ndim - 1 if is_trailing else 1
    counts = sample.isfinite().movedim(axis, 0).flatten(1).sum(1)
    return axis if shape[axis] == sample.shape[axis] and counts.min() >= _LEAST_VALUES_PER_CHANNEL else None


def _jittered(rows: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    """`count` values like the finite ones of each row."""
    result = rows.new_empty(len(rows), count)
    for row, values in zip(rows, result):
        pool = row[row.isfinite()]
        low, high = float(pool.min()), float(pool.max())
        # A few values leave wide gaps, which the jitter fills.
        reach = float(pool.double().std()) * max(_JITTER, 1 / math.sqrt(len(pool)))
        picked = pool[torch.randint(len(pool), (count,), generator=generator, device="cpu")]
        values.uniform_(-1, 1, generator=generator).mul_(reach).add_(picked)
        inside = values.clamp(low, high)
        values.sub_(inside).neg_().add_(inside).clamp_(low, high)  # reflected at the ends
    return result
