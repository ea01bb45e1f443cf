"""Stands in for TensorRT's calibrator, which TensorRT-RTX lacks."""

import contextlib

from torch2trt import _trt
from torch2trt._build import definition


def convolved(network):
    """The names of each convolution's input and output."""
    layers = [layer for layer in _trt.layers_of(network) if _trt.layer_type(layer) == "CONVOLUTION"]
    return [x.name for layer in layers for x in (layer.get_input(0), layer.get_output(0))]


def recorded_tables(patch):
    """The table that each build is given. A new one numbers the `convolved` tensors, in the place of their scales."""
    networks, tables, define = [], [], _trt.create_network

    def calibrating(builder, config, batches, algorithm, cache):
        if cache.read() is None:
            lines = (f"{name}: {n}\n" for n, name in enumerate(convolved(networks[0])))
            cache.write("heading\n" + "".join(lines), batches.peaks)
        tables.append(dict(line.split(": ") for line in cache.read().splitlines()[1:]))
        return contextlib.nullcontext()

    patch.setattr(_trt, "has_calibrator", lambda: True)
    patch.setattr(_trt, "create_network", lambda builder: networks.append(define(builder)) or networks[-1])
    patch.setattr(definition, "calibrating", calibrating)
    return tables
