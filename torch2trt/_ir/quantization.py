"""INT8 in a graph: the mark on values that go through Q/DQ layers, what calibration finds, and fake quantisation."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch

from .ops import define

aten: Any = torch.ops.aten
LOWEST, HIGHEST = -128, 127  # INT8's levels
OBSERVER_ADVICE = "Call model.apply(torch.ao.quantization.disable_observer) before converting."
INTEGER_ADVICE = (
    "If this model is the result of convert() or quantize_dynamic(), pass the one from before that step: "
    "a prepared model with fake quantisation, or a float model with int8_mode=True."
)

# An engine rounds `x` to a level times `step`. In PyTorch it stays as it is, so a simulation may round one at a time.
QUANTIZED = define(
    "quantized(Tensor x, float step) -> Tensor", lambda x, step: x.clone(), lambda x, step: torch.empty_like(x)
)


def is_of_a_quantized_model(op: Any) -> bool:
    """Whether it makes or takes the integer tensors that stand for floats once torch has converted a model."""
    name = op.overloadpacket.__name__
    return bool("quantized" in op.namespace or name.startswith(("quantize_per_", "dequantize")))


class Range(NamedTuple):
    """Of a tensor, on the calibration data."""

    limit: float  # the magnitude that gets the highest level
    means: Sequence[float] = ()  # of each channel
    peaks: Sequence[float] = ()  # each channel's largest magnitude
    error: float = 0.0  # the variance that its rounding gives the results, as a share of their largest value's square


class Ranges(NamedTuple):
    """By the origin of the node that reads the tensor. A product with none stays in floats."""

    of_products: Mapping[int, Range] = {}
    of_shortcuts: Mapping[int, Range] = {}  # the earlier of two convolutions that are added


class FakeQuantization(NamedTuple):
    """A call's arguments, in one order for all of torch's ops. `scale` and `zero_point` are numbers or tensors."""

    x: Any
    scale: Any
    zero_point: Any
    axis: int | None
    lowest: int
    highest: int
    is_learnable: bool = False  # its zero point is a float, which is rounded to a level
    is_enabled: Any = 1


FAKE_QUANTIZATIONS: dict[Any, Callable[..., FakeQuantization]] = {
    aten.fake_quantize_per_channel_affine_cachemask.default: FakeQuantization,
    aten.fake_quantize_per_tensor_affine_cachemask.default: (
        lambda x, scale, zero, low, high: FakeQuantization(x, scale, zero, None, low, high)
    ),
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: (
        lambda x, scale, zero, is_on, low, high: FakeQuantization(x, scale, zero, None, low, high, is_enabled=is_on)
    ),
    aten._fake_quantize_learnable_per_channel_affine.default: (
        lambda x, scale, zero, axis, low, high, *_: FakeQuantization(x, scale, zero, axis, low, high, True)
    ),
    aten._fake_quantize_learnable_per_tensor_affine.default: (
        lambda x, scale, zero, low, high, *_: FakeQuantization(x, scale, zero, None, low, high, True)
    ),
}
