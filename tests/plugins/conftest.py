import pytest

from support.toolchain import Machine
from torch2trt._driver import pipeline
from torch2trt.converters import plugin_routes


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """A TensorRT that has plugins, with no nvcc and no headers, as pip leaves it."""
    plugin_routes._tell_once.cache_clear()
    pipeline._tell_of_the_library.cache_clear()
    return Machine(tmp_path, monkeypatch)


@pytest.fixture
def jetson(bare):
    bare.add_nvcc()
    bare.add_headers()
    return bare
