"""Reads a converted module's network."""

import torch2trt


def layer_types(converted):
    network = converted.network
    return [torch2trt._trt.layer_type(network.get_layer(index)) for index in range(network.num_layers)]


def computes_in_half(network):
    layers = map(network.get_layer, range(network.num_layers))
    return torch2trt.trt.float16 in [layer.get_output(0).dtype for layer in layers]
