"""What a fake-quantised model needs of Q/DQ layers, and calibrated ones can do without."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import torch
import torch.nn.functional as F

from ..._ir.environment import Environment
from ..._ir.quantization import HIGHEST, LOWEST
from ..._lower.layers import Tensor
from ..._lower.net import Net
from ..._lower.operators import Window
from ..probes import Assumption, Probe, first_doubt

_STEP = 0.26


def _probe() -> Probe:
    """It has no pointwise layer, since TensorRT 8.5 takes 40 s to compile one for INT8."""
    generator = torch.Generator().manual_seed(0)
    levels = torch.randint(-HIGHEST, HIGHEST, (3, 2, 2, 2), generator=generator, device="cpu")
    levels[:, 0, 0] = levels.new_tensor([LOWEST, HIGHEST])
    steps = torch.tensor([0.01, 0.02, 0.03], dtype=torch.float32, device="cpu")
    weight, step = levels * steps[:, None, None, None], steps.new_tensor(_STEP)

    def add_layers(net: Net, x: Tensor) -> list[Tensor]:
        return [net.convolve(net.quantized(x, step), weight, None, [Window(2)] * 2, 1, steps)]

    def is_right(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
        rounded = (inputs[0].cpu().double() / _STEP).round().clamp(LOWEST, HIGHEST) * _STEP
        return torch.allclose(outputs[0].cpu().double(), F.conv2d(rounded, weight.double()), rtol=0, atol=1e-3)

    # Beyond both ends, and near no tie. One level moves a result by over 2e-3.
    spread = torch.linspace(-200, 200, 40, dtype=torch.float32, device="cpu").round() + 0.3
    x = spread[torch.randperm(40, generator=generator, device="cpu")].reshape(1, 2, 4, 5) * _STEP
    return Probe(add_layers, [[x]], is_right)


ROUNDS_AS_TORCH = Assumption("Q/DQ layers and an INT8 convolution keep all of torch's 256 levels", _probe)


def as_far_as_probes_show(env: Environment) -> Environment:
    return replace(env, options=replace(env.options, rounds_in_floats=bool(first_doubt(env, [ROUNDS_AS_TORCH]))))
