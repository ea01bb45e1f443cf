"""Has a conversion compare itself with eager where there is no GPU, too."""

import contextlib
import warnings
from unittest import mock

from torch2trt._driver import verification
from torch2trt._tools.reference import evaluated

from .machine import HAS_GPU


@contextlib.contextmanager
def checked_conversions():
    """A conversion's own comparison with eager runs on the evaluator too, and its warning is an error."""

    stand_in = contextlib.nullcontext() if HAS_GPU else mock.patch.object(verification, "_plain_call", evaluated)
    with stand_in, warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*differs from eager")
        yield
