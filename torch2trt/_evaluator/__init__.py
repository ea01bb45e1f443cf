"""The reference evaluator: reads a TensorRT network back and computes each layer on the CPU.

It knows nothing of converters or of the model. Each layer follows TensorRT's documentation and, where that is
silent, what TensorRT 8.5 was seen to do; never PyTorch's rule, or it would agree with eager by construction.
"""

from __future__ import annotations

from typing import Any, Mapping

import torch

from .. import _trt
from .._base.autocast import without_autocast
from .._trt.plugins.inner_engine import InnerEngine
from .._trt.plugins.library import INNER_ENGINE
from . import arithmetic, movement, parsed, plugins, resizing, windows  # noqa: F401 (they add layers)
from .loops import Choice, Loop, input_names, output_names, with_choices
from .table import LAYERS


class Evaluator:
    def __init__(self, network: Any, borrowed: object = None) -> None:
        """`borrowed` is whatever must stay alive for the network's weights to be readable."""
        self._network, self._borrowed = network, borrowed
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        self.input_dtypes = {tensor.name: _trt.from_trt_dtype(tensor.dtype) for tensor in inputs}
        self._output_names = [network.get_output(index).name for index in range(network.num_outputs)]
        self._layers = _needed_layers(network, self._output_names)
        self._last_reader = {name: layer for layer in self._layers for name in input_names(layer)}

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        tensors = {name: tensor.detach().cpu() for name, tensor in inputs.items()}
        with torch.no_grad(), without_autocast(), torch.device("cpu"):
            for layer in self._layers:
                tensors.update(_compute(layer, tensors))
                for name in input_names(layer):
                    if self._last_reader[name] is layer and name not in self._output_names:
                        tensors.pop(name, None)
        return {name: tensors[name].clone(memory_format=torch.contiguous_format) for name in self._output_names}


def _needed_layers(network: Any, wanted: list[str]) -> list[Any]:
    """In an order in which each comes after its inputs, which `set_input` can make differ from the network's."""
    layers = with_choices(_trt.layers_of(network))
    makers = {name: index for index, layer in enumerate(layers) for name in output_names(layer)}
    roots = [makers[name] for name in wanted] + [i for i, layer in enumerate(layers) if not output_names(layer)]
    ordered: dict[int, Any] = {}
    pending = roots[::-1]
    while pending:
        index = pending[-1]
        waiting = [makers[name] for name in input_names(layers[index]) if name in makers]
        waiting = [maker for maker in waiting if maker not in ordered]
        if waiting:
            pending.extend(waiting[::-1])
        else:
            ordered.setdefault(pending.pop(), _downcast(layers[index]))
    return list(ordered.values())


def _downcast(layer: Any) -> Any:
    if isinstance(layer, Loop):
        layer.body = list(map(_downcast, layer.body))
        return layer
    if isinstance(layer, Choice):
        return layer
    kind = _trt.layer_type(layer)
    if kind not in LAYERS:
        raise NotImplementedError(f"The reference evaluator cannot compute {layer.name}, a {kind} layer.")
    return _trt.downcast(layer)


def _compute(layer: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if isinstance(layer, (Loop, Choice)):
        return layer.run(tensors, _compute)
    inputs = [tensors[name] if name else None for name in input_names(layer)]
    # Half-precision layers are computed in float32, and their results rounded.
    widened = [x.float() if x is not None and x.dtype in (torch.float16, torch.bfloat16) else x for x in inputs]
    is_nested = _trt.layer_type(layer) == "PLUGIN_V2" and layer.plugin.plugin_type == INNER_ENGINE
    try:
        results = (_inner_engine if is_nested else LAYERS[_trt.layer_type(layer)])(layer, *widened)
    except (RuntimeError, IndexError) as error:
        raise RuntimeError(f"The layer {layer.name} cannot run on these inputs: {error}") from error
    outputs = _trt.results_of(layer)
    results = [results] if isinstance(results, torch.Tensor) else results
    return {out.name: result.to(_trt.from_trt_dtype(out.dtype)) for out, result in zip(outputs, results)}


def _inner_engine(layer: Any, *inputs: Any) -> list[torch.Tensor]:
    inner = InnerEngine.of(layer.plugin)
    evaluator = Evaluator(inner.network, inner.borrowed)
    count = inner.layout.operands
    given = [*inputs[:count], *(torch.zeros(x.shape[1]) for x in inputs[count:])]
    return list(evaluator({f"input {number}": x for number, x in enumerate(given)}).values())
