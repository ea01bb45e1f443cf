"""`torch.compile` with our backend, where there is no GPU too."""

import contextlib
from unittest import mock

import torch

from torch2trt._tools import dynamo
from torch2trt._tools.dynamo import report

from .machine import HAS_GPU


@contextlib.contextmanager
def fresh_backend():
    """Dynamo and the report start empty. With no GPU, the evaluator stands in for each engine."""
    from torch._dynamo.backends import registry

    def backend(module, inputs, options=None, **others):
        defaults = {"plugins": False, "reference": not HAS_GPU}
        return dynamo.backend(module, inputs, {**defaults, **(options or {})}, **others)

    torch._dynamo.reset()
    registry.lookup_backend("eager")  # torch adds its own only once, and they must outlast the patch
    known = mock.patch.dict(getattr(registry, "_COMPILER_FNS", registry._BACKENDS), torch2trt=backend)
    with known, mock.patch.dict(registry._BACKENDS, torch2trt=backend), mock.patch.object(report, "_PROGRAMS", {}):
        yield
    torch._dynamo.reset()
