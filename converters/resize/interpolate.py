"""`F.interpolate`: one IResizeLayer wherever that gives the answer of torch's kernels, else a plugin or gathers."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch

from torch2trt import _trt
from torch2trt._build.probes import first_doubt, tried_on
from torch2trt._ir.sizes import evaluate
from torch2trt._trt import quirks
from torch2trt._trt.plugins.settings import Resize

from .. import plugin_routes
from .._vocabulary import Dim, Net, Refused, Size, Tensor, converter, larger
from ..pooling import adaptive_avg_pool
from . import assumptions, gathers
from .coordinates import Axis
from .forms import READERS, Form
from .layer import Kind, layer_form, picks_torchs_pixels

_DYNAMIC_FACTOR = "scale_factor is computed from a dynamic size"
_MOST_LENGTHS = 1 << 14
_LARGEST_SCALE = 32  # DLA's limit. From 41, torch's float32 step picks other pixels than a whole scale may.


@converter(*READERS)
def resize(net: Net, x: Tensor, *options: Any) -> Tensor:
    kind, axes = form = READERS[net.node.op](x, *options)
    if not x.dtype.is_floating_point and not (x.dtype == torch.uint8 and kind.is_nearest):
        raise Refused("eager CUDA does this only for floats", "Resize x.float() instead.")
    if form.is_copy:
        net.note_route("copy", "the size does not change")
        return x
    shape = [*x.shape[:2], *form.size]
    obstacle = _DYNAMIC_FACTOR if form.has_dynamic_factor else _obstacle_to_the_layer(net, x, axes, kind)
    if obstacle is None:
        net.note_route("layer", f"it samples where torch does, as probed on {tried_on(net.env)}")
        if not kind.is_nearest:
            net.env.assume_finite(net.node)
        return net.resize(x, shape, layer_form(kind, axes[0].is_aligned), _whole_scales(x.shape, shape))
    if _takes_the_plugin(net, x, form):
        plugin_routes.note(net, obstacle)
        is_spaced = x.dtype == torch.uint8 and quirks.CANNOT_PUT_PLUGINS_BETWEEN_BYTE_CASTS
        spaced = net.identity if is_spaced else lambda x: x
        (y,) = net.plugin(form.plugin_settings(x.dtype == torch.float16), spaced(x), form.size)
        return spaced(net.with_shape(y, shape))
    net.note_route("exact-layers", obstacle)
    if kind.family == "area":
        return adaptive_avg_pool(net, x, form.size)
    if kind.is_nearest:
        return gathers.nearest(net, x, axes, from_centres=kind.family == "nearest-exact")
    blend = gathers.antialiased if kind.antialias else gathers.blend
    return blend(net, x, axes, kind.family == "cubic")


def _takes_the_plugin(net: Net, x: Tensor, form: Form) -> bool:
    route = net.env.options.resize
    # One thread would add up a whole plane, where a reduction shares that out.
    is_a_mean = form.kind.family == "area" and all(axis.target in (1, axis.source) for axis in form.axes)
    if route == "exact-layers" or (route == "auto" and is_a_mean):
        return False
    work = [*x.shape[:2], *(larger(axis.source, axis.target) for axis in form.axes)]
    # With dynamic lengths, layers cannot antialias NaN and infinities at any size.
    is_needed = form.kind.antialias and any(isinstance(n, Size) for a in form.axes for n in (a.source, a.target))
    obstacle = plugin_routes.obstacle(net.env, Resize, None if is_needed else work)
    obstacle = _DYNAMIC_FACTOR if form.has_dynamic_factor else obstacle
    if obstacle and route == "plugin":
        raise Refused(f'resize="plugin" was passed, but {obstacle}')
    return not obstacle


def _obstacle_to_the_layer(net: Net, x: Tensor, axes: Sequence[Axis], kind: Kind) -> str | None:
    if (route := net.env.options.resize) != "auto":
        return f'resize="{route}" was passed'
    if net.node.location in net.env.options.unbuilt_resizes:
        return f"{_trt.version()} could not build the model with the resize layer"
    if kind.family == "area":
        return "the resize layer has no area mode"
    if kind.antialias and any(a.is_aligned or not net.is_at_most(a.source, a.target) for a in axes):
        return "the resize layer has no antialiasing"
    if not kind.is_nearest and (origin := net.env.non_finite_source(net.node)):
        return f"the resize layer blends NaN and infinities unlike torch, and they may come from {origin}"
    for axis in axes:
        if axis.factor or kind.family == "nearest-exact":
            pairs = _pairs_of_lengths(net, axis)
            if pairs is None:
                return f"axis {axis.number} has too many pairs of lengths to rule out those that the layer gets wrong"
            for source, target in pairs:
                if not picks_torchs_pixels(kind, source, target, axis.factor, len(axes)):
                    return f"the resize layer samples elsewhere than torch from {source} to {target} pixels"
    return first_doubt(net.env, assumptions.of_the_resize_layer(kind, len(axes), x.dtype))


def _pairs_of_lengths(net: Net, axis: Axis) -> list[tuple[int, int]] | None:
    shortest, longest = net.extremes(axis.source)
    if longest - shortest > _MOST_LENGTHS:  # trying each would take time with the square of their number
        return [(longest, int(longest * axis.scale))] if axis.scale and float(axis.scale).is_integer() else None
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
    """DLA takes only scales, and only fixed shapes. Dynamic ones get none, for `quirks.CANNOT_SCALE_DYNAMIC_AXES`."""
    scales = [
        new // old
        for old, new in zip(shape, new_shape)
        if isinstance(old, int) and isinstance(new, int) and new % old == 0 and new // old <= _LARGEST_SCALE
    ]
    return scales if len(scales) == len(shape) else None
