"""The mark on activations that go through Q/DQ layers, and the fake quantisation that those cannot express."""

from __future__ import annotations

import math
from typing import Any

import torch

from torch2trt._ir.quantization import FAKE_QUANTIZATIONS, OBSERVER_ADVICE, QUANTIZED

from ._vocabulary import Net, Precision, Refused, Tensor, aten, axis_of, converter


@converter(QUANTIZED, precision=Precision.HALF)
def quantized(net: Net, x: Tensor, step: float) -> Tensor:
    net.env.assume_finite(net.node)
    return net.quantized(x, torch.tensor(step, dtype=torch.float32, device="cpu"))


@converter(*FAKE_QUANTIZATIONS, precision=Precision.FLOAT32)
def fake_quantize(net: Net, *args: Any) -> list[Tensor | None]:
    """Eager multiplies by the scale's reciprocal, and adds a zero point that is a float before it rounds."""
    x, scale, zero, axis, lowest, highest, is_learnable, is_enabled = FAKE_QUANTIZATIONS[net.node.op](*args)
    if isinstance(is_enabled, Tensor) and (is_enabled.constant is None or not is_enabled.constant.all()):
        raise Refused("it may be switched off")
    if net.meets_non_finite():
        reason = "torch's kernels disagree on the level of NaN or an infinity. Call nan_to_num first. One is rounded"
        net.fail_where(net.is_beyond(x, math.inf), reason)
    shifts_first = isinstance(zero, Tensor) and zero.dtype.is_floating_point and not is_learnable

    def aligned(value: Any) -> Tensor:
        tensor = net.cast(value, torch.float32)
        return net.reshape(tensor, []) if axis is None else net.along(tensor, axis_of(x, axis), x.ndim)

    scale, zero = aligned(scale), aligned(zero)
    if is_learnable:
        zero = net.clip(net.unary("ROUND", zero), lowest, highest)
    levels = net.mul(x, net.div(1.0, scale) if scale.constant is None else net.constant(1 / scale.constant))
    levels = net.unary("ROUND", net.add(levels, zero)) if shifts_first else net.add(net.unary("ROUND", levels), zero)
    return [net.mul(net.sub(net.clip(levels, lowest, highest), zero), scale), None]


@converter(aten._fused_moving_avg_obs_fq_helper_functional.default)
def observe(net: Net, *args: Any) -> Tensor:
    raise Refused("its observer is on, so each call changes its scale", OBSERVER_ADVICE)
