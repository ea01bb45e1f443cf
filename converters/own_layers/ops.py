"""The op that stands for one of our layers' plugins, and its converter."""

from __future__ import annotations

from dataclasses import replace

import torch

from torch2trt._ir.ops import define
from torch2trt._trt.plugins.layer_specification import joined
from torch2trt._trt.plugins.settings import Attention, Layer, LayerNorm

from .. import plugin_routes
from .._vocabulary import Net, Precision, Tensor, converter

# Its values have the dtypes that they have in the engine. But for attention, the last two are weights and a bias.
OWN_LAYER = define("own_layer(Tensor[] operands, Any settings) -> Tensor[]", None, None)


@converter(OWN_LAYER, precision=Precision.HALF)
def own_layer(net: Net, operands: list[Tensor], settings: Layer) -> list[Tensor | None]:
    if isinstance(settings, LayerNorm):
        settings = replace(settings, gives_half=net.is_used(0), gives_float=net.is_used(1))
    net.env.assume_finite(net.node)  # a first layer rounds the model's input to half by itself
    net.once(settings.name, lambda: plugin_routes.note(net, f"{settings.name} runs it, and the layers like it"))
    if not isinstance(settings, Attention):
        weights, bias = (x.constant for x in operands[-2:])
        assert weights is not None and bias is not None
        operands = [*operands[:-2], net.constant(joined(weights, bias))]
    floats = sum(1 << place for place, x in enumerate(operands) if x.dtype == torch.float32)
    settings = replace(settings, inputs=len(operands), floats=floats)
    made = {y.dtype: y for y in net.plugin(settings, operands[0], others=operands[1:], shape=net.result_shape)}
    return [made.get(y.dtype) for y in net.node.outputs]
