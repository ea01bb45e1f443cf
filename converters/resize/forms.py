"""Reads `F.interpolate`, and each ATen op behind it, into one description."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

from torch2trt._ir.graph import Node
from torch2trt._ir.ops import INTERPOLATE
from torch2trt._ir.sizes import Shape
from torch2trt._trt.plugins.settings import FILTERS, Resize

from .._vocabulary import Dim, Refused, Size, aten
from .coordinates import Axis
from .layer import Kind

_FAMILIES = {
    **{mode: mode for mode in ("nearest", "nearest-exact")},
    **dict.fromkeys(("linear", "bilinear", "trilinear"), "linear"),
    "bicubic": "cubic",
    "area": "area",
}


class Form(NamedTuple):
    kind: Kind
    axes: list[Axis]

    @property
    def size(self) -> list[Dim]:
        return [axis.target for axis in self.axes]

    @property
    def is_copy(self) -> bool:
        has_factor = any(axis.factor for axis in self.axes)
        always_resamples = self.kind.antialias or (self.kind.is_nearest and len(self.axes) != 2 and has_factor)
        return all(axis.source == axis.target for axis in self.axes) and not always_resamples

    @property
    def is_broadcast(self) -> bool:
        return all(axis.source == 1 for axis in self.axes) and not self.is_copy

    @property
    def has_dynamic_factor(self) -> bool:
        return any(isinstance(axis.factor, Size) for axis in self.axes)

    def plugin_settings(self, is_half: bool) -> Resize:
        absent = [0] * (3 - len(self.axes))
        depth, height, width = absent + [length if isinstance(length, int) else 0 for length in self.size]
        steps = absent + [1 / axis.factor if axis.factor else 0 for axis in self.axes]
        return Resize(is_half, FILTERS.index(str(self.kind)), self.axes[0].is_aligned, depth, height, width, *steps)


def form_of(node: Node) -> Form | None:
    """None unless the node is a resize that can be converted, with a fixed factor if it has one."""
    try:
        form = READERS[node.op](*node.args) if node.op in READERS and node.args[0].dtype.is_floating_point else None
    except Refused:
        return None
    return None if form and form.has_dynamic_factor else form


def _interpolate(
    x: Any, size: Shape, factors: Sequence[float] | None, recompute: bool, mode: str, aligned: bool, antialias: bool
) -> Form:
    if mode not in _FAMILIES:
        raise Refused(f"mode={mode!r} is not supported", f"The supported modes are {', '.join(_FAMILIES)}.")
    scales: Sequence[float | None] = factors or [None for _ in size]
    steps_by_lengths = recompute or aligned or mode == "area"
    axes = [
        Axis(
            number,
            source,
            target,
            aligned,
            None if isinstance(scale, Size) else scale,
            None if steps_by_lengths else scale,
        )
        for number, (source, target, scale) in enumerate(zip(x.shape[2:], size, scales), 2)
    ]
    return Form(Kind(_FAMILIES[mode], antialias), axes)


def _upsample_nearest(x: Any, size: Shape, *scales: float | None, kind: Kind) -> Form:
    return _upsample(x, size, False, *scales, kind=kind)


def _upsample(x: Any, size: Shape, aligned: bool, *scales: float | None, kind: Kind) -> Form:
    """The scales of these ops set the step, and have no bearing on the size."""
    factors = [scale if scale and scale > 0 and not aligned else None for scale in (*scales, None, None, None)]
    lengths = enumerate(zip(x.shape[2:], size, factors), 2)
    return Form(kind, [Axis(n, source, target, aligned, None, f) for n, (source, target, f) in lengths])


# Each takes its op's arguments.
READERS: dict[Any, Callable[..., Form]] = {
    INTERPOLATE: _interpolate,
    aten.upsample_bicubic2d.default: partial(_upsample, kind=Kind("cubic")),
    aten._upsample_bilinear2d_aa.default: partial(_upsample, kind=Kind("linear", antialias=True)),
    aten._upsample_bicubic2d_aa.default: partial(_upsample, kind=Kind("cubic", antialias=True)),
}
for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    READERS[getattr(aten, f"upsample_{_linear}{_rank}d").default] = partial(_upsample, kind=Kind("linear"))
    for _prefix, _family in (("upsample_nearest", "nearest"), ("_upsample_nearest_exact", "nearest-exact")):
        READERS[getattr(aten, f"{_prefix}{_rank}d").default] = partial(_upsample_nearest, kind=Kind(_family))
