"""Has a conversion compare itself with eager where there is no GPU, too."""

import contextlib
import warnings
from unittest import mock

import torch2trt
from torch2trt._driver import pipeline
from torch2trt._tools.verify.subject import called

from .machine import HAS_GPU


@contextlib.contextmanager
def checked_conversions():
    """A conversion's own comparison with eager runs on the evaluator too, and its warning is an error."""

    def evaluated(built, module):
        run = torch2trt.reference(module)
        return lambda given: called(run, given, built.signature.keywords)

    stand_in = contextlib.nullcontext() if HAS_GPU else mock.patch.object(pipeline, "_engine_to_verify", evaluated)
    with stand_in, warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*differs from eager")
        yield
