"""Gives a copy of an engine the weights of a network that is otherwise the one it was built from."""

from __future__ import annotations

from typing import Any, Sequence

from .. import _trt
from .._base.errors import BuildError
from .outline import Layer

# A refitter knows weights by their layer and role. The attributes that hold them:
_ATTRIBUTES = {"KERNEL": "kernel", "BIAS": "bias", "CONSTANT": "weights", "SHIFT": "shift", "SCALE": "scale"}


def refit(handle: Any, held: Sequence[Layer], network: Any, wanted: Sequence[Layer], messages: list[str]) -> None:
    """`held` and `wanted` outline the engine's network and `network`. An error leaves the engine unusable."""
    refitter = _trt.library().Refitter(handle, _trt.logger())
    places = {layer.name: place for place, layer in enumerate(held)}
    listed = {(name, _ATTRIBUTES.get(role.name)): role for name, role in zip(*refitter.get_all())}
    changed = [
        (old.name, attribute)
        for old, new in zip(held, wanted)
        for attribute, digest in new.weights.items()
        if digest != old.weights[attribute]
    ]
    if fixed := [name for name, attribute in changed if (name, attribute) not in listed]:
        raise BuildError(f"{_trt.version()} has built the weights of the layer {fixed[0]} into the engine.")
    arrays = []  # the refitter only borrows them

    def give(name: str, attribute: str) -> bool:
        arrays.append(_trt.read_weights(getattr(_trt.downcast(network.get_layer(places[name])), attribute)))
        return bool(refitter.set_weights(name, listed[name, attribute], _trt.borrowed_weights(arrays[-1])))

    # All, since those that were fused with one that has changed are needed too.
    given = [give(old.name, each) for old in held for each in old.weights if (old.name, each) in listed]
    if not (all(given) and refitter.refit_cuda_engine()):
        raise BuildError(f"{_trt.version()} did not take the weights:{_trt.quoted(messages)}")
