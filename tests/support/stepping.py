"""Runs a `TRTModule`'s own calls, with its state, where there is no GPU too."""

import contextlib
from unittest import mock

from torch2trt import trt_module
from torch2trt._tools.reference import evaluated

from .machine import HAS_GPU


class _Executor:
    def __init__(self, engine):
        self.signature, self._evaluate = engine.signature, evaluated(engine)

    def __call__(self, arguments, cuda_graphs, check_int64):
        return self._evaluate(arguments, check_int64)


@contextlib.contextmanager
def evaluated_calls(converted_modules):
    """A module computes the network of that one among `converted_modules()` which has its engine."""

    def executor_for(engine, *_):
        engines = map(trt_module.engine_of, converted_modules())
        return _Executor(next(one for one in engines if bytes(one.handle.data) == bytes(engine.handle.data)))

    with contextlib.nullcontext() if HAS_GPU else mock.patch.object(trt_module, "executor_for", executor_for):
        yield
