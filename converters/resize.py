"""`F.interpolate`, as one IResizeLayer wherever that gives the answer of torch's CUDA kernels."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch

from torch2trt._capture.whole_ops import INTERPOLATE
from torch2trt._sizes import evaluate

from ._vocabulary import Dim, Net, Refused, Size, Tensor, converter

_LAYER_MODES = {"nearest": "NEAREST", "linear": "LINEAR", "bilinear": "LINEAR", "trilinear": "LINEAR"}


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
    if mode not in _LAYER_MODES:
        raise Refused(f"mode={mode!r} is not supported", f"The supported modes are {', '.join(_LAYER_MODES)}.")
    if antialias:
        raise Refused("antialias=True is not supported")
    if not x.dtype.is_floating_point and (x.dtype, mode) != (torch.uint8, "nearest"):
        raise Refused(f"mode={mode!r} is supported only for floats", "Resize x.float() instead.")
    for length, new_length, factor in zip(x.shape[2:], size, factors or ()):
        _check_length(net, length, new_length, factor)
        if not (recompute or align_corners):
            _check_step(net, length, factor, mode)
    coordinates = "ASYMMETRIC" if mode == "nearest" else "ALIGN_CORNERS" if align_corners else "HALF_PIXEL"
    return net.resize(x, net.result_shape, _LAYER_MODES[mode], coordinates)


def _check_length(net: Net, length: Dim, new_length: Dim, factor: float) -> None:
    """torch truncates length * factor in double, which the engine's fraction does not always match."""
    if isinstance(length, Size):
        grid, _ = net.ranges.grid(length)
        lengths = evaluate(length, grid)
        wrong = lengths[(lengths * factor).astype(np.int64) != evaluate(new_length, grid)]
        if len(wrong):
            raise Refused(
                f"scale_factor={factor} rounds the length {wrong[0]} differently in an engine",
                "Pass size=, computed with //.",
            )


def _check_step(net: Net, length: Dim, factor: float, mode: str) -> None:
    """Between output pixels torch steps by 1 / factor, and the layer by input length / output length."""
    torch_step = np.float32(1 / factor)
    for source in net.ranges.values(length):
        target = int(source * factor)
        layer_step = np.float32(source) / np.float32(max(target, 1))
        if torch_step == layer_step or source == 1:
            continue
        if mode != "nearest" or (_nearest(source, target, torch_step) != _nearest(source, target, layer_step)).any():
            raise Refused(
                f"with scale_factor={factor} and a length of {source}, torch samples at other places than "
                "TensorRT's resize layer can",
                "Pass size= or recompute_scale_factor=True, which shifts the model's own result slightly.",
            )


def _nearest(source: int, target: int, step: np.float32) -> np.typing.NDArray[np.int64]:
    indices: np.typing.NDArray[np.int64] = (np.arange(target, dtype=np.float32) * step).astype(np.int64)
    return indices.clip(max=source - 1)
