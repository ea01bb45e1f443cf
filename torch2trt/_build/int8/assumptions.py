"""What a fake-quantised model needs of Q/DQ layers, for `quirks.MISCOMPUTES_FAKE_QUANTIZATION`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Sequence

import torch
import torch.nn.functional as F

from ..._ir.environment import Environment
from ..._ir.quantization import HIGHEST, LOWEST
from ..._lower.layers import Tensor
from ..._lower.net import Net
from ..._lower.operators import Window
from ..probes import Assumption, Probe, first_doubt

_STEP, _CLIPPED = 0.26, (-8, 7)


def _probe(lowest_weight: int) -> Probe:
    """Clipping goes before a Q layer, which TensorRT may move, and kernels pad so few channels."""
    generator = torch.Generator().manual_seed(0)
    levels = torch.randint(-HIGHEST, HIGHEST, (3, 2, 2, 2), generator=generator, device="cpu")
    levels[:, 0, 0] = levels.new_tensor([lowest_weight, HIGHEST])
    steps = torch.tensor([0.01, 0.02, 0.03], dtype=torch.float32, device="cpu")
    weight, step = levels * steps[:, None, None, None], steps.new_tensor(_STEP)

    def add_layers(net: Net, a: Tensor, b: Tensor, c: Tensor) -> list[Tensor]:
        clipped = net.activation("CLIP", a, *(level * _STEP for level in _CLIPPED))
        y = net.convolve(net.quantized(clipped, step), weight, None, [Window(2)] * 2, 1, steps)
        return [y, net.quantized(b, step), net.quantized(net.activation("RELU", c), step)]

    def is_right(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
        pairs = zip(inputs, (_CLIPPED, (LOWEST, HIGHEST), (0, HIGHEST)))
        a, b, c = ((x.cpu().double() / _STEP).round().clamp(*ends) * _STEP for x, ends in pairs)
        wanted = F.conv2d(a, weight.double()), b, c
        return all(torch.allclose(y.cpu().double(), want, rtol=0, atol=1e-4) for y, want in zip(outputs, wanted))

    # Beyond both ends, and near no tie.
    spread = torch.linspace(-1, 1, 40, dtype=torch.float32, device="cpu")[
        torch.randperm(40, generator=generator, device="cpu")
    ]
    return Probe(
        add_layers, [[((spread * most).round() + 0.3).reshape(1, 2, 4, 5) * _STEP for most in (12, 200, 200)]], is_right
    )


KEEPS_ALL_LEVELS = Assumption("an INT8 convolution is exact with weights of -128", partial(_probe, LOWEST))
ROUNDS_AS_TORCH = Assumption("Q/DQ layers and an INT8 convolution give torch's results", partial(_probe, -HIGHEST))


def as_far_as_probes_show(env: Environment) -> Environment:
    if not first_doubt(env, [KEEPS_ALL_LEVELS]):
        return replace(env, lowest_weight=LOWEST)
    return replace(env, options=replace(env.options, rounds_in_floats=bool(first_doubt(env, [ROUNDS_AS_TORCH]))))
