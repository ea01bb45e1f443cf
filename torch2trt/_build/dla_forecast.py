"""Says which of a network's layers a DLA would take. With none to ask, it goes by NVIDIA's limits for Orin."""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Iterable, Sequence

from .. import _trt
from .._base.errors import ConversionError
from .._lower import Step
from .._trt.dla import is_dla
from .definition import Definition
from .dla import Placement

_NO_WORK = ("CONSTANT", "CAST", "IDENTITY", "QUANTIZE", "DEQUANTIZE")  # they become weights, or a choice of precision
_MOST_BATCH, _MOST_LENGTH = 4096, 8192


def forecast(made: Definition, placement: Placement) -> str:
    """Raises if a layer would need the GPU, and may not fall back to it."""
    if not made.steps:
        return "An ONNX model's layers are not listed for the DLA."
    has_dla = made.request.placement is not None
    layers = {step.layers: _working(made.network, step) for step in made.steps}
    steps = [step for step in made.steps if layers[step.layers]]

    def obstacle(step: Step) -> str:
        if not is_dla(placement.device_of(step.location.submodule)):
            return ""
        if has_dla:
            return "" if all(map(made.config.can_run_on_DLA, layers[step.layers])) else "TensorRT says so"
        is_rounded = step.is_rounded or made.request.calibration
        return next(filter(None, map(_why_not, layers[step.layers])), "" if is_rounded else "it computes in float32")

    obstacles = list(map(obstacle, steps))
    on_it = [not why and is_dla(placement.device_of(step.location.submodule)) for step, why in zip(steps, obstacles)]
    names = [_name(step) for step in steps]
    width = max(map(len, names), default=0)
    lines = [
        f"  {'DLA' if is_on else 'GPU'}  {name:{width}}  {why}".rstrip()
        for name, is_on, why in zip(names, on_it, obstacles)
    ]
    parts = sum(is_on for is_on, _ in itertools.groupby(on_it))
    source = "TensorRT's word" if has_dla else "NVIDIA's documented limits for Orin, since this machine has none"
    text = "\n".join(
        [f"A DLA would take {sum(on_it)} of {len(steps)} operations, in {parts} run(s), by {source}.", *lines]
    )
    if any(obstacles) and not placement.falls_back:
        raise ConversionError(f"{text}\nWith gpu_fallback=False, the build would fail.")
    return text


def _name(step: Step) -> str:
    place = step.location
    return f"{place.submodule or f'line {place.line}'}: {getattr(step.op, 'overloadpacket', step.op).__name__}"


def _working(network: Any, step: Step) -> list[Any]:
    return [layer for layer in map(network.get_layer, step.layers) if _trt.layer_type(layer) not in _NO_WORK]


def _why_not(layer: Any) -> str:
    kind = _trt.layer_type(layer)
    if kind not in _LIMITS:
        return f"it has no {kind} layer"
    for x in (layer.get_input(0), layer.get_output(0)):
        shape = tuple(x.shape)
        if x.dtype.name not in ("FLOAT", "HALF", "INT8"):
            return f"it has no {x.dtype.name.lower()}"
        if len(shape) < 4:
            return f"it takes only images, with 4 or more axes, not {list(shape)}"
        if not _within(shape[-3:], 1, _MOST_LENGTH) or math.prod(shape[:-3]) > _MOST_BATCH:
            return f"it takes images of up to {_MOST_LENGTH} along an axis, not {list(shape)}"
    _trt.downcast(layer)
    return next((f"it takes only {limit}" for limit, holds in _LIMITS[kind](layer).items() if not holds), "")


def _within(numbers: Iterable[float], least: int, most: int) -> bool:
    return all(least <= number <= most for number in tuple(numbers))


def _paddings(layer: Any) -> tuple[int, ...]:
    return (*layer.pre_padding, *layer.post_padding)


def _convolution(layer: Any) -> dict[str, bool]:
    kernel = tuple(layer.kernel_size_nd)
    return {
        "2-D kernels of up to 32": len(kernel) == 2 and _within(kernel, 1, 32),
        "strides of up to 8": _within(layer.stride_nd, 1, 8),
        "dilations of up to 32": _within(layer.dilation_nd, 1, 32),
        "padding that is less than the kernel": all(0 <= pad < size for pad, size in zip(_paddings(layer), kernel * 2)),
    }


def _deconvolution(layer: Any) -> dict[str, bool]:
    kernel = tuple(layer.kernel_size_nd)
    is_plain = layer.num_groups == 1 and _within(layer.dilation_nd, 1, 1) and not any(_paddings(layer))
    return {
        "2-D kernels and strides of up to 32": len(kernel) == 2 and _within((*kernel, *layer.stride_nd), 1, 32),
        "transposed convolutions with no groups, dilation or padding": is_plain,
    }


def _pooling(layer: Any) -> dict[str, bool]:
    return {
        "2-D windows of up to 8": len(layer.window_size_nd) == 2 and _within(layer.window_size_nd, 1, 8),
        "strides of up to 16": _within(layer.stride_nd, 1, 16),
        "padding of up to 7": _within(_paddings(layer), 0, 7),
    }


def _resize(layer: Any) -> dict[str, bool]:
    scales, most = list(layer.scales), {"NEAREST": 32, "LINEAR": 4}.get(layer.resize_mode.name, 0)
    is_whole = len(scales) == 4 and scales[:2] == [1, 1] and all(scale % 1 == 0 for scale in scales)
    return {"whole factors, of up to 32 for nearest and 4 for bilinear": is_whole and _within(scales, 1, most)}


def _slice(layer: Any) -> dict[str, bool]:
    before, after = layer.get_input(0).shape, layer.get_output(0).shape
    is_plain = layer.num_inputs == 1 and len(before) == 4 and before[0] == after[0]
    return {"fixed slices inside an image": is_plain and layer.mode.name in ("DEFAULT", "STRICT_BOUNDS")}


def _among(chosen: Any, names: Sequence[str]) -> dict[str, bool]:
    return {f"{', '.join(names)}, not {chosen.name}": chosen.name in names}


_LIMITS: dict[str, Callable[[Any], dict[str, bool]]] = {
    "CONVOLUTION": _convolution,
    "DECONVOLUTION": _deconvolution,
    "POOLING": _pooling,
    "RESIZE": _resize,
    "SLICE": _slice,
    "ACTIVATION": lambda layer: _among(layer.type, ["RELU", "SIGMOID", "TANH", "CLIP", "LEAKY_RELU"]),
    "ELEMENTWISE": lambda layer: _among(layer.op, ["SUM", "SUB", "PROD", "MAX", "MIN", "DIV", "POW"]),
    "UNARY": lambda layer: _among(layer.op, ["ABS"]),
    "CONCATENATION": lambda layer: {"joins along the channels": layer.axis == len(layer.get_output(0).shape) - 3},
    "SHUFFLE": lambda layer: {"views that keep the batch": layer.get_input(0).shape[0] == layer.get_output(0).shape[0]},
    **{kind: lambda _: {} for kind in ("SCALE", "PARAMETRIC_RELU", "SOFTMAX")},
}
