"""Our own plugins, by the eager ops that specify them. Only a machine with a GPU can have added one."""

from __future__ import annotations

from typing import Any

import torch

from .._trt.plugins import layer_specification, specification
from .._trt.plugins.settings import KINDS, Layer, Nms, OfOneType, deserialised
from .table import computes


@computes("PLUGIN_V2")
def plugin(layer: Any, x: torch.Tensor, *others: torch.Tensor) -> list[torch.Tensor]:
    name = layer.plugin.plugin_type
    if name not in KINDS:
        raise NotImplementedError(f"The reference evaluator cannot compute {layer.name}, the plugin {name}.")
    settings = deserialised(name, bytes(layer.plugin.serialize()))
    if isinstance(settings, Layer):
        return layer_specification.results_of_the_plugin(settings, x, *others)
    assert isinstance(settings, OfOneType)
    if isinstance(settings, Nms):
        return specification.survivors(settings, x, *others)
    x = x.to("cuda", torch.float16 if settings.is_half else torch.float32)
    return [y.cpu() for y in specification.results(settings, x, others[0].shape[1:] if others else ())]
