"""Makes up inputs. Floats are distributed like the sample's, so that activations stay as large as they are in use."""

from __future__ import annotations

import math
from typing import Sequence

import torch

_LEAST_VALUES_PER_CHANNEL = 16
_MOST_TRAILING_CHANNELS = 16
_JITTER = 0.05  # of a standard deviation


def is_varied(inputs: Sequence[torch.Tensor]) -> bool:
    """Samples are often all zeros or all ones."""
    return any((x != x.flatten()[:1]).any() for x in inputs if x.numel())


def _may_list_regions(sample: torch.Tensor) -> bool:
    """Rows of an image's number and a box. torchvision reads out of bounds for a number that is not an image's."""
    is_table = sample.is_floating_point() and sample.ndim == 2 and sample.shape[1] == 5 and len(sample) > 0
    return is_table and bool((sample[:, 0] % 1 == 0).all() and (sample[:, 3:] > sample[:, 1:3]).any())


def fresh_values(samples: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """New inputs that a model which accepts the samples should accept too."""
    generator = torch.Generator().manual_seed(0)

    def draw(sample: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        pool = sample.detach().flatten().cpu()
        if sample.dtype == torch.bool:
            return torch.rand(tuple(shape), generator=generator, device="cpu") < 0.5
        if _may_list_regions(sample) and shape[1] == sample.shape[1]:
            return sample.detach().cpu()[torch.randint(len(sample), (shape[0],), generator=generator, device="cpu")]
        if sample.is_floating_point():
            return resampled(sample, shape, generator)
        if not len(pool):
            return pool.new_zeros(tuple(shape))
        # Integers may be indices, so only the sample's own are known to be valid.
        return pool[torch.randint(len(pool), tuple(shape), generator=generator, device="cpu")]

    return [draw(sample, shape).to(sample.device, sample.dtype) for sample, shape in zip(samples, shapes)]


def resampled(sample: torch.Tensor, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """Each channel's finite values, drawn again and moved a little within their range, so that none tie. On the CPU."""
    sample = sample.detach().to("cpu", torch.promote_types(sample.dtype, torch.float32))
    finite = sample[sample.isfinite()]
    if not len(finite) or finite.min() == finite.max():  # all zeros or all ones, which prove nothing
        return torch.rand(tuple(shape), generator=generator, dtype=sample.dtype, device="cpu")
    axis = _channel_axis(sample, shape)
    if axis is None:
        return _drawn(finite[None], math.prod(shape), generator).reshape(tuple(shape))
    others = [length for number, length in enumerate(shape) if number != axis]
    rows = _drawn(sample.movedim(axis, 0).flatten(1), math.prod(others), generator)
    return rows.reshape(shape[axis], *others).movedim(0, axis).contiguous()


def _channel_axis(sample: torch.Tensor, shape: Sequence[int]) -> int | None:
    """Axis 1, or a short last one, as of points and channels-last images. Each channel must have enough to draw on."""
    if sample.ndim < 2:
        return None
    is_trailing = sample.shape[-1] <= _MOST_TRAILING_CHANNELS and sample.shape[-1] < sample.shape[1]
    axis = sample.ndim - 1 if is_trailing else 1
    counts = sample.isfinite().movedim(axis, 0).flatten(1).sum(1)
    return axis if shape[axis] == sample.shape[axis] and counts.min() >= _LEAST_VALUES_PER_CHANNEL else None


def _drawn(rows: torch.Tensor, count: int, generator: torch.Generator) -> torch.Tensor:
    """`count` values like the finite ones of each row."""
    drawn = rows.new_empty(len(rows), count)
    for row, values in zip(rows, drawn):
        pool = row[row.isfinite()]
        low, high = float(pool.min()), float(pool.max())
        # A few values leave wide gaps, which the jitter fills.
        reach = float(pool.double().std()) * max(_JITTER, 1 / math.sqrt(len(pool)))
        picked = pool[torch.randint(len(pool), (count,), generator=generator, device="cpu")]
        values.uniform_(-1, 1, generator=generator).mul_(reach).add_(picked)
        inside = values.clamp(low, high)
        values.sub_(inside).neg_().add_(inside).clamp_(low, high)  # reflected at the ends
    return drawn
