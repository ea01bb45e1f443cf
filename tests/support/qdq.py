"""Reads the Q/DQ layers back out of a network."""

from torch2trt import _trt


def _makers(converted):
    return {layer.get_output(0).name: layer for layer in _trt.layers_of(converted.network) if layer.num_outputs}


def sources(converted, kind):
    """For each layer of a type, the types of those that make its inputs."""
    makers = {name: _trt.layer_type(layer) for name, layer in _makers(converted).items()}
    layers = [layer for layer in _trt.layers_of(converted.network) if _trt.layer_type(layer) == kind]
    return [[makers.get(layer.get_input(n).name) for n in range(layer.num_inputs)] for layer in layers]


def in_int8(converted):
    """For each convolution, whether its activations and its weights both come through Q/DQ layers."""
    return [kinds == ["DEQUANTIZE"] * 2 for kinds in sources(converted, "CONVOLUTION")]


def steps(converted):
    """The scales of each Q layer."""
    makers = _makers(converted)
    scales = [layer.get_input(1).name for layer in makers.values() if _trt.layer_type(layer) == "QUANTIZE"]
    return [_trt.read_weights(_trt.downcast(makers[name]).weights).tolist() for name in scales]
