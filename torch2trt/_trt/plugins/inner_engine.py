"""The plugin that stores and runs another engine."""

from __future__ import annotations

import hashlib
import weakref
from typing import Any, NamedTuple, Sequence

import numpy as np

from ... import _trt
from .library import INNER_ENGINE, creator

_FIELD = "plan"
_MOST_AXES = 8
FIXED = -1  # in the place of an input's number, before a length that is not an axis of one


class Layout(NamedTuple):
    """The plugin's inputs are its operands, and then an empty tensor of the shape [0, n] for each further length.

    The engine may take such a length too, as the shape [n] of an input whose values it never reads.
    """

    operands: int
    lengths: int
    shapes: Sequence[Sequence[tuple[int, int]]]  # of the outputs: for each axis, an input and the axis of it
    shares_memory: bool  # its scratch memory is the outer engine's workspace

    def to_bytes(self) -> bytes:
        """As `Header` and `Shape` in inner_engine.cpp."""
        numbers = [self.operands, self.lengths, len(self.shapes), self.shares_memory]
        for shape in self.shapes:
            numbers += [len(shape), *(n for pair in shape for n in pair), *[0, 0] * (_MOST_AXES - len(shape))]
        return np.array(numbers, np.int32).tobytes()


class InnerEngine:
    """While it lives, the evaluator can find the network that the plugin's engine was built from."""

    def __init__(self, plan: Any, layout: Layout, network: Any, borrowed: object) -> None:
        data = b"".join([layout.to_bytes(), plan])
        self.plugin, self.digest = _created(data), hashlib.sha256(data).hexdigest()
        self.layout, self.network, self.borrowed = layout, network, borrowed
        _living.add(self)

    @staticmethod
    def of(plugin: Any) -> InnerEngine:
        digest = hashlib.sha256(plugin.serialize()).hexdigest()
        return next(each for each in _living if each.digest == digest)


def _created(data: bytes) -> Any:
    """None if the engine does not load."""
    trt, array = _trt.library(), np.frombuffer(data, np.int8)
    fields = trt.PluginFieldCollection([trt.PluginField(_FIELD, array, trt.PluginFieldType.INT8)])
    return creator(INNER_ENGINE).create_plugin(INNER_ENGINE, fields)


_living: weakref.WeakSet[InnerEngine] = weakref.WeakSet()
