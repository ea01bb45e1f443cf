import contextlib
import dataclasses
import gc
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

import torch2trt.converters  # noqa: F401 (some tests call a stage directly)
from support import HAS_GPU, backends, floor
from support.few_kernels import few_kernels
from support.turns import taking_turns
from torch2trt import _trt
from torch2trt._base import cache
from torch2trt._build import engine_cache
from torch2trt._ir import registry, user_converters
from torch2trt._trt.plugins import library

TESTS = Path(__file__).parent


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail, rather than skip, where there is no GPU")
    parser.addoption("--need-plugins", action="store_true", help="fail, rather than skip, without the plugin library")
    parser.addoption("--all-samples", action="store_true", help="run all of PyTorch's OpInfo samples, not a slice")
    parser.addoption("--few-kernels", action="store_true", help="let TensorRT 8 time only some of its kernels")
    parser.addoption("--floor", action="store_true", help="run only what tells of an old Python or torch")


def pytest_configure(config):
    config.addinivalue_line("markers", "backend: an engine answers it on a GPU, and the evaluator elsewhere")
    if config.getoption("--gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("--gpu was given, but PyTorch finds no GPU")
    torch.backends.cudnn.allow_tf32 = False  # eager is the oracle, so it must compute in full float32
    gc.set_threshold(20_000)  # at the default, collections take a twentieth of the tests' time
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("--floor") and collection_path in map(TESTS.joinpath, floor.LEFT_OUT)) or None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--floor"):
        items[:], others = floor.sampled(items, TESTS)
        config.hook.pytest_deselected(items=others)


def pytest_collectstart():
    torch.manual_seed(0)  # a file's constants must not depend on which files were imported before it


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    backends.name_in_id(metafunc)


def pytest_runtest_setup(item):
    backends.current_test = item
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU to run an engine")
    if item.get_closest_marker("plugins"):
        try:
            library.load()
        except library.Unavailable as reason:
            (pytest.fail if item.config.getoption("--need-plugins") else pytest.skip)(str(reason))
    if item.get_closest_marker("rtx") and torch.cuda.is_available():
        pytest.skip("needs TensorRT-RTX on a machine with no GPU")


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory, request):
    """Probes and timings are made afresh, once for all the workers, and leave the user's cache alone."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if hasattr(request.config, "workerinput") else folder
    with pytest.MonkeyPatch.context() as patch:
        move_caches(patch, folder, "probes", "timings", "engines")
        patch.setattr(engine_cache, "MOST_BYTES", 0)  # a test that patches a stage must reach the builder
        yield


@pytest.fixture(autouse=True)
def quicker_builds(tmp_path_factory, request):
    with contextlib.ExitStack() as ways:
        if HAS_GPU and hasattr(request.config, "workerinput"):
            ways.enter_context(taking_turns(tmp_path_factory.getbasetemp().parent / "turn"))
        if request.config.getoption("--few-kernels"):
            ways.enter_context(few_kernels())
        yield


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    """Gives one kind of cache a folder of this test's own."""

    def empty_cache(kind):
        move_caches(monkeypatch, tmp_path, kind)
        return cache.folder(kind)

    return empty_cache


def move_caches(patch, folder, *kinds):
    before = cache.folder
    patch.setattr(cache, "folder", lambda kind: folder / kind if kind in kinds else before(kind))


@pytest.fixture(autouse=True, scope="session")
def named_backends():
    with backends.only_when_named():
        yield


@pytest.fixture(autouse=True)
def backend():
    """`backends` gives this a parameter, for the sake of the test's id."""


@pytest.fixture(autouse=True)
def isolated():
    """Each test has the same random numbers, and its own custom converters."""
    torch.manual_seed(0)
    with mock.patch.dict(user_converters._REGISTRATIONS), mock.patch.dict(user_converters.ATEN_CONVERTERS):
        yield


@pytest.fixture(params=[pytest.param(False, id="layers"), pytest.param(True, id="plugins", marks=pytest.mark.plugins)])
def plugins(request):
    return request.param


@pytest.fixture
def ctrl_c():
    """Python's own handler, which a background job starts without."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def without_int64(monkeypatch):
    """Converts as on TensorRT 8, whichever TensorRT is installed."""
    monkeypatch.setattr(_trt, "has_int64", lambda: False)


@pytest.fixture
def plant(monkeypatch):
    """Puts `fault(net, the true result)` in the place of an op's result."""

    def plant(op, fault):
        true = registry.find_converter(op)
        faulty = dataclasses.replace(true, function=lambda net, *a, **k: fault(net, true.function(net, *a, **k)))
        monkeypatch.setitem(registry._CONVERTERS, op, faulty)

    return plant
