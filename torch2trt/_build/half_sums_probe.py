"""Finds out whether this machine's TensorRT adds half-precision products in half."""

from __future__ import annotations

from typing import Sequence

import torch
import torch.nn.functional as F

from .._lower.layers import Tensor
from .._lower.net import Net
from .._lower.operators import Window
from .._trt import quirks
from . import probes

# Channels in and out, window and image. The builder picks a kernel for each shape, so these are a backbone's.
_CONVOLUTIONS = [(64, 64, 3, 56), (512, 512, 3, 7), (1024, 256, 1, 14)]
_ROWS, _DEPTH, _COLUMNS = 128, 2048, 512
_TOLERATED = 1.5  # times the error of rounding the exact result. Added in half, the shortest sum has 4 times it.


def adds_in_half() -> bool:
    """TensorRT 8 is known to, whichever kernels a probe would get. A probe that cannot run shows nothing better."""
    return bool(quirks.ADDS_IN_HALF) or not probes.verdict_on(ADDS_IN_FLOAT32, on_gpu=True)


def _long_sums() -> probes.Probe:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int, terms: int = 1) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").mul(terms**-0.5).half()

    kernels = [noise(out, depth, size, size, terms=depth * size**2) for depth, out, size, _ in _CONVOLUTIONS]
    images = [noise(1, depth, side, side) for depth, _, _, side in _CONVOLUTIONS]
    matrices = noise(_ROWS, _DEPTH), noise(_DEPTH, _COLUMNS, terms=_DEPTH)

    def add_layers(net: Net, a: Tensor, b: Tensor, *images: Tensor) -> list[Tensor]:
        convolved = [
            net.convolve(x, kernel, None, [Window(size, padding=size // 2) for size in kernel.shape[2:]], groups=1)
            for x, kernel in zip(images, kernels)
        ]
        return [net.matmul(a, b), *convolved]

    def is_right(inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> bool:
        exact = [matrices[0].double() @ matrices[1].double()]
        exact += [F.conv2d(x.double(), w.double(), padding=w.shape[2] // 2) for x, w in zip(images, kernels)]
        return all(
            (y.cpu().double() - wanted).norm() <= _TOLERATED * (wanted.float().half().double() - wanted).norm()
            for y, wanted in zip(outputs, exact)
        )

    return probes.Probe(add_layers, [[*matrices, *images]], is_right)


ADDS_IN_FLOAT32 = probes.Assumption("float16 convolutions and matrix products are added up in float32", _long_sums)
