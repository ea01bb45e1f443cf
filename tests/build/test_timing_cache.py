from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from torch import nn

from support import assert_matches_eager, floats
from torch2trt._base import cache as _cache
from torch2trt._build import timing_cache


@pytest.fixture(autouse=True)
def folder(empty_cache):
    return empty_cache("timings")


class Timings(set):
    def combine(self, other, ignore_mismatch):
        self.update(other)

    def serialize(self):
        return bytes(sorted(self))


class Config:
    create_timing_cache = Timings

    def set_timing_cache(self, cache, ignore_mismatch):
        self.cache = cache
        return True


@pytest.fixture
def path(monkeypatch):
    monkeypatch.setattr(timing_cache, "setting", lambda config: "one")
    return _cache.path_for("timings", "one", ".bin")


def build(timing, meanwhile=lambda: None):
    """Gives the timings that the build started with."""
    config = Config()
    with timing_cache.attached(config):
        known = set(config.cache)
        config.cache.add(timing)
        meanwhile()
    return known


def test_builds_that_end_together_all_keep_their_timings(path):
    barrier = Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda timing: build(timing, barrier.wait), range(8)))
    assert build(9) == set(range(8))


@pytest.mark.parametrize("spoil", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"\7"])
def test_a_damaged_file_is_replaced(path, spoil):
    build(1), build(2)
    path.write_bytes(spoil(path.read_bytes()))
    assert build(3) == set()
    assert build(4) == {3}


def test_a_folder_that_cannot_be_written_is_no_error(path):
    path.parent.write_text("a file in the folder's place")
    assert build(1) == build(2) == set()


@pytest.mark.gpu
def test_with_a_real_builder(folder):
    model, x = nn.Conv2d(3, 4, 1), floats(1, 3, 8, 8)
    assert_matches_eager(model, x, build_cache=False)
    assert not folder.exists()
    assert_matches_eager(model, x)
    (path,) = folder.glob("*.bin")
    timings = _cache.read_checked(path)
    assert_matches_eager(model, x)
    assert len(_cache.read_checked(path)) == len(timings) > 0
    _cache.write_checked(path, b"the timings of some other TensorRT" * 9)
    assert_matches_eager(model, x)
    assert len(_cache.read_checked(path)) == len(timings)
