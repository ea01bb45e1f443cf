"""Q/DQ layers, for a TensorRT that has no calibrator."""

from __future__ import annotations

from dataclasses import replace

import torch

from .. import _trt
from .layers import Tensor
from .views import Views

LARGEST_STEP = 127


class Quantizing(Views):
    def quantized(self, x: Tensor, limits: torch.Tensor, axis: int = 0) -> Tensor:
        """`limits` are the magnitudes that INT8's ends stand for: one, or one for each place along `axis`."""
        scales = self.constant((limits.float() / LARGEST_STEP).clamp(min=torch.finfo(x.dtype).tiny).to(x.dtype))
        handle, steps = self.handle(x), {self.network.add_quantize: torch.int8, self.network.add_dequantize: x.dtype}
        for add, dtype in steps.items():
            layer = add(handle, self.handle(scales), _trt.to_trt_dtype(dtype))
            layer.axis = axis
            self.finish(layer)
            handle = layer.get_output(0)
        return replace(self.with_shape(self.wrap(handle, x.dtype), x.shape), is_quantized=True)

    def _quantized_weights(self, weight: torch.Tensor, dtype: torch.dtype, axis: int) -> Tensor:
        limits = weight.detach().abs().movedim(axis, 0).flatten(1).amax(1)
        return self.quantized(self.constant(weight.to(dtype)), limits, axis)
