"""The configuration of DeepStream's nvinfer element. It follows NVIDIA's documents, and no DeepStream has run it."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch

from ..._ir.pixels import Scaling
from ..._ir.ports import Input
from ..._ir.signature import Signature
from . import folder

_NETWORK_MODES = {"int8": 1, "half": 2}  # otherwise 0
_RGB, _BGR, _GREY = range(3)
_NOT_PARSED = 100  # the network type whose outputs are left to the application
_MOST_FRAMES = 1024


def config(signature: Signature | None, scaling: Scaling, has_plugins: bool) -> str:
    if signature is None or not signature.output_shapes:
        raise _refusal("this engine does not record its tensors. Convert the model with this torch2trt")
    if signature.state:
        raise _refusal("it cannot carry the model's state")
    image = check_inputs(signature.inputs, scaling)
    _check_outputs(signature, image)
    _, channels, height, width = image.max_shape
    frames = min(image.max_shape[0], _MOST_FRAMES) if signature.mixes_rows == "" else 1
    signature.check_shapes([(frames, channels, height, width)])
    # Every frame lies between these two, so the limits hold with no check.
    extremes = scaling.applied(np.array([[0] * channels, [255] * channels]))
    if (limit := signature.limits.get(image.name)) and (largest := np.abs(extremes).max()) > limit.magnitude:
        raise _refusal(f"this scaling reaches {largest:.6g}, and {image.name} must be {limit}. Convert on such values")
    mean, std = scaling.by_channel(channels)
    properties: dict[str, Any] = {
        "gie-unique-id": 1,
        "process-mode": 1,
        "model-engine-file": folder.ENGINE,
        **({"custom-lib-path": folder.PLUGINS} if has_plugins else {}),
        **({"enable-dla": 1, "use-dla-core": signature.dla_core} if signature.dla_core else {}),
        "network-mode": _NETWORK_MODES.get(signature.precision or "", 0),
        "batch-size": frames,
        "infer-dims": f"{channels};{height};{width}",
        "model-color-format": _GREY if channels == 1 else _BGR if scaling.bgr else _RGB,
        "net-scale-factor": _decimal(scaling.scale / std[0]),
        "offsets": ";".join(map(_decimal, mean / scaling.scale)),
        "network-type": _NOT_PARSED,
        "output-tensor-meta": 1,
    }
    heading = "# Written by torch2trt from NVIDIA's documents for Gst-nvinfer. NOT RUN in DeepStream.\n[property]\n"
    return heading + "".join(f"{key}={value}\n" for key, value in properties.items())


def check_inputs(ports: Sequence[Input], scaling: Scaling) -> Input:
    """What can be told before a build. Gives the image."""
    image, shown = ports[0], ", ".join(map(str, ports))
    if len(ports) > 1 or image.dtype != torch.float32 or len(image.max_shape) != 4 or image.max_shape[1] not in (1, 3):
        raise _refusal(f"it gives one float32 image, as [batch, 1 or 3, height, width], and the model takes {shown}")
    if image.min_shape[0] != 1 or image.dynamic_axes.keys() - {0}:
        raise _refusal(f"it needs a batch that starts at 1 and other axes that are fixed, and the model takes {shown}")
    if len(set(scaling.by_channel(image.max_shape[1])[1])) > 1:
        raise _refusal("it has one factor for all channels, and the std differs. Divide by the std in the model")
    return image


def _check_outputs(signature: Signature, image: Input) -> None:
    """nvinfer cuts each output along axis 0, and sizes its buffer so."""
    if signature.index_sites or signature.overflow_sites or any(port.trims for port in signature.outputs):
        raise _refusal("the engine has flags or counts for the whole batch, and each output must have a row per frame")
    for port, shape in zip(signature.outputs, signature.output_shapes):
        if not shape or (shape[0] != image.dynamic_axes.get(0, 1) and signature.mixes_rows != ""):
            raise _refusal(f"axis 0 of {port.name}, {shape}, is not the batch. Give the result that axis")


def _decimal(number: float) -> str:
    return np.format_float_positional(number, precision=12, fractional=False, trim="0")


def _refusal(reason: str) -> ValueError:
    return ValueError(f"DeepStream's nvinfer cannot run this engine: {reason}.")
