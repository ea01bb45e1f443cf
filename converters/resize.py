"""`F.interpolate`: one IResizeLayer wherever that gives the answer of torch's CUDA kernels, and gathers elsewhere."""

from __future__ import annotations

from functools import partial
from typing import Sequence

import numpy as np
import torch

from torch2trt._capture.whole_ops import INTERPOLATE
from torch2trt._probes import first_doubt, witness
from torch2trt._sizes import evaluate

from . import assumptions, resize_gathers
from ._vocabulary import Dim, Net, Refused, Size, Tensor, aten, converter
from .pooling import adaptive_avg_pool
from .resize_coordinates import Axis
from .resize_layer import Kind, layer_form, picks_torchs_pixels

_FAMILIES = {
    **{mode: mode for mode in ("nearest", "nearest-exact")},
    **dict.fromkeys(("linear", "bilinear", "trilinear"), "linear"),
    "bicubic": "cubic",
}
_LARGEST_SCALE = 32  # DLA's limit. From 41, torch's float32 step picks other pixels than a whole scale may.


@converter(INTERPOLATE)
def interpolate(
    net: Net,
    x: Tensor,
    size: Sequence[Dim],
    factors: Sequence[float] | None,
    recompute: bool,
    mode: str,
    align_corners: bool,
    antialias: bool,
) -> Tensor:
    if mode == "area":
        net.note_route("exact-layers", "the resize layer has no area mode")
        return adaptive_avg_pool(net, x, size)
    if mode not in _FAMILIES:
        raise Refused(f"mode={mode!r} is not supported", f"The supported modes are {', '.join(_FAMILIES)}, area.")
    scales: Sequence[float | None] = factors or [None for _ in size]
    axes = [
        Axis(number, source, target, align_corners, scale, None if recompute or align_corners else scale)
        for number, (source, target, scale) in enumerate(zip(x.shape[2:], size, scales), 2)
    ]
    return _resize(net, x, axes, Kind(_FAMILIES[mode], antialias))


def _upsample_nearest(net: Net, x: Tensor, size: Sequence[Dim], *scales: float | None, kind: Kind) -> Tensor:
    return _upsample(net, x, size, False, *scales, kind=kind)


def _upsample(net: Net, x: Tensor, size: Sequence[Dim], aligned: bool, *scales: float | None, kind: Kind) -> Tensor:
    """The ATen ops behind `F.interpolate`, whose scales set the step and have no bearing on the size."""
    factors = [scale if scale and scale > 0 and not aligned else None for scale in (*scales, None, None, None)]
    lengths = enumerate(zip(x.shape[2:], size, factors), 2)
    return _resize(net, x, [Axis(n, source, target, aligned, None, f) for n, (source, target, f) in lengths], kind)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    converter(getattr(aten, f"upsample_nearest{_rank}d").default)(partial(_upsample_nearest, kind=Kind("nearest")))
    converter(getattr(aten, f"_upsample_nearest_exact{_rank}d").default)(
        partial(_upsample_nearest, kind=Kind("nearest-exact"))
    )
    converter(getattr(aten, f"upsample_{_linear}{_rank}d").default)(partial(_upsample, kind=Kind("linear")))
converter(aten.upsample_bicubic2d.default)(partial(_upsample, kind=Kind("cubic")))
converter(aten._upsample_bilinear2d_aa.default)(partial(_upsample, kind=Kind("linear", antialias=True)))
converter(aten._upsample_bicubic2d_aa.default)(partial(_upsample, kind=Kind("cubic", antialias=True)))


def _resize(net: Net, x: Tensor, axes: Sequence[Axis], kind: Kind) -> Tensor:
    if not x.dtype.is_floating_point and not (x.dtype == torch.uint8 and kind.is_nearest):
        raise Refused("eager CUDA does this only for floats", "Resize x.float() instead.")
    always_resamples = kind.antialias or (kind.is_nearest and len(axes) != 2 and any(axis.factor for axis in axes))
    if all(axis.source == axis.target for axis in axes) and not always_resamples:
        net.note_route("copy", "the size does not change")
        return x
    obstacle = _obstacle_to_the_layer(net, x, axes, kind)
    if obstacle is None:
        net.note_route("layer", f"it samples where torch does, as probed on {witness(net)}")
        shape = [*x.shape[:2], *(axis.target for axis in axes)]
        return net.resize(x, shape, layer_form(kind, axes[0].is_aligned), _whole_scales(x.shape, shape))
    net.note_route("exact-layers", obstacle)
    if kind.is_nearest:
        return resize_gathers.nearest(net, x, axes, from_centres=kind.family == "nearest-exact")
    blend = resize_gathers.antialiased if kind.antialias else resize_gathers.blend
    return blend(net, x, axes, kind.family == "cubic")


def _obstacle_to_the_layer(net: Net, x: Tensor, axes: Sequence[Axis], kind: Kind) -> str | None:
    if net.conversion.arguments["resize"] == "exact-layers":
        return 'resize="exact-layers" was passed'
    if kind.antialias and any(a.is_aligned or not net.is_at_most(a.source, a.target) for a in axes):
        return "the resize layer has no antialiasing"
    for axis in axes:
        if axis.factor or kind.family == "nearest-exact":
            pairs = _pairs_of_lengths(net, axis)
            if pairs is None:
                return f"axis {axis.number} has too many pairs of lengths to rule out those that the layer gets wrong"
            for source, target in pairs:
                if not picks_torchs_pixels(kind, source, target, axis.factor, len(axes)):
                    return f"the resize layer samples elsewhere than torch from {source} to {target} pixels"
    return first_doubt(net, assumptions.of_the_resize_layer(kind, len(axes), x.dtype))


def _pairs_of_lengths(net: Net, axis: Axis) -> list[tuple[int, int]] | None:
    if axis.scale:
        pairs = [(source, int(source * axis.scale)) for source in net.ranges.values(axis.source)]
    elif isinstance(both := axis.source + axis.target, Size):
        grid, is_exhaustive = net.ranges.grid(both)
        if not is_exhaustive:
            return None
        lengths = np.broadcast_arrays(evaluate(axis.source, grid), evaluate(axis.target, grid))
        pairs = list(zip(*(part.tolist() for part in lengths)))
    else:
        pairs = [(net.extremes(axis.source)[0], net.extremes(axis.target)[0])]
    # Pairs with the same ratio sample alike, so the longest stands for the rest.
    return list({source / target: (source, target) for source, target in sorted(pairs) if source and target}.values())


def _whole_scales(shape: Sequence[Dim], new_shape: Sequence[Dim]) -> list[int] | None:
    """DLA takes only scales, and only fixed shapes. TensorRT 8.5 cannot compile what follows a scaled dynamic axis."""
    scales = [
        new // old
        for old, new in zip(shape, new_shape)
        if isinstance(old, int) and isinstance(new, int) and new % old == 0 and new // old <= _LARGEST_SCALE
    ]
    return scales if len(scales) == len(shape) else None
