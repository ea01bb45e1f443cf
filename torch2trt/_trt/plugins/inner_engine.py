"""The plugin that stores and runs another engine."""

from __future__ import annotations

import hashlib
import weakref
from typing import Any

import numpy as np

from ... import _trt
from .library import INNER_ENGINE, creator

_FIELD = "plan"


class InnerEngine:
    """While it lives, the evaluator can find the network that the plugin's engine was built from."""

    def __init__(self, plan: Any, network: Any, borrowed: object) -> None:
        trt, data = _trt.library(), np.frombuffer(plan, np.int8)
        fields = trt.PluginFieldCollection([trt.PluginField(_FIELD, data, trt.PluginFieldType.INT8)])
        self.plugin = creator(INNER_ENGINE).create_plugin(INNER_ENGINE, fields)  # None if the engine does not load
        self.network, self.borrowed, self.digest = network, borrowed, hashlib.sha256(plan).hexdigest()
        _living.add(self)

    @staticmethod
    def of(plugin: Any) -> InnerEngine:
        digest = hashlib.sha256(plugin.serialize()).hexdigest()
        return next(each for each in _living if each.digest == digest)


_living: weakref.WeakSet[InnerEngine] = weakref.WeakSet()
