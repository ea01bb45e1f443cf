"""Puts `engine` or `evaluator` in the id of each test that an engine answers on a GPU, and the evaluator elsewhere.

Such tests are found by what their code refers to. One that this misses fails, until it has `@pytest.mark.backend`.
"""

import contextlib
import inspect
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest

import torch2trt
from torch2trt._build import probes
from torch2trt._evaluator import Evaluator

from .machine import HAS_GPU

NAME = "engine" if HAS_GPU else "evaluator"
_TESTS = str(Path(__file__).parents[1])
_TOOLS = torch2trt.verify, torch2trt.diagnose  # they choose by themselves
_REFERENCE = torch2trt.reference.__module__
current_test = None


def name_in_id(metafunc):
    fixtures = [each.func for found in metafunc._arg2fixturedefs.values() for each in found]
    if metafunc.definition.get_closest_marker("backend") or _reaches_a_backend([metafunc.function, *fixtures]):
        name = "engine" if metafunc.definition.get_closest_marker("gpu") else NAME
        metafunc.parametrize("backend", [pytest.param(name, marks=pytest.mark.backend)], indirect=True)


def _reaches_a_backend(pending):
    """Follows the names in the tests' own functions. Of those, only the helpers in `support` choose a backend."""
    seen = set()
    while pending:
        function = inspect.unwrap(pending.pop())
        if function in _TOOLS:
            return True
        if function in seen or not inspect.isfunction(function) or not function.__code__.co_filename.startswith(_TESTS):
            continue
        seen.add(function)
        names = set(_names_in(function.__code__))
        found = [function.__globals__.get(name) for name in names]
        found += [vars(owner).get(name) for owner in found if inspect.ismodule(owner) for name in names]
        called = list(filter(inspect.isfunction, found))
        if function.__module__.startswith("support.") and any(each.__module__ == _REFERENCE for each in called):
            return True
        pending += called
    return False


def _names_in(code):
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


@contextlib.contextmanager
def only_when_named():
    """Fails a test for which a helper or a tool stands the evaluator in, unless its id says so."""
    true_init = Evaluator.__init__

    def init(*args, **kwargs):
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        caller = next(name for name in modules if name != _REFERENCE)
        stands_in = caller.startswith(("support.", "torch2trt.")) and caller != probes.__name__
        if stands_in and not HAS_GPU and not current_test.get_closest_marker("backend"):
            pytest.fail("The evaluator stands in for an engine here. Give this test @pytest.mark.backend.")
        true_init(*args, **kwargs)

    with mock.patch.object(Evaluator, "__init__", init):
        yield
