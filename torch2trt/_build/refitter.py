"""Gives a copy of an engine the weights of a network that is otherwise the one it was built from."""

from __future__ import annotations

import re
from typing import Any, Sequence

from .. import _trt
from .._base.errors import BuildError
from .._runtime import Engine
from .._trt import layer_names, quirks
from .outline import Layer

# A refitter knows weights by their layer and role. The attributes that hold them:
_ATTRIBUTES = {"KERNEL": "kernel", "BIAS": "bias", "CONSTANT": "weights", "SHIFT": "shift", "SCALE": "scale"}
_SKIPPED = re.compile(r"Skipping refitting .* _(\d+)_constant")


def refitted(engine: Engine, held: Sequence[Layer], network: Any, wanted: Sequence[Layer], messages: list[str]) -> Any:
    """A serialised engine. `held` and `wanted` outline the engine's network and `network`."""
    plan = engine.handle.serialize()
    copy = Engine(plan).load(engine.device).handle
    refitter = _trt.library().Refitter(copy, _trt.logger())
    places = {layer.name: place for place, layer in enumerate(held)}
    changed = [
        (old.name, attribute)
        for old, new in zip(held, wanted)
        for attribute, digest in new.weights.items()
        if digest != old.weights[attribute]
    ]
    listed, reached = _by_attribute(refitter.get_all()), _reached(network)
    _refuse([name for name, each in changed if (name, each) not in listed or places[name] not in reached])
    arrays = []  # the refitter only borrows them

    def give(name: str, attribute: str) -> bool:
        arrays.append(_trt.read_weights(getattr(_trt.downcast(network.get_layer(places[name])), attribute)))
        return bool(refitter.set_weights(name, listed[name, attribute], _trt.borrowed_weights(arrays[-1])))

    is_taken = all(give(*each) for each in changed)
    # Those are missing that were fused with one that has changed.
    is_taken = is_taken and all(give(*each) for each in _by_attribute(refitter.get_missing()))
    if not (is_taken and refitter.refit_cuda_engine() and (result := copy.serialize()) is not None):
        raise BuildError(f"{_trt.version()} did not take the weights:{_trt.quoted(messages)}")
    skipped = set(_SKIPPED.findall("\n".join(messages)))
    _refuse([name for name, _ in changed if skipped.intersection(layer_names.numbers_in(name))])
    return result


def _by_attribute(listing: tuple[Sequence[str], Sequence[Any]]) -> dict[tuple[str, str], Any]:
    return {(name, _ATTRIBUTES[role.name]): role for name, role in zip(*listing) if role.name in _ATTRIBUTES}


def _reached(network: Any) -> set[int]:
    """The places of the layers whose weights a refitter that lists them does change."""
    layers = _trt.layers_of(network)
    if not quirks.SKIPS_COMPILED_WEIGHTS_IN_A_REFIT:
        return set(range(len(layers)))
    pooled = {layer.get_input(0).name for layer in layers if _trt.layer_type(layer) == "POOLING"}
    return {
        place
        for place, (layer, kind) in enumerate(zip(layers, map(_trt.layer_type, layers)))
        if kind in ("CONVOLUTION", "DECONVOLUTION") or (kind == "CONSTANT" and layer.get_output(0).name in pooled)
    }


def _refuse(built_in: Sequence[str]) -> None:
    if built_in:
        raise BuildError(f"A constant has changed that {_trt.version()} builds into the engine: {built_in[0]}.")
