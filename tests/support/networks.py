"""Reads a converted module's network."""

from torch2trt import _trt


def layer_types(converted):
    return [_trt.layer_type(layer) for layer in _trt.layers_of(converted.network)]


def computes_in_half(network):
    return _trt.library().float16 in [
        layer.get_output(0).dtype for layer in _trt.layers_of(network) if layer.num_outputs
    ]
