"""What each plugin must give, in eager PyTorch. Only CUDA's resize kernels count: the CPU's round otherwise."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch

from .settings import FILTERS, LOG_SOFTMAX, NO_SOFTMAX, Argmax, Nms, Resize, ResizeArgmax, Settings, TopK

_RESIZE_OPS = {
    "nearest": ("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    "nearest-exact": ("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"),
    "linear": ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
    "cubic": ("", "upsample_bicubic2d"),
    "area": ("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"),
    "antialiased linear": ("", "_upsample_bilinear2d_aa"),
    "antialiased cubic": ("", "_upsample_bicubic2d_aa"),
}
_BOXES_AT_ONCE = 256


def results(settings: Settings, x: torch.Tensor, sizes: Sequence[int] = ()) -> list[torch.Tensor]:
    """`sizes` are those that a second input gives."""
    if isinstance(settings, ResizeArgmax):
        scores = _resized(settings, x if settings.rounds_scores else x.float(), sizes)
        if settings.softmax != NO_SOFTMAX:
            softmax = torch.log_softmax if settings.softmax == LOG_SOFTMAX else torch.softmax
            scores = softmax(scores.float(), 1).to(torch.float16 if settings.rounds_softmax else torch.float32)
        return results(Argmax(settings.is_half, 1, settings.largest, settings.keeps_axis), scores)
    if isinstance(settings, Resize):
        return [_resized(settings, x.float(), sizes).to(x.dtype)]
    if isinstance(settings, Argmax):
        return [(torch.argmax if settings.largest else torch.argmin)(x, settings.axis, bool(settings.keeps_axis)).int()]
    assert isinstance(settings, TopK)
    # The CPU's sort, since CUDA's puts a NaN whose sign bit is set at the wrong end of a long row.
    order = x.cpu().float().sort(stable=True, descending=bool(settings.largest)).indices
    order = order[..., : sizes[0] if sizes else settings.k].to(x.device)
    return [x.gather(-1, order), order.int()]


def survivors(settings: Nms, boxes: torch.Tensor, scores: torch.Tensor, *others: torch.Tensor) -> list[torch.Tensor]:
    """What torchvision gives on CUDA, on any device: the indices, padded with zeros, and their number."""
    indices = torch.zeros_like(scores, dtype=torch.int32)
    count = max(0, min(int(others[-1]), len(scores))) if settings.is_counted else len(scores)
    order = results(TopK(settings.is_half, count, True), scores[:count])[1].long()
    boxes, groups = boxes.float()[order], others[0][order] if settings.labels else torch.zeros_like(order)
    if settings.labels and 0 < count <= settings.most_shifted:
        shifts = _stored(settings, _stored(settings, groups.float()) * _stored(settings, boxes.max() + 1))
        boxes, groups = _stored(settings, boxes + shifts[:, None]), torch.zeros_like(order)
    is_kept = np.ones(count, bool)
    for start in range(0, count, _BOXES_AT_ONCE):
        some = slice(start, start + _BOXES_AT_ONCE)
        is_above = _overlap(settings, boxes[some, None], boxes[None, start:]) > boxes.new_tensor(settings.threshold)
        for place, row in enumerate((is_above & (groups[some, None] == groups[start:])).triu(1).cpu().numpy(), start):
            if is_kept[place]:
                is_kept[start:] &= ~row
    kept = order[torch.from_numpy(is_kept)]
    indices[: len(kept)] = kept
    return [indices, indices.new_tensor([len(kept)])]


def _stored(settings: Nms, x: torch.Tensor) -> torch.Tensor:
    return x.half().float() if settings.rounds else x


def _overlap(settings: Nms, better: torch.Tensor, worse: torch.Tensor) -> torch.Tensor:
    """With the roundings of torchvision's wheels, in which one of the two areas is fused into their sum."""

    def area(boxes: torch.Tensor) -> torch.Tensor:
        return (boxes[..., 2] - boxes[..., 0]).double() * _stored(settings, boxes[..., 3] - boxes[..., 1])

    sides = torch.minimum(better[..., 2:], worse[..., 2:]) - torch.maximum(better[..., :2], worse[..., :2])
    width, height = _stored(settings, sides).fmax(sides.new_zeros(())).unbind(-1)
    fused, other = (better, worse) if settings.rounds else (worse, better)
    return width * height / ((area(fused) + area(other).float()).float() - width * height)


def _resized(settings: Resize, x: torch.Tensor, sizes: Sequence[int]) -> Any:
    rank, name = x.ndim - 2, FILTERS[settings.filter]
    size = list(sizes or (settings.depth, settings.height, settings.width)[-rank:])
    steps = (settings.depth_step, settings.height_step, settings.width_step)[-rank:]
    scales = [1 / step if step else None for step in steps]
    options = [] if name == "area" else scales if "nearest" in name else [bool(settings.aligns_corners), *scales]
    return getattr(torch.ops.aten, _RESIZE_OPS[name][rank - 1]).default(x.contiguous(), size, *options)
