"""The op that observes and fake-quantises in one. It writes its scale even when it no longer observes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

fused: Any = torch.fused_moving_avg_obs_fake_quant


def traced(
    input: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> Any:
    """With the observer off, the scale follows from the range alone. So a constant can stand in for the input."""
    state = running_min, running_max, scale, zero_point
    settings = averaging_const, quant_min, quant_max, ch_axis, per_row_fake_quant, symmetric_quant
    if observer_on:
        return fused(input, observer_on, fake_quant_on, *state, *settings)
    if not fake_quant_on:
        return input.clone()
    copies = [x.clone() for x in (observer_on, fake_quant_on, *state)]
    channels = [len(scale) if per_row_fake_quant and axis == ch_axis else 1 for axis in range(input.ndim)]
    fused(scale.new_zeros(channels), *copies, *settings)
    scale, zero_point = copies[-2:]
    if per_row_fake_quant:
        return torch.fake_quantize_per_channel_affine(input, scale, zero_point, ch_axis, quant_min, quant_max)
    return torch.fake_quantize_per_tensor_affine(input, scale, zero_point, quant_min, quant_max)
