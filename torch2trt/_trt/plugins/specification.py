"""What each plugin must give, in eager PyTorch. Only CUDA's resize kernels count: the CPU's round otherwise."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from .settings import FILTERS, LOG_SOFTMAX, NO_SOFTMAX, Argmax, Resize, ResizeArgmax, Settings, TopK

_RESIZE_OPS = {
    "nearest": ("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    "nearest-exact": ("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"),
    "linear": ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
    "cubic": ("", "upsample_bicubic2d"),
    "area": ("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"),
    "antialiased linear": ("", "_upsample_bilinear2d_aa"),
    "antialiased cubic": ("", "_upsample_bicubic2d_aa"),
}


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


def _resized(settings: Resize, x: torch.Tensor, sizes: Sequence[int]) -> Any:
    rank, name = x.ndim - 2, FILTERS[settings.filter]
    size = list(sizes or (settings.depth, settings.height, settings.width)[-rank:])
    steps = (settings.depth_step, settings.height_step, settings.width_step)[-rank:]
    scales = [1 / step if step else None for step in steps]
    options = [] if name == "area" else scales if "nearest" in name else [bool(settings.aligns_corners), *scales]
    return getattr(torch.ops.aten, _RESIZE_OPS[name][rank - 1]).default(x.contiguous(), size, *options)
