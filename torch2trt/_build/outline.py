"""Reads a finished network back as digests, which tell whether another differs from it in more than its weights.

It asks each layer for all that it has, so it also sees what a converter has made of a weight's values.
"""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import numpy as np

from .. import _trt
from .._base.errors import ConversionError
from .._trt.plugins.inner_engine import InnerEngine
from .._trt.plugins.library import INNER_ENGINE

_TEXTS = ("message",)  # an assertion's has a path and a line, which may move


class Layer(NamedTuple):
    name: str
    form: str  # covers its type, settings, operands and precision, and the count and type of its weights
    weights: dict[str, str]  # by the attribute that holds them


def outline(network: Any) -> list[Layer]:
    layers = _trt.layers_of(network)
    tensors = [*map(network.get_input, range(network.num_inputs))]
    tensors += [y for layer in layers for y in _trt.results_of(layer)]
    places = {tensor.name: place for place, tensor in enumerate(tensors)}
    with _trt.muted():
        return [_described(layer, places) for layer in layers]


def _described(layer: Any, places: dict[str, int]) -> Layer:
    operands = [x and places[x.name] for x in map(layer.get_input, range(layer.num_inputs))]
    results = [(y.dtype.name, y.is_network_output and y.name) for y in _trt.results_of(layer)]
    precision = getattr(layer, "precision_is_set", False) and layer.precision.name
    form, weights = [_trt.layer_type(layer), operands, results, precision], {}
    try:
        for name, member in sorted(vars(type(_trt.downcast(layer))).items()):
            value = _setting(layer, name) if isinstance(member, property) and name not in _TEXTS else None
            if isinstance(value, np.ndarray):
                weights[name] = _digest(value.data)
                form.append((name, str(value.dtype), value.size))
            elif value is not None:
                form.append((name, value))
    except (StopIteration, TypeError) as error:  # only a custom converter adds such a layer
        raise ConversionError(
            f"The settings of the layer {layer.name} cannot be read back, so a refit could not tell if they have "
            "changed. Convert without refittable."
        ) from error
    return Layer(layer.name, _digest(repr(form).encode()), weights)


def _setting(layer: Any, name: str) -> object:
    """None if it is not set, or an operand has taken its place."""
    try:
        value = getattr(layer, name)
        if value is None or isinstance(value, (int, float, str)):
            return value
        if isinstance(value, (np.ndarray, _trt.library().Weights)):
            return _trt.read_weights(value) if value.size else None
        if hasattr(value, "__len__"):
            return [value[place] for place in range(len(value))]
    except ValueError:  # for a length of -1
        return None
    return value.name if hasattr(value, "name") else _of_plugin(value)  # enumerations and loops have names


def _of_plugin(plugin: Any) -> object:
    if not hasattr(plugin, "serialize"):
        raise TypeError(f"A {type(plugin).__name__} does not show what it holds.")
    if plugin.plugin_type == INNER_ENGINE:  # no two builds give the same bytes
        return [(layer.form, layer.weights) for layer in outline(InnerEngine.of(plugin).network)]
    return plugin.plugin_type, plugin.plugin_version, _digest(plugin.serialize())


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:20]
